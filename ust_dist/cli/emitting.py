"""The emit command: prints the source of a product's kernel."""

import re
import sys
from enum import StrEnum
from typing import Annotated

from typer import Option

from ust_dist.cli import options
from ust_dist.cli.sample_product import ProductListing, sample
from ust_dist.emit.indices import product_of
from ust_dist.emit.semirings import NAMES as SEMIRINGS
from ust_dist.errors import InputError
from ust_dist.linalg.formula import ProductOptions, formulate
from ust_dist.program import Program
from ust_dist.shards.choice import pack_whole
from ust_dist.shards.sources import open_source
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.packing import pack
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import VALUE_TYPES, DType
from ust_dist.tensor.wording import dimensions


class DialectName(StrEnum):
    """The choices of --target, the language of the kernel."""

    c = "c"
    cuda = "cuda"
    hip = "hip"


def emit(
    format: Annotated[str, Option(help="A name such as csr or 'bsr(3,3)', a format string, or with --matrix, auto.")],
    target: Annotated[DialectName, Option(help="The language.")] = DialectName.c,
    listing: Annotated[bool, Option("--list", help="List the schedules of this product instead.")] = False,
    schedule: Annotated[str | None, Option(help="A name from --list. Left out: the default for the tensor.")] = None,
    kernel: Annotated[int | None, Option(min=1, help="Which kernel, where the product runs several.")] = None,
    dtype: Annotated[str | None, Option(help="The values' type. Left out: float64, or that of --matrix.")] = None,
    operand_dtype: Annotated[str | None, Option(help="The dense operand's type. Left out: the values'.")] = None,
    compute_type: Annotated[str | None, Option(help="The type of the sums. Left out: the result's.")] = None,
    semiring: Annotated[str, Option(help=f"{', '.join(SEMIRINGS)}.")] = "plus_times",
    transpose: Annotated[bool, Option("--transpose", help="Multiply by the transpose of A.")] = False,
    conjugate: Annotated[bool, Option("--conjugate", help="Conjugate the values, if they are complex.")] = False,
    columns: Annotated[int, Option(min=1, max=2**31 - 1, help="The columns of the dense operand.")] = 1,
    batched: Annotated[bool, Option("--batched", help="Each batch has a dense operand of its own.")] = False,
    rank: Annotated[int | None, Option(min=1, help="The dimensions, for names such as coo. Left out: 2.")] = None,
    shape: Annotated[str | None, Option(help="The sample's shape, such as 100x70.")] = None,
    matrix: Annotated[str | None, Option(help="A store, gallery:NAME:SIZE, or a file that needs no flags.")] = None,
    deterministic: options.DeterministicOption = False,
    checked: options.CheckedOption = False,
) -> None:
    """Print the source of a product's kernel, exactly as it is compiled.

    Index types, edge guards and the default schedule depend on the tensor. That is a small sample made of whole
    blocks, unless --shape or --matrix says otherwise.
    """
    if matrix is not None and (shape or rank):
        raise InputError("--matrix has a shape of its own. Leave out --shape and --rank.")
    if matrix is not None:
        storage = _read(matrix, format, _value_type(dtype) if dtype else None, target)
    else:
        storage = _make_sample(format, _value_type(dtype or "float64"), rank, shape)
    if batched and len(storage.shape) < 3:
        raise InputError(f"--batched needs a format of 3 or more dimensions, but {format} has {len(storage.shape)}.")
    types = storage.dtype, _value_type(operand_dtype) if operand_dtype else storage.dtype, None
    expression = product_of(transposed=transpose and len(storage.shape) > 1, batched=batched)
    asked = ProductOptions(semiring, compute_type)
    operation = formulate(types, (), asked, columns, expression=expression, conjugate=conjugate).operation
    product = ProductListing(storage, operation, columns, str(target), deterministic=deterministic, checked=checked)
    named = product.schedules()
    if listing and not named:
        raise InputError(f"No {target} schedule computes this in {format}: a copy stored by rows does. Omit --list.")
    if listing:
        print(*named, sep="\n")
        return
    if schedule is not None and schedule not in named:
        cure = f"Choose one of {', '.join(named)}." if named else "Leave out --schedule."
        raise InputError(f"{schedule!r} is not a {target} schedule of this product in {format}. {cure}")
    programs = product.programs(None if schedule is None else named[schedule])
    number = _choose_kernel(programs, kernel)
    print(programs[number - 1].source, end="")
    note = f"This is for {matrix or 'a sample'}: {dimensions(storage.shape)}, {storage.nnz:,} entries."
    if len(programs) > 1:
        note += f" It is kernel {number}; --kernel chooses from {_list_kernels(programs)}."
    print(note, file=sys.stderr)


def _value_type(name: str) -> DType:
    if name not in VALUE_TYPES:
        raise InputError(f"The type {name!r} is not one of {', '.join(VALUE_TYPES)}.")
    return VALUE_TYPES[name]


def _make_sample(format: str, dtype: DType, rank: int | None, shape: str | None) -> Storage:
    if format == "auto":
        raise InputError("The format auto depends on the matrix. Name one with --matrix, or name a format.")
    if shape is not None and not re.fullmatch(r"[1-9][0-9]{0,17}([x,][1-9][0-9]{0,17})*", shape):
        raise InputError(f"The shape {shape!r} is not positive whole numbers joined by x, such as 100x70.")
    extents = tuple(map(int, re.split("[x,]", shape))) if shape else None
    if extents and rank not in (None, len(extents)):
        raise InputError(f"--rank is {rank}, but the shape {shape} has {len(extents)} dimensions. Give only one.")
    structure = parse(format, len(extents) if extents else rank)
    if not structure.ndim:
        raise InputError(f"The format {format} has no dimensions, so it has no product. Give one of at least 1.")
    return sample(structure, dtype, extents)


def _read(matrix: str, format: str, dtype: DType | None, target: str) -> Storage:
    source = open_source(matrix)
    structure = None if format == "auto" else parse(format, len(source.shape))
    if dtype is not None and source.dtype.kind == "c" and dtype.kind != "c":
        raise InputError(f"{matrix} is complex, which {dtype} cannot hold. Leave out --dtype.")
    entries = source.read()
    if not len(entries):
        raise InputError(f"{matrix} has no entries, so its product needs no kernel. Leave out --matrix.")
    if dtype is not None:
        entries = Entries(entries.coords, entries.values.astype(dtype), entries.shape, is_canonical=True)
    return pack(entries, structure) if structure else pack_whole(entries, "cpu" if target == "c" else target)[0]


def _choose_kernel(programs: list[Program], kernel: int | None) -> int:
    """The number of the kernel to print, by default the first that does more than scale y.

    Each kernel is compiled by itself, so only one can be printed as a file.
    """
    if kernel is None:
        return 2 if programs[0].name == "scale" else 1
    if kernel > len(programs):
        raise InputError(f"There is no kernel {kernel}. Choose from {_list_kernels(programs)}.")
    return kernel


def _list_kernels(programs: list[Program]) -> str:
    return ", ".join(f"{number} ({program.name})" for number, program in enumerate(programs, 1))
