"""A small training program that each test changes in one place, and a way to ask what `watch` says of it."""

import contextlib
import linecache
import tempfile
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trackdiag

CLASSES, WIDTH = 4, 12
_RULE = torch.randn(WIDTH, CLASSES, generator=torch.Generator().manual_seed(0))


PRECISIONS = pytest.mark.parametrize(
    "bfloat16", [pytest.param(False, id="float32"), pytest.param(True, id="bfloat16", marks=pytest.mark.slow)]
)


@contextlib.contextmanager
def precision(bfloat16):
    """Autocast for a whole program. Its cache would keep the first step's weights."""
    # Where oneDNN has no bfloat16, as with AVX2 alone, torch's LSTM still calls it under autocast, and raises.
    has_kernels = not bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    with (
        contextlib.nullcontext() if has_kernels else torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.autocast("cpu", enabled=bfloat16, cache_enabled=False),
    ):
        yield


def examples(count=32):
    x = torch.randn(count, WIDTH)
    return x, (x @ _RULE).argmax(1)


def values(count=32):
    x = torch.randn(count, WIDTH)
    return x, x @ _RULE[:, 0] / 3


def sequences(count=16):
    x = torch.randn(count, 5, WIDTH)
    return x, (x.sum(1) @ _RULE).argmax(1)


def text(count=16, length=9):
    """Each token is the one before it plus 1, 2 or 3."""
    return (torch.randint(20, (count, 1)) + torch.randint(1, 4, (count, length)).cumsum(1)) % 20


def mlp(*last, outputs=CLASSES, middle=()):
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.ReLU(), *middle, nn.Linear(24, outputs), *last)


class Net(nn.Module):
    """`Net(lambda m, x: m.a(x), a=layer)`"""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def classify(model, data=examples):
    x, y = data()
    return F.cross_entropy(model(x), y)


def train(model, steps, loss_of=classify, after=lambda step: None):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        after(step)


def findings_of(model, loop, **options):
    """Runs `loop(monitor)`. The record must give the same findings as the live run, also when it is judged again."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        with trackdiag.watch(model, dir=folder, strict=True, **options) as monitor:
            loop(monitor)
        record = trackdiag.load(folder)
        assert sorted(monitor.findings, key=lambda finding: finding.step) == record.findings
        assert {f.rule for f in trackdiag.diagnose(record, options.get("rules", True))} == {
            f.rule for f in record.findings
        }
    return [finding for finding in monitor.findings if finding.severity != "info"]


def fit(model, loss_of=classify, steps=10, optimizer=None, after=lambda step, monitor: None, **options):
    """The textbook loop."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)

    def loop(monitor):
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss = loss_of(model)
            loss.backward()
            optimizer.step()
            monitor.log({"loss": loss})
            after(step, monitor)

    return findings_of(model, loop, **options)


def line_of(finding):
    """The text of the line that a finding points at."""
    file, _, number = finding.source.rpartition(":")
    return linecache.getline(file, int(number)) if file else ""


def mistakes(cases):
    """A decorator that adds `program(faulty)` to `cases`, with its rule, a part of its message and one of its line."""

    def mistake(rule, says, line):
        return lambda program: cases.setdefault(program.__name__, (program, rule, says, line))

    return mistake


def assert_named(program, rule, says, line):
    (finding,) = program(True)
    assert finding.rule == rule, finding
    assert says in finding.message
    assert line in line_of(finding)
    assert finding.advice
    torch.manual_seed(0)
    assert program(False) == []
