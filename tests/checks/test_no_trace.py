"""The checks keep the promises: they change no training, leave nothing behind, and say what they did not check."""

import collections
import contextlib
import copy
import io
import pickle
import random
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import trackdiag
from tests.checks.programs import Net, classify, examples, fit, mlp, sequences
from trackdiag.cli import main
from trackdiag.measurements.checks.shapes import Shapes


def train(model, steps, loss_of=classify, after=lambda step: None):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        after(step)


class RunningMean:
    def __init__(self):
        self.count, self.mean = 0, np.zeros(12, np.float32)

    def __call__(self, x):
        self.count += 1
        self.mean += (x.mean(0).numpy() - self.mean) / self.count
        return x - torch.from_numpy(self.mean)


def with_an_object():
    return Net(lambda m, x: m.body(m.centre(x)), body=mlp(), centre=RunningMean())


def with_generators():
    own = torch.Generator().manual_seed(1)
    return Net(lambda m, x: m.body(x + 0.1 * torch.randn(x.shape, generator=own) * random.random()), body=mlp())


def with_a_tensor_outside():
    calls = torch.zeros(())
    return Net(lambda m, x: m.body(x) / calls.add_(1).sqrt(), body=mlp())


def that_writes_to_its_weights():
    return Net(lambda m, x: (m.body[0].weight.data.mul_(0.99), m.body(x))[1], body=mlp())


def with_a_momentum_encoder():
    def forward(m, x):
        for key, query in zip(m.key.parameters(), m.query.parameters(), strict=True):
            key.data = 0.9 * key.data + 0.1 * query.data
        return m.query(x) + m.key(x)

    return Net(forward, query=mlp(), key=mlp().requires_grad_(False))


def with_nested_containers():
    def forward(m, x):
        m.seen["sizes"].append(len(x))
        m.logs["by name"]["sizes"].append(len(x))
        return m.body(x) * len(m.seen["sizes"]) / 3 + 0.1 * m.body(-x) * len(m.logs["by name"]["sizes"])

    return Net(forward, body=mlp(), seen=collections.defaultdict(list), logs={"by name": {"sizes": []}})


def with_a_large_bank():
    model = Net(lambda m, x: m.body(x) * m.bank.add_(0.01)[0], body=mlp())
    model.register_buffer("bank", torch.ones(1 << 21))
    return model


def with_norms_and_dropout():
    return mlp(middle=[nn.BatchNorm1d(24), nn.Dropout(), nn.utils.parametrizations.spectral_norm(nn.Linear(24, 24))])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        with_an_object,
        with_generators,
        with_a_tensor_outside,
        that_writes_to_its_weights,
        with_a_momentum_encoder,
        with_nested_containers,
        with_a_large_bank,
        with_norms_and_dropout,
    ],
)
def test_a_probe_pass_changes_nothing_in_a_model_with_state(build, autocast):
    def trained(watched):
        torch.manual_seed(0)
        random.seed(0)
        model = build()
        monitor = trackdiag.watch(model, strict=True) if watched else None
        with torch.autocast("cpu", enabled=autocast):
            train(model, 10, after=lambda _: torch.clear_autocast_cache())
        monitor and monitor.close()
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, trained(False), trained(True)))


def test_a_probe_pass_takes_a_few_examples():
    sizes = []
    fit(Net(lambda m, x: (sizes.append(len(x)), m.body(x))[1], body=mlp()), steps=40)
    assert sizes.count(32) == 40 and 0 < sizes.count(3) == len(sizes) - 40 <= 4


@pytest.mark.parametrize("steps", [2, 20])
@pytest.mark.parametrize("recurrent", [False, True])
def test_copies_and_pickles_hold_nothing_of_ours(steps, recurrent):
    model, x = (nn.GRU(12, 4, batch_first=True), sequences()[0]) if recurrent else (mlp(), examples()[0])
    with trackdiag.watch(model, strict=True):
        train(model, steps, lambda m: m(x)[0].square().mean())
        torch.save(model, saved := io.BytesIO())
        assert b"trackdiag" not in pickle.dumps(model) + saved.getvalue()
        twin, replica = copy.deepcopy(model), model._replicate_for_data_parallel()
        assert all(vars(module).get("_compiled_call_impl") is None for module in twin.modules())
        assert recurrent or torch.equal(torch.jit.script(model)(x), twin(x))
        replica.forward = lambda _: "the replica's own forward"
        assert replica(x) == "the replica's own forward"
    assert not any("_compiled_call_impl" in vars(module) for module in model.modules())


def test_a_model_that_holds_a_loss_function_can_be_saved_at_any_step():
    def save(_):
        torch.save(model, saved := io.BytesIO())
        assert b"trackdiag" not in saved.getvalue() and pickle.loads(pickle.dumps(F.cross_entropy)) == model.loss

    model = mlp()
    model.loss = F.cross_entropy
    with trackdiag.watch(model, every=10, strict=True):
        train(model, 12, lambda m: m(examples()[0]).square().mean(), save)
    assert sys.modules["torch.nn.functional"] is F


def test_torch_is_as_it_was_once_a_look_has_ended():
    def state():
        return (
            torch.autograd.backward,
            *vars(F).values(),
            torch.is_anomaly_enabled(),
            torch.is_anomaly_check_nan_enabled(),
        )

    before, changed = state(), []
    with trackdiag.watch(model := mlp(), measure=False, strict=True) as monitor:
        # A broadcast by hand, whose line takes anomaly mode to find.
        train(
            model,
            110,
            lambda m: (m(examples()[0])[:, :1] - torch.randn(32)).square().mean(),
            lambda step: all(map(lambda a, b: a is b, state(), before)) or changed.append(step + 1),
        )
    assert changed == [2, 3, 4, 5, 6, 7, 8, 16, 32, 100] and monitor.findings[0].source


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_is_left_as_the_user_had_it():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0.01)
    with trackdiag.watch(model, strict=True):
        for step in range(6):
            with torch.autograd.detect_anomaly() if step else contextlib.nullcontext():
                (model(examples()[0])[:, :1] - torch.randn(32)).square().mean().backward()
                optimizer.step()
                assert not step or (torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled())
    assert not torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_model_can_be_traced_during_a_look():
    with trackdiag.watch(model := mlp(), strict=True):
        train(model, 2)
        assert torch.equal(torch.jit.trace(model, x := examples()[0])(x), model(x))


@pytest.mark.slow
def test_a_look_at_a_very_large_graph_ends_early():
    original, wrapped = F.mse_loss, []

    def loss_of(model):
        wrapped.append(F.mse_loss is not original)
        return sum(model(examples(2)[0]).sum() for _ in range(600))

    with trackdiag.watch(model := mlp(), strict=True, every=100):
        train(model, 4, loss_of)
    assert wrapped[1:] == [True, False, False]


@pytest.mark.parametrize(("count", "size"), [(40, 12), (1, 1 << 18)])
def test_little_of_a_loaders_shared_memory_is_held(count, size):
    model, given = Net(lambda m, xs: m.body(xs[0][:, :12]), body=mlp()), []

    def loss_of(model):
        batch = [torch.randn(1, size).share_memory_() for _ in range(count)]
        given.extend(map(weakref.ref, batch))
        return model(batch).square().mean()

    with trackdiag.watch(model, strict=True):
        train(model, 30, loss_of)
        held = [tensor for one in given if (tensor := one()) is not None]
        assert 0 < len(held) <= 192 and sum(tensor.nbytes for tensor in held) <= 8 << 20


def test_a_loss_function_that_is_taken_while_it_is_wrapped_can_be_pickled_and_scripted():
    original = F.mse_loss
    with trackdiag.watch(model := mlp(), strict=True):
        train(model, 1)
        taken = F.mse_loss
        assert taken is not original and taken == original

        @torch.jit.script
        def scripted(x: torch.Tensor) -> torch.Tensor:
            return F.mse_loss(x, x + 2)

    assert pickle.loads(pickle.dumps(taken)) is original and scripted(torch.zeros(3)) == 4


@pytest.mark.parametrize("form", ["wrapper", "in place", "inner model", "whole step"])
@pytest.mark.mostly_slow
def test_compiled_code_is_compiled_no_more_often_and_a_softmax_is_still_found(form):
    def run(checks):
        torch.compiler.reset()
        counter, model = CompileCounterWithBackend("aot_eager"), Net(lambda m, x: m.body(x), body=mlp(nn.Softmax(1)))
        call = torch.compile(model, backend=counter, fullgraph=True) if form in ("wrapper", "inner model") else model
        if form == "in place":
            model.compile(backend=counter, fullgraph=True)
        loss = torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend=counter, fullgraph=True)
        loss_of = (lambda _: loss(*examples())) if form == "whole step" else lambda _: classify(call)
        found = fit(call if form == "wrapper" else model, loss_of, 34, checks=checks)
        return counter.frame_count, [finding.rule for finding in found]

    (plain, _), (checked, rules) = run(False), run(True)
    assert checked == plain and rules == ["loss_input"] * (form != "whole step")


def test_a_check_that_fails_is_one_warning_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(Shapes, "on_backward", lambda *_: 1 / 0)
    monitor = trackdiag.watch(model := mlp(nn.Softmax(1)))
    with pytest.warns(trackdiag.TrackdiagWarning, match="the check Shapes failed") as told, monitor:
        train(model, 20)
    assert len(told) == 1 and [finding.rule for finding in monitor.findings] == ["loss_input"]


@pytest.mark.parametrize("options", [{"checks": False}, {"rules": False}])
def test_the_checks_can_be_turned_off(options):
    backward = torch.autograd.backward
    with trackdiag.watch(model := mlp(nn.Softmax(1)), **options) as monitor:
        train(model, 2)
        assert torch.autograd.backward is backward and "_compiled_call_impl" not in vars(model)
    assert not monitor.findings


def test_a_finding_is_told_while_the_model_trains_although_no_optimizer_steps_it():
    with (
        pytest.warns(trackdiag.TrackdiagWarning),
        trackdiag.watch(model := mlp(nn.Softmax(1)), dir="record") as monitor,
    ):
        for _ in range(2):
            classify(model).backward()
        monitor.flush()
        assert [finding.rule for finding in monitor.findings] == ["loss_input"]
    assert main(["check", "record"]) == 1


def test_silence_says_what_was_checked_and_what_was_not(capsys):
    with trackdiag.watch(model := that_writes_to_its_weights(), dir="record", strict=True):
        train(model, 10)
    said = capsys.readouterr().err.splitlines()[-1].removeprefix("trackdiag: ")
    checked, skipped = said.split("Not checked: ")
    assert "the loss;" in checked and "4 samples" in checked
    assert "between examples (the forward pass writes to" in skipped and "modes (no evaluation was seen)" in skipped
    assert main(["check", "record"]) == 0 and capsys.readouterr().out.strip() == said


def test_a_resumed_run_does_not_repeat_a_finding_and_keeps_its_line():
    model, state = mlp(nn.Softmax(1)), None
    for _ in range(2):
        with trackdiag.watch(model, dir="record", strict=True) as monitor:
            state and monitor.load_state_dict(state)
            train(model, 5)
            state = monitor.state_dict()
    (finding,) = trackdiag.load("record").findings
    assert [finding] == monitor.findings and "programs.py:" in finding.source and finding.source in str(finding)


def test_a_warm_up_pass_before_load_state_dict_leaves_the_record_to_be_resumed():
    with trackdiag.watch(model := mlp(), dir="record", strict=True) as monitor:
        train(model, 4)
        state = monitor.state_dict()
    with trackdiag.watch(model, dir="record", strict=True) as monitor:
        classify(model).backward()
        monitor.flush()
        monitor.load_state_dict(state)
        train(model, 4)
    assert trackdiag.load("record").steps == (1, 2, 4, 8)
