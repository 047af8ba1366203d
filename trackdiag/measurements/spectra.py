"""The largest singular value of each weight matrix, and its stable rank."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch

from trackdiag.core.metrics import Metric
from trackdiag.measurements.arguments import Weights, is_dense
from trackdiag.measurements.base import Measurement, TotalPool, Values, Withheld
from trackdiag.measurements.subsampling import sum_of_squares, widened

_ITERATIONS = 20
_SHARDED = Withheld("each rank holds only a shard of the matrix")


class Spectra(Measurement):
    """Finds the largest singular value of each trainable matrix before the step, to within 2%.

    It runs 20 steps of power iteration from a generator of its own, and takes the best combination of the iterates, as
    Lanczos's method does. A convolution's kernel counts as a matrix with a row for each output channel. It reads each
    matrix 40 times, so it runs only when you ask for it. Under FSDP2 and tensor parallelism, shards are withheld.
    """

    metrics = (
        Metric(
            "spectral_norm",
            "A weight matrix's largest singular value, which is the most that it can stretch an input.",
            scale="log",
            title="Spectral norm",
            unit="largest singular value",
            section="Parameters",
        ),
        Metric(
            "stable_rank",
            "A weight matrix's squared norm over its squared spectral norm. Near 1, one direction has taken over.",
            scale="log",
            title="Stable rank",
            unit="|W|^2 / largest^2",
            section="Parameters",
        ),
    )
    totals: Mapping[str, TotalPool] = {"squares": "max", "diagonal": "max", "beside": "max"}
    if_empty = ""
    pure = True

    def before_step(self, param: Weights) -> Values:
        if param.value.ndim < 2 or not param.trainable or not is_dense(param.value):
            return None
        if param.shard:
            return {"spectral_norm": _SHARDED, "stable_rank": _SHARDED}
        matrix = widened(param.value.flatten(1))
        matrix = matrix.T if len(matrix) < matrix.shape[1] else matrix
        squares = sum_of_squares(param.value)
        size, tiny = squares.sqrt(), torch.finfo(matrix.dtype).tiny
        start = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
        vector, last = torch.nn.functional.normalize(start, dim=0).to(matrix), size.new_zeros(())
        diagonal, beside = [], [size.new_zeros(())]
        for _ in range(min(_ITERATIONS, len(vector))):
            new = (matrix @ vector / size) @ matrix / size - beside[-1] * last
            diagonal.append(new @ vector)
            new = new - diagonal[-1] * vector
            beside.append(new.norm())
            vector, last = new / beside[-1].clamp(min=tiny), vector
        return {"squares": squares, "diagonal": torch.stack(diagonal), "beside": torch.stack(beside)}

    def derive(self, totals: Mapping[str, np.ndarray]) -> Values:
        if totals["squares"] == 0:
            return {"spectral_norm": 0.0}
        tridiagonal = np.diag(np.atleast_1d(totals["diagonal"])) + np.diag(totals["beside"][1:-1], -1)
        share = np.linalg.eigvalsh(tridiagonal)[-1] if np.isfinite(tridiagonal).all() else math.nan
        return {"spectral_norm": math.sqrt(share * totals["squares"]), "stable_rank": 1 / share}
