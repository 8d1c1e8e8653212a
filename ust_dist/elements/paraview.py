"""Fields on a mesh as VTK's XML files. Each element becomes order³ linear hexahedra between its points."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np

from ust_dist.comm.failures import from_rank_0, raise_on_all_ranks
from ust_dist.elements import paraview_files
from ust_dist.elements.mesh import cells_of
from ust_dist.elements.operator import ElementOperator
from ust_dist.errors import InputError
from ust_dist.linalg.halo import GhostUpdate, Halo
from ust_dist.publish import explain_write_errors, file_checksum, sync
from ust_dist.shards.outputs import Output
from ust_dist.tensor.types import Array

SUFFIXES = (".vtu", ".pvtu")
_HEXAHEDRON = 12
_OPENING = '<?xml version="1.0"?>\n<VTKFile type="{}" version="1.0" byte_order="LittleEndian" header_type="UInt64">\n'
_TYPES = {"<f8": "Float64", "<i8": "Int64", "|u1": "UInt8"}


def check_name(path: Path) -> None:
    if path.suffix not in SUFFIXES:
        raise InputError(f"{path}: ParaView's files end in .vtu, or in .pvtu for a piece from each worker.")


def export(operator: ElementOperator, output: Output, fields: Mapping[str, Array]) -> None:
    """Writes fields, of which each rank gives its rows, for ParaView. Collective.

    A .vtu file is gathered on one rank.
    """
    comm = operator.worker.comm
    columns = {"": operator.points.T}
    for name, values in fields.items():
        values = values.reshape(len(values), int(np.prod(values.shape[1:])))
        columns |= (
            {f"{name}.real": values.real, f"{name}.imag": values.imag} if values.dtype.kind == "c" else {name: values}
        )
    elements = np.concatenate([np.empty(0, np.int64), *(g.elements for shard in operator.shards for g in shard.groups)])
    cells = cells_of(operator.numbering.nodes(np.sort(elements)))
    if output.path.suffix == ".vtu":
        parts = comm.gather((cells, columns))
        with raise_on_all_ranks(comm):
            if parts:
                joined = {name: np.concatenate([part[1][name] for part in parts]) for name in columns}
                with output.writing() as draft:
                    _write(draft, _grid(np.concatenate([part[0] for part in parts]), joined))
        return
    nodes, local = np.unique(cells, return_inverse=True)
    halo = Halo(operator.worker, operator.layouts[0], [nodes])
    fetched = {name: _fetch_values(operator, halo, values) for name, values in columns.items()}
    with ExitStack() as on_rank_0:
        folder = from_rank_0(comm, lambda: paraview_files.begin(output, on_rank_0))
        piece = folder.path / paraview_files.piece_name(output.path, comm.rank)
        checksum = None
        with raise_on_all_ranks(comm), explain_write_errors(output.path):
            if len(cells):
                _write(piece, _grid(local.reshape(-1, 8), fetched))
                checksum = file_checksum(piece)
        checksums = comm.relay({0: checksum} if checksum else {})
        index = partial(_index, columns, list(checksums.values()))
        from_rank_0(comm, lambda: paraview_files.publish(output, folder, list(checksums), index))


def _fetch_values(operator: ElementOperator, halo: Halo, values: Array) -> Array:
    with raise_on_all_ranks(operator.worker.comm):
        own = operator.vector(np.ascontiguousarray(values, float))
    return operator.worker.device.download(GhostUpdate.completed(halo, own).ghosts)


def _write(path: Path, lines: Iterator[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(lines)
    sync(path)


def _array_attributes(name: str, values: Array, kind: str) -> str:
    components = f' NumberOfComponents="{values.shape[1]}"' if values.shape[1:] not in ((), (1,)) else ""
    return f'type="{_TYPES[kind]}" Name={quoteattr(name or "points")}{components}'


def _array(name: str, values: Array, kind: str = "<f8") -> str:
    data = values.astype(kind).tobytes()
    encoded = b64encode(len(data).to_bytes(8, "little") + data).decode()
    return f'<DataArray {_array_attributes(name, values, kind)} format="binary">{encoded}</DataArray>\n'


def _grid(cells: Array, columns: Mapping[str, Array]) -> Iterator[str]:
    yield _OPENING.format("UnstructuredGrid")
    yield f'<UnstructuredGrid>\n<Piece NumberOfPoints="{len(columns[""])}" NumberOfCells="{len(cells)}">\n<Points>\n'
    yield _array("", columns[""]) + "</Points>\n<Cells>\n"
    yield _array("connectivity", cells.ravel(), "<i8")
    yield _array("offsets", 8 * np.arange(1, len(cells) + 1), "<i8")
    yield _array("types", np.full(len(cells), _HEXAHEDRON), "|u1") + "</Cells>\n<PointData>\n"
    yield from (_array(name, values) for name, values in columns.items() if name)
    yield "</PointData>\n</Piece>\n</UnstructuredGrid>\n</VTKFile>\n"


def _index(columns: Mapping[str, Array], checksums: list[str], pieces: list[str]) -> Iterator[str]:
    """Yields the lines of a .pvtu index. With the pieces' checksums in it, the index stands for the whole result."""
    points, *fields = (f"<PDataArray {_array_attributes(name, values, '<f8')}/>\n" for name, values in columns.items())
    yield _OPENING.format("PUnstructuredGrid")
    yield f'<PUnstructuredGrid GhostLevel="0">\n<PPoints>\n{points}</PPoints>\n'
    yield f"<PPointData>\n{''.join(fields)}</PPointData>\n"
    for piece, checksum in zip(pieces, checksums, strict=True):
        yield f"<Piece Source={quoteattr(piece)}/> <!-- xxh3 {checksum} -->\n"
    yield "</PUnstructuredGrid>\n</VTKFile>\n"
