"""The truth about a tensor's magnitudes, from numpy's float64, and a run whose gradient spans many of them."""

import math

import numpy as np
import torch

import trackdiag


def assert_magnitudes_of(stats, finite):
    """The counts are exact, and each quantile is in the bin of the true one."""
    sizes = np.sort(np.abs(finite))
    if not sizes.any():
        assert stats.magnitudes is None
        assert stats.magnitude_quantile(0.5) == 0 if sizes.size else math.isnan(stats.magnitude_quantile(0.5))
        return
    counts, edges = stats.magnitudes.counts, stats.magnitudes.edges
    assert counts.tolist() == np.histogram(sizes[sizes > 0], edges)[0].tolist() and counts.sum() == (sizes > 0).sum()
    assert counts[0] and counts[-1] and len(counts) <= 64 and (edges[0] == 0) == (len(counts) == 64)
    powers = edges[:-1][edges[:-1] > 0]
    assert (np.frexp(powers)[0] == 0.5).all() and (powers[1:] == 2 * powers[:-1]).all()
    assert stats.magnitude_quantile(1) == sizes[-1]
    for q in (0, 0.25, 0.5, 0.99):
        truth, estimate = sizes[max(1, math.ceil(q * len(sizes))) - 1], stats.magnitude_quantile(q)
        place = edges[:-1].searchsorted(truth, side="right")
        assert edges[place - 1] <= estimate <= edges[place] if truth else estimate == 0


def heavy_run(folder, steps=3, **options):
    """Returns the gradient of `weight` by step. It is log-normal, and at step 2 a tenth of it is zero."""
    model, grads = torch.nn.Linear(100, 100, bias=False), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with trackdiag.watch(model, dir=folder, every=1, checks=False, rules=False, strict=True, **options):
        for step in range(1, steps + 1):
            wanted = 1e-6 * (3 * torch.randn(100, 100)).exp() * torch.randn(100, 100).sign()
            wanted[:10] *= step != 2
            optimizer.zero_grad()
            (model(torch.eye(100)) * wanted).sum().backward()
            grads[step] = model.weight.grad.double().numpy().ravel()
            optimizer.step()
    return grads
