"""A labelled matrix is cut by its graph, goes through operations on tensors, and is then solved or decomposed.

Run on MPI ranks with a seed, a task and a folder, this goes on from the checkpoint there and saves the answer.
"""

import logging
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse as sp
from numpy.testing import assert_allclose

import ust_dist as ud
from tests.cases import pick
from tests.emulator import EmulatedGpu
from tests.solvers.problems import PRECONDITIONERS, laplacian, staggered

TASKS = [*PRECONDITIONERS, "schur", "auto", "eigsh", "svd"]
"""The name of a preconditioner stands for a solve with it."""
FORMATS = [
    "csr {symmetric: pattern}",
    "bsr(2,2) {symmetric: pattern}",
    "csr {values: narrow}",
    "sell(4,8) {values: narrow}",
    "auto",
]
VALUES = 2


@dataclass(frozen=True)
class Pipeline:
    seed: int
    task: str
    device: str
    format: str
    shards: int
    id_columns: int
    operations: tuple[str, ...]
    source: str
    """What the task is given: the `result` of the operations, its `saved` store, or that store `cut again`."""
    method: str
    precond: str

    @classmethod
    def random(cls, seed, task, device="cpu"):
        rng = np.random.default_rng([seed, TASKS.index(task)])
        operations = list(rng.permutation(["sum", "product", "select", "scale"])[:3])
        methods = ["auto", "minres", "gmres"] + ["cg", "pipelined_cg"] * (task != "schur")
        if task != "eigsh" and rng.random() < 0.4:
            operations.append("scale rows")
            methods = ["auto", "gmres", "fgmres", "bicgstab"]
        return cls(
            seed,
            task,
            device,
            format=pick(rng, FORMATS),
            shards=pick(rng, [2, 3, 5]),
            id_columns=pick(rng, [1, 2]),
            operations=tuple(map(str, operations)),
            source=pick(rng, ["result", "saved", "cut again"]),
            method=pick(rng, methods),
            precond=pick(rng, ["auto", *PRECONDITIONERS]) if task == "eigsh" else task,
        )

    @property
    def is_large(self):
        """Multigrid has a coarse level only for a matrix of over 400 rows."""
        return self.precond == "amg" or self.seed >= len(TASKS)

    def first_matrix(self):
        """A matrix whose rows are shuffled, and the rows that can be left out without making it singular."""
        if self.task == "schur":
            matrix, is_pressure = staggered(15 if self.is_large else 6)
            return matrix, np.flatnonzero(is_pressure)[::5]
        matrix = laplacian(24, 20) if self.is_large else laplacian(12, 10)
        matrix = sp.csr_array(matrix + sp.eye_array(matrix.shape[0]) / 2)
        order = np.random.default_rng(self.seed).permutation(matrix.shape[0])
        return matrix[order][:, order], order[:9]

    def labels(self, numbers):
        """They sort as the numbers do."""
        if self.id_columns == 1:
            return pd.Index([f"v{number:03}" for number in numbers])
        return pd.MultiIndex.from_tuples([(f"site {number // 50:02}", number % 50) for number in map(int, numbers)])

    def weights(self, numbers):
        """Under `narrow` they have so few bits that float32 holds every result."""
        return 1 + (numbers % 2) / 2 if "narrow" in self.format else 1 + np.cos(numbers) / 3

    def expected(self):
        """SciPy's result of the operations, and the first numbers of its rows."""
        matrix, spare = self.first_matrix()
        numbers = np.arange(matrix.shape[0])
        for operation in self.operations:
            weights = sp.diags_array(self.weights(numbers))
            if operation == "sum":
                matrix = matrix + matrix.T / 2
            elif operation == "product":
                matrix = weights @ matrix @ weights if self.task == "schur" else matrix.T @ matrix
            elif operation == "select":
                kept = np.flatnonzero(~np.isin(numbers, spare))
                matrix, numbers = sp.csr_array(matrix)[kept][:, kept], numbers[kept]
            else:
                matrix = weights @ matrix @ weights if operation == "scale" else weights @ matrix
        return matrix.toarray(), numbers

    def operate(self, A):
        numbers = np.arange(A.shape[0])
        for operation in self.operations:
            weights = self.weights(numbers)
            if operation == "sum":
                A = A + A.T / 2
            elif operation == "product" and self.task == "schur":
                diagonal = ud.diag(A.scatter(weights))
                A = diagonal @ A @ diagonal
            elif operation == "product":
                A = A.T @ A
            elif operation == "select":
                numbers = np.setdiff1d(numbers, self.first_matrix()[1])
                A = A.select(rows=list(self.labels(numbers)), cols=list(self.labels(numbers)))
            else:
                A = A.scale(rows=weights, cols=weights if operation == "scale" else None)
        return A

    def load(self, store, engine):
        device = "cpu" if self.device == "cpu" else EmulatedGpu(self.device)
        return ud.distribute(store, engine=engine, device=device, deterministic=True)

    def write_stores(self, folder, engine=None):
        entries = self.first_matrix()[0].tocoo()
        rows = self.labels(entries.row).to_frame(index=False).add_prefix("from ")
        columns = self.labels(entries.col).to_frame(index=False).add_prefix("to ")
        names = {"row": list(rows), "col": list(columns)} if self.id_columns > 1 else {"row": "from 0", "col": "to 0"}
        frame = rows.join(columns).assign(w=entries.data)
        options = {"value": "w", "shared_ids": True, "engine": engine, "device": "cpu"}
        ud.from_dataframe(frame, **names, **options, store=folder / "frame.ust").close()

        cut = {"shards": self.shards, "reorder": "graph", "format": self.format, "engine": engine}
        ud.partition(folder / "frame.ust", folder / "first.ust", **cut)
        if self.source != "result":
            with self.load(folder / "first.ust", engine) as A:
                self.operate(A).save(folder / "saved.ust")
        if self.source == "cut again":
            ud.partition(folder / "saved.ust", folder / "saved.ust", **cut, overwrite=True)

    @contextmanager
    def tensor(self, folder, engine):
        with self.load(folder / ("first.ust" if self.source == "result" else "saved.ust"), engine) as A:
            yield self.operate(A) if self.source == "result" else A

    def run(self, folder, engine=None, *, by_label=False, **options):
        """The answer as a list of arrays, or None if `maxiter` came first. Ranks cannot work `by_label`."""
        numbers = self.expected()[1]
        labels = self.labels(numbers)

        def in_order(vectors):
            if not by_label:
                return vectors.gather()
            return vectors.compute(scheduler=engine or "sync").loc[labels].to_numpy()

        with self.tensor(folder, engine) as A:
            try:
                if self.task == "svd":
                    U, values, Vh = ud.svd(A, VALUES, distributed=True, **options)
                    return [values, U.gather(), Vh.T.gather()]
                if self.task == "eigsh":
                    options |= {"which": "SA", "precond": self.precond, "distributed": not by_label}
                    values, vectors = ud.eigsh(A, VALUES, A.scatter(self.weights(numbers)), **options)
                    return [values, in_order(vectors)]
                b = pd.Series(np.sin(numbers), labels).iloc[::-1] if by_label else np.sin(numbers)
                x = ud.solve(A, b, method=self.method, precond=self.precond, rtol=1e-10, **options).x
                return [x.loc[labels].to_numpy() if by_label else x]
            except ud.NotConverged:
                if "maxiter" not in options:
                    raise
                return None

    def check(self, answer):
        matrix, numbers = self.expected()
        if self.task == "svd":
            values, U, V = answer
            assert_allclose(values, scipy.linalg.svdvals(matrix)[:VALUES], rtol=1e-9)
            assert_allclose(matrix @ V, U * values, atol=1e-7 * values[0])
            assert_allclose(V.T @ V, np.eye(VALUES), atol=1e-9)
        elif self.task == "eigsh":
            values, vectors = answer
            mass = np.diag(self.weights(numbers))
            assert_allclose(values, scipy.linalg.eigvalsh(matrix, mass)[:VALUES], rtol=1e-9)
            assert_allclose(matrix @ vectors, mass @ vectors * values, atol=1e-6)
            assert_allclose(vectors.T @ mass @ vectors, np.eye(VALUES), atol=1e-9)
        else:
            assert_allclose(answer[0], np.linalg.solve(matrix, np.sin(numbers)), atol=1e-6)


def main(seed, task, folder):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    logging.basicConfig(level="INFO")
    answer = Pipeline.random(int(seed), task).run(Path(folder), comm, checkpoint=Path(folder, "checkpoints"))
    if comm.rank == comm.size - 1:
        np.savez(Path(folder, "answer.npz"), *answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
