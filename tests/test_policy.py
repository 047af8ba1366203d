import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as D

from trackdiag import InputError, policy_stats


@given(st.integers(0, 999), st.sampled_from([1e-4, 1, 30]), st.booleans())
def test_entropy_and_kl_equal_torch_distributions(seed, size, masked):
    old, change = torch.randn(2, 8, 5, generator=torch.Generator().manual_seed(seed))
    new, hidden = old + size * change, torch.arange(5) < 2 * masked
    logits = [part.masked_fill(hidden, -math.inf) for part in (old, new)]
    gaussians = [D.Independent(D.Normal(part.double(), (0.1 * part.double()).exp()), 1) for part in (old, new)]
    for given_, (p, q) in ((logits, [D.Categorical(logits=part.double()) for part in logits]), (gaussians, gaussians)):
        stats = policy_stats(*given_)
        assert float(stats["policy/entropy"]) == pytest.approx(float(p.entropy().mean()))
        assert float(stats["policy/kl"]) == pytest.approx(float(D.kl_divergence(p, q).mean()), rel=1e-6)
    assert float(policy_stats(logits[0])["policy/max_entropy"]) == pytest.approx(math.log(3 if masked else 5))


def test_the_other_scalars_by_hand():
    stats = policy_stats(
        D.Categorical(logits=torch.zeros(4, 2)), advantages=torch.tensor([1.0, 3]), baseline=0.1,
        loss_policy=torch.tensor(2.0, requires_grad=True), loss_entropy=-0.5, ratio=torch.tensor([0.7, 0.9, 1.1, 1.0]),
        values=torch.tensor([[1.0], [2]]), returns=torch.tensor([0.0, 4]),
    )  # fmt: skip
    assert {key.removeprefix("policy/"): float(value) for key, value in stats.items()} == pytest.approx(
        {
            "entropy": math.log(2),
            "max_entropy": math.log(2),
            "batch_scales": 2,
            "batch_scales_std": 1,
            "baseline": 0.1,
            "loss_policy": 2,
            "loss_entropy": -0.5,
            "loss_total": 1.5,
            "clip_fraction": 0.25,
            "explained_variance": 1 - 2.25 / 4,
        }
    )


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((torch.zeros(3, 2), torch.zeros(4, 2)), {}, "same states"),
        ((D.Beta(1.0, 1.0),), {}, "not Beta"),
        ((torch.zeros(0, 2),), {}, "empty"),
        ((torch.zeros(3, 2),), {"values": torch.zeros(3)}, "values and returns"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, words):
    with pytest.raises(InputError, match=words):
        policy_stats(*arguments, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: D.Independent(D.Categorical(logits=x), 1),
        lambda x: D.Independent(D.Normal(x, 2.0), 2),
        lambda x: D.Independent(D.Normal(x[0, 0], 2.0), 1),
        lambda x: D.OneHotCategorical(logits=x),
    ],
)
def test_the_parts_of_one_action_add_up(make):
    old, new = map(make, torch.randn(2, 8, 3, 4))
    stats = policy_stats(old, new)
    assert float(stats["policy/entropy"]) == pytest.approx(float(old.entropy().mean()), rel=1e-5)
    assert float(stats["policy/kl"]) == pytest.approx(float(D.kl_divergence(old, new).mean()), rel=1e-5)
