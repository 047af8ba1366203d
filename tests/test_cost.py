"""What a watch says of its own cost. The clocks are stand-ins, which move only when a test spends time."""

import collections
import re
import threading
import warnings

import pytest
import torch
from torch import nn

import trackdiag
from trackdiag.core import stopwatch
from trackdiag.core.stopwatch import Stopwatch, uncounted
from trackdiag.sinks.wandb.outbox import outbox_of


class Clocks:
    def __init__(self):
        self.wall, self.threads = 0.0, collections.Counter()
        self.load, self.held_up = 1, collections.Counter()  # the threads that share each core, and the waits for one

    def spend(self, seconds):
        self.wall += seconds * self.load
        self.held_up[threading.current_thread()] += seconds * (self.load - 1)
        self.threads[threading.current_thread()] += seconds


@pytest.fixture
def clocks(monkeypatch):
    clocks = Clocks()
    monkeypatch.setattr("trackdiag.core.stopwatch.thread_time", lambda: clocks.threads[threading.current_thread()])
    monkeypatch.setattr("trackdiag.api.cost._time_without_a_core", lambda: clocks.held_up[threading.current_thread()])
    for module in ("core.stopwatch", "api.cost"):
        monkeypatch.setattr(f"trackdiag.{module}.perf_counter", lambda: clocks.wall)
    return clocks


def train(clocks, steps, every, step=1.0, hooks=(), sink=0.0, state=None, between=lambda step: None, run=False):
    """`hooks` has the seconds that a measurement spends in each of its hooks, and `sink` those for each sample."""
    seconds = collections.defaultdict(float, hooks)

    class Slow(trackdiag.Measurement):
        metrics = (trackdiag.Metric("slow", "Nothing."),)

        def on_forward(self, call):
            clocks.spend(seconds["forward"])
            return {"slow": 1.0}

        def on_backward(self, call, grad):
            clocks.spend(seconds["backward"])

        def on_step(self, parameter):
            clocks.spend(seconds["step"])

    class Sink:
        def log(self, report):
            clocks.spend(report.sampled * (sink(report.step) if callable(sink) else sink))

        def close(self):
            pass

    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    options = {"measure": [Slow()], "rules": False, "sinks": [Sink()], "run": run, "commit": bool(run)}
    with trackdiag.watch(model, every=every, dir="record", strict=True, pictures=False, **options) as monitor:
        if state:
            monitor.load_state_dict(state)
        clocks.spend(1000)  # as in a notebook
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(1, 2)).sum().backward()
            clocks.spend(step)
            optimizer.step()
            monitor.flush()
            between(monitor.step)
        clocks.spend(1000)
        return monitor.state_dict()


def recorded():
    return trackdiag.load("record").meta["cost"]


@pytest.mark.parametrize("hook", ["forward", "backward", "step"])
def test_the_time_in_each_hook_is_recorded(clocks, hook):
    train(clocks, 11, every=5, hooks={hook: 0.2})  # steps 1, 2, 4, 5 and 10 are sampled
    expected = {"sampling": 1, "checks": 0, "reporting": 0, "other": 0, "training": 12, "total": 1, "share": 1 / 12}
    assert recorded() == pytest.approx(expected)


def test_the_time_on_the_monitors_and_wandbs_threads_is_recorded(clocks, run, monkeypatch):
    log = run.log
    monkeypatch.setattr(run, "log", lambda row, **how: (clocks.spend(0.1 * ("global/lr" in row)), log(row, **how)))
    # `flush` would give up on a W&B that takes a second to answer.
    train(clocks, 11, every=5, sink=0.2, run=run, between=lambda _: outbox_of(run).wait_to_the_end())
    assert recorded()["reporting"] == pytest.approx(5 * 0.3)


def test_a_resumed_run_counts_on(clocks):
    train(clocks, 6, every=5, sink=0.2, state=train(clocks, 6, every=5, sink=0.2))
    assert (recorded()["total"], recorded()["training"]) == pytest.approx((1, 13))


def test_nested_work_counts_once_and_a_wait_for_a_device_not_at_all(clocks):
    outer, inner = Stopwatch(), Stopwatch()
    outer.run(lambda: (clocks.spend(1), inner.run(clocks.spend, 2), uncounted(lambda: clocks.spend(4))))
    assert (outer.seconds, inner.seconds) == (1, 2)


def test_a_costly_watch_says_once_which_every_is_cheap(clocks, capsys):
    with warnings.catch_warnings(action="error"):
        train(clocks, 40, every=2, hooks={"forward": 0.1}, sink=0.15)
    assert re.findall("samples take.*", capsys.readouterr().err) == [
        "samples take 11.1% of the training time (250 ms each, with every=2 and steps of 1 s). "
        "every=30 would bring that to about 1%"
    ]


def test_the_advice_names_the_checks_if_they_take_over_one_percent_too(clocks, capsys, monkeypatch):
    made, new = [], stopwatch.Stopwatches.new
    monkeypatch.setattr(stopwatch.Stopwatches, "new", lambda: made.append(new()) or made[-1])
    train(clocks, 40, every=2, sink=0.25, between=lambda _: made[0].checks.run(clocks.spend, 0.04))
    assert (
        "about 1%. The checks for mistakes take another 3.8%, unless you pass checks=False" in capsys.readouterr().err
    )


def test_keeping_the_batches_counts_as_the_checks_time(clocks, monkeypatch):
    monkeypatch.setattr("trackdiag.tracing.kept_batches.KeptBatches.keep", lambda *_: clocks.spend(0.5))
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with trackdiag.watch(model, dir="record", run=False, strict=True):
        for _ in range(40):
            optimizer.zero_grad()
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
    assert recorded()["checks"] == pytest.approx(20)


def test_a_busy_machine_gets_the_same_advice(clocks, capsys):
    clocks.load = 2
    train(clocks, 40, every=2, hooks={"forward": 0.25})
    assert "(250 ms each, with every=2 and steps of 1 s). every=30 would" in capsys.readouterr().err


@pytest.mark.parametrize("case", ["cheap", "short", "costly at first", "one slow sample", "mostly evaluation"])
def test_nothing_is_said_unless_a_larger_every_would_help(clocks, capsys, case):
    options = {
        "cheap": {"sink": 0.1},
        "short": {"step": 0.1, "sink": 0.5},
        "costly at first": {"sink": lambda step: 20 * (step <= 8)},
        "one slow sample": {"sink": lambda step: 50 * (step == 30)},
        "mostly evaluation": {"sink": 0.25, "between": lambda step: clocks.spend(100 * (step % 12 == 1))},
    }
    train(clocks, 40, every=2, **options[case])
    assert "samples take" not in capsys.readouterr().err


@pytest.mark.parametrize("waits", [0, 0.005])
def test_brief_calls_are_counted_with_few_system_calls_and_without_their_waits(clocks, monkeypatch, waits):
    readings, read = [], stopwatch.thread_time
    monkeypatch.setattr(stopwatch, "thread_time", lambda: readings.append(1) or read())
    watch = stopwatch.Stopwatch()

    def hook(number):
        clocks.spend(1e-5)
        clocks.wall += waits * (number % 100 == 0)

    for number in range(1000):
        watch.run(hook, number)
        clocks.spend(3e-5)
    assert watch.seconds == pytest.approx(0.01)
    assert len(readings) < 60
