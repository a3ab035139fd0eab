"""Rules for products of matrices, and for distances between their rows."""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpu.fitting.operators.table import (
    SUMMED,
    Axis,
    Use,
    axis_of,
    broadcast,
    rank_of,
    rule,
)

_PRODUCTS = {
    "mm": ({"self": "ik", "mat2": "kj"}, "ij"),
    "bmm": ({"self": "bik", "mat2": "bkj"}, "bij"),
    "mv": ({"self": "ik", "vec": "k"}, "i"),
    "addmm": ({"mat1": "ik", "mat2": "kj"}, "ij"),
    "_addmm_activation": ({"mat1": "ik", "mat2": "kj"}, "ij"),
    "baddbmm": ({"batch1": "bik", "batch2": "bkj"}, "bij"),
    "addmv": ({"mat": "ik", "vec": "k"}, "i"),
}


@rule(" ".join(_PRODUCTS))
def _product(use: Use) -> Iterator[Axis]:
    factors, result = _PRODUCTS[use.name]
    for letter in result + "k" * ("self" in factors):  # an addend would be added to each term
        dims: dict[str, int | None] = {
            name: letters.index(letter) for name, letters in factors.items() if letter in letters
        }
        dim = result.index(letter) if letter in result else SUMMED
        if "self" not in factors:
            dims["self"] = broadcast(use.given["self"].shape, use.results[0].shape, dim)
        yield axis_of(use, dim, **dims)


@rule("_cdist_forward _euclidean_dist")
def _distances(use: Use) -> Iterator[Axis]:
    whole = use.results[0].shape
    for dim in range(len(whole) - 2):
        yield Axis(tuple(broadcast(t.shape, whole, dim) for _, t in use.operands), (dim,))
    yield axis_of(use, len(whole) - 2, x1=rank_of(use, "x1") - 2)


@rule(
    """linalg_solve_triangular linalg_cholesky_ex linalg_inv_ex cholesky_solve cholesky_inverse
    linalg_matrix_exp"""
)
def _matrix_by_matrix(use: Use) -> Iterator[Axis]:
    whole = use.results[0].shape
    for dim in range(len(whole) - 2):
        ins = tuple(broadcast(tensor.shape, whole, dim) for _, tensor in use.operands)
        yield Axis(ins, (dim,) * len(use.results))
