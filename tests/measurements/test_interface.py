"""`watch(measure=...)` as a user meets it: the choice, the errors, and where the values go."""

import random

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trackdiag
from tests.support.offline import finished
from tests.support.toy import mlp, train
from trackdiag import Finding, Measurement, Metric, TensorBoardSink, TrackdiagWarning, load, watch
from trackdiag.measurements.catalog import BUILT_IN, DEFAULTS


class Peak(Measurement):
    metrics = (Metric("peak", "The largest magnitude in a module's output.", pool="max"),)

    def on_forward(self, call):
        return {"peak": call.output.abs().amax()}


def measurement(*metrics, **members):
    return type("Mine", (Measurement,), {"metrics": tuple(Metric(m, "A number.") for m in metrics), **members})()


def prefixes(steps=1, **options):
    model = mlp()
    with watch(model, strict=True, **options) as monitor:
        train(model, steps)
    return {key.partition("/")[0] for key in monitor.latest.scalars} - {"global", "part_grad_norm"}


def test_a_users_metric_reaches_the_record_the_rules_wandb_and_tensorboard(run):
    def too_high(history):
        if history.step == 4:
            return Finding("too_high", "info", "2", 4, "It is high.", {"peak": history.by_layer("peak")["2"]}, "")

    model = mlp()
    options = {"rules": [too_high], "sinks": [TensorBoardSink("events")], "commit": True, "strict": True}
    with watch(model, measure=[Peak()], **options) as monitor:
        train(model, 4)
    history = load(monitor.dir)
    wanted = {r.step: max(-r.tensors["act"]["2"].min, r.tensors["act"]["2"].max) for r in history.reports}
    assert history.series("peak/2").values.tolist() == list(wanted.values()) and list(wanted) == [1, 2, 4]
    assert history.metrics["peak"] == Peak.metrics[0]
    assert [finding.evidence for finding in monitor.findings] == [{"peak": wanted[4]}]
    assert trackdiag.diagnose(history, [too_high]) == monitor.findings
    assert finished(run).series("peak/2") == pytest.approx(wanted)
    events = EventAccumulator("events").Reload().Scalars("peak/2")
    assert {event.step: event.value for event in events} == pytest.approx(wanted)


def test_defaults_follow_their_signal_and_what_is_asked_for_runs_without_it():
    def metrics(names):
        return {metric.name for name in names for metric in BUILT_IN[name].metrics}

    defaults, everything = prefixes(), prefixes(measure="all")
    assert {"dead_units", "dormant_units", "sample_similarity"} <= defaults <= metrics(DEFAULTS)
    assert defaults == everything & metrics(DEFAULTS) - {"underflow_share"}  # which by default needs float16
    assert prefixes(measure=Peak()) == {*defaults, "peak"}
    assert prefixes(measure=False) == set()
    assert prefixes(signals=["grad", "act_grad"]) == set()
    assert prefixes(signals=["update"]) == defaults & metrics(["plasticity", "optimizer"]) - {"group_grad_norm"}
    assert prefixes(signals=[], measure=["dead_units", Peak()]) == {"dead_units", "dormant_units", "peak"}
    assert prefixes(signals=[], measure="all") == everything - {"group_grad_norm"}


@pytest.mark.parametrize(
    ("measure", "error", "words"),
    [
        ("atention", ValueError, "no measurement 'atention'.*attention"),
        ("dormant_units", ValueError, "a metric of 'dead_units'"),
        (Peak, TypeError, r"write Peak\(\)"),
        ([len], TypeError, "instances of trackdiag.Measurement"),
        ([Peak(), Peak()], ValueError, "'peak' of Peak is already used by the measurement Peak"),
        (measurement("saturation", on_forward=print), ValueError, "already used by the measurement Saturation"),
        (measurement("grad_norm", on_forward=print), ValueError, "already used by trackdiag's own keys"),
        (measurement(on_forward=print), TypeError, "must be a tuple of Metrics"),
        (measurement("x", on_foward=print), ValueError, "Mine.on_foward is not a hook.*are on_forward"),
        (measurement("x", on_forward=print, on_backwards=print), ValueError, "on_backwards is not.*are on_backward,"),
        (measurement("x", on_forward=print, between_module=print), ValueError, "are between_modules"),
        (measurement("x", _on_forward=print), ValueError, "none of the hooks"),
        (measurement("x", on_forward=print, totals={"n": "sum"}), ValueError, "both totals and derive"),
        (measurement("x", on_function=print, functions=["rellu"]), ValueError, "names in torch.nn.functional"),
    ],
)
def test_a_wrong_choice_is_an_error_at_the_call(measure, error, words, tmp_path):
    with pytest.raises(error, match=words):
        watch(mlp(), measure=measure)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"name": "a/b"}, "letters, digits"), ({"pool": "median"}, "mean, max"), ({"bounds": (1, 0)}, r"\(low, high\)")],
)
def test_a_wrong_metric_is_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        Metric(**{"name": "x", "doc": "A number.", **arguments})


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"on_forward": lambda self, call: 1 / 0}, "ZeroDivisionError"),
        ({"on_backward": lambda self, call, grad: 1 / 0}, "ZeroDivisionError"),
        ({"on_step": lambda self, param: 1 / 0}, "ZeroDivisionError"),
        ({"on_forward": lambda self, call: {"n": 1}, "totals": {"n": "sum"}, "derive": lambda *_: 1 / 0}, "in derive"),
        ({"on_forward": lambda self, call: {"y": 1}}, "does not declare"),
        ({"on_forward": lambda self, call: {"x": call.output}}, r"has shape \(32, 16\)"),
        ({"on_forward": lambda self, call: call.output.max()}, "a dict by metric name"),
    ],
)
def test_a_measurement_that_fails_gives_one_warning_and_the_rest_go_on(members, words):
    model, measure = mlp(), [measurement("x", **members), Peak()]
    with pytest.warns(TrackdiagWarning, match=words) as told, watch(model, every=1, measure=measure) as monitor:
        train(model, 3)
    assert len(told) == 1 and "the measurement Mine failed" in str(told[0].message)
    reports = load(monitor.dir).reports
    assert [("peak/0" in r.scalars, "x/0" in r.scalars, set(r.withheld)) for r in reports] == [
        (True, False, {"mine"})
    ] * 3
    with pytest.raises((ZeroDivisionError, ValueError, TypeError)):
        prefixes(measure=measurement("x", **members))


def test_hooks_run_only_on_sampled_steps_and_their_random_draws_are_undone():
    calls = []

    def on_forward(_self, call):
        calls.append(call.name)
        return {"x": torch.rand(()) + random.random()}

    def trained(**options):
        torch.manual_seed(0)
        random.seed(0)
        model = mlp()
        with watch(model, every=10, strict=True, **options):
            train(model, 15)
        return model[0].weight.tolist(), random.random()

    assert trained(measure=measurement("x", on_forward=on_forward)) == trained()
    assert calls == ["0", "1", "2"] * len([1, 2, 4, 8, 10])


def test_on_step_gets_the_optimizers_state_and_group():
    def on_step(_self, param):
        return {"moment": param.state["exp_avg"].norm() / param.grad.norm(), "rate": param.group["lr"]}

    model = mlp()
    with watch(model, measure=measurement("moment", "rate", on_step=on_step), include="2", strict=True) as monitor:
        train(model, 1, torch.optim.Adam(model.parameters(), lr=0.25, betas=(0.8, 0.9)))
    own = {key: value for key, value in monitor.latest.scalars.items() if key.startswith(("moment/", "rate/"))}
    assert own == pytest.approx(
        {"moment/2.weight": 0.2, "moment/2.bias": 0.2, "rate/2.weight": 0.25, "rate/2.bias": 0.25}
    )


def test_a_gradient_that_an_unknown_scaler_multiplied_is_withheld():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    slope = measurement("x", on_backward=lambda self, call, grad: {"x": grad.norm()})
    with pytest.warns(TrackdiagWarning, match="scaler=scaler"), watch(model, measure=slope) as monitor:
        scaler.scale(model(torch.randn(4, 6)).mean()).backward()
        scaler.step(torch.optim.SGD(model.parameters(), lr=0.1))
    assert "mine" in monitor.latest.withheld and "x/0" not in monitor.latest.scalars
