"""The manual's examples run, and print what it shows. docs/contributing.md says how a page marks them."""

import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.manual.pages import OUTPUT, PAGES, agrees, blocks

SEPARATOR = "\f"
# The real matrices that a page asks its reader to download.
DOWNLOADS = {"tutorial.md": ["sherman3.mtx"]}


def is_run(block):
    return block.language in ("python", "sh") and not block.title


def run_session(python, folder, page_blocks):
    """Runs a page's Python blocks as one program, and returns what each has printed."""
    session = [block for block in page_blocks if is_run(block) and block.language == "python"]
    (folder / "session.py").write_text(f"print(end={SEPARATOR!r}, flush=True)\n".join(each.text for each in session))
    result = python("session.py")
    assert "Warning" not in result.stderr
    return dict(zip(session, result.stdout.split(SEPARATOR), strict=True))


def run_command(cli, folder, line):
    """Runs one line of a shell block, and returns its standard output, or both streams if it says 2>&1."""
    expected = re.search(r"# .*status (\d+)", line)
    status = int(expected[1]) if expected else 0
    words = line.partition(" #")[0].split()
    if words[0] == "ust-dist" and not re.search(r"doctor|--workers|script|[\"'|>$]", line):
        return cli(*words[1:], status=status).stdout
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    result = subprocess.run(
        line, shell=True, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert result.returncode == status and "Warning" not in result.stderr, f"{line}\n{result.stdout}{result.stderr}"
    return result.stdout


def run_page(python, cli, folder, page_blocks):
    """What each block that is run has printed, as if the reader had worked in /home/user."""
    printed = {}
    for block in page_blocks:
        if block.title and block.title != OUTPUT:
            (folder / block.title).write_text(block.text)
        elif block.language == "sh":
            printed[block] = "".join(run_command(cli, folder, line) for line in block.text.splitlines())
        elif is_run(block) and block not in printed:
            printed |= run_session(python, folder, page_blocks)
    return {block: text.replace(str(folder), "/home/user") for block, text in printed.items()}


def rewrite(page, outputs):
    text = page.read_text()
    for block, printed in reversed(outputs):
        start, end = block.span
        text = text[:start] + "".join(f"{line.rstrip()}\n" for line in printed.splitlines()) + text[end:]
    page.write_text(text)


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(is_run, blocks(page)))], ids=lambda page: str(page.relative_to(ROOT))
)
def test_examples(python, cli, tmp_path, request, page):
    page_blocks = blocks(page)
    for name in DOWNLOADS.get(page.name, ()):
        shutil.copy(request.getfixturevalue("data") / "matrices" / name, tmp_path)
    printed = run_page(python, cli, tmp_path, page_blocks)
    outputs = [(block, printed[example]) for example, block in pairwise(page_blocks) if block.title == OUTPUT]
    stale = [(block, text) for block, text in outputs if not agrees(block.text, text)]
    if request.config.getoption("rewrite_output"):
        rewrite(page, stale)
    else:
        assert [block.text for block, _ in stale] == [text for _, text in stale]


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("cg: 21 iterations in 2.5 s, residual 8e-09, x = 0.25", True),
        ("cg: 31 iterations in 0.1 s, residual 3e-09, x = 0.25", False),
        ("cg: 20 iterations in 0.1 s, residual 3e-06, x = 0.25", False),
        ("cg: 20 iterations in 0.1 s, residual 3e-09, x = 0.26", False),
        ("gmres: 20 iterations in 0.1 s, residual 3e-09, x = 0.25", False),
        ("", False),
    ],
)
def test_only_what_depends_on_the_machine_may_differ(printed, same):
    assert agrees("cg: 20 iterations in 0.1 s, residual 3e-09, x = 0.25", printed) == same
