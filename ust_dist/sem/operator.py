"""The Helmholtz operator's public handle."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar, TypeVarTuple

import numpy as np

from ust_dist.api import operands
from ust_dist.api.array import DistArray
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.handle import TensorHandle, TensorView
from ust_dist.api.matrix_free import MatrixFree
from ust_dist.devices.dlpack import is_gpu_array, on_host
from ust_dist.elements import paraview
from ust_dist.elements.mesh import Mesh, element_count
from ust_dist.elements.operator import ElementOperator
from ust_dist.elements.quadrature import gll
from ust_dist.elements.shard import Equation
from ust_dist.engines.base import Engine, interruptible
from ust_dist.engines.selection import open_engine
from ust_dist.errors import InputError
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import WorkerSettings
from ust_dist.progress_display import shows_progress
from ust_dist.sem import ranks
from ust_dist.sem.kernel import check_fields, float_type
from ust_dist.shards.cuts import check_request
from ust_dist.shards.outputs import Output, files_among
from ust_dist.shards.request import check_store
from ust_dist.tensor.types import operand_type

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Helmholtz(MatrixFree):
    """The Helmholtz operator on spectral elements.

    It is made by `helmholtz`, and not by calling the class. A `with` block closes it at its end, after which its calls
    raise `Error`. `H @ u` is `H.matmul(u)`, and is collective. Its properties are not.

    Its vectors have a row for each node, boundary included. A function that is given to it takes the arrays x, y and z,
    and returns an array, or a tuple of three for three fields.
    """

    def __init__(self, engine: Engine, operator: ElementOperator, empty: Matrix, inputs: tuple[Path, ...]) -> None:
        """`empty` is a tensor without entries that is divided as the operator is."""
        super().__init__(TensorView(TensorHandle(engine, empty)), empty.info.cut.dtype)
        self._operator: ElementOperator | None = operator
        self._inputs = inputs

    @property
    def H(self) -> Self:
        """The adjoint, which is the operator itself."""
        return self

    def _local_operator(self) -> ElementOperator:
        if self._operator is None:
            raise InputError("The operator is closed. Make it again.")
        return self._operator

    def _run(self, function: Callable[[ElementOperator, *Arguments], T], *arguments: *Arguments) -> T:
        return self._view.handle.engine.run(function, self._local_operator(), *arguments)

    def _array(self, function: Callable[[ElementOperator, *Arguments], Vector], *arguments: *Arguments) -> DistArray:
        engine = self._view.handle.engine
        operator = self._local_operator()
        if not engine.is_remote:
            return DistArray(engine.run(function, operator, *arguments), self._view.place(0))
        call: tuple[Any, ...] = (function, operator, *arguments)
        vector, checksum = engine.run(ranks.with_checksum, *call)
        engine.keep_recipe(vector, ranks.rebuild_vector, checksum, *call)
        return DistArray(vector, self._view.place(0))

    def _field(self, given: Any, what: str) -> Any:
        handle = self._view.handle
        if handle.engine.is_remote and isinstance(given, np.ndarray) and given.shape[:1] == self.shape[:1]:
            # A scattered vector, unlike an operand, can be rebuilt after the loss of a worker.
            values = operands.plain_array(handle, given)
            vector = handle.engine.scatter(values, handle.matrix, 0, operand_type(values.dtype))
            given = DistArray(vector, self._view.place(0))
        is_array = isinstance(given, DistArray) or is_gpu_array(given) or (isinstance(given, np.ndarray) and given.ndim)
        return operands.to_distarray(self._view, given, 0, what)._vector if is_array else given

    def interpolate(self, function: Any) -> DistArray:
        """Evaluates a function at the nodes.

        Collective.

        Args:
            function: A function of x, y and z, a number, or values at the nodes.

        Returns:
            An array with a row for each node, and a column for each field if there are several.

        Raises:
            Error: If the values do not fit the nodes.
        """
        return self._array(ranks.interpolate, self._field(function, "The array"))

    def rhs(self, source: Any, boundary: Any = 0) -> DistArray:
        """Makes the right-hand side of the problem with a source and boundary values.

        Collective.

        Args:
            source: The f of `-div(h1 grad u) + h2 u = f`, as a function, a number, or values at the nodes.
            boundary: u on the Dirichlet faces, in the same forms.

        Returns:
            The b for `solve`, with a row for each node.

        Raises:
            Error: If the values do not fit the nodes or each other, or `boundary` is given without Dirichlet faces.
        """
        return self._array(ranks.rhs, self._field(source, "The source"), self._field(boundary, "boundary"))

    def coordinates(self) -> DistArray:
        """Gives the positions of the nodes, whose order does not depend on the workers or shards.

        Collective.

        Returns:
            An array with a row for each node, and the columns x, y and z.
        """
        return self._array(ranks.coordinates)

    def mass(self) -> DistArray:
        """Gives the quadrature weights of the nodes, so that `H.mass() @ u` is the integral of u.

        Collective.

        Returns:
            A vector with a row for each node.
        """
        return self._array(ranks.mass)

    def assemble(self, store: str | os.PathLike[str] | None = None, *, overwrite: bool = False) -> DistTensor:
        """Assembles the operator as a sparse matrix.

        Collective.

        Args:
            store: A path at which the matrix is also written as a store. None writes nothing.
            overwrite: Whether an earlier store at that path may be replaced.

        Returns:
            The matrix, on the same workers.

        Raises:
            Error: If something is in the way at that path, or the store cannot be written.
        """
        engine = self._view.handle.engine
        path = None if store is None else Path(store).absolute()
        if path:
            engine.run(check_store, engine.comm, path, overwrite)
        matrix = self._run(ranks.assemble, path, overwrite)
        return DistTensor(TensorView(TensorHandle(engine.current(), matrix)))

    def export(self, path: str | os.PathLike[str], /, u: Any = None, *, overwrite: bool = False, **fields: Any) -> None:
        """Writes the mesh and some fields for ParaView.

        Collective.

        Args:
            path: A `.vtu` file, which one worker gathers, or a `.pvtu` file with a piece from each worker.
            u: Values at the nodes, for a field named `u`. None leaves that out.
            overwrite: Whether an earlier file may be replaced.
            **fields: Further values at the nodes, each named by its keyword.

        Raises:
            Error: If the path has another ending, is taken or is the mesh's file, or a field does not fit the nodes.
        """
        paraview.check_name(Path(path))
        fields = fields if u is None else {"u": u} | fields
        if "" in fields:
            raise InputError("A field needs a name.")
        output = Output(Path(path).absolute(), overwrite, self._inputs)
        self._run(ranks.check_export, output)
        self._export(output, fields)

    def _export(self, output: Output, fields: dict[str, Any]) -> None:
        """Write an output that has been checked."""
        vectors = {
            name: operands.to_distarray(self._view, each, 0, f"The field {name}")._vector
            for name, each in fields.items()
        }
        self._run(ranks.export, replace(output, path=output.path.absolute()), vectors)

    def tune(self, fields: int = 1) -> list[dict[str, Any]]:
        """Checks and times each variant of the kernels, and records the fastest for this kind of hardware.

        Collective.

        Args:
            fields: The number of fields to tune for, 1 or 3.

        Returns:
            A dict for each kernel, with its name as `kernel`, the winner as `variant`, and each variant's time in
                `seconds`. That time is None for a variant that has failed.

        Raises:
            Error: If `fields` is another number, or no variant gives the right result.
        """
        return self._run(ranks.tune, self._view.handle.matrix, check_fields(fields))

    def close(self) -> None:
        """Frees the elements.

        Not collective. DistArrays stay usable, and closing again does nothing.
        """
        self._operator = None
        self._view.handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _coefficient(given: Any, name: str, mesh: Mesh) -> Any:
    given = on_host(given)
    if not isinstance(given, list | tuple) and np.ndim(given) == 0:
        return given
    values = np.array(given if all(map(np.isscalar, given)) else None)
    count = element_count(mesh)
    if values.shape != (count,) or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise InputError(f"As an array, {name} needs a finite real number for each of {count:,} elements.")
    return values.astype(float, copy=False)


@shows_progress
@interruptible()
def helmholtz(
    mesh: Mesh,
    order: int = 7,
    h1: Any = 1.0,
    h2: Any = 1.0,
    *,
    dirichlet: Any = True,
    dtype: Any = np.float64,
    shards: int | None = None,
    engine: Any = None,
    device: str = "auto",
    checked: bool = False,
) -> Helmholtz:
    """Makes the weak form of `-div(h1 grad u) + h2 u` on spectral elements, without a matrix.

    Collective.

    Args:
        mesh: The mesh, from `box`, `read_mesh` or `Mesh`.
        order: The order of the polynomials in each element, from 1 to 15.
        h1: The coefficient of diffusion: a number, a function of x, y and z, or an array with a value for each element.
        h2: The coefficient of the mass term, in the same forms.
        dirichlet: The boundary faces on which u is given: True for all, False for none, or a test of the x, y and z of
            their centres. The others have no flux.
        dtype: float32 or float64.
        shards: The number of shards. None gives one for each worker.
        engine: The workers: an mpi4py communicator or a `distributed.Client`. None means this process.
        device: `"cpu"`, `"cuda"`, `"hip"`, a numbered GPU such as `"cuda:1"`, or `"auto"` for a GPU if there is one.
        checked: Whether the kernels check every array access.

    Returns:
        The operator on the workers.

    Raises:
        Error: If an element is inverted, the mesh does not conform, a coefficient is not real and finite, or the device
            is absent.
    """
    if not isinstance(mesh, Mesh):
        raise InputError(f"The mesh comes from box, read_mesh or Mesh, and is no {type(mesh).__name__}.")
    gll(order)
    check_request(shards, None)
    coefficients = _coefficient(h1, "h1", mesh), _coefficient(h2, "h2", mesh)
    equation = Equation(mesh, int(order), *coefficients, dirichlet, float_type(dtype))
    workers = open_engine(engine)
    settings = WorkerSettings(device, checked=checked)
    operator, empty = workers.run(ranks.build, workers.comm, equation, shards, settings)
    if workers.is_remote:
        bounds = empty.info.cut.bounds[0]
        checksum = workers.run(ranks.operator_checksum, operator)
        workers.keep_recipe(empty, ranks.rebuild_empty, workers.comm, bounds, equation.dtype, settings)
        workers.keep_recipe(operator, ranks.rebuild, empty, equation, checksum)
    return Helmholtz(workers, operator, empty, files_among(mesh._file))
