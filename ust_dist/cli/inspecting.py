"""The commands that read a matrix in one process: info, verify and export."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ust_dist.batch.keys import Check, KeyRole
from ust_dist.cli import options, session
from ust_dist.cli.advice import with_flags
from ust_dist.cli.display import print_table, show_progress
from ust_dist.cli.reading import add_file_flags
from ust_dist.readers import export as exporting
from ust_dist.readers.hints import Hints
from ust_dist.readers.source import Source
from ust_dist.shards.cuts import imbalance
from ust_dist.shards.manifest import VERSION, BlockRecord, Manifest
from ust_dist.shards.outputs import Output, files_among
from ust_dist.shards.shard import Cut, block_name
from ust_dist.shards.sources import open_source
from ust_dist.shards.store import Store
from ust_dist.shards.summing import combine_duplicates
from ust_dist.tensor.parser import parse, short_name
from ust_dist.tensor.wording import counted, dimensions, in_bytes


@add_file_flags
def info(
    matrix: options.MatrixArgument,
    as_json: options.JsonOption = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw the pattern, and a store's cut, load and halos.")
    ] = None,
    overwrite: options.OverwriteOption = False,
    **hints: Any,
) -> None:
    """Describe a tensor, and each shard of a store: its load, halo and formats."""
    picture = None if plot is None else Output(plot, overwrite, files_among(matrix))
    if picture:
        options.check_plot(picture.path)
        picture.check()
    with show_progress():
        source = open_source(matrix, Hints.of(**hints))
        facts: dict[str, Any] = {"shape": source.shape, "dtype": source.dtype.name}
        if isinstance(source, Store):
            source.check_files()
            facts |= _store_facts(source.manifest)
        else:
            if source.remark:
                facts["remark"] = with_flags(source.remark)
            source = combine_duplicates(source, Path(tempfile.gettempdir()))
            facts["nnz"] = source.count_entries()
        if picture:
            _plot(matrix, source, picture)
            facts["plot"] = str(plot)
    if as_json:
        print(json.dumps(facts))
        return
    print(f"{matrix}: {dimensions(source.shape)}, {source.dtype}, {facts['nnz']:,} entries")
    if "labels" in facts:
        print(f"Labelled by {', '.join(map(repr, facts['labels']))}")
    if isinstance(source, Store):
        by = facts["by"] + (f" ({dimensions(facts['grid'])})" if "grid" in facts else "")
        print(
            f"{counted(len(facts['shards']), 'shard')}, cut by {by} for {facts['target']}, {in_bytes(facts['bytes'])}; "
            f"the largest is {facts['imbalance']:.2f} times the mean\n"
        )
        _print_shards(source.manifest.cut, facts["shards"])
    if plot is not None:
        print(f"The plot is in {plot}.")


def _plot(name: str, source: Source, picture: Output) -> None:
    from ust_dist.cli.plotting import count_pattern, draw

    manifest = source.manifest if isinstance(source, Store) else None
    figure = draw(Path(name).name or name, count_pattern(source), manifest)
    with picture.writing() as draft:
        figure.savefig(draft, format="png")


def _owned_axes(cut: Cut) -> dict[str, int]:
    """What a shard owns a stretch of, and along which axis of the cut."""
    return {1: {"indices": 1}, 2: {"rows": 0, "columns": 1}}.get(len(cut.shape), {"batches": 0})


def _read_bytes(block: BlockRecord) -> int:
    """The bytes of a block that a plain product reads."""
    return sum(array.nbytes for name, array in block.arrays.items() if name != "present")


def _store_facts(manifest: Manifest) -> dict[str, Any]:
    cut = manifest.cut
    across = cut.across if cut.by == "grid" else None
    shards: list[dict[str, Any]] = []
    for number, record in enumerate(manifest.shards):
        blocks = [
            {
                "block": block_name(block.ghost),
                "format": short_name(parse(block.format)),
                "nnz": block.nnz,
                "bytes": sum(array.nbytes for array in block.arrays.values()),
                "bytes_per_entry": _read_bytes(block) / max(1, block.nnz),
                "reason": block.reason,
            }
            for block in record.blocks
        ]
        owned = {name: cut.bounds[axis][number : number + 2] for name, axis in _owned_axes(cut).items()}
        place = {"place": divmod(number, across)} if across else {}
        halo = sum(ghosts.length for ghosts in record.ghosts)
        shards.append(
            {
                **owned,
                **place,
                "nnz": record.nnz,
                "halo": halo,
                "reordering": record.reordering or "none",
                "blocks": blocks,
            }
        )
    return {
        "nnz": manifest.nnz,
        "version": VERSION,
        "by": cut.by,
        **({"grid": (cut.shards // across, across)} if across else {}),
        "target": manifest.target,
        **({"labels": [record.name for record in manifest.labels]} if manifest.labels else {}),
        "bytes": sum(block["bytes"] for shard in shards for block in shard["blocks"]),
        "imbalance": imbalance([record.nnz for record in manifest.shards]),
        "shards": shards,
    }


def _print_shards(cut: Cut, shards: list[dict[str, Any]]) -> None:
    """Prints a line for each block of each shard.

    A shard owns stretches of the operand and the result. Only in a grid do its entries lie elsewhere too.
    """
    owned = list(_owned_axes(cut))
    if len(cut.shape) == 2 and cut.bounds[0] == cut.bounds[1]:  # the two would repeat each other
        owned = ["columns" if cut.by == "columns" else "rows"]
    ordered = any(shard["reordering"] != "none" for shard in shards)
    heads = ["shard"]
    if cut.by == "grid":
        heads.append("in grid")
    heads += [f"owns {name}" for name in owned]
    heads.append("halo")
    if ordered:
        heads.append("order")
    lines = [[*heads, "block", "entries", "bytes/entry", "format", "why"]]
    for number, shard in enumerate(shards):
        place = ["({}, {})".format(*shard["place"])] if "place" in shard else []
        head = [str(number), *place, *("{}:{}".format(*shard[name]) for name in owned), f"{shard['halo']:,}"]
        if ordered:
            head.append(shard["reordering"])
        for block in shard["blocks"]:
            size = f"{block['bytes_per_entry']:.1f}"
            lines.append([*head, block["block"], f"{block['nnz']:,}", size, block["format"], block["reason"]])
            head = [""] * len(heads)
        if not shard["blocks"]:
            lines.append([*head, "", "0", "", "", ""])
    print_table(lines, ">" * len(heads) + "<>><<")


def verify(store: options.StoreArgument) -> None:
    """Check every checksum and index of a store."""

    def work() -> None:
        opened = Store(store)
        opened.verify()
        print(f"{store} is sound: {opened.manifest.nnz:,} entries in {counted(opened.manifest.cut.shards, 'shard')}")

    session.run_in_one_process(work)


@add_file_flags
def export(
    store: Annotated[
        str, Argument(metavar="STORE", help="A store, a matrix file, or gallery:NAME:SIZE."), KeyRole.READS
    ],
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            parser=Path,
            help=".mtx or .tns (also with .gz, .bz2, .xz, .zst), .npz, .parquet or .bsp.h5.",
        ),
        KeyRole.WRITES,
        Check(exporting.check_export_name),
    ],
    overwrite: options.OverwriteOption = False,
    **hints: Any,
) -> None:
    """Write a store as one matrix or tensor file."""

    def work() -> None:
        exporting.check_export_name(file)
        output = Output(file, overwrite, files_among(store))
        output.check()
        source = open_source(store, Hints.of(**hints))
        if not isinstance(source, Store) or exporting.needs_order(file):
            source = combine_duplicates(source, file.parent)
        nnz = source.manifest.nnz if isinstance(source, Store) else source.count_entries()
        with output.writing() as draft:
            exporting.export(source, nnz, draft)
        print(f"{file}: {dimensions(source.shape)}, {nnz:,} entries")

    session.run_in_one_process(work)
