"""Format: the public face of the format language."""

from ust_dist.errors import FormatError
from ust_dist.tensor.format import Structure
from ust_dist.tensor.parser import parse, short_name


class Format:
    """A way of storing a sparse tensor, as an ordered list of levels.

    `str` gives its string. With `==`, it equals any name or string that means the same. Nothing that it does is
    collective.

    Args:
        text: A name such as `"bsr(3,3)"`, a string such as `"(i, j) -> (i: dense, j: compressed)"`, or a Format.
        ndim: The number of dimensions. None takes the format's own, or 2 for a name that suits any, such as `"coo"`.

    Raises:
        Error: If the text is not a valid format, or has another number of dimensions.
    """

    def __init__(self, text: "str | Format", ndim: int | None = None) -> None:
        if not isinstance(text, str | Format):
            raise FormatError(f"A format is a name, a format string or a Format, not {text!r}.")
        self._structure: Structure = parse(str(text), ndim)

    @property
    def ndim(self) -> int:
        """The number of dimensions of the tensors that it stores."""
        return self._structure.ndim

    @property
    def name(self) -> str:
        """Its name if it has one, and otherwise its string."""
        return short_name(self._structure)

    def __str__(self) -> str:
        return str(self._structure)

    def __repr__(self) -> str:
        return f"Format({self.name!r})"

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, str | Format) and self._structure == parse(str(other), self.ndim)
        except FormatError:
            return False

    def __hash__(self) -> int:
        return hash(self._structure)


def structure_of(format: str | Format, ndim: int) -> Structure | None:
    """None stands for "auto"."""
    return None if isinstance(format, str) and format == "auto" else Format(format, ndim)._structure
