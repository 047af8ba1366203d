"""The singular values of a small matrix, computed beside training without slowing it.

A library's eigensolver wakes a pool of threads. Those of NumPy's OpenBLAS then spin for about a tenth of a second, and
a second OpenMP pool makes torch's own sleep sooner for good. On two cores, either halves the speed of a small model's
steps. So where the fused kernel is in use, which is when training is on the CPU, a kernel with no threads does it.
"""

from __future__ import annotations

import numpy as np

from trackdiag.reduce import fused


def singular_values(matrix: np.ndarray) -> np.ndarray:
    """In ascending order, for a finite matrix whose largest magnitude is about 1.

    They come from the Gram matrix, which is several times quicker than an SVD, and loses only what is under 1e-8 of the
    largest.
    """
    wide = matrix.T if len(matrix) > matrix.shape[1] else matrix
    if fused.is_loaded() and len(wide) > 1:
        from scipy.linalg import eigvalsh_tridiagonal

        from trackdiag.reduce.spectrum_kernel import tridiagonal

        diagonal, beside = tridiagonal(np.ascontiguousarray(wide, np.float64))
        squares = eigvalsh_tridiagonal(diagonal, beside[1:], lapack_driver="sterf")
    else:
        squares = np.linalg.eigvalsh(wide @ wide.T)
    return np.sqrt(squares.clip(min=0))
