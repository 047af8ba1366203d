import copy
import gc
import math
import pickle
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import trackdiag
from tests.support.toy import ROOT, mlp, python, train
from trackdiag import TrackdiagWarning, load, watch
from trackdiag.reduce import OneByOne
from trackdiag.sampling import reducing


@pytest.mark.parametrize(
    ("every", "steps", "sampled"),
    [(50, 120, [1, 2, 4, 8, 16, 32, 50, 100]), (8, 20, [1, 2, 4, 8, 16]), (1, 3, [1, 2, 3]), (50, 3, [1, 2])],
)
def test_cadence(every, steps, sampled):
    with watch(model := mlp(), every=every, strict=True) as monitor:
        train(model, steps)
    assert [report.step for report in load(monitor.dir).reports] == sampled


@pytest.mark.parametrize(
    ("checks", "files"),
    [(False, set()), (True, {"modules.py", "networks.py", "kept_batches.py", "isolation.py", "stopwatch.py"})],
)
def test_an_unsampled_step_runs_only_the_hook_on_the_root_in_forward_and_nothing_in_backward(checks, files):
    def ours_in(function):
        called = set()
        sys.setprofile(lambda frame, *_: called.add(Path(frame.f_code.co_filename)))
        result = function()
        sys.setprofile(None)
        return result, {file.name for file in called if file.is_relative_to(ROOT / "trackdiag")}

    with watch(model := mlp(), checks=checks, strict=True) as monitor:
        train(model, 20, after=lambda _, loss: monitor.log({"loss": loss}))
        monitor.flush()
        loss, in_forward = ours_in(lambda: model(torch.randn(4, 6)).sum())
        assert (in_forward, ours_in(loss.backward)[1]) == (files, set())


def test_logged_values_are_kept_at_every_step_and_join_their_sample():
    model, losses = mlp(), []
    with watch(model, every=4) as monitor:
        train(
            model,
            5,
            after=lambda step, loss: (monitor.log({"loss": loss, "n": {"a": step}}), losses.append(loss.item())),
        )
        with pytest.warns(TrackdiagWarning, match=r"'grid' is a Tensor of shape \(2,\)"):
            monitor.log({"grid": torch.ones(2)})
    history = load(monitor.dir)
    assert history.logged["loss"].values.tolist() == losses and history.series("n/a").steps.tolist() == [1, 2, 3, 4, 5]
    assert history.reports[-1].scalars["loss"] == losses[3]


@pytest.mark.parametrize(
    ("options", "parameters", "modules"),
    [
        ({"include": "0"}, {"0.weight", "0.bias"}, {"0"}),
        ({"include": ["*.weight", "1"]}, {"0.weight", "2.weight"}, {"1"}),
        ({"exclude": ["*.bias", "2"]}, {"0.weight"}, {"0", "1"}),
    ],
)
def test_include_and_exclude_leave_the_global_norm_whole(options, parameters, modules):
    with watch(model := mlp(), strict=True, **options) as monitor:
        train(model, 1)
    (report,) = load(monitor.dir).reports
    assert set(report.tensors["grad"]) == set(report.tensors["update"]) == parameters
    assert set(report.tensors["act"]) == modules
    whole = torch.cat([p.grad.double().flatten() for p in model.parameters()]).norm()
    assert report.scalars["global/grad_norm"] == pytest.approx(float(whole))


@pytest.mark.parametrize("signal", ["param", "grad", "update", "act", "act_grad"])
def test_one_signal_and_no_histograms(signal):
    with watch(model := mlp(), signals=[signal], histograms=False, strict=True) as monitor:
        train(model, 2)
    tensors = load(monitor.dir).reports[-1].tensors
    assert list(tensors) == [signal] and {stats.histogram for stats in tensors[signal].values()} == {None}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"every": 0}, ValueError, "every must be 1 or more"),
        ({"every": 2.5}, TypeError, "whole number"),
        ({"signals": ["grads"]}, ValueError, "param, grad, update, act, act_grad"),
        ({"include": "0.wieght"}, ValueError, "nearest names are: 0.weight"),
        ({"exclude": "*"}, ValueError, "nothing to watch"),
        ({"optimizer": "adam"}, TypeError, "torch optimizer"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, ValueError, "none of the model's parameters"),
        ({"scaler": 1024}, TypeError, "GradScaler"),
        ({"run": "my-run"}, TypeError, "W&B run"),
        ({"probes": [3]}, TypeError, "callable"),
        ({"sinks": [print]}, TypeError, "log"),
        ({"dir": "/dev/null/record"}, ValueError, "cannot write"),
    ],
)
def test_a_wrong_argument_raises_at_once_and_leaves_nothing(options, error, words, tmp_path):
    with pytest.raises(error, match=words):
        watch(mlp(), **options)
    assert not list(tmp_path.iterdir()) and not torch.nn.modules.module._has_any_global_hook()


def test_a_watch_that_saw_no_step_says_why():
    with pytest.warns(TrackdiagWarning, match="no optimizer step.*another model"), watch(mlp()) as monitor:
        train(mlp(), 2)
    assert load(monitor.dir).reports == []


def test_only_the_given_optimizer_is_followed():
    model = mlp()
    first, last = torch.optim.SGD(model[0].parameters()), torch.optim.SGD(model[2].parameters())
    with watch(model, last, every=1, strict=True) as monitor:
        train(model, 3, first)
        train(model, 2, last)
    assert [set(r.tensors["update"]) for r in load(monitor.dir).reports] == [{"2.weight", "2.bias"}] * 2


def test_after_close_no_hook_and_no_reference_is_left():
    from torch.optim import optimizer

    model = mlp()
    monitor = watch(model, every=1, saliency=True, probes=[lambda model: 1.0])
    train(model, 3)
    pending = model(torch.randn(2, 6))
    monitor.close()
    monitor.close()
    assert not torch.nn.modules.module._has_any_global_hook()
    assert not optimizer._global_optimizer_pre_hooks and not optimizer._global_optimizer_post_hooks
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None
    pending.sum().backward()
    assert monitor.step == 3


def test_watching_a_model_again_replaces_the_first_watch(capsys):
    model = mlp()
    first = watch(model)
    train(model, 2)
    with watch(model) as second:
        train(model, 1)
    assert first.closed and "replaces" in capsys.readouterr().err
    assert (load(first.dir).steps, load(second.dir).steps) == ((1, 2), (1,))


def test_two_watches_of_one_model_agree_and_two_models_stay_apart():
    one, other = mlp(), mlp()
    with watch(one, dir="a", saliency=True), watch(one, dir="b", saliency=True), watch({"net": other}, dir="c"):
        train(one, 2)
        train(other, 1)
    assert load("a").reports == load("b").reports and len(load("a").reports) == 2
    assert load("c").steps == (1,) and "net.0.weight" in load("c").reports[0].tensors["grad"]


def test_a_monitor_kept_on_the_model_does_not_stop_copying():
    model = mlp()
    with watch(model) as model.monitor:
        train(model, 1)
        assert copy.deepcopy(model).monitor is model.monitor and pickle.loads(pickle.dumps(model)).monitor is None


class BrokenSink:
    def log(self, report):
        raise OSError("no room")

    def close(self):
        pass


@pytest.mark.parametrize("part", ["sink", "probe", "activations", "parameters"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_fault_warns_once_and_training_goes_on_unless_strict(part, strict, monkeypatch):
    def fail(*_):
        raise OSError("no room")

    if part in ("activations", "parameters"):
        monkeypatch.setattr(OneByOne if part == "activations" else reducing, "reduce", fail)
    options = {
        "sink": {"sinks": [BrokenSink()]},
        "probe": {"probes": [fail]},
        "parameters": {"signals": ["param", "act"]},
    }
    model = mlp()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with watch(model, every=1, strict=strict, **options.get(part, {})) as monitor:
                train(model, 5)
        except OSError:
            assert strict
            return
    assert not strict and len(caught) == 1 and "no room" in str(caught[0].message)
    last = load(monitor.dir).reports[-1]
    assert last.step == 5 and (part == "sink" or "no room" in "".join(last.withheld.values()))
    assert part != "activations" or "act" not in last.tensors


def test_nan_is_counted_and_never_fatal():
    model = mlp()
    with torch.no_grad():
        model[0].weight[0, :2] = torch.tensor([math.nan, math.inf])
    with watch(model, strict=True) as monitor:
        train(model, 2)
    first, second = load(monitor.dir).reports
    assert first.tensors["param"]["0.weight"].nonfinite == 2 and math.isfinite(first.tensors["param"]["0.weight"].std)
    assert math.isnan(second.scalars["global/grad_norm"]) and second.tensors["param"]["2.bias"].histogram is None


def test_tracked_saliency_is_that_of_the_sampled_batch_before_the_update():
    class Scales(nn.Linear):
        def forward(self, x):
            x /= 2
            return super().forward(x)

    model = Scales(6, 3)
    wanted = (model.weight.detach().double() / 2).square().sum(0)
    with watch(model, saliency=True, strict=True) as monitor:
        train(model, 1)
    assert load(monitor.dir).reports[0].attributions["saliency"].values == pytest.approx(wanted.numpy())


def test_saliency_that_cannot_be_had_is_withheld_with_its_reason():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.warns(TrackdiagWarning, match="saliency withheld.*not called"), watch(model, saliency=True):
        model.forward(torch.randn(2, 6)).sum().backward()
        optimizer.step()


def test_probes_keep_their_own_cadence():
    model, x = mlp(), torch.randn(8, 6)
    fixed = trackdiag.probe(lambda: trackdiag.saliency(model, x), name="fixed", every=3)

    def size(model):
        return model[0].weight.norm()

    with watch(model, every=4, probes=[fixed, size], strict=True) as monitor:
        train(model, 6)
    history = load(monitor.dir)
    assert history.attribution_steps() == {"fixed": [3, 6]} and history.series("probe/size").steps.tolist() == [1, 2, 4]
    assert history.reports[-1].attributions["fixed"] == trackdiag.saliency(model, x)


@pytest.mark.slow
def test_a_watch_that_is_never_closed_is_whole_at_exit_and_loads_neither_wandb_nor_hydra():
    python(
        "-c",
        "import sys, trackdiag; from tests.support.toy import *\n"
        "model = mlp(); trackdiag.watch(model, dir='kept'); train(model, 4)\n"
        "assert not {'wandb', 'hydra'} & set(sys.modules)",
    )
    assert load("kept").steps == (1, 2, 4)


@pytest.mark.slow
def test_a_process_forked_after_watch_trains_on():
    code = (
        "import os, trackdiag; from tests.support.toy import *\n"
        "model = mlp(); trackdiag.watch(model, every=1, dir='kept')\n"
        "if os.fork(): assert os.wait()[1] == 0; train(model, 1)\n"
        "else: train(model, 30); os._exit(0)"
    )
    assert "forked after watch" in python("-c", code).stderr and load("kept").steps == (1,)


def test_a_rerun_cell_lets_go_of_the_earlier_model():
    gone = []
    for _ in range(3):
        monitor = watch(model := mlp())
        train(model, 3)
        gone.append(weakref.ref(model))
    monitor.close()
    gc.collect()
    assert [reference() is None for reference in gone] == [True, True, False]


def test_any_statistic_can_be_read_as_a_series():
    with watch(model := mlp(), dir="record"):
        train(model, 4)
    history = load("record")
    assert history.series("act_grad_max/0").values.tolist() == [r.tensors["act_grad"]["0"].max for r in history.reports]
    assert history.series("update_ratio/0.bias").values.tolist() == [
        r.update_ratios()["0.bias"] for r in history.reports
    ]
    with pytest.raises(KeyError, match="nearest keys are: global/grad_norm"):
        history.series("global/gradnorm")


@pytest.mark.parametrize(
    "clip", [lambda g: None, lambda g: g.data.clamp_(-1e-3, 1e-3), lambda g: g.data.mul_(0.5), lambda g: g.mul_(0.5)]
)
def test_the_clip_factor_of_large_gradients_however_they_were_clipped(clip):
    model = nn.Sequential(*(nn.Linear(300, 300, bias=False) for _ in range(4)))
    with watch(model, dir="record", strict=True):
        model(torch.randn(4, 300)).sum().backward()
        before = torch.cat([p.grad.double() for p in model.parameters()]).norm()
        for parameter in model.parameters():
            clip(parameter.grad)
        torch.optim.SGD(model.parameters()).step()
    after = torch.cat([p.grad.double() for p in model.parameters()]).norm()
    assert load("record").reports[0].scalars["global/clip_factor"] == pytest.approx(float(after / before), rel=1e-9)
