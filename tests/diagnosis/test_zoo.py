"""A quick part of the fault zoo."""

import pytest

from benchmarks.zoo.judge import judge

QUICK = [
    "log of zero", "NaN inputs", "root at zero, backward",
    "deep sigmoid", "large init", "negative bias, MLP", "large tanh weights", "detach",
    "head left out", "no zero_grad, SGD", "tiny rate, SGD", "bf16 weights, Adam", "huge rate, MLP",
    "post-norm, 12 layers", "logit growth, Adam", "one batch scaled", "entropy penalty", "policy rate jumps",
    "zero-initialised head", "long warm-up", "converged", "float16 with skipped steps",
]  # fmt: skip


@pytest.mark.parametrize("name", QUICK)
def test_a_fault_is_named_and_placed_and_a_healthy_run_is_left_alone(name):
    confirmed, right, line = judge(name, seed=0)
    assert confirmed and right, line
