"""Matrix-free operators, and tensors inside SciPy's solvers."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.linalg import lstsq
from numpy.testing import assert_allclose
from scipy.sparse import linalg

import ust_dist as ud
from tests.cases import definite
from tests.solvers.problems import noise, unsymmetric

MATRIX, TALL, B = definite(40), unsymmetric(40, complex)[:, :25], noise(40)


@pytest.mark.parametrize("precond", ["auto", "chebyshev"])
def test_a_function_of_a_tensor(device, precond):
    shifted = MATRIX + 2 * sp.eye_array(40)
    with ud.distribute(MATRIX, shards=2, device=device, reorder="rcm", format="csr") as A:
        S = ud.matrix_free(lambda x: A @ x + 2 * x, A, diagonal=shifted.diagonal())
        found = ud.solve(S, A.scatter(B), precond=precond, rtol=1e-12)
        assert_allclose((S @ found.x).gather(), B, atol=1e-10)
    assert (found.method, found.precond) == ("cg", "jacobi" if precond == "auto" else precond)
    assert_allclose(shifted @ found.x.gather(), B, atol=1e-10)


def test_functions_of_local_rows_with_an_adjoint():
    forward, adjoint = (lambda x: TALL @ x.local), (lambda y: TALL.conj().T @ y.local)
    S, b = ud.matrix_free(forward, (40, 25), dtype=complex, adjoint=adjoint, device="cpu"), noise((40, 2))
    assert_allclose(S.H @ b, TALL.conj().T @ b)
    assert_allclose(ud.solve(S, b, rtol=1e-12).x, lstsq(TALL.toarray(), b)[0], atol=1e-10)


def test_a_function_may_spoil_its_argument():
    def double(x):
        x *= 2
        return x

    assert_allclose(ud.solve(ud.matrix_free(double, 40), B).x, B / 2)


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda x: None, {}, "not a NoneType"),
        (lambda x: np.ones(3), {}, r"returned the shape \(3,\)"),
        (lambda x: 1j * x, {}, "a complex type"),
        (lambda x: x, {"method": "lsqr"}, "needs the operator's adjoint"),
        (lambda x: x, {"precond": "jacobi"}, "Give that to matrix_free"),
        (lambda x: x, {"precond": "amg"}, "needs the matrix's entries"),
    ],
)
def test_what_an_operator_lacks_is_named(function, options, cause):
    with pytest.raises(ud.Error, match=cause):
        ud.solve(ud.matrix_free(function, 40), B, **options)


def test_scipys_solvers():
    with ud.distribute(MATRIX, shards=3) as A, ud.distribute(TALL, shards=2) as T:
        square, tall = A.aslinearoperator(), T.aslinearoperator()
        for solver in (linalg.cg, linalg.gmres):
            assert_allclose(MATRIX @ solver(square, B, rtol=1e-12)[0], B, atol=1e-10)
        x, unfinished = linalg.cg(square, B, rtol=1e-12, maxiter=2, M=ud.preconditioner(A, "amg").aslinearoperator())
        assert not unfinished and np.allclose(MATRIX @ x, B)
        assert_allclose(linalg.lsqr(tall, B, atol=1e-13, btol=1e-13)[0], lstsq(TALL.toarray(), B)[0], atol=1e-9)
        assert_allclose(linalg.eigsh(square, 3)[0], np.linalg.eigvalsh(MATRIX.toarray())[-3:])
        assert_allclose(sorted(linalg.svds(tall, 3)[1]), np.linalg.svdvals(TALL.toarray())[2::-1])


@pytest.mark.parametrize("distributed", [False, True])
def test_an_operator_takes_alpha_beta_and_out(device, distributed):
    with ud.distribute(MATRIX, shards=2, device=device, reorder="rcm", format="csr") as A:
        S = ud.matrix_free(lambda x: A @ x, A)
        given = (lambda values: S.scatter(values)) if distributed else np.array
        whole = ud.DistArray.gather if distributed else np.asarray
        for alpha, beta, earlier in ((1, 0, np.nan * B), (-2, 0, np.nan * B), (3, 0.5, B**2), (1j, 2 - 1j, B + 1j)):
            out = given(earlier)
            assert S.matmul(given(B), out=out, alpha=alpha, beta=beta) is out
            assert_allclose(whole(out), alpha * (MATRIX @ B) + beta * np.nan_to_num(earlier), atol=1e-12)
        assert_allclose(whole(S.matmul(given(B), alpha=2j)), 2j * (MATRIX @ B), strict=True)
        for beta in (0, 1):
            x = given(B)
            assert_allclose(whole(S.matmul(x, out=x, beta=beta)), MATRIX @ B + beta * B, atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 1},
        {"alpha": "2"},
        {"alpha": 1j, "out": np.zeros(40)},
        {"beta": 1j, "out": np.zeros(40)},
        {"out": np.zeros(40, np.float32)},
        {"out": np.zeros(40, int)},
        {"out": np.zeros((40, 1))},
        {"out": np.broadcast_to(0.0, 40)},
        {"out": [0.0] * 40},
    ],
)
def test_an_operator_refuses_what_a_tensor_refuses(options):
    with ud.distribute(MATRIX, device="cpu") as A:
        for x in (B, A.scatter(B)):
            with pytest.raises(ud.Error) as wanted:
                A.matmul(x, **options)
            with pytest.raises(ud.Error) as found:
                ud.matrix_free(lambda x: A @ x, A).matmul(x, **options)
            assert str(found.value) == str(wanted.value)
