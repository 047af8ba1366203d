"""Loops with several optimizers, against a float64 account that the loop keeps by hand."""

import contextlib
import dataclasses
import math
import tempfile
from collections import defaultdict

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import trackdiag
from tests.conformance import oracle

pytestmark = pytest.mark.filterwarnings("error::trackdiag.TrackdiagWarning")


def net(inputs=4, outputs=4):
    # Tanh's backward reads its own output, so a gradient penalty would go round the oracle's leaf.
    return nn.Sequential(nn.Linear(inputs, 8), nn.SiLU(), nn.Linear(8, outputs))


def alarms(findings):
    return [(finding.rule, finding.where) for finding in findings if finding.severity != "info"]


@dataclasses.dataclass(frozen=True)
class Loop:
    """With "shared", one backward serves all, and a slower optimizer accumulates. With "chained", each network's loss
    goes through all of them and nothing is detached, as in a GAN."""

    periods: tuple[int, ...]
    backward: str
    zero: str = "before"
    in_place: bool = False
    toggles: bool = False
    clips: bool = False
    penalty: bool = False
    every: int = 3
    never_zeroed: str = ""
    iterations: int = 14


def run(loop, mode, folder):
    """Returns the trial, with the clock and the gradients of each step in `steps`."""

    def train(t):
        model = t.watch(nn.ModuleDict({name: net() for name in "abc"[: len(loop.periods)]}), every=loop.every)
        optimizers = {name: torch.optim.SGD(part.parameters(), 0.02, 0.5) for name, part in model.items()}
        t.steps, counts = defaultdict(dict), dict.fromkeys(model, 0)

        def zero(*names):
            for name in set(names) - {loop.never_zeroed}:
                optimizers[name].zero_grad(set_to_none=not loop.in_place)

        def backward(through, counted):
            x = output = torch.randn(16, 4, requires_grad=loop.penalty)
            for name in through:
                with t.counted(name) if name in counted else contextlib.nullcontext():
                    output = model[name](output)
            loss = (output - x.detach()).square().mean()
            if loop.penalty:
                loss = loss + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()
            loss.backward()
            t.backward_done()

        def step(name, iteration):
            norm = math.hypot(*(p.grad.double().norm() for p in model[name].parameters()))
            if loop.clips:
                nn.utils.clip_grad_norm_(model[name].parameters(), 0.05)
            used = math.hypot(*(p.grad.double().norm() for p in model[name].parameters()))
            with t.stepping(name):
                optimizers[name].step()
            counts[name] += 1
            t.steps[name][counts[name]] = {"clock": max(counts.values()), "at": iteration, "norm": norm, "used": used}

        for iteration in range(1, loop.iterations + 1):
            due = [name for name, period in zip(model, loop.periods, strict=True) if iteration % period == 0]
            if loop.backward == "shared":
                begun = [n for n, period in zip(model, loop.periods, strict=True) if (iteration - 1) % period == 0]
                zero(*begun if loop.zero == "before" else ())
                backward(model, counted=model)
                for name in due:
                    step(name, iteration)
                    zero(*[name] if loop.zero == "after" else ())
                continue
            for name in due:
                for other, part in model.items():
                    part.requires_grad_(other == name or not loop.toggles)
                zero(*[name] if loop.zero == "before" else ())
                backward(model if loop.backward == "chained" else [name], counted=[name])
                step(name, iteration)
                zero(*model if loop.zero == "after" else ())
            model.requires_grad_(True)

    return oracle.run_trial(train, mode, folder)


def assert_right(loop, folder):
    untouched, truth, watched = (run(loop, mode, folder) for mode in ("untouched", "oracle", "watched"))
    oracle.assert_same_training(untouched.state, watched.state)
    history = trackdiag.load(folder)
    most = max(map(len, truth.steps.values()))
    assert list(history.steps) == [s for s in range(1, most + 1) if s % loop.every == 0 or s in (1, 2)[: loop.every]]
    for report in history.reports:
        assert not report.withheld
        for signal, expected in truth.expected[report.step].items():
            found = report.tensors[signal]
            assert set(found) == set(expected) or (signal != "act" and set(found) > set(expected) and report.step == 1)
            for name, values in expected.items():
                oracle.assert_stats(found[name], values, (report.step, signal, name), 1e-6)
        steps = {name: own[report.step] for name, own in truth.steps.items() if report.step in own}
        for name, step in steps.items():
            assert report.scalars.get(f"measured_at/{name}", report.step) == step["clock"], (name, report.step)
            assert report.scalars[f"part_grad_norm/{name}"] == pytest.approx(step["norm"], rel=1e-4)
        together = {name: step for name, step in steps.items() if step["clock"] == report.step}
        norms = {name: step["norm"] for name, step in together.items()}
        if loop.backward == "shared":  # and those that stepped on the same backward, at a count of their own
            at = min(step["at"] for step in together.values())
            norms |= {n: s["norm"] for n, own in truth.steps.items() for s in own.values() if s["at"] == at}
        assert report.scalars["global/grad_norm"] == pytest.approx(math.hypot(*norms.values()), rel=1e-4), report.step
        before, after = (math.hypot(*(step[key] for step in together.values())) for key in ("norm", "used"))
        assert report.scalars["global/clip_factor"] == pytest.approx(after / before, rel=1e-4)
        assert report.scalars["global/stale_gradients"] == 0
    assert not alarms(history.findings) and not alarms(trackdiag.diagnose(history))


LOOPS = st.builds(
    Loop,
    periods=st.lists(st.sampled_from([1, 1, 2, 3]), min_size=1, max_size=3).map(tuple),
    backward=st.sampled_from(["shared", "separate", "chained"]),
    zero=st.sampled_from(["before", "after"]),
    in_place=st.booleans(),
    toggles=st.booleans(),
    clips=st.booleans(),
    penalty=st.booleans(),
    every=st.sampled_from([1, 3]),
)


@pytest.mark.slow
@settings(max_examples=25)
@given(LOOPS)
@example(Loop((1, 2), "chained", iterations=70))  # long enough for every rule that waits
def test_any_correct_loop_has_every_number_right_and_no_finding(loop):
    with tempfile.TemporaryDirectory() as folder:
        assert_right(loop, folder)


@pytest.mark.parametrize("backward", ["shared", "separate", "chained"])
@pytest.mark.parametrize(("periods", "culprit"), [((1, 1), "a"), ((1, 1, 1), "c"), ((1, 3), "b"), ((2, 1), "a")])
@pytest.mark.mostly_slow
def test_the_optimizer_that_is_never_zeroed_is_named(periods, culprit, backward, tmp_path):
    run(Loop(periods, backward, never_zeroed=culprit), "watched", tmp_path)
    history = trackdiag.load(tmp_path)
    assert alarms(history.findings) == alarms(trackdiag.diagnose(history)) == [("stale_gradients", culprit)]
    assert f"The gradients of {culprit} carry over" in history.findings[0].message


@pytest.mark.parametrize("zero", [None, "none", "in place", "data"])
def test_a_lone_temperature_is_stale_only_if_it_is_never_zeroed(zero):
    actor, temperature = net(), nn.Module()
    temperature.log_alpha = alpha = nn.Parameter(torch.zeros(()))
    optimizers = [torch.optim.Adam(part.parameters()) for part in (actor, temperature)]
    with trackdiag.watch({"actor": actor, "temperature": temperature}, strict=True) as monitor:
        for _ in range(8):
            optimizers[0].zero_grad()
            actor(torch.randn(4, 4)).square().mean().backward()
            optimizers[0].step()
            if zero == "data" and alpha.grad is not None:
                alpha.grad.data.zero_()
            elif zero:
                optimizers[1].zero_grad(set_to_none=zero == "none")
            alpha.exp().backward()
            optimizers[1].step()
    assert alarms(monitor.findings) == ([] if zero else [("stale_gradients", "temperature")])


def test_an_optimizer_whose_weights_are_used_without_a_call_gets_no_warning():
    model = nn.ModuleDict({"body": net(), "prompt": nn.Embedding(3, 4)})
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in model.values()]
    with trackdiag.watch(model, strict=True) as monitor:
        for optimizer in optimizers:
            model.zero_grad()
            (model["prompt"].weight if optimizer is optimizers[1] else model["body"](torch.ones(2, 4))).sum().backward()
            optimizer.step()
    assert not monitor.latest.withheld and "prompt.weight" in monitor.latest.tensors["grad"]


@pytest.mark.parametrize("signals", [("grad",), ("grad", "act")])
def test_networks_that_are_frozen_except_during_their_own_step(signals):
    model, norms = nn.ModuleDict({"g": net(), "d": net()}).requires_grad_(False), defaultdict(list)
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.01) for name, part in model.items()}
    with trackdiag.watch(model, every=4, signals=signals, strict=True) as monitor:
        for step in range(1, 9):
            for name, optimizer in optimizers.items():
                model[name].requires_grad_(True)
                optimizer.zero_grad()
                model["d"](model["g"](torch.randn(4, 4))).square().mean().backward()
                model[name].requires_grad_(False)
                norms[step].append(float(nn.utils.clip_grad_norm_(model[name].parameters(), 0.01)))
                optimizer.step()
    found = trackdiag.load(monitor.dir).series("global/grad_norm")
    assert found.values.tolist() == pytest.approx([math.hypot(*norms[step]) for step in (1, 2, 4, 8)], rel=1e-5)


def test_a_mistake_in_a_delayed_actor_is_found_on_the_shared_clock():
    model = nn.ModuleDict({"actor": net(), "critic": net(4, 1)})
    optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in model.items()}
    with trackdiag.watch(model, every=10, strict=True) as monitor:
        for step in range(1, 141):
            for name in ["critic"] + ["actor"] * (step % 2 == 0):
                hidden = model["actor"][:2](torch.randn(16, 4)).detach()  # the mistake
                optimizers[name].zero_grad()
                model["critic"](model["actor"][2](hidden)).square().mean().backward()
                optimizers[name].step()
    history = trackdiag.load(monitor.dir)
    for findings in (history.findings, trackdiag.diagnose(history)):
        assert [(f.rule, f.where, f.step) for f in findings] == [("no_gradient", "actor.0", 60)]
    assert history.report(30).scalars["measured_at/actor"] == 60 and history.series("part_lr/actor").values[-1] == 1e-3


def test_the_networks_inside_one_part_have_norms_of_their_own():
    extractor = nn.ModuleDict({"policy_net": net(), "value_net": net()})
    model = nn.ModuleDict({"extractor": extractor, "trunk": nn.Sequential(net(), net())})
    with trackdiag.watch(model) as monitor:
        sum(part(model["trunk"](torch.randn(4, 4))).sum() for part in extractor.values()).backward()
        torch.optim.SGD(model.parameters()).step()
    found = {key.partition("/")[2]: value for key, value in monitor.latest.scalars.items() if "part_grad_norm" in key}
    names = "extractor", "trunk", "extractor.policy_net", "extractor.value_net"
    wanted = {name: math.hypot(*(p.grad.norm() for p in model.get_submodule(name).parameters())) for name in names}
    assert found == pytest.approx(wanted, rel=1e-5)
