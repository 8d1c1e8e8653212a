"""Conforming meshes of hexahedra."""

import io
import math
import os
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from itertools import product
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from ust_dist.comm.calls import checksum
from ust_dist.elements.fields import real_field
from ust_dist.errors import Error, InputError
from ust_dist.tensor.memory import require_memory
from ust_dist.tensor.types import Array
from ust_dist.tensor.wording import counted
from ust_dist.threads import spans

Map = Callable[[Array, Array, Array], Any]

LEXICAL = [0, 1, 3, 2, 4, 5, 7, 6]
"""From VTK's order of a hexahedron's corners to that of z, y and x, and back."""
_BOX_ELEMENT_BYTES = 200
_CHECKED_AT_ONCE = 1 << 12


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """A conforming mesh of hexahedra.

    It keeps read-only copies of its arrays. Nothing that it does is collective.

    Args:
        points: The coordinates of the corners, of the shape `(n, 3)`.
        hexahedra: Eight rows of `points` for each element, as VTK and Gmsh list them: the bottom face anticlockwise
            from above, then the top. Any face may be the bottom.
        deform: A function of the arrays x, y and z that returns the new three. It moves every point, within elements
            too. None moves nothing.

    Raises:
        Error: If an array has another shape, a point is not finite, or an element names a point twice or one that is
            not there.
    """

    points: Array
    """The coordinates of the corners before any deformation, with a row for each."""
    hexahedra: Array
    """The numbers of each element's eight corners, with a row for each element."""
    deform: Map | None = None
    """The function that moves every point, or None."""
    _file: str | None = field(default=None, repr=False, kw_only=True)
    """The file that it was read from, which no export may replace."""
    _axes: tuple[Array, ...] = field(default=(), init=False, repr=False)
    """The coordinates of a box along x, y and z. A box keeps these in the place of its two arrays."""

    def __post_init__(self) -> None:
        try:
            points, hexahedra = np.array(self.points, order="C"), np.array(self.hexahedra, order="C")
        except ValueError as error:
            raise InputError(f"A mesh is made of two arrays: {error}") from None
        _check_points(points)
        _check_hexahedra(hexahedra, len(points))
        _check_deform(self.deform)
        self._keep("points", points.astype(float, copy=False))
        self._keep("hexahedra", hexahedra.astype(np.int64, copy=False))

    def _keep(self, name: str, array: Array) -> Array:
        array.flags.writeable = False
        object.__setattr__(self, name, array)
        return array

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array:
            """Makes the arrays of a box when a user first asks for them."""
            if name not in ("points", "hexahedra") or not is_box(self):
                raise AttributeError(f"'Mesh' object has no attribute {name!r}", name=name, obj=self)
            require_memory(_BOX_ELEMENT_BYTES * element_count(self), f"The array of the box's {name}")
            if name == "points":
                return self._keep(name, points_at(self, np.arange(vertex_count(self))))
            return self._keep(name, hexahedra_at(self, np.arange(element_count(self))))

    def __repr__(self) -> str:
        deformed = ", deformed" if self.deform else ""
        return f"<Mesh of {counted(element_count(self), 'element')}{deformed}>"


def _check_points(points: Array) -> None:
    is_real = points.shape[1:] == (3,) and points.dtype.kind in "iuf"
    if not is_real or not np.isfinite([points.min(initial=0), points.max(initial=0)]).all():
        raise InputError(f"The points must be finite numbers of shape (n, 3), not {points.dtype} {points.shape}.")


def _check_hexahedra(hexahedra: Array, vertices: int) -> None:
    if hexahedra.shape[1:] != (8,) or hexahedra.dtype.kind not in "iu" or not len(hexahedra):
        raise InputError(f"The hexahedra must be integers of shape (n, 8), not {hexahedra.dtype} {hexahedra.shape}.")
    for span in spans(range(len(hexahedra)), _CHECKED_AT_ONCE):
        part = np.sort(hexahedra[span.start : span.stop])
        if (outside := (part[:, 0] < 0) | (part[:, -1] >= vertices)).any():
            raise InputError(f"Element {span[outside.argmax()]:,} has a corner that is not from 0 to {vertices - 1:,}.")
        if (collapsed := (np.diff(part) == 0).any(axis=1)).any():
            raise InputError(f"Element {span[collapsed.argmax()]:,} has one point at two of its corners.")


def _check_deform(deform: object) -> None:
    if not (deform is None or callable(deform)):
        raise InputError(f"deform must be a function of x, y and z that gives the new three, not {deform!r}.")


def is_box(mesh: Mesh) -> bool:
    return bool(mesh._axes)


def element_count(mesh: Mesh) -> int:
    return math.prod(len(axis) - 1 for axis in mesh._axes) if is_box(mesh) else len(mesh.hexahedra)


def vertex_count(mesh: Mesh) -> int:
    return math.prod(map(len, mesh._axes)) if is_box(mesh) else len(mesh.points)


def points_at(mesh: Mesh, vertices: Array) -> Array:
    """Returns mesh.points[vertices], without making the whole array of a box."""
    if not is_box(mesh):
        return mesh.points[vertices]
    x, y, z = mesh._axes
    lines, along_x = np.divmod(vertices, len(x))
    along_z, along_y = np.divmod(lines, len(y))
    return np.stack([x[along_x], y[along_y], z[along_z]], axis=-1)


def hexahedra_at(mesh: Mesh, elements: Array) -> Array:
    """Returns mesh.hexahedra[elements], without making the whole array of a box."""
    if not is_box(mesh):
        return mesh.hexahedra[elements]
    width, depth, _ = map(len, mesh._axes)
    lines, along_x = np.divmod(elements, width - 1)
    along_z, along_y = np.divmod(lines, depth - 1)
    steps = np.array([(z * depth + y) * width + x for z, y, x in product((0, 1), repeat=3)])
    hexahedra: Array = ((along_z * depth + along_y) * width + along_x)[:, None] + steps[LEXICAL]
    return hexahedra


def mesh_checksum(mesh: Mesh) -> int:
    return checksum(np.concatenate(mesh._axes)) if is_box(mesh) else checksum(mesh.points) ^ checksum(mesh.hexahedra)


def deform_points(mesh: Mesh, points: Array) -> Array:
    """Applies the mesh's deformation, if it has one, to points of shape (3, ...)."""
    return real_field(mesh.deform, points, "deform", (3,)) if mesh.deform else points


def box(
    counts: tuple[int, int, int], lower: Any = (0, 0, 0), upper: Any = (1, 1, 1), *, deform: Map | None = None
) -> Mesh:
    """Makes the mesh of a box with equal elements, which are numbered with x running fastest.

    Not collective.

    Args:
        counts: The numbers of elements along x, y and z.
        lower: The corner with the least coordinates.
        upper: The opposite corner.
        deform: A function of the arrays x, y and z that returns the new three. It moves every point, within elements
            too. None moves nothing.

    Returns:
        The mesh. Its `points` and `hexahedra` are made only if you read them.

    Raises:
        Error: If a count is not a whole number from 1, or the corners are not finite and in order.
    """
    if np.shape(counts) != (3,) or not all(isinstance(count, Integral) and int(count) > 0 for count in counts):
        raise InputError(f"A box has three counts of elements, each from 1, not {counts!r}.")
    if (
        not all(np.shape(end) == (3,) and np.asarray(end).dtype.kind in "iuf" for end in (lower, upper))
        or not np.less(lower, upper).all()
    ):
        raise InputError(f"A box runs from a lower corner to an upper one, not from {lower!r} to {upper!r}.")
    if not np.isfinite([lower, upper]).all():
        raise InputError(f"The corners of a box must be finite, not {lower!r} and {upper!r}.")
    _check_deform(deform)
    require_memory(8 * sum(map(int, counts)), "The box")
    ends = zip(lower, upper, counts, strict=True)
    axes = tuple(np.linspace(low, high, int(count) + 1).astype(float, copy=False) for low, high, count in ends)
    mesh = object.__new__(Mesh)
    vars(mesh).update(deform=deform, _axes=axes)
    return mesh


def cells_of(numbers: Array) -> Array:
    """The hexahedra of grids of points, whose last three dimensions run along z, y and x."""
    corners = np.lib.stride_tricks.sliding_window_view(numbers, (2, 2, 2), (-3, -2, -1))
    cells: Array = corners.reshape(-1, 8)[:, LEXICAL]
    return cells


def read_mesh(source: Any, *, deform: Map | None = None) -> Mesh:
    """Reads a mesh of hexahedra with meshio, and ignores its faces and lines.

    Not collective.

    Args:
        source: The path of a file that meshio reads, or a `meshio.Mesh`.
        deform: A function of the arrays x, y and z that returns the new three. It moves every point, within elements
            too. None moves nothing.

    Returns:
        The mesh.

    Raises:
        Error: If meshio is missing, the file cannot be read, or its solids are not all hexahedra with eight points.
    """
    name = "The mesh"
    file = None
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        source = _read(os.fspath(source))
        file = os.path.abspath(name)
    if not hasattr(source, "cells") or not hasattr(source, "points"):
        raise InputError(f"read_mesh takes a path or a meshio.Mesh, not a {type(source).__name__}.")
    solids = [block for block in source.cells if block.dim == 3]
    if (kinds := sorted({block.type for block in solids})) != ["hexahedron"]:
        raise InputError(
            f"{name} has {', '.join(kinds) or 'no solid'} cells, but must have only hexahedra with eight points. "
            "Curve those with deform."
        )
    return Mesh(source.points, np.concatenate([block.data for block in solids]), deform, _file=file)


def _read(path: str) -> Any:
    try:
        import meshio
    except ImportError:
        raise Error("Reading a mesh needs meshio. Install ust-dist[mesh].") from None
    said = io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            return meshio.read(path)
    except (Exception, SystemExit) as error:  # meshio prints its reason and exits, or fails somewhere in a parser
        raise InputError(f"{path} cannot be read as a mesh: {' '.join(said.getvalue().split()) or error}") from None
