import math

import pytest
import torch
from captum.attr import FeatureAblation
from torch import nn

from trackdiag import InputError, TrackdiagWarning, ablation, action_importance, sensitivity, shuffled


def test_mean_ablation_equals_captum_with_groups():
    model, x, y = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1)), torch.randn(50, 4), torch.randn(50, 1)

    def loss(x):
        return (model(x) - y).square().mean()[None]

    drops = FeatureAblation(loss).attribute(
        x, baselines=x.mean(0, keepdim=True), feature_mask=torch.tensor([[0, 1, 1, 2]])
    )
    for groups in ({"a": [0], "b": range(1, 3), "c": slice(3, None)}, {"a": "p", "b": ["q", "r"], "c": -1}):
        scores = ablation(loss, x, groups=groups, names=list("pqrs"))
        assert scores.names == ("a", "b", "c") and scores.values == pytest.approx(
            -drops[0, [0, 1, 3]].numpy(), abs=1e-6
        )


@pytest.mark.parametrize(
    ("replace", "scalar", "category"),
    [
        ("mean", 4.5, [1 / 2, 1 / 6, 1 / 3]),
        ("median", 2.5, [0.5, 0, 0]),
        ("mode", 1, [1, 0, 0]),
        ("median_category", 4.5, [0, 0, 1]),
    ],
)
def test_each_replacement_is_pooled_over_batch_and_time_without_padding(replace, scalar, category):
    rows = torch.cat([torch.tensor([1.0, 1, 2, 3, 4, 16, 99, 99])[:, None], torch.eye(3)[[0, 0, 0, 1, 2, 2, 1, 1]]], 1)
    x, real, seen = rows.view(2, 4, 4), (torch.arange(8) < 6).view(2, 4), []
    ablation(
        lambda x: seen.append(x) or x.square().sum(), x, replace=replace, groups={"s": [0], "c": range(1, 4)}, mask=real
    )
    assert torch.equal(seen[0], x) and all(torch.equal(one[~real], x[~real]) for one in seen)
    assert seen[1][real][:, 0].tolist() == [scalar] * 6 and torch.equal(seen[1][..., 1:], x[..., 1:])
    assert seen[2][real][:, 1:].tolist() == [pytest.approx(category)] * 6


def test_permuting_a_linear_feature_costs_twice_its_variance_and_keeps_the_rng():
    x = torch.randn(4000, 2)
    state = torch.get_rng_state()
    scores = ablation(lambda x, y: (3 * x[:, 0] - y).square(), {"x": x, "y": 3 * x[:, 0]}, replace="permute", fixed="y")
    assert (
        scores.values[0] == pytest.approx(18 * x[:, 0].var().item(), abs=5 * scores.spread[0]) and scores.values[1] == 0
    )
    assert 0 < scores.spread[0] < 0.5 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("loss", "options", "words"),
    [
        (torch.sum, {"replace": "zero"}, "mean, median, mode, median_category, permute"),
        (torch.sum, {"groups": {"g": [2]}}, "column 2, but the input has 2"),
        (torch.sum, {"groups": {"g": slice(0, 5)}}, "column 4, but the input has 2"),
        (torch.sum, {"groups": {"g": (0, 1)}}, r"could be range\(0, 1\) or \[0, 1\]"),
        (torch.sum, {"groups": {"g": []}}, "no column"),
        (torch.sum, {"groups": {"g": "sped"}, "names": ["speed", "angle"]}, "nearest features are speed"),
        (torch.sum, {"groups": {"g": [0, 1]}, "replace": "median_category"}, "neither"),
        (lambda x: math.inf, {}, "loss is inf on the intact input"),
        (lambda x: x.std(0).log().sum(), {}, r"loss is -inf with x\[0\] replaced"),
    ],
)
def test_bad_input_names_its_cause(loss, options, words):
    with pytest.raises(InputError, match=words):
        ablation(loss, torch.tensor([[1.0, 2], [3, 4]]), **options)


def test_a_loss_that_ignores_the_input_is_no_signal():
    with pytest.warns(TrackdiagWarning, match="no signal"):
        assert ablation(lambda x: 1.0, torch.randn(4, 2)).no_signal


def test_action_importance_is_the_rise_with_every_action_forced():
    taken = torch.tensor([0, 0, 0, 2])
    by_index = action_importance(lambda a: (a != taken).float(), taken, names=["left", "stay", "right"])
    one_hot = action_importance(lambda a: (a.argmax(-1) != taken).float(), torch.eye(3)[taken])
    assert by_index.values.tolist() == one_hot.values.tolist() == [0.25, 1, 0.75]
    with pytest.raises(InputError, match="discrete"):
        action_importance(torch.sum, torch.randn(4, 2))


def test_sensitivity_is_half_the_effect_of_a_fair_binary_action():
    actions = (torch.arange(4000) % 2).float()[:, None]
    scores = sensitivity(lambda a: a * torch.tensor([0, 0.39, -0.586]), actions, names=list("abc"))
    assert (
        scores.values == pytest.approx([0, 0.195, 0.293], abs=0.01)
        and scores.with_baseline(scores).baseline is not None
    )


def test_shuffled_targets_are_a_permutation():
    order = shuffled(torch.arange(50), torch.Generator().manual_seed(0)).tolist()
    assert order != sorted(order) == list(range(50))


def test_a_loss_that_samples_gives_unused_features_no_importance():
    x = torch.randn(8, 2)
    assert ablation(lambda z: (z[:, 0] + torch.randn(8) - x[:, 0]).square(), x).values[1] == 0
    with pytest.raises(InputError, match="last dimension"):
        ablation(torch.sum, x, mask=x > 0)
