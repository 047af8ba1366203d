import functools
import itertools

import pytest
import torch

import trackdiag
from tests.conformance import loops, models, oracle
from tests.conformance.oracle import check
from trackdiag.capture import private

SINGLES = [(habit,) for group in loops.HABITS for habit in group]
PAIRS = [pair for groups in itertools.combinations(loops.HABITS, 2) for pair in itertools.product(*groups)]
CROWDS = [
    ("accumulate", "clip", "scaler_skips"),
    ("accumulate", "clip", "fused_scaler_skips", "reentrant", "zero_in_place", "evaluates"),
    ("accumulate", "clip_data", "autocast_bf16", "non_reentrant", "two_backwards", "closure", "saliency"),
]


@pytest.mark.parametrize("model", models.MODELS, ids=lambda model: model.__name__)
def test_model(model, tmp_path):
    check(loops.with_habits(model=model), tmp_path / "plain")
    check(loops.with_habits("accumulate", model=model), tmp_path / "accumulated")


@pytest.mark.parametrize("habits", [h for h in SINGLES + PAIRS + CROWDS if loops.possible(set(h))], ids="+".join)
def test_habits(habits, tmp_path):
    check(loops.with_habits(*habits), tmp_path)


@pytest.mark.parametrize("loop", loops.OWN_SHAPE, ids=lambda loop: loop.__name__)
def test_loop(loop, tmp_path):
    check(loop, tmp_path)


@pytest.mark.parametrize("habit", ["scaler_skips", "fused_scaler_skips"])
def test_the_scale_and_the_skipped_steps_are_logged(habit, tmp_path):
    reports, _ = check(loops.with_habits(habit), tmp_path)
    assert [r.scalars["global/skipped_steps"] for r in reports] == [1, 1, 3, 4]
    assert [r.scalars["global/loss_scale"] for r in reports] == [512, 512, 256, 256]


@pytest.mark.parametrize(
    ("habits", "withheld"),
    [
        (["scaler"], ["act_grad"]),
        (["scaler_skips", "accumulate"], ["act_grad"]),
        (["scaler", "clip"], ["grad", "act_grad"]),
        (["odd_scale"], ["grad", "act_grad"]),
        (["fused_scaler_skips"], []),
        (["fused_scaler_skips", "clip"], ["grad", "act_grad"]),
    ],
)
def test_without_the_scaler_what_would_be_scaled_is_withheld(habits, withheld, tmp_path):
    _, told = check(loops.with_habits(*habits, tell_scaler=False), tmp_path, withheld)
    assert len(told) == bool(withheld) and all("scaler=scaler" in text for text in told)


def test_gradients_set_by_hand_are_reported_and_activations_withheld(tmp_path):
    def loop(t):
        model = t.watch(models.mlp())
        optimizer = loops.sgd(model)
        for _ in range(oracle.STEPS):
            grads = torch.autograd.grad(loops.loss_of(model(loops.batch())), list(model.parameters()))
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                parameter.grad = grad
            t.step(optimizer)

    check(loop, tmp_path, withheld=["act", "act_grad"])


def test_optimizers_of_different_pace_each_count_their_own_steps(tmp_path):
    loop = functools.partial(loops.gan, critic_steps=5)
    truth = oracle.run_trial(loop, "oracle", tmp_path)
    oracle.run_trial(loop, "watched", tmp_path)
    history = trackdiag.load(tmp_path)
    assert history.steps == (1, 2, *range(3, 35, 3))
    for report in history.reports:
        for signal, expected in truth.expected[report.step].items():
            assert set(report.tensors[signal]) == set(expected)
            for name, values in expected.items():
                oracle.assert_stats(report.tensors[signal][name], values, (report.step, signal, name), 1e-7)


@pytest.mark.parametrize(
    ("mechanism", "broken", "loop"),
    [
        ("base_of", lambda _: None, loops.with_habits(model=models.in_place)),
        ("base_of", lambda _: None, loops.with_habits(model=models.view_of_input_written_in_place)),
        ("backward_keeps_graph", lambda: False, loops.with_habits("two_backwards")),
        ("in_backward", lambda: False, loops.optimizer_in_backward),
        ("after_backward", lambda callback: None, loops.with_habits("clip")),
        ("is_transformed", lambda _: False, loops.vmap_between_steps),
        ("version", lambda _: 0, loops.with_habits(model=models.slice_written_in_place)),
    ],
)
def test_the_suite_fails_when_a_mechanism_is_broken(mechanism, broken, loop, tmp_path, monkeypatch):
    monkeypatch.setattr(private, mechanism, broken)
    with pytest.raises((AssertionError, RuntimeError)):
        check(loop, tmp_path)


def test_a_torch_that_cannot_follow_backward_withholds_and_trains_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(private, "_graph_task_id", None)
    check(loops.with_habits("clip"), tmp_path, withheld=["grad", "act", "act_grad"])
