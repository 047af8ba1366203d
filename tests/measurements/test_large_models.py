"""The logits, float16's range, the spectra, the experts and LoRA."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import trackdiag
from tests.support.one_step import metric, one_step
from trackdiag.core.metrics import values_of

LOSSES = {
    "function": lambda logits, y: functional.cross_entropy(logits, y),
    "module": lambda logits, y: nn.CrossEntropyLoss(label_smoothing=0.1)(logits, target=y),
    "masked afterwards": lambda logits, y: (
        functional.cross_entropy(logits, y.clamp(min=0), reduction="none") * (y >= 0)
    ).sum(),
    "reshaped between": lambda logits, y: functional.nll_loss(functional.log_softmax(logits[None], -1).view(-1, 5), y),
    "two calls": lambda logits, y: functional.nll_loss(functional.log_softmax(logits, dim=1), y),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_log_z_is_of_the_positions_that_are_scored_and_trained_on(kind):
    model, x, y = nn.Sequential(nn.Identity(), nn.PReLU(init=1.0)), torch.zeros(3, 5), torch.tensor([0, 1, -100])
    x[0], x[1], x[2] = 2.0, 4.0, 1e3

    def loss(model):
        LOSSES[kind](model(x - 50), y)  # an evaluation
        LOSSES[kind](torch.ones(3, 5, requires_grad=True), y).backward()  # another model's
        return LOSSES[kind](model(x), y)

    scalars = one_step(model, loss).scalars
    assert (scalars["global/log_z"], scalars["global/logit_mean"]) == pytest.approx((3 + math.log(5), 3))
    assert type(functional.cross_entropy).__name__ == "function"


def test_log_z_of_a_large_vocabulary_is_estimated_unless_asked_for():
    model, x, y = nn.Sequential(nn.Linear(8, 20_000)), torch.randn(256, 8), torch.randint(9, (256,))
    truth = float(model(x).detach().double().logsumexp(1).mean())
    for measure, error in ((True, 0.01), ("logits", 1e-6)):
        report = one_step(model, lambda m: functional.cross_entropy(m(x), y), measure=measure, signals="act")
        assert report.scalars["global/log_z"] == pytest.approx(truth, rel=error)
        assert ("global/log_z" in report.estimated) == (measure is True)


def underflow(grad, scale=None, half=False, **options):
    model, scaler = (
        nn.Sequential(nn.Linear(1, grad.shape[1])),
        torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale)),
    )
    with trackdiag.watch(model, scaler=scaler, strict=True, rules=False, **options) as monitor:
        with torch.autocast("cpu", torch.float16, enabled=half):
            output = model(torch.ones(len(grad), 1))
        scaler.scale((output.float() * grad).sum()).backward()
        scaler.step(torch.optim.SGD(model.parameters(), lr=0))
    return monitor.latest.scalars.get("underflow_share/0")


@pytest.mark.parametrize("scale", [None, 16.0, 1024.0])
def test_the_underflow_share_is_what_a_cast_would_lose(scale):
    grad = torch.randn(64, 64) * 10 ** (-11 * torch.rand(64, 64)) * (torch.rand(64, 64) > 0.5)
    wanted = (((grad * (scale or 1)).half() == 0) & (grad != 0)).sum() / (grad != 0).sum()
    assert underflow(grad, scale, measure="precision") == pytest.approx(float(wanted)) and wanted > 0
    assert underflow(grad, scale) is None


@pytest.mark.parametrize("size", [1e-10, 2e-8, 1e-7, 1e-6, 1e-3])
@pytest.mark.parametrize("masked", [False, True])
def test_in_float16_the_share_is_inferred_from_what_is_left(size, masked):
    grad = size * torch.randn(128, 128)
    wanted = float((grad.half() == 0).float().mean())
    found = underflow(grad * (torch.rand(128, 128) > masked / 2), half=True)
    assert found == pytest.approx(wanted, abs=0.16 if masked else 0.01)


@settings(max_examples=15)
@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.sampled_from(["random", "outlier", "orthogonal", "rank 1"]),
    st.integers(-8, 8),
)
def test_the_spectral_norm_is_within_two_per_cent(rows, columns, kind, power):
    model, weight = nn.Sequential(nn.Linear(columns, rows)), torch.randn(rows, columns)
    spike = functional.normalize(torch.randn(rows, 1), dim=0) @ functional.normalize(torch.randn(1, columns))
    weight = {"random": weight, "outlier": weight + 1.4 * (rows * columns) ** 0.25 * spike, "rank 1": spike}.get(kind)
    weight = model[0].weight.data = 10.0**power * (nn.init.orthogonal_(spike) if weight is None else weight)
    state = torch.get_rng_state()
    scalars = one_step(model, lambda m: m(torch.ones(columns)).sum(), measure="spectra").scalars
    largest = float(torch.linalg.matrix_norm(weight.double(), 2))
    assert scalars["spectral_norm/0.weight"] == pytest.approx(largest, rel=0.02)
    assert scalars["stable_rank/0.weight"] == pytest.approx(float(weight.double().norm() / largest) ** 2, rel=0.04)
    assert torch.equal(state, torch.get_rng_state())


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.switch, self.scale = nn.Softmax(-1), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.switch(x * self.scale)


def test_users_name_their_own_router():
    x = torch.tensor([[0.4, 0.3, 0.2, 0.1]] * 3 + [[0.4, 0.1, 0.2, 0.3]]).log()
    report = one_step(Mixture(), lambda m: m(x)[0, 0], measure=trackdiag.Experts("swi*", top_k=2))
    assert list(values_of("expert_load", report.scalars).values()) == [0.5, 0.375, 0, 0.125]
    assert report.scalars["expert_imbalance/switch"] == 2
    assert report.scalars["router_entropy/switch"] == pytest.approx(float(-(x[0].exp() * x[0]).sum()))
    for experts, words in ((trackdiag.Experts("switch"), "top_k="), (trackdiag.Experts("gate"), "matches gate")):
        with pytest.warns(trackdiag.TrackdiagWarning, match=words):
            one_step(Mixture(), lambda m: m(x)[0, 0], measure=experts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mixtral", "Qwen3Moe", "GptOss"])
def test_hugging_faces_routers_without_their_padding(name):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "head_dim": 8, "vocab_size": 50}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **counts, num_local_experts=8, pad_token_id=0)
    model, ids = getattr(transformers, f"{name}ForCausalLM")(config), torch.randint(1, 50, (3, 11))
    mask = torch.arange(11) < torch.tensor([[11], [4], [7]])
    logits = model(ids, mask, output_router_logits=True).router_logits[0].detach()[mask.flatten()]
    scalars = one_step(model, lambda m: m(ids, mask, labels=ids.masked_fill(~mask, -100)).loss).scalars
    load = torch.bincount(logits.topk(2).indices.flatten(), minlength=8) / 44
    assert list(values_of("expert_load", scalars).values()) == pytest.approx(load.tolist())
    entropy = float(torch.distributions.Categorical(logits=logits).entropy().mean())
    assert list(values_of("router_entropy", scalars).values()) == pytest.approx([entropy])
    assert len(values_of("norm_scale", scalars)) >= 3 and set(values_of("feature_rank", scalars)) == {"lm_head"}
    assert set(values_of("branch_ratio", scalars)) == {"model.layers.0"}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"use_rslora": True}])
def test_the_lora_ratio_is_that_of_pefts_own_delta(settings):
    import peft

    base = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 5), nn.Conv1d(4, 7, 3), nn.Linear(3, 2))
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["0", "1", "2"], init_lora_weights=False, **settings)
    model = peft.get_peft_model(base, config)
    layers = {f"base_model.model.{i}": base[i] for i in range(3)}
    with torch.no_grad():
        deltas = {
            name: layer.get_delta_weight("default").double() for name, layer in layers.items() if layer is not base[2]
        }
        conv = base[2]
        deltas["base_model.model.2"] = (
            conv.scaling["default"] * conv.lora_B.default.weight.flatten(1) @ conv.lora_A.default.weight.flatten(1)
        )
        wanted = {name: float(deltas[name].norm() / layer.base_layer.weight.norm()) for name, layer in layers.items()}
    assert metric("lora_ratio", model, torch.randint(9, (8, 4))) == pytest.approx(wanted, rel=1e-5)
