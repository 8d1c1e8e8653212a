"""The forecast of a dry run for each kind of input, and the memory that a job asks for."""

import re

import numpy as np
import pytest
import scipy.io

import ust_dist as ud
from ust_dist.batch import sizes

SOLVE = '[steps.solve]\nmatrix = "{}"\noutput = "x.npy"\n'


def dry_run(cli, folder, job, profile=""):
    (folder / "job.toml").write_text(job)
    (folder / "profile.toml").write_text(profile)
    return cli("submit", "job.toml", "--dry-run", "--profile", "profile.toml").stdout


def asked_mebibytes(printed):
    return [int(amount) for amount in re.findall(r"^#SBATCH --mem=(\d+)M$", printed, re.MULTILINE)]


@pytest.mark.parametrize("name", ["A.mtx.gz", "A.npz", "A.parquet", "A.tns", "A.bsp.h5", "A.mat", "A.csv"])
def test_every_kind_of_file_has_a_forecast(cli, tmp_path, name):
    matrix = ud.read("gallery:poisson2d:20").to_scipy().tocoo()
    if name == "A.mat":
        scipy.io.savemat(tmp_path / name, {"A": matrix})
    elif name == "A.csv":
        table = np.column_stack([matrix.row, matrix.col, matrix.data])
        np.savetxt(tmp_path / name, table, "%d", ",", header="row,col,value", comments="")
    else:
        cli("export", "gallery:poisson2d:20", name)
    np.save(tmp_path / "b.npy", np.ones(3))
    printed = dry_run(cli, tmp_path, SOLVE.format(name) + 'rhs = "b.npy"')
    forecast = printed[: printed.index("#SBATCH")]
    assert f" {matrix.nnz:,} " in forecast and "the matrix is 400 x 400" in forecast and asked_mebibytes(printed)


def test_a_file_is_read_with_its_steps_keys(cli, tmp_path):
    (tmp_path / "edges.csv").write_text("a,b,c,d\n0,1,2,3\n1,0,4,5\n")
    job = '[steps.partition]\ninput = "edges.csv"\nstore = "A.ust"\n{}\n' + SOLVE.format("A.ust")
    assert "The step 'partition' will fail" in dry_run(cli, tmp_path, job.format(""))
    assert dry_run(cli, tmp_path, job.format('columns = "1,2,3"')).count("A node needs about") == 2


def test_a_large_file_is_not_read(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "READ_LIMIT", 100)
    (tmp_path / "edges.csv").write_text("no reader would take this\n" * 1200)
    printed = dry_run(cli, tmp_path, SOLVE.format("edges.csv"))
    assert "a rough guess" in printed and " 2,600 " in printed and not asked_mebibytes(printed)


def test_spectral_elements_have_a_forecast(cli, tmp_path):
    job = 'workers = 2\n[steps.helmholtz]\nbox = "100x100x20"\norder = 9\noutput = "u.vtu"'
    printed = dry_run(cli, tmp_path, job, 'memory_per_node = "32GB"')
    assert "200,000 elements" in printed and "will not fit: a node needs about 40.3 GB" in printed


def test_the_forecast_of_spectral_elements_has_multigrid(cli, tmp_path):
    job = '[steps.helmholtz]\nbox = "100x100x10"\norder = 9\noutput = "u.vtu"\nprecond = "{}"'
    printed = {
        precond: dry_run(cli, tmp_path, job.format(precond), 'memory_per_node = "24GB"')
        for precond in ("jacobi", "auto", "amg")
    }
    assert "not fit" not in printed["jacobi"]
    assert "12.1 GB more" in printed["auto"] and "Multigrid will not fit" in printed["auto"]
    assert "will not fit: a node needs about 32.3 GB" in printed["amg"]


def test_a_job_asks_for_the_most_that_its_sweep_needs(cli, tmp_path):
    job = SOLVE.format("gallery:poisson3d:{n}").replace("x.npy", "x{n}.npy") + "[sweep]\nn = "
    small, large, both = (asked_mebibytes(dry_run(cli, tmp_path, job + n)) for n in ("[9]", "[200]", "[9, 200]"))
    assert small[0] < 1024 and large == both
    assert large[0] << 20 > 200**3 * (7 * 12 + 16 * 8)  # the matrix and CG's vectors


def test_a_product_with_the_transpose_asks_for_more(cli, tmp_path):
    np.save(tmp_path / "b.npy", np.ones(2**16))
    job = '[steps.matmul]\nmatrix = "A.ust"\noperand = "b.npy"\noutput = "y.npy"\ntranspose = '
    ud.partition("gallery:poisson2d:256", tmp_path / "A.ust")
    plain, transposed = (asked_mebibytes(dry_run(cli, tmp_path, job + flag))[0] for flag in ("false", "true"))
    assert transposed > plain + 30


@pytest.mark.parametrize(
    ("keys", "profile", "asked"),
    [
        ('resources = { memory_per_node = "3GB" }', "", [3072]),
        ("", 'memory_per_node = "300MB"', [0]),
        ('precond = "lu"', "", []),
        ("", 'sbatch_options = ["--mem-per-cpu=1G"]', []),
        ("", "ask_for_memory = false", []),
    ],
    ids=["the user's", "all of a small node", "unknown factors", "the profile's", "a site that forbids it"],
)
def test_when_the_forecast_is_not_what_is_asked_for(cli, tmp_path, keys, profile, asked):
    assert asked_mebibytes(dry_run(cli, tmp_path, SOLVE.format("gallery:poisson2d:9") + keys, profile)) == asked
