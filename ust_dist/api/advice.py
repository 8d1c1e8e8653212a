"""What to use in place of the attributes that SciPy's and NumPy's arrays have, and ours lack."""

from typing import Any, NoReturn, TypeVar

Class = TypeVar("Class", bound=type)

_INSTEAD = {
    "DistTensor": {
        "toarray todense": "to_scipy().toarray()",
        "tocsr tocsc tocoo": "to_scipy()",
        "dot": "A @ x",
        "transpose": "A.T",
        "multiply": "A * B, or scale for factors of the rows or columns",
        "data": "to_scipy().data to read the values, and apply or update_values to change them",
        "indices indptr nonzero": "to_scipy()",
        "getrow getcol": "select(rows=[i]) or select(cols=[j])",
        "setdiag": "A + ust_dist.diag(A.scatter(values) - A.diagonal())",
        "eliminate_zeros": "A * (A != 0)",
    },
    "Tensor": {
        "toarray todense": "to_dense()",
        "tocsr tocsc tocoo": "to_scipy(), or convert for another format",
        "dot": "A @ x",
        "transpose": "A.T",
        "data": "values",
        "indices indptr": "crd(level) and pos(level), or to_scipy()",
        "multiply getrow getcol setdiag diagonal sum astype nonzero": "to_scipy(), or ust_dist.distribute",
    },
    "DistArray": {
        "toarray todense tolist data": "gather()",
        "compute": "gather(), or to_dask_dataframe().compute() for a frame with the labels",
        "transpose": "X.T",
        "reshape ravel flatten": "x[:, None] to make a column, X[:, 0] to make a vector, or gather()",
    },
}


class _Absent:
    """An attribute that is missing, for hasattr too. Unlike a class's __getattr__, it slows no other attribute."""

    def __init__(self, message: str) -> None:
        self.__doc__ = message  # help() lists the name, and would otherwise show it as if it worked

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(self.__doc__)


def with_advice(cls: Class) -> Class:
    """Makes the AttributeError for each name in the class's table say what to use. `dir` of an object omits them."""
    absent = {name: instead for names, instead in _INSTEAD[cls.__name__].items() for name in names.split()}
    for name, instead in absent.items():
        setattr(cls, name, _Absent(f"A {cls.__name__} has no attribute {name!r}. Use {instead}."))

    def __dir__(self: Any) -> list[str]:
        return [name for name in object.__dir__(self) if name not in absent]

    cls.__dir__ = __dir__  # type: ignore[method-assign, assignment]
    return cls
