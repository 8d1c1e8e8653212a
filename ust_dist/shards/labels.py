"""The labels of a dimension in a store: sorted, in Parquet files that are named by their checksums."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ust_dist.comm.base import Comm
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.errors import Error, StoreError
from ust_dist.publish import sync
from ust_dist.shards.cuts import even_bounds

LabelName = str | int | tuple[str | int, ...]
"""The column that a dimension's ids have come from, or the columns."""


@dataclass(frozen=True)
class LabelPiece:
    """A run of labels in one file. Pieces have nothing to do with shards, so they survive a new cut as they are."""

    count: int
    xxh3: str

    @property
    def file(self) -> str:
        return f"labels-{self.xxh3}.parquet"


@dataclass(frozen=True)
class LabelRecord:
    """What the manifest records of one dimension's labels.

    Coordinate n stands for the n-th label of the pieces. Dimensions that share their ids have the same pieces.
    """

    name: LabelName
    pieces: tuple[LabelPiece, ...]

    @property
    def columns(self) -> tuple[str | int, ...]:
        return self.name if isinstance(self.name, tuple) else (self.name,)


@dataclass(frozen=True)
class LabelPieces:
    """The labels of a dimension as a rank gets them: from a store, or as Arrow arrays by their pieces' numbers.

    The pieces are dealt out evenly to the ranks, in order.
    """

    record: LabelRecord
    source: Path | Mapping[int, Any]

    def first_pieces(self, ranks: int) -> tuple[int, ...]:
        return even_bounds(len(self.record.pieces), ranks)

    def own(self, rank: int, ranks: int) -> dict[int, Any]:
        numbers = range(*self.first_pieces(ranks)[rank : rank + 2])
        if isinstance(self.source, Path):
            return {number: read_piece(self.source, self.record.pieces[number]) for number in numbers}
        return {number: self.source[number] for number in numbers}

    def own_files(self, rank: int, ranks: int) -> Iterator[tuple[LabelPiece, bytes]]:
        pieces = self.record.pieces[slice(*self.first_pieces(ranks)[rank : rank + 2])]
        if isinstance(self.source, Path):
            return zip(pieces, piece_files(self.source, pieces), strict=True)
        return zip(pieces, map(to_parquet, self.own(rank, ranks).values()), strict=True)


@dataclass(frozen=True)
class StoreLabels:
    """The labels of a store that is being written, with this rank's share of their files and the values' name."""

    records: tuple[LabelRecord, ...] = ()
    files: Iterable[bytes] = ()
    value_name: str | int | None = None

    @classmethod
    def of(cls, comm: Comm, labels: Sequence[LabelPieces], value_name: str | int | None) -> "StoreLabels":
        """Deals the labels' files out to the ranks. The first rank that has a file writes it. Collective."""
        with raise_on_all_ranks(comm):
            files = {piece: data for each in labels for piece, data in each.own_files(comm.rank, comm.size)}
        writers = comm.allreduce(dict.fromkeys(files, comm.rank), lambda earlier, later: later | earlier)
        own = [data for piece, data in files.items() if writers[piece] == comm.rank]
        return cls(tuple(each.record for each in labels), own, value_name)


NO_LABELS = StoreLabels()


def recorded_name(column: object) -> str | int:
    """The name of a column as a manifest keeps it."""
    return int(column) if isinstance(column, int | np.integer) and not isinstance(column, bool) else str(column)


def columns_of(labels: Any) -> list[Any]:
    """An Arrow array for each column of some labels. Labels of several columns are structs."""
    return list(labels.flatten()) if labels.type.num_fields else [labels]


def distinct_pieces(records: Iterable[LabelRecord]) -> list[LabelPiece]:
    return list(dict.fromkeys(piece for record in records for piece in record.pieces))


def to_parquet(labels: Any) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"label": labels}), sink, use_dictionary=False)
    return bytes(sink.getvalue())


def piece_of(labels: Any) -> LabelPiece:
    return LabelPiece(len(labels), xxhash.xxh3_64_hexdigest(to_parquet(labels)))


def write_piece(store: Path, data: bytes) -> None:
    path = store / LabelPiece(0, xxhash.xxh3_64_hexdigest(data)).file
    try:
        path.write_bytes(data)
        sync(path)
    except OSError as error:
        raise Error(f"Labels cannot be written to {store.parent}: {error.strerror}.") from None


def has_its_footer(path: Path) -> bool:
    """Whether a file of labels ends as every Parquet file does."""
    mark = b"PAR1"
    with path.open("rb") as file:
        file.seek(max(len(mark), path.stat().st_size - len(mark)))
        return file.read() == mark


def piece_files(store: Path, pieces: Iterable[LabelPiece]) -> Iterator[bytes]:
    for piece in pieces:
        try:
            data = (store / piece.file).read_bytes()
        except OSError as error:
            raise _damage_error(store, piece, str(error.strerror).lower()) from None
        if xxhash.xxh3_64_hexdigest(data) != piece.xxh3:
            raise _damage_error(store, piece, "its checksum does not match")
        yield data


def read_piece(store: Path, piece: LabelPiece) -> Any:
    """The labels as an Arrow array."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    (data,) = piece_files(store, [piece])
    try:
        labels = pq.ParquetFile(pa.BufferReader(data)).read()["label"].combine_chunks()
    except (pa.ArrowException, OSError, KeyError) as error:
        raise _damage_error(store, piece, f"it is no table of labels ({error})") from None
    if len(labels) != piece.count:
        raise _damage_error(store, piece, f"it holds {len(labels):,} labels, not {piece.count:,}")
    return labels


def read_labels(store: Path, pieces: Iterable[LabelPiece]) -> Any:
    """Returns all the labels of a dimension as one Arrow array."""
    import pyarrow as pa

    return pa.concat_arrays([read_piece(store, piece) for piece in pieces])


def same_labels(store: Path, record: LabelRecord, other_store: Path, other: LabelRecord) -> bool:
    """Returns whether two stored dimensions have the same labels, however those are divided into pieces."""
    return record.pieces == other.pieces or bool(
        read_labels(store, record.pieces).equals(read_labels(other_store, other.pieces))
    )


def _damage_error(store: Path, piece: LabelPiece, cause: str) -> StoreError:
    return StoreError(f"{store / piece.file}: {cause}. Build the store again, or restore that file.")
