"""Runs a loop three ways: untouched, under a float64 oracle that shares no code with the library, and watched.

The oracle is told by hand which passes count and when gradients are whole. It gets an activation's gradient from
a zero leaf added to the output, where the library uses hooks on the graph.
"""

import contextlib
import dataclasses
import random
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch

import trackdiag
from tests.conformance import definitions

EVERY, STEPS, SAMPLED = 3, 7, [1, 2, 3, 6]


def values(tensor):
    tensor = tensor.detach()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).cpu().numpy().ravel().copy()


def with_leaf(output, found):
    """`output` with a zero added to its first floating tensor."""
    if found:
        return output
    if isinstance(output, torch.Tensor):
        if not (output.is_floating_point() or output.is_complex()):
            return output
        leaf = torch.zeros_like(output, requires_grad=output.requires_grad)
        grads = []  # one from each backward, to be added in float64
        if leaf.requires_grad:
            leaf.register_post_accumulate_grad_hook(lambda z: grads.append(values(z.grad)) or setattr(z, "grad", None))
        found.append((values(output).reshape(output.shape), grads))
        return output + leaf
    if isinstance(output, dict):
        for key in list(output):
            output[key] = with_leaf(output[key], found)
    elif isinstance(output, tuple | list):
        output = type(output)(with_leaf(item, found) for item in output)
    elif dataclasses.is_dataclass(output) or isinstance(output, torch.distributions.Distribution):
        for key, item in list(vars(output).items()):
            if isinstance(item, torch.Tensor):
                setattr(output, key, with_leaf(item, found))
    return output


class Trial:
    """What a loop is handed. `mode` is "untouched", "oracle" or "watched"."""

    def __init__(self, mode, folder, **options):
        self.mode, self.folder, self.options, self.oracle = mode, folder, options, mode == "oracle"
        self.monitor = None
        self.expected = defaultdict(lambda: defaultdict(dict))  # step, signal, name: values
        self.each_call = defaultdict(lambda: defaultdict(list))  # step, module: (output, gradient or None)
        self.clip_factors = {}
        self.outside_optimizer = ()  # the prefixes of parameters whose gradient no optimizer uses
        self.counts = defaultdict(int)
        self.calls, self.grads, self.scale = [], {}, 1.0

    def watch(self, model, inner=None, **options):
        """`inner` is the model without its wrappers."""
        self.model = model if inner is None else inner
        if self.mode == "watched":
            options = {"every": EVERY, "dir": self.folder, "run": False, "strict": True, **self.options, **options}
            self.monitor = trackdiag.watch(model, **options)
        return model

    @contextlib.contextmanager
    def counted(self, prefix=""):
        """The forward passes inside are training passes, for the modules under `prefix`."""
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules() if self.oracle else ():
                if name and name.startswith(prefix) and "parametrizations" not in name:
                    hooks.enter_context(module.register_forward_hook(self._recorder(name)))
            yield

    def _recorder(self, name):
        def record(_module, _args, output):
            found = []
            output = with_leaf(output, found) if torch.is_grad_enabled() else output
            self.calls += [(name, *item) for item in found]
            return output

        return record

    def backward_done(self, scale=1.0):
        if self.oracle:
            self.scale = scale
            self.grads = {n: values(p.grad) / scale for n, p in self.model.named_parameters() if p.grad is not None}

    def discard(self):
        self.calls = []

    @contextlib.contextmanager
    def stepping(self, prefix=""):
        """An optimizer steps the parameters under `prefix` inside."""
        if not self.oracle:
            yield
            return
        own = {n: p for n, p in self.model.named_parameters() if n.startswith(prefix)}
        before = {name: values(p) for name, p in own.items()}
        yield
        self.counts[prefix] += 1
        expected = self.expected[self.counts[prefix]]
        expected["param"].update(before)
        expected["update"].update({n: values(p) - before[n] for n, p in own.items() if p.requires_grad})
        expected["grad"].update({name: grad for name, grad in self.grads.items() if name in own})
        for name, output, grads in self.calls:
            if name.startswith(prefix):
                expected["act"][name] = np.concatenate([expected["act"].get(name, []), output.ravel()])
                self.each_call[self.counts[prefix]][name].append((output, sum(grads) / self.scale if grads else None))
                if grads:
                    pooled = [expected["act_grad"].get(name, []), sum(grads) / self.scale]
                    expected["act_grad"][name] = np.concatenate(pooled)
        self.calls = [call for call in self.calls if not call[0].startswith(prefix)]

    def step(self, optimizer, prefix=""):
        self.backward_done()
        with self.stepping(prefix):
            optimizer.step()

    def clipped(self, norm, limit):
        self.clip_factors[self.counts[""] + 1] = min(1.0, limit / (float(norm) + 1e-6))


def run_trial(loop, mode, folder, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    trial = Trial(mode, folder, **options)
    try:
        loop(trial)
    finally:
        if trial.monitor is not None:
            trial.monitor.close()
    trial.state = {
        **trial.model.state_dict(),
        **{f"{n}.grad": p.grad for n, p in trial.model.named_parameters() if p.grad is not None},
        "modes": torch.tensor([module.training for module in trial.model.modules()]),
        "rng": torch.get_rng_state(),
        "other rngs": torch.tensor([random.random(), np.random.rand()], dtype=torch.float64),
    }
    return trial


def assert_same_training(untouched, watched):
    assert untouched.keys() == watched.keys()
    for key, tensor in untouched.items():
        assert values(tensor).tobytes() == values(watched[key]).tobytes(), f"watching changed {key}"


def assert_stats(stats, truth, where, floor=0.0):
    truth = np.abs(truth) if np.iscomplexobj(truth) else truth
    finite = truth[np.isfinite(truth)]
    assert (stats.count, stats.nonfinite) == (truth.size, truth.size - finite.size), where
    rms = np.sqrt(np.mean(finite**2))
    wanted = {"mean": finite.mean(), "std": finite.std(), "rms": rms, "min": finite.min(), "max": finite.max()}
    for statistic, value in wanted.items():
        assert getattr(stats, statistic) == pytest.approx(value, rel=1e-4, abs=floor), f"{statistic} of {where}"
    assert stats.norm == pytest.approx(np.linalg.norm(finite), rel=1e-4, abs=floor * finite.size**0.5), where
    assert stats.histogram.counts.sum() == finite.size, where
    assert stats.histogram.edges[0] <= stats.min <= stats.max <= stats.histogram.edges[-1], where
    assert_magnitudes(stats, np.sort(np.abs(finite)), where, floor)


def assert_magnitudes(stats, sizes, where, floor):
    """The oracle's own run rounds differently, so a value may have crossed an edge that it is within `slack` of."""
    if stats.magnitudes is None:
        assert stats.zeros == len(sizes), where
        return
    counts, edges = stats.magnitudes.counts, stats.magnitudes.edges
    assert counts.sum() == len(sizes) - stats.zeros and edges[-2] <= max(-stats.min, stats.max) < edges[-1], where
    slack, below = floor + 1e-4 * sizes[-1], stats.zeros + counts.cumsum()
    assert (sizes.searchsorted(edges[1:] - slack) <= below).all(), f"magnitudes of {where}"
    assert (below <= sizes.searchsorted(edges[1:] + slack)).all(), f"magnitudes of {where}"
    median = sizes[(len(sizes) - 1) // 2]
    assert (median - slack) / 2 <= stats.magnitude_quantile(0.5) <= 2 * (median + slack), f"median of {where}"


def assert_matches(reports, oracle, withheld=(), partly=(), quietly=()):
    assert [report.step for report in reports] == SAMPLED
    for report in reports:
        assert set(report.withheld) == {*withheld, *partly, *quietly}, dict(report.withheld)
        for signal in ("param", "grad", "update", "act", "act_grad"):
            found = report.tensors.get(signal, {})
            expected = {
                n: v for n, v in oracle.expected[report.step][signal].items() if v.size and signal not in withheld
            }
            if signal in partly:
                assert set(found) and set(found) < set(expected)
            else:
                assert set(found) == set(expected), f"{signal} at step {report.step}"
            # The oracle's own run rounds differently, which shows in values that are zero but for rounding.
            floor = 2e-6 * max((np.abs(v[np.isfinite(v)]).max() for v in expected.values()), default=0)
            for name in found:
                assert_stats(found[name], expected[name], f"{signal} of {name} at step {report.step}", floor)
        if "act" not in (*withheld, *partly):
            definitions.assert_built_in(report, oracle)
        if "grad" not in withheld:
            grads = oracle.expected[report.step]["grad"]
            everything = np.concatenate([g for n, g in grads.items() if not n.startswith(oracle.outside_optimizer)])
            everything = np.abs(everything) if np.iscomplexobj(everything) else everything
            wanted = {
                "norm": np.linalg.norm(everything),
                "rms": np.sqrt(np.mean(everything**2)),
                "max": np.abs(everything).max(),
                "var": everything.var(),
            }
            for statistic, value in wanted.items():
                assert report.scalars[f"global/grad_{statistic}"] == pytest.approx(value, rel=1e-4)
            factor = pytest.approx(oracle.clip_factors.get(report.step, 1), rel=1e-4)
            assert report.scalars.get("global/clip_factor") == (None if "global/clip_factor" in quietly else factor)


def check(loop, folder, withheld=(), partly=(), quietly=()):
    """Returns the reports, and the warnings that watching gave. What is `quietly` withheld gives none."""
    untouched, oracle = run_trial(loop, "untouched", folder), run_trial(loop, "oracle", folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", trackdiag.TrackdiagWarning)
        watched = run_trial(loop, "watched", folder)
    assert_same_training(untouched.state, watched.state)
    reports = list(trackdiag.load(folder).reports)
    assert_matches(reports, oracle, withheld, partly, quietly)
    told = [str(w.message) for w in caught if w.category is trackdiag.TrackdiagWarning]
    assert bool(told) == bool(withheld or partly), told
    return reports, told
