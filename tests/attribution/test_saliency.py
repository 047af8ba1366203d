import math

import numpy as np
import pytest
import torch
from captum.attr import Saliency
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as D
from torch import nn

from trackdiag import FeatureScores, InputError, TrackdiagWarning, saliency

OPPOSED = torch.tensor([[3.0, -3.0], [0.1, 0.1]])


def net(inputs=5, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs)).double()


def jacobians(fn, x):
    """(example, output, feature...), one example at a time."""
    return torch.stack([torch.autograd.functional.jacobian(lambda row: fn(row[None])[0], row) for row in x])


@pytest.fixture
def x():
    return torch.randn(20, 5, dtype=torch.float64)


def test_closed_forms():
    assert saliency(lambda x: x @ OPPOSED, torch.randn(9, 2)).values == pytest.approx([18, 0.02])
    assert saliency(lambda x: x @ OPPOSED, torch.randn(9, 2), method="summed").values == pytest.approx([0, 0.04])


def test_jacobian_equals_captum(x):
    model = net()
    slopes = [Saliency(model).attribute(x.clone().requires_grad_(), target=k) for k in range(3)]
    assert saliency(model, x).values == pytest.approx(torch.stack(slopes).square().sum(0).mean(0).numpy(), rel=1e-9)


def test_fisher_is_its_definition_whatever_the_shift_and_leaves_out_masked_actions(x):
    model, allowed = net(), torch.tensor([True, False, True]).expand(20, 3)

    def fisher(logits):
        slopes = jacobians(lambda x: logits(x).log_softmax(-1), x)
        return (logits(x).softmax(-1)[..., None] * slopes**2).sum(1).mean(0).detach().numpy()

    for fn in (model, lambda x: model(x) + 9 * x[:, :1], lambda x: D.Categorical(logits=model(x))):
        assert saliency(fn, x, method="fisher").values == pytest.approx(fisher(model))
    two = fisher(lambda x: model(x)[:, ::2])
    assert saliency(model, x, method="fisher", action_mask=allowed, chunk_size=7).values == pytest.approx(two)
    assert saliency(lambda x: model(x).masked_fill(~allowed, -math.inf), x, method="fisher").values == pytest.approx(
        two
    )
    assert saliency(model, x, action_mask=allowed).values == pytest.approx(
        saliency(lambda x: model(x)[:, ::2], x).values
    )


def test_projections_are_unbiased_and_their_spread_is_honest(x):
    model = net(outputs=200)
    exact = saliency(model, x, projections=200)
    draws = [saliency(model, x, projections=16, seed=seed) for seed in range(40)]
    errors = np.array([(draw.values - exact.values) / draw.spread for draw in draws])
    assert exact.spread is None and abs(errors.mean()) < 0.5 and 0.7 < errors.std() < 1.5


@pytest.mark.parametrize("chunk_size", [3, 256])
def test_scaled_is_raw_times_variance_even_on_a_large_mean(x, chunk_size):
    weights, x = torch.arange(1.0, 6).double(), x + 1e7
    scores = saliency(lambda x: x @ weights, x, scaled=True, chunk_size=chunk_size)
    assert (
        scores.values == pytest.approx((weights**2 * x.var(0, correction=0)).numpy()) and "variance" in scores.measure
    )


def test_chunks_bound_each_pass_and_a_closure_over_the_batch_still_works(x):
    model, sizes = net(), []
    chunked = saliency(lambda x: sizes.append(len(x)) or model(x), x, chunk_size=8)
    assert sizes == [8, 8, 4] and chunked.values == pytest.approx(saliency(model, x).values)
    assert saliency(lambda z: model(z + 0 * x), x, chunk_size=8).values == pytest.approx(chunked.values)


def test_images_several_inputs_and_dicts():
    image, gains = torch.randn(4, 1, 2, 3), torch.arange(6.0).view(1, 2, 3)
    scores = saliency(lambda x: (x * gains).sum((1, 2, 3)), image)
    assert (
        scores.shape == (1, 2, 3)
        and scores.values.tolist() == [0, 1, 4, 9, 16, 25]
        and scores.top(1) == [("x[0,1,2]", 25)]
    )
    a, b = torch.randn(4, 2), torch.randn(4)
    both = saliency(lambda a, b: 2 * a.sum(1) + 3 * b, (a, b))
    assert both.top() == [("input1", 9), ("input0[0]", 4), ("input0[1]", 4)]
    for fn in (lambda a, b: 2 * a.sum(1) + 3 * b, lambda obs: 2 * obs["a"].sum(1) + 3 * obs["b"]):
        assert saliency(fn, {"a": a.numpy(), "b": b}, names={"a": ["u", "v"]}).top() == [("b", 9), ("u", 4), ("v", 4)]
        assert saliency(fn, {"a": a, "b": b}, fixed="a").top() == [("b", 9)]


def test_token_ids_get_a_score_for_each_real_position():
    table, head, ids = nn.Embedding(9, 4), nn.Linear(4, 2), torch.randint(9, (6, 3))
    real = torch.tensor([[1, 1, 0]] * 3 + [[1, 1, 1]] * 3)

    def model(input_ids, attention_mask):
        return head((table(input_ids) * (attention_mask * torch.tensor([1, 2, 3]))[..., None]).sum(1))

    scores = saliency(model, {"input_ids": ids, "attention_mask": real})
    assert scores.values == pytest.approx(head.weight.square().sum().item() * np.array([1, 4, 9]))


def test_padding_is_left_out_of_the_mean_and_of_the_variance():
    entities, real = torch.randn(10, 4, 2).double() + 5, torch.arange(4) < torch.arange(10)[:, None] % 5
    options = {"names": ["x", "y"], "mask": real, "chunk_size": 4}

    def model(entities, real):
        return (entities.square() * real[..., None]).sum((1, 2))

    wanted = (2 * entities[real]).square().mean(0)
    assert saliency(model, (entities, real), **options).values == pytest.approx(wanted.numpy())
    scaled = wanted * entities[real].var(0, correction=0)
    assert saliency(model, (entities, real), scaled=True, **options).values == pytest.approx(scaled.numpy())


def test_a_recurrent_state_is_a_side_input():
    rnn, x = nn.LSTM(3, 4, 2, batch_first=True), torch.randn(6, 5, 3)
    state = torch.randn(2, 6, 4), torch.randn(2, 6, 4)
    slopes = torch.autograd.functional.jacobian(lambda x: rnn(x, state)[0].sum(0), x)
    assert saliency(rnn, (x, state), chunk_size=4).values == pytest.approx(
        slopes.square().sum((0, 1)).mean(0).flatten().numpy(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (lambda mean: D.Independent(D.Normal(mean, 0.5), 1), {}),
        (lambda mean: D.TransformedDistribution(D.Normal(mean, 0.5), D.TanhTransform()), {}),
        (lambda mean: D.Normal(2 * mean, 2.0), {"method": "fisher"}),
        (lambda mean: 2 * mean.tanh() + 1, {"squashed": True}),
        (lambda mean: mean.clamp(-1, 1), {"squashed": True}),
    ],
)
def test_a_saturated_continuous_policy_does_not_look_blind(policy, options):
    assert saliency(lambda x: policy(x @ OPPOSED + 100), torch.randn(9, 2), **options).values == pytest.approx(
        [18, 0.02]
    )


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace_even_through_a_lambda_that_raises(fails):
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.BatchNorm1d(4).eval())
    x = torch.randn(8, 5)
    model(x).sum().backward()

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return [t.tolist() for t in tensors], [m.training for m in model.modules()]

    before = state()
    try:
        with torch.inference_mode():
            scores = saliency(lambda x: model(x + 0 * torch.randn(1)) * (1 // (not fails)), x)
    except ZeroDivisionError:
        scores = None
    assert state() == before and not torch.nn.modules.module._has_any_global_hook()
    assert fails or scores == saliency(model.eval(), x)


@pytest.mark.parametrize(
    ("fn", "inputs", "options", "words"),
    [
        (lambda x: x, torch.ones(3, 2), {"names": ["a"]}, "1 names were given for 2 features"),
        (lambda x: x, torch.ones(3, 2), {"per_example": True, "scaled": True}, "one example has no variance"),
        (lambda x: x, torch.ones(3, 2), {"per_example": True, "names": [["a", "b"]]}, "1 lists of names .* 3 examples"),
        (lambda x: x, torch.ones(3, 2), {"method": "grad"}, "jacobian, fisher, summed"),
        (lambda x: x, torch.ones(3, 2), {"mask": torch.ones(4)}, "fits none"),
        (lambda x: x, torch.ones(3, 2), {"fixed": "state"}, "no input 'state'"),
        (lambda x: x * 2, torch.ones(3, 2), {"squashed": True}, "does not end in a tanh"),
        (lambda x: x, torch.ones(0, 2), {}, "batch is empty"),
        (lambda x: x.detach(), torch.ones(3, 2), {}, "does not depend"),
        (lambda x: torch.ones(3, 1, requires_grad=True), torch.ones(3, 2), {}, "does not depend"),
        (lambda x: x / 255, torch.ones(3, 2, dtype=torch.uint8), {}, "nn.Embedding"),
        (lambda x: x.sum(), torch.ones(3, 2), {}, "one row of output"),
        (lambda x: x - x.mean(0), torch.ones(3, 2), {}, "not independent"),
        (lambda x: x * math.nan, torch.ones(3, 2), {}, "NaN"),
        (lambda x: x.sqrt(), torch.zeros(3, 2), {}, "gradient of the output holds NaN"),
    ],
)
def test_bad_input_names_its_cause(fn, inputs, options, words):
    with pytest.raises(InputError, match=words):
        saliency(fn, inputs, **options)


def test_no_signal_is_said(x):
    with pytest.warns(TrackdiagWarning, match="no signal"):
        scores = saliency(lambda x: 0 * x, x)
    assert scores.no_signal and "no signal" in str(scores) and not scores.relevance.any()
    with pytest.warns(TrackdiagWarning, match="add up to a constant"):
        saliency(lambda x: x.softmax(-1), x, method="summed")


@given(st.lists(st.sampled_from([0.0, 1.0, -2.0]) | st.floats(1e-300, 1e300), min_size=1, max_size=8))
def test_share_and_relevance_are_finite_ordered_and_sum_to_one(values):
    scores = FeatureScores(tuple(map(str, range(len(values)))), values)
    for column in (scores.share, scores.relevance):
        assert column.sum() == pytest.approx(0 if max(values) <= 0 else 1) and (column >= 0).all()
        assert (np.diff(column[np.argsort(values)]) >= 0).all()


def test_relevance_by_hand():
    assert FeatureScores(tuple("abc"), [1, 10, 1000]).relevance == pytest.approx([0, 0.25, 0.75])
    assert FeatureScores(tuple("ab"), [2, 2]).relevance.tolist() == [0.5, 0.5]


def test_a_model_reached_by_another_method_is_isolated_too():
    class Agent(nn.Linear):
        def act(self, x):
            self.seen += 1
            return nn.functional.dropout(self.forward(x), 0.5, self.training)

    agent = Agent(3, 2)
    agent.register_buffer("seen", torch.zeros(()))
    scores = saliency(lambda x: agent.act(x), torch.randn(9, 3))
    assert scores.values == pytest.approx(agent.weight.square().sum(0).tolist()) and agent.seen == 0 and agent.training


def test_ids_that_go_into_two_embeddings_count_in_both():
    one, other = nn.Embedding(9, 4), nn.Embedding(9, 2)
    scores = saliency(lambda ids: one(ids).sum((1, 2)) + 10 * other(ids).sum((1, 2)), torch.randint(9, (5, 3)))
    assert scores.values.tolist() == [4 + 200] * 3
