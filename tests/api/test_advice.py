"""Each test reads the advice of an error, follows it, and checks the result."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.special
from numpy.testing import assert_allclose

import ust_dist as ud

MATRIX = sp.csr_array([[2.0, -1], [-1, 2]])
EDGES = pd.DataFrame({"s": list("ab"), "d": list("ba"), "n": [1, 3]})
BLOCK = np.arange(6.0).reshape(2, 3)


def refusal(call, *arguments, **options):
    with pytest.raises(ud.Error) as raised:
        call(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.cumsum(x, axis=1),
        lambda x: np.linalg.norm(x, 1),
        scipy.special.erf,
        np.cbrt,
    ],
)
def test_what_a_distarray_cannot_do_its_copies_can(function):
    x = ud.distribute(MATRIX).scatter(BLOCK)
    message = refusal(function, x)
    methods = re.findall(r"x\.(\w+)\(\)", message)
    assert len(methods) == 2 and "rank" not in message
    for method in methods:
        assert_allclose(function(getattr(x, method)()), function(BLOCK))


def test_functions_are_named_by_their_own_library():
    A = ud.distribute(MATRIX)
    assert "numpy.linalg.svd" in refusal(np.linalg.svd, A.scatter(BLOCK))
    assert "it calls erf" in refusal(A.apply, scipy.special.erf)


def test_a_distarray_on_the_left_of_a_tensor():
    A = ud.distribute(MATRIX)
    assert "A.T @ x" in refusal(lambda: A.scatter(np.ones(2)) @ A)


def test_negative_powers_of_integer_arrays():
    x = ud.distribute(MATRIX).scatter(np.array([3, 39]))
    assert (3**x).gather().tolist() == [27, 3**39]
    for power in (lambda base: base**-1, lambda base: base ** (4 - x)):
        assert "astype(float)" in refusal(power, x)
    assert_allclose((x.astype(float) ** (4 - x)).gather(), [3, 39.0**-35])


@pytest.mark.parametrize(
    ("first", "new"),
    [("float64", 1 + 0.5j), ("float32", np.complex64(1j)), ("int64", 0.25), ("int32", np.int64(2**40))],
)
def test_new_values_of_a_wider_kind_need_a_wider_tensor(first, new):
    old = MATRIX.astype(first)
    message = refusal(ud.distribute(old).update_values, old * new)
    assert "onvert" not in message
    A = ud.distribute(old.astype(re.search(r"of the type (\w+)", message)[1]))
    A.update_values(old * new)
    assert_allclose(A @ np.eye(2), MATRIX.toarray() * new)


def test_counts_are_weighted_after_a_conversion():
    def graph(edges):
        return ud.from_dataframe(edges, row="s", col="d", value="n")

    wanted = re.search(r"Convert the values to (\w+)", refusal(graph(EDGES).apply, np.sqrt))[1]
    A = graph(EDGES.astype({"n": wanted}))
    A.apply(np.sqrt)
    assert_allclose(A @ np.ones(2), np.sqrt(EDGES.n))
    assert "as a frame with the same columns" in refusal(A.update_values, MATRIX)


def test_the_compute_type_that_is_recommended_takes_the_factor():
    t, x = ud.Tensor.from_dense(np.eye(2, dtype=np.int64)), np.ones(2, np.int64)
    wanted = re.search(r'compute_type="(\w+)"', refusal(t.matmul, x, alpha=2**70))[1]
    assert_allclose(t.matmul(x, alpha=2**70, compute_type=wanted), 2.0**70)


def test_a_disttensor_as_a_source_is_saved_first(tmp_path):
    A = ud.distribute(MATRIX)
    A.save(tmp_path / "A.ust")
    for call in (ud.read, ud.distribute, lambda source: ud.partition(source, tmp_path / "B.ust")):
        assert "save or to_scipy" in refusal(call, A)
        call(tmp_path / "A.ust")
    assert_allclose(ud.read(tmp_path / "B.ust").to_dense(), MATRIX.toarray())


def test_ids_in_an_index_are_made_columns():
    indexed = EDGES.set_index(["s", "n"])
    assert "reset_index" not in refusal(ud.from_dataframe, EDGES, row=None, col="d")
    assert "reset_index" in refusal(ud.from_dataframe, indexed, row="s", col="d")
    assert list(ud.from_dataframe(indexed.reset_index(), row="s", col="d").labels(0).compute()) == ["a", "b"]


def test_shared_ids_are_recommended_only_where_they_help():
    assert "shared_ids" not in refusal(ud.pagerank, sp.csr_array(BLOCK))
    assert "shared_ids" not in refusal(
        ud.pagerank, ud.from_dataframe(EDGES, row="s", col="d", batch="n", shared_ids=True)
    )
    assert "shared_ids=True" in refusal(ud.pagerank, ud.from_dataframe(EDGES, row="s", col="n"))


def test_chebyshev_is_recommended_with_the_diagonal_that_it_needs():
    A = ud.distribute(MATRIX)
    assert "diagonal=" in refusal(ud.solve, ud.matrix_free(A.matmul, A), np.ones(2), precond="ilu")
    operator = ud.matrix_free(A.matmul, A, diagonal=MATRIX.diagonal())
    assert "diagonal=" not in refusal(ud.solve, operator, np.ones(2), precond="ilu")
    assert_allclose(ud.solve(operator, np.ones(2), precond="chebyshev").x, 1)


@pytest.mark.parametrize(
    ("name", "for_disttensor", "for_tensor"),
    [
        ("toarray", "to_scipy().toarray()", "to_dense()"),
        ("todense", "to_scipy().toarray()", "to_dense()"),
        ("tocsr", "to_scipy()", "to_scipy()"),
        ("dot", "A @ x", "A @ x"),
        ("transpose", "A.T", "A.T"),
        ("multiply", "A * B", "distribute"),
        ("data", "update_values", "values"),
        ("indices", "to_scipy()", "crd"),
        ("getrow", "select", "to_scipy()"),
        ("setdiag", "diag(", "to_scipy()"),
    ],
)
def test_a_missing_attribute_of_scipy_names_ours(name, for_disttensor, for_tensor):
    for tensor, advice in ((ud.distribute(MATRIX), for_disttensor), (ud.Tensor.from_scipy(MATRIX), for_tensor)):
        assert not hasattr(tensor, name) and not hasattr(type(tensor), name) and name not in dir(tensor)
        with pytest.raises(AttributeError, match=re.escape(advice)):
            getattr(tensor, name)


def test_a_distarray_is_reshaped_by_an_index():
    x = ud.distribute(MATRIX).scatter(np.ones(2))
    with pytest.raises(AttributeError, match=re.escape("x[:, None]")):
        x.reshape(-1, 1)
    assert x[:, None].shape == (2, 1)


def test_a_diagonal_is_set_by_the_sum_that_is_recommended():
    A = ud.distribute(MATRIX)
    with pytest.raises(AttributeError) as raised:
        A.setdiag([5, 7])
    result = eval(re.search(r"Use (.*)\.", str(raised.value))[1], {"A": A, "ust_dist": ud, "values": [5, 7]})
    assert_allclose(result @ np.eye(2), [[5, -1], [-1, 7]])


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("A[0]", "select"),
        ("A[1:3]", "select"),
        ("A[0, 0] = 1", "update_values"),
        ("np.asarray(A)", "to_scipy()"),
        ("t[0]", "to_scipy()"),
        ("t[0, 0] = 1", "to_scipy()"),
        ("np.asarray(t)", "to_dense()"),
        ("t + t", "distribute"),
        ("2 * t", "distribute"),
        ("-t", "distribute"),
        ("1 / t", "distribute"),
        ("t > 2", "distribute"),
        ("A**2", "apply"),
        ("np.ones(2) @ t", "A.T @ x"),
        ("x[1]", "gather()"),
        ("np.asarray(x)", "gather()"),
    ],
)
def test_a_missing_operator_names_what_to_use(statement, advice):
    A = ud.distribute(MATRIX)
    names = {"np": np, "A": A, "t": ud.Tensor.from_scipy(MATRIX), "x": A.scatter(np.ones(2))}
    assert advice in refusal(exec, statement, names)


def test_local_takes_arithmetic_in_place():
    x = ud.distribute("gallery:poisson2d:2").scatter(np.arange(4.0))
    x.local += 1
    assert x.gather().tolist() == [1, 2, 3, 4]


def test_a_command_explains_a_converged_residual_above_the_tolerance(cli):
    solve = "solve", "gallery:poisson2d:9", "-o", "x.npy", "--overwrite"
    assert "above rtol" in cli(*solve, "--rtol", "1e-19").stdout
    assert "above rtol" not in cli(*solve).stdout
