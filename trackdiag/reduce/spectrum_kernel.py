"""Householder's reduction of a Gram matrix to tridiagonal form (Golub and Van Loan, Matrix Computations, 8.3.1)."""

import math
from typing import Any

import numba
import numpy as np

SIGNATURE = "float64[:, ::1](float64[:, ::1])"
_NEGLIGIBLE = 1e-280  # a sum of squares, where the matrix's largest value is about 1


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def tridiagonal(wide: Any) -> Any:
    """The diagonal, and from index 1 the values beside it, of a matrix with the eigenvalues of `wide @ wide.T`."""
    size = len(wide)
    lower, found, products = np.empty((size, size)), np.zeros((2, size)), np.empty(size)
    for i in range(size):
        for j in range(i + 1):
            total = 0.0
            for k in range(wide.shape[1]):
                total += wide[i, k] * wide[j, k]
            lower[i, j] = total
    for i in range(size - 1, -1, -1):
        vector = lower[i, :i]
        found[0, i], squares = lower[i, i], (vector * vector).sum()
        if squares < _NEGLIGIBLE:
            continue
        found[1, i] = beside = -math.copysign(math.sqrt(squares), vector[-1])
        half = squares - vector[-1] * beside  # of the squared norm that the vector is about to have
        vector[-1] -= beside
        for j in range(i):
            row, own, total = lower[j], vector[j], 0.0
            for k in range(j):
                total += row[k] * vector[k]
                products[k] += row[k] * own
            products[j] = total + row[j] * own
        change = products[:i] / half
        change -= (change * vector).sum() / (2 * half) * vector
        for j in range(i):
            row, own, other = lower[j], vector[j], change[j]
            for k in range(j + 1):
                row[k] -= own * change[k] + other * vector[k]
    return found
