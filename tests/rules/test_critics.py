"""Which programs have a discriminator or a critic, and how the rules on gradients judge those that do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trackdiag
from tests.checks.programs import WIDTH, examples, mlp
from tests.rules.test_false_alarms import judged
from trackdiag import Report
from trackdiag.core.observations import CRITIC, MOVING_TARGETS, Observation, data_counts
from trackdiag.reduce import partials
from trackdiag.rules.dynamics.gradients import VanishingGradients
from trackdiag.store.history import observations_of


def two_networks():
    model = nn.ModuleDict({"maker": nn.Linear(WIDTH, WIDTH), "judge": mlp(outputs=1)})
    return model, *(torch.optim.SGD(part.parameters(), 0.01) for part in model.values())


def critics_of(model, step, steps=10):
    with trackdiag.watch(model, dir="run", run=False, strict=True):
        for count in range(1, steps + 1):
            model.zero_grad()
            step(count)
    seen = observations_of(trackdiag.load("run"))
    critics = [one.where for one in seen if one.topic == CRITIC]
    assert any(one.topic == MOVING_TARGETS for one in seen) == bool(critics)
    return critics


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("is_relativistic", [False, True])
def test_a_critic_is_recognised_whatever_its_loss_and_however_rarely_the_generator_trains(every, is_relativistic):
    model, of_maker, of_judge = two_networks()

    def step(count):
        real, made = examples()[0], model.maker(examples()[0])
        (model.judge(made.detach()) - model.judge(real)).mean().backward()
        of_judge.step()
        if count % every == 0:
            ((model.judge(real) if is_relativistic else 0) - model.judge(made)).mean().backward()
            of_maker.step()

    assert critics_of(model, step) == ["judge"]


def test_a_critic_is_recognised_in_a_model_so_large_that_only_two_passes_are_traced(monkeypatch):
    monkeypatch.setattr("trackdiag.tracing.schedule._WORK", 0)
    model, of_maker, of_judge = two_networks()

    def step(_):
        model.judge(examples()[0]).mean().backward()
        of_judge.step()
        model.judge(model.maker(examples()[0])).mean().backward()
        of_maker.step()

    assert critics_of(model, step) == ["judge"]


@pytest.mark.parametrize(
    "trains_the_body", [lambda _: True, lambda n: n > 3, lambda n: n > 12, lambda n: n % 2, lambda n: n % 3 != 1]
)
@pytest.mark.filterwarnings("ignore:act and act_grad withheld")  # when the body steps with no gradient
@pytest.mark.parametrize("always_steps", [False, True])
def test_a_head_is_no_critic_though_it_has_its_own_optimizer_and_at_times_trains_alone(trains_the_body, always_steps):
    model, of_body, of_head = two_networks()

    def step(count):
        made = model.maker(examples()[0])
        F.mse_loss(model.judge(made if trains_the_body(count) else made.detach()), torch.randn(32, 1)).backward()
        if always_steps or trains_the_body(count):
            of_body.step()
        of_head.step()

    assert critics_of(model, step, steps=40) == []
    assert "lowest target" in data_counts(observations_of(trackdiag.load("run")))[0].evidence


def test_a_probe_that_goes_on_to_fine_tuning_is_no_critic():
    model, _, of_head = two_networks()
    of_both = torch.optim.SGD(model.parameters(), 0.01)

    def step(count):
        model.maker.requires_grad_(count > 3)
        model.judge(model.maker(examples()[0])).square().mean().backward()
        (of_both if count > 3 else of_head).step()

    assert critics_of(model, step) == []


def test_a_classifier_that_takes_its_inputs_gradient_is_no_critic():
    model = mlp()
    optimizers = [torch.optim.SGD([p for p in model.parameters() if p.ndim == ndim], 0.01) for ndim in (1, 2)]

    def step(_):
        x, y = examples()
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.zero_grad()
        F.cross_entropy(model(x.detach() + 0.01 * x.grad.sign()), y).backward()
        for optimizer in optimizers:
            optimizer.step()

    assert critics_of(model, step) == []


def test_a_batch_with_no_positive_example_makes_no_critic():
    model = two_networks()[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(count):
        labels = (torch.arange(32) < count % 3).float().view(32, 1)
        F.binary_cross_entropy_with_logits(model.judge(model.maker(examples()[0])), labels).backward()
        optimizer.step()

    assert critics_of(model, step) == []


def with_gradients(step, **networks):
    sizes = {f"{name}.{i}.weight": size for name, own in networks.items() for i, size in enumerate(own)}
    table = partials.summarise({name: [partials.constant(size, 4)] for name, size in sizes.items()}, False)
    return Report(step, {}, {"grad": table})


@pytest.mark.parametrize("names", [("judge", "maker"), ("0", "1"), ("gan.d", "gan.d_maker")])
@pytest.mark.parametrize(
    ("first", "second", "has_a_critic", "found"),
    [
        ([1] * 4, [1e-6] * 4, True, []),
        ([1e-6] * 4, [1] * 4, True, []),
        ([1] * 4, [1e-6] * 4, False, ["exploding_gradients"]),  # these are then the two halves of an agent's network
        ([1e6, 1e4, 1e2, 1], [1e6] * 4, True, ["exploding_gradients"]),
        ([1e-6] * 4, [1e-6, 1e-4, 1e-2, 1], True, ["vanishing_gradients"]),
    ],
)
def test_a_critics_depth_is_judged_apart(names, first, second, has_a_critic, found):
    facts = [
        Observation(topic, "", where=names[0], level="fact") for topic in [MOVING_TARGETS] + [CRITIC] * has_a_critic
    ]
    reports = [with_gradients(step, **{names[0]: first, names[1]: second}) for step in (1, 2, 4, 50, 100)]
    assert [rule for rule, _ in judged(reports, *facts)] == found


def test_a_fault_shows_in_a_sample_though_its_network_is_one_of_several():
    report = with_gradients(1, **{"gan.d": [1] * 4, "gan.g": [1e-6, 1e-4, 1e-2, 1]})
    assert VanishingGradients().shows_in(report, "gan.g.0")
    assert not VanishingGradients().shows_in(report, "gan.d.0")


@pytest.mark.parametrize(("growing", "found"), [("maker", []), ("judge", ["exploding_gradients"])])
def test_a_generators_gradient_may_grow_with_the_critics_slope(growing, found):
    model, of_maker, of_judge = two_networks()
    for optimizer in (of_maker, of_judge):
        optimizer.param_groups[0]["lr"] = 1e-9
    with trackdiag.watch(model, run=False, strict=True, every=5) as monitor:
        for count in range(1, 61):
            scale = {"maker": 1, "judge": 1, growing: 1 if count < 30 else 1e5}
            model.zero_grad()
            made = model.maker(examples()[0])
            (scale["judge"] * (model.judge(made.detach()) - model.judge(examples()[0]))).mean().backward()
            of_judge.step()
            if count % 5 == 1:
                (-scale["maker"] * model.judge(made)).mean().backward()
                of_maker.step()
    assert [finding.rule for finding in monitor.findings if finding.rule == "exploding_gradients"] == found
