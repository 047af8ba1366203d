"""A user's measurement under the float64 oracle, in the loops and models that break naive hooks."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trackdiag
from tests.conformance import definitions, loops, models, oracle, special_loops
from trackdiag.measurements.values import Result, Value, pooled

HABITS = [
    ("accumulate", "clip"),
    ("accumulate", "clip", "scaler_skips"),
    ("fused_scaler_skips", "reentrant", "zero_in_place", "evaluates"),
    ("non_reentrant", "two_backwards", "closure", "saliency"),
    ("penalty", "evaluates_with_grad"),
    ("discarded_pass", "forward_method"),
]
LOOPS = {
    **{"+".join(habits): loops.with_habits(*habits) for habits in HABITS},
    **{model.__name__: loops.with_habits("accumulate", model=model) for model in models.MODELS},
    **{
        loop.__name__: loop
        for loop in (
            special_loops.adam,
            special_loops.gan,
            special_loops.optimizer_in_backward,
            special_loops.target_network,
        )
    },
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.mostly_slow
def test_each_hook_and_pool_gives_the_float64_value_and_training_is_the_same(name, tmp_path):
    untouched, truth = (oracle.run_trial(LOOPS[name], mode, tmp_path) for mode in ("untouched", "oracle"))
    watched = oracle.run_trial(LOOPS[name], "watched", tmp_path, measure=definitions.EveryPool())
    oracle.assert_same_training(untouched.state, watched.state)
    reports = trackdiag.load(tmp_path).reports
    assert [report.step for report in reports] == oracle.SAMPLED
    for report in reports:
        definitions.assert_every_pool(report, truth)


@given(
    st.lists(st.tuples(st.floats(-1e6, 1e6), st.integers(1, 100)), min_size=1, max_size=12),
    st.integers(0, 12),
    st.sampled_from(["mean", "max", "min", "sum"]),
)
def test_pooling_in_two_groups_as_ranks_do_equals_pooling_at_once(pairs, cut, pool):
    def results(some):
        return [Result("m", "m", "layer", {"x": Value(pool, x, w if pool == "mean" else None)}) for x, w in some]

    (whole,) = pooled([*pooled(results(pairs[:cut])), *pooled(results(pairs[cut:]))])
    values, weights = zip(*pairs, strict=True)
    wanted = np.average(values, weights=weights) if pool == "mean" else getattr(np, pool)(values)
    assert whole.values["x"].data == pytest.approx(wanted, rel=1e-9, abs=1e-6)


def test_a_value_that_weighs_nothing_leaves_the_mean_alone():
    class Positive(trackdiag.Measurement):
        metrics = (trackdiag.Metric("positive", "The mean of the outputs above zero."),)

        def on_forward(self, call):
            above = call.output[call.output > 0]
            return {"positive": (above.mean(), len(above))}

    model = torch.nn.Sequential(torch.nn.PReLU())
    with trackdiag.watch(model, measure=Positive(), strict=True) as monitor:
        for x in ([-1.0, -2.0], [1.0, 3.0], [8.0, -1.0]):
            model(torch.tensor(x)).sum().backward()
        loops.sgd(model).step()
    assert monitor.latest.scalars["positive/0"] == pytest.approx(4)
