"""Programs that look like a fault and are healthy, and advice that fits the model."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trackdiag
from tests.checks.programs import WIDTH, Net, classify, fit, mlp, sequences, train
from trackdiag import Report
from trackdiag.core.observations import BASELINE, BATCH, STRUCTURE, Observation
from trackdiag.reduce import partials
from trackdiag.rules.dynamics.advice import advise
from trackdiag.rules.engine import Diagnosis, chosen_rules
from trackdiag.rules.recent_history import RecentHistory
from trackdiag.store.history import observations_of


def judged(reports, *facts):
    diagnosis = Diagnosis(chosen_rules(True), metrics=["sample_similarity"])
    diagnosis.notice(facts)
    for report in reports:
        diagnosis.observe(report)
    diagnosis.finish()
    return [(finding.rule, finding.severity) for finding in diagnosis.findings]


def logged(losses, **others):
    return [Report(step, {"loss": float(loss), **others}, sampled=False) for step, loss in enumerate(losses, 1)]


def chance_of(level, first):
    return Observation(BASELINE, "guessing", evidence={"first loss": first, "baseline": level}, level="fact")


TD_LOSSES = {
    "by hand": lambda q, wanted: (q[:, 0] - wanted).square().mean(),
    "mse_loss": lambda q, wanted: F.mse_loss(q.gather(1, torch.zeros(64, 1).long()).squeeze(), wanted),
    "swapped": lambda q, wanted: F.mse_loss(wanted, q.gather(1, torch.zeros(64, 1).long()).squeeze()),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", TD_LOSSES)
def test_the_jump_at_a_target_networks_update_is_no_spike(name):
    online = mlp(outputs=2)
    target, losses = copy.deepcopy(online), []

    def loss_of(model):
        state = 0.3 * torch.randn(64, WIDTH)
        with torch.no_grad():
            wanted = 1 + 0.99 * target(state).amax(1)
        loss = TD_LOSSES[name](model(state), wanted)
        losses.append(loss.item())
        return loss

    def update(step, _):
        if step == 50:
            target.load_state_dict(online.state_dict())

    assert fit(online, loss_of, 56, after=update) == []
    assert losses[50] > 20 * losses[49]


def test_a_large_jump_of_an_agents_loss_is_no_spike():
    losses = [1.0] * 3 + [0.1] * 40 + [50.0] * 5
    assert judged(logged(losses)) == [("loss_spike", "warning")]
    assert judged(logged(losses, episode_return=1.0)) == []


@pytest.mark.parametrize(("loss", "found"), [(0.8, []), (50.0, [("loss_spike", "warning")])])
def test_a_rare_state_in_an_agents_batch_is_no_spike(loss, found):
    odd = Observation(BATCH, "It was odd.", "Mend it.", evidence={"odd": 1.0}, level="fact", step=41)
    assert judged(logged([0.1] * 40 + [loss] + [0.1] * 5, episode_return=1.0), odd) == found


@pytest.mark.parametrize("seed", range(20))
def test_a_loss_near_zero_has_no_spike(seed):
    noise = np.random.default_rng(seed).lognormal(sigma=0.9, size=150)
    converged, growing, signed = 1e-3 * noise, 1e-5 * noise * np.arange(150), 1e-3 * (noise - 0.7)
    assert judged(logged(converged), chance_of(2.3, converged[0])) == []
    assert judged(logged(growing[:1].tolist() * 3 + growing[20:].tolist())) == []
    assert judged(logged(signed)) == []


def test_a_converged_loss_that_jumps_to_chance_is_a_spike():
    assert judged(logged([1e-3] * 40 + [2.0] * 5), chance_of(2.3, 1e-3)) == [("loss_spike", "warning")]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("forward", "severity"),
    [
        (lambda m, x: (m.body(x), m.spare(x).tanh())[0], "info"),
        (lambda m, x: m.body(x), "info"),
        (lambda m, x: m.body(x + m.spare(x).detach()), "warning"),
        (lambda m, x: m.body(x + torch.tensor(m.spare(x).detach().numpy())), "warning"),
    ],
)
def test_a_spare_part_is_no_warning_but_one_that_is_cut_off_is(forward, severity):
    model = Net(forward, body=mlp(), spare=nn.Linear(WIDTH, WIDTH))
    with trackdiag.watch(model, strict=True) as monitor:
        train(model, 50)
    assert [f.severity for f in monitor.findings if (f.rule, f.where) == ("no_gradient", "spare")] == [severity]


def test_a_part_that_is_called_apart_under_no_grad_is_cut_off():
    model = nn.ModuleDict({"backbone": nn.Linear(WIDTH, WIDTH), "head": mlp()})
    found = fit(model, lambda m: classify(lambda x: m.head(torch.no_grad()(m.backbone)(x))), 50)
    assert [(f.rule, f.where) for f in found] == [("no_gradient", "backbone")]


@pytest.mark.parametrize(("shared", "severity"), [("", "info"), ("abc", "warning")])
def test_ranks_that_share_no_gradient_may_be_averaging_their_weights(shared, severity):
    def table(names):
        return partials.summarise({name: [partials.constant(1.0, 4)] for name in names}, False)

    tensors = {"param": table("abcd")} | ({"grad": table(shared)} if shared else {})
    gaps = {f"replica_gap/{name}": 0.1 for name in "abcd" if name not in shared}
    reports = [Report(step, gaps, tensors, withheld={"grad": "not reduced"}) for step in (1, 2)]
    assert judged(reports) == [("replicas_differ", severity)]


def with_similarity(first, later):
    samples = [
        Report(step, {f"sample_similarity/{name}": first if step == 1 else later for name in "abcd"})
        for step in (1, 2, 4, 8, 16, 32, 50, 100, 150)
    ]
    return sorted(logged([2.3] * 150) + samples, key=lambda report: report.step)


@pytest.mark.parametrize(
    ("first", "inputs", "found"),
    [(0.5, None, True), (0.9999, 0.5, True), (0.9999, 1e-4, False), (0.9999, None, False)],
)
def test_a_collapse_of_every_block_is_found_unless_the_inputs_are_as_alike(first, inputs, found):
    seen = Observation(STRUCTURE, "", evidence={} if inputs is None else {"input variety": inputs}, level="fact")
    findings = judged(with_similarity(first, 0.9999), chance_of(2.3, 2.3), seen)
    assert findings == [("representation_collapse", "error")] * found


@pytest.mark.parametrize(
    ("losses", "gradient", "severities"),
    [
        ([6.9] * 10 + [4.3] * 140, 3e-3, ["info"]),
        ([6.9] * 10 + [4.3] * 990, 3e-3, ["info", "error"]),
        ([6.9] * 10 + [4.3] * 140, 1e-7, ["error"]),
        ([6.9] * 150, 3e-3, ["error"]),
        (np.linspace(6.9, 4.3, 150).tolist(), 3e-3, ["info"]),  # found before it has fallen far
        (np.linspace(6.9, 6.4, 50).tolist() + [6.4] * 350, 3e-3, ["info", "error"]),
        ([6.9] * 10 + np.linspace(9, 7, 140).tolist(), 3e-3, ["error"]),  # it only comes back from a jump
    ],
)
def test_a_collapse_on_the_plateau_of_the_targets_frequencies_gets_time_to_pass(losses, gradient, severities):
    sizes = {"embed.weight": gradient, "rnn.weight": 1.0, "head.weight": 1.0}
    tensors = {"grad": partials.summarise({name: [partials.constant(x, 4)] for name, x in sizes.items()}, False)}
    alike = {"sample_similarity/embed": 0.2, "sample_similarity/rnn": 0.9997, "sample_similarity/head": 0.9997}
    samples = [Report(step, alike, tensors) for step in (1, 32, 50, 100, len(losses))]
    reports = sorted(logged(losses) + samples, key=lambda report: report.step)
    assert [severity for rule, severity in judged(reports) if rule == "representation_collapse"] == severities


@pytest.mark.parametrize(("classes", "power", "most"), [(1000, 1.2, np.inf), (60, 1, 1.05)])
def test_the_loss_of_guessing_is_not_underrated_when_many_labels_are_rare(classes, power, most, tmp_path):
    torch.manual_seed(0)
    labels, model = torch.distributions.Categorical(torch.arange(1.0, classes + 1) ** -power), mlp(outputs=classes)
    with trackdiag.watch(model, dir=tmp_path / "record", strict=True):
        train(model, 6, lambda model: F.cross_entropy(model(torch.randn(350, WIDTH)), labels.sample([350])))
    (seen,) = [one for one in observations_of(trackdiag.load(tmp_path / "record")) if one.topic == BASELINE]
    assert 0.97 < seen.evidence["baseline"] / labels.entropy() < most


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_loss_is_at_chance_only_once_a_slow_fall_would_have_shown(seed):
    noise = np.random.default_rng(seed).chisquare(32, size=1000) / 32
    samples = [Report(step, {"sample_similarity/a": 0.5}) for step in range(50, 1001, 50)]

    def found(losses):
        reports = sorted(logged(losses) + samples, key=lambda report: report.step)
        return judged(reports, chance_of(0.92, losses[0]))

    assert found(noise * (0.7 + 0.3 * np.exp(-np.arange(1000) / 250))) == []
    assert found(noise) == [("not_learning", "warning")]


def test_a_regressions_target_may_be_its_first_argument(tmp_path):
    torch.manual_seed(0)
    model = mlp(outputs=8)
    with trackdiag.watch(model, dir=tmp_path / "record", strict=True):
        train(model, 6, lambda model: F.mse_loss(2 * torch.randn(64, 8), model(torch.randn(64, WIDTH))))
    (seen,) = [one for one in observations_of(trackdiag.load(tmp_path / "record")) if one.topic == BASELINE]
    assert seen.evidence["baseline"] == pytest.approx(4, rel=0.1)


def attention(m, x, norm=lambda x: x):
    q, k, v = m.qkv(x).chunk(3, -1)
    return F.scaled_dot_product_attention(norm(q), norm(k), v)


@pytest.mark.parametrize(
    ("block", "has"),
    [
        (lambda m, x: attention(m, x), set()),
        (lambda m, x: attention(m, x) + m.start(x), set()),
        (lambda m, x: m.norm(x + attention(m, x)), {"norms", "residuals"}),
        (lambda m, x: x + F.dropout(attention(m, m.norm(x))), {"norms", "residuals", "pre_norm"}),
        (lambda m, x: attention(m, x, m.norm), {"norms", "qk_norm"}),
        (lambda m, x: m.norm(x + attention(m, x, m.norm)), {"norms", "residuals", "qk_norm"}),
        (lambda m, x: attention(m, x.sigmoid()).sigmoid(), {"sigmoids"}),
    ],
)
def test_the_models_structure_is_read_from_the_trace(block, has, tmp_path):
    parts = {"start": nn.Linear(WIDTH, WIDTH), "qkv": nn.Linear(WIDTH, 3 * WIDTH), "norm": nn.LayerNorm(WIDTH)}
    model = Net(lambda m, x: block(m, m.start(x)).mean(1), **parts)
    with trackdiag.watch(model, dir=tmp_path / "record", strict=True):
        train(model, 1, lambda model: classify(model, sequences))
    (seen,) = [one for one in observations_of(trackdiag.load(tmp_path / "record")) if one.topic == STRUCTURE]
    assert seen.evidence.keys() - {"input variety"} == has


def test_advice_leaves_out_what_the_run_has():
    history = RecentHistory(["global"])
    history.observations.append(Observation(STRUCTURE, "", evidence={"pre_norm": 1.0}, level="fact"))
    options = "lower the rate", ("warm_up", "warm it up"), ("pre_norm", "use pre-norm")
    assert advise(history, *options) == "Lower the rate, or warm it up."
    for step in (1, 2, 4):
        history.add(Report(step, {"global/lr": step * 1e-4}))
    assert advise(history, *options) == "Lower the rate."


def test_a_batch_norm_whose_eps_landed_in_place_of_its_momentum_is_named():
    model = mlp(middle=[nn.Linear(24, 24), nn.BatchNorm1d(24, 0.8)])
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    assert [(f.rule, f.where) for f in fit(model, steps=16, optimizer=optimizer)] == [("norm_eps", "3")]


def test_a_model_whose_layers_are_all_in_a_plain_list_is_told_so():
    with pytest.raises(trackdiag.InputError, match="`stages` are not registered"):
        trackdiag.watch(Net(None, stages=[nn.Linear(2, 2)]))
