"""What a GPU user meets first: a fused optimizer with a scaler, a closure, cuDNN's dropout and large logits."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import trackdiag
from tests.support.toy import mlp
from trackdiag.integrations.watcher import Watcher
from trackdiag.observer import isolation
from trackdiag.reduce import OneByOne
from trackdiag.sampling.clock import skips
from trackdiag.sampling.logged import Logged

pytestmark = pytest.mark.filterwarnings("ignore::trackdiag.TrackdiagWarning")
OVERFLOWS = {3, 20, 24, 25, 26, 34, 35, 41, 45}  # alone, in a row, on a sample, just before one, and last


def train_with_a_scaler(folder, logs, after=lambda monitor: None):
    torch.manual_seed(0)
    model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=7)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
    with trackdiag.watch(model, every=30, dir=folder, scaler=scaler, checks=False, strict=True) as monitor:
        for attempt in range(1, 46):
            optimizer.zero_grad()
            loss = model(torch.randn(64, 6)).square().mean() * (math.inf if attempt in OVERFLOWS else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if logs:
                monitor.log({"loss": loss})
            after(monitor)
    history = trackdiag.load(folder)
    logged = {key: (own.steps.tolist(), own.values.tolist()) for key, own in history.logged.items()}
    return monitor.step, logged, {report.step: report.scalars["global/skipped_steps"] for report in history.reports}


@pytest.fixture
def slow_flags(monkeypatch):
    """Makes each flag's copy arrive late. Gives, for each that is read, how many backward passes it had to do so."""
    passes, ages, backward = [], [], torch.Tensor.backward

    class Slow(Logged):
        def __init__(self, values):
            super().__init__(values)
            self.made = len(passes)

        def ready(self):
            return False

        def read(self):
            ages.append(len(passes) - self.made)
            return super().read()

    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: passes.append(1) or backward(loss))
    monkeypatch.setattr(skips, "Logged", Slow)
    return ages


@pytest.mark.parametrize("logs", [True, False])
def test_a_fused_optimizers_skips_are_read_a_step_late_and_the_record_is_the_same(logs, request):
    at_once = train_with_a_scaler("at once", logs)
    ages = request.getfixturevalue("slow_flags")
    assert train_with_a_scaler("late", logs) == at_once
    # Of 45 attempts, 17 make the opening steps, 4 are at or before the sample, and the last is read by `close`.
    assert ages == [1] * 23 + [0]


def test_the_monitors_step_leaves_out_a_skip_that_is_unread(slow_flags):
    steps = []
    train_with_a_scaler("run", logs=False, after=lambda monitor: steps.append(monitor.step))
    assert steps == [attempt - sum(own <= attempt for own in OVERFLOWS) for attempt in range(1, 46)]


def test_a_callback_logs_each_real_step_without_waiting_for_its_flag(request):
    def train_with_a_callback(folder):
        callback, attempts = Watcher(), iter(range(1, 46))

        def after(monitor):
            callback.monitor, attempt = monitor, next(attempts)
            if callback._stepped():
                callback._log({"attempt": attempt})

        return train_with_a_scaler(folder, logs=False, after=after)[1]["attempt"]

    real = [attempt for attempt in range(1, 46) if attempt not in OVERFLOWS]
    assert train_with_a_callback("at once") == (list(range(1, len(real) + 1)), real)
    ages = request.getfixturevalue("slow_flags")
    assert train_with_a_callback("late") == (list(range(1, len(real) + 1)), real)
    assert ages == [1] * 23 + [0]


@pytest.mark.parametrize("raises", [False, True])
def test_only_the_first_call_of_a_closure_is_measured(raises, monkeypatch):
    model, x, calls, reduced, reduce = mlp(), torch.randn(8, 6), [], [], OneByOne.reduce
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, tolerance_grad=0, tolerance_change=0)
    monkeypatch.setattr(OneByOne, "reduce", lambda *given: reduced.append(len(calls)) or reduce(*given))

    def closure():
        calls.append(1)
        if raises and len(calls) == 4:
            raise FloatingPointError
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    with trackdiag.watch(model, every=1, dir="run", checks=False, strict=True):
        if raises:
            with pytest.raises(FloatingPointError):
                optimizer.step(closure)
            optimizer.state.clear()
        while len(calls) < 12:
            optimizer.step(closure)
    assert set(reduced) == {1, 5, 9}
    assert [bool(own.tensors["act_grad"]) for own in trackdiag.load("run").reports] == [True] * (3 - raises)


def test_the_checks_trace_only_the_first_calls_of_a_closure():
    model, x, is_traced = mlp(), torch.randn(8, 6), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=6, tolerance_grad=0, tolerance_change=0)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        is_traced.append(torch.overrides.has_torch_function((loss,)))
        loss.backward()
        return loss

    with trackdiag.watch(model, dir="run", strict=True):
        optimizer.step(closure)
        optimizer.step(closure)
    assert is_traced == [True] * 3 + [False] * 3 + [True] + [False] * 5


class CudaGenerator:
    """As torch's `CUDAGeneratorImpl`: the state may be shared, but each has its own request to reseed RNN dropout."""

    device = torch.device("cuda", 0)

    def __init__(self, state):
        self.state, self.reseeds_rnn_dropout = state, False

    def set_state(self, state):
        self.state.copy_(state)
        self.reseeds_rnn_dropout = True

    def graphsafe_get_state(self):
        return CudaGenerator(self.state)


def test_a_gpus_generator_is_set_back_without_reseeding_rnn_dropout(monkeypatch):
    generator = CudaGenerator(torch.zeros(2))
    cuda = SimpleNamespace(
        **dict.fromkeys(("is_initialized", "is_available", "init"), lambda: True),
        default_generators=(generator,),
        get_rng_state_all=lambda: [generator.state.clone()],
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        with isolation.random_state_restored():
            generator.state += 4
    assert (generator.state.tolist(), generator.reseeds_rnn_dropout) == ([0, 0], False)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_replay_does_not_draw_from_cudnns_dropout(dropout):
    with isolation.isolated(nn.LSTM(2, 2, 2, dropout=dropout), evaluate=False):
        assert torch.backends.cudnn.enabled == (not dropout)


def test_saliency_makes_nothing_of_the_logits_size_on_the_host_or_in_float64(monkeypatch):
    class OnDevice(torch.Tensor):
        pass

    class Made(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.numel() == 4 * 5 * 97:
                made.add((type(result), result.dtype))
            return result

    model, made = nn.Sequential(nn.Embedding(97, 8), nn.Linear(8, 97)), set()
    tokens, devices, generator = torch.randint(97, (4, 5)).as_subclass(OnDevice), [], torch.Generator

    class Generator(generator):
        def __new__(cls, *device):
            devices.append(device)
            return generator(*device)

    monkeypatch.setattr(torch, "Generator", Generator)
    with Made():
        trackdiag.saliency(model, tokens, projections=4)
    assert {kind for kind, _ in made} == {OnDevice}
    assert torch.float64 not in {dtype for _, dtype in made}
    assert set(devices) == {(tokens.device,)}
