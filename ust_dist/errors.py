"""The errors that the package raises on purpose."""

from typing import Any


class Error(Exception):
    """The base of every error that ust-dist raises on purpose.

    Its message names the cause and the cure. An error about an argument or a file is also a `ValueError`. Making or
    catching one is not collective.
    """

    exit_status = 1
    """The status with which a command ends on this error: 2 for bad input, and 1 unless a subclass has its own."""
    on_all_ranks = False
    """Whether every rank is known to raise it, so that none needs to abort the others. For internal use."""


class InputError(Error, ValueError):
    """A file, an argument or an operand cannot be used as given."""

    exit_status = 2


class FormatError(InputError):
    """A format is invalid, or cannot hold the tensor."""


class TooNarrow(FormatError):
    """A format needs more coordinates than a dimension has."""


class StoreError(InputError):
    """A store is missing, damaged or in the way."""


class OtherProblem(InputError):
    """A checkpoint is of another matrix or right-hand side."""


class UnsupportedOperation(InputError):
    """A DistArray lacks an operation that NumPy's arrays have."""


class Disagreement(InputError):
    """The ranks have made different calls, or have given one call different arguments."""

    def __init__(self, message: str, in_one_call: bool = False) -> None:
        super().__init__(message)
        self.in_one_call = in_one_call
        """Whether all ranks were in the same call when they noticed."""


class DeviceError(Error):
    """A kernel cannot be compiled or run, or the device is absent or full."""


class EngineError(Error):
    """Workers cannot be started or reached."""


class WorkerLost(EngineError):
    """A worker has gone, and with it all that its engine held. Another engine can take over."""


class LinkLost(EngineError):
    """The node of an MPI rank no longer answers, so no ranks can go on."""


class ArrayLost(EngineError):
    """A worker has gone with rows of a DistArray."""


class Checkpointed(Error):
    """A signal has stopped a solve, `eigsh`, `svd` or a partition, which has saved its work.

    The same call goes on from there. All ranks of a collective call raise it.
    """

    exit_status = 75
    """75, the status with which a job asks to be run again."""
    on_all_ranks = True
    """True. For internal use."""

    def __init__(self, message: str, iterations: int = 0) -> None:
        super().__init__(message)
        self.iterations = iterations
        """The iteration that was saved, or 0 for a partition."""


class NotConverged(Error):
    """An iteration has ended short of its tolerance, in `solve`, `eigsh`, `svd` or `pagerank`.

    All ranks of a collective call raise it.
    """

    exit_status = 3
    """3, the status of a command that has not converged."""
    on_all_ranks = True
    """True. For internal use."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution
        """What the call would have returned. For `solve`, that is a `Solution` with the best iterate and the reason."""
