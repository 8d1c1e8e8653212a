"""Finds the reader for a file by what it holds. Its name only settles what the contents leave open."""

import os
import re
from pathlib import Path

from ust_dist.errors import InputError
from ust_dist.readers import binsparse, boeing, frostt, matlab, petsc, writing
from ust_dist.readers.hints import NO_HINTS, Hints
from ust_dist.readers.matrix_market import MatrixMarket
from ust_dist.readers.matrix_market.header import has_banner
from ust_dist.readers.npz import read_npz
from ust_dist.readers.source import MemorySource, RankRunner, Source, run_serially
from ust_dist.readers.tables import parquet
from ust_dist.readers.tables.dialects import TableDialect, find_dialect
from ust_dist.readers.tables.layout import TableLayout, find_layout
from ust_dist.readers.tables.metis import read_metis
from ust_dist.readers.tables.text_table import TextTable
from ust_dist.readers.text import TextFile

_TABLE_SUFFIXES = writing.suffixes(".csv", ".tsv", ".txt", ".edges", ".edgelist", ".el")
_MARKET_SUFFIXES = writing.suffixes(".mtx", ".mm")
_OTHER_FILES = {
    rb"\x93NUMPY": "a dense NumPy array. Load it, and give it to Tensor.from_dense.",
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it first, or save the sheet as CSV.",
    rb"PAR1|\x89HDF|MATLAB \d\.\d MAT|\0+\x12\x7b[NP]": "a binary file that was packed again. Unpack it.",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with git lfs pull.",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the file itself.",
}
_FORMATS = "Matrix Market, Harwell-Boeing, FROSTT, .npz, MATLAB, PETSc, Binsparse, Parquet or a text table"


def open_file(path: Path, hints: Hints = NO_HINTS, run_on_ranks: RankRunner = run_serially) -> Source:
    """Opens a matrix file of any format, or a folder of Parquet files. Collective if `run_on_ranks` is."""
    source = _open_by_contents(path, hints, run_on_ranks)
    source.duplicates = hints.duplicates or source.duplicates
    return source


def _open_by_contents(path: Path, hints: Hints, run_on_ranks: RankRunner) -> Source:
    if os.path.isdir(path):
        return parquet.Parquet(path, hints, run_on_ranks)
    file = TextFile(path, hints.variable)
    head = file.head
    name = (file.member or path.name).lower()
    if file.is_plain and head.startswith(parquet.MAGIC):
        return parquet.Parquet(path, hints, run_on_ranks)
    if file.is_plain and head.startswith(b"PK") and (name.endswith(".npz") or re.match(rb"(?s).{30}\w+\.npy", head)):
        hints.allow(path, "an .npz file")
        return MemorySource(read_npz(path), hints.duplicates)
    if file.is_plain and matlab.recognises(head):
        return matlab.read(path, hints, run_on_ranks)
    if file.is_plain and petsc.recognises(head):
        return petsc.read(path, hints, run_on_ranks)
    if file.is_plain and binsparse.recognises(head):
        return binsparse.read(path, hints)
    for signature, message in _OTHER_FILES.items():
        if re.match(signature, head):
            raise InputError(f"{file.name} is {message}")
    if b"\0" in head and b"%%matrixmarket" not in head.lower():
        cure = f"If it is text in another encoding, such as UTF-16, save it as UTF-8. Otherwise give {_FORMATS}."
        raise InputError(f"{file.name} is neither UTF-8 text nor a binary format that is known. {cure}")
    if has_banner(file, even_damaged=hints.columns is None and not name.endswith(frostt.SUFFIXES)):
        return MatrixMarket(path, hints)
    if boeing.recognises(head):
        return boeing.read(path, hints)
    return _open_list(file, name, hints, run_on_ranks)


def _open_list(file: TextFile, name: str, hints: Hints, run_on_ranks: RankRunner) -> Source:
    """Opens bare lines of numbers: a tensor, an edge list, or what is left of a Matrix Market file."""
    dialect = run_on_ranks(lambda rank, ranks: None if rank else find_dialect(file))[0]
    if hints.columns is not None or dialect != TableDialect():
        return TextTable(file, dialect, hints, run_on_ranks)
    if name.endswith(frostt.SUFFIXES) or frostt.declares_itself(file):
        return frostt.Frostt(file.path, hints, run_on_ranks)
    if name.endswith(_MARKET_SUFFIXES) and not _is_delimited(file):
        return MatrixMarket(file.path, hints)
    if graph := read_metis(file, bool(re.search(r"\.(m?graph|metis|chaco)\b", name)), hints, run_on_ranks):
        return graph
    if not name.endswith(_TABLE_SUFFIXES) and hints.field != "complex" and _is_tensor(find_layout(file)):
        return frostt.Frostt(file.path, hints, run_on_ranks)
    return TextTable(file, dialect, hints, run_on_ranks)


def _is_delimited(file: TextFile) -> bool:
    try:
        return find_layout(file).delimiter not in " \t"
    except InputError:
        return False


def _is_tensor(layout: TableLayout) -> bool:
    """Whether each line has three indices or more, and some then a fraction.

    An edge list's fourth column is usually a time, in digits.
    """
    if layout.names or layout.delimiter not in " \t" or layout.width < 4:
        return False
    indices = all(cell.isdigit() for row in layout.rows for cell in row[:-1])
    return indices and any("." in row[-1] for row in layout.rows)
