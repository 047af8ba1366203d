"""A user's measurements, with a metric for each kind of colour scale, and a run that records them."""

import torch

import trackdiag
from tests.support.toy import mlp, train
from trackdiag import Measurement, Metric


class Peak(Measurement):
    metrics = (Metric("peak", "The largest magnitude in a module's output.", pool="max"),)

    def on_forward(self, call):
        return {"peak": call.output.abs().amax()}


class Assorted(Measurement):
    metrics = (
        Metric("votes", "The share of examples for which each output is the largest.", bounds=(0, 1)),
        Metric("shift", "The mean of a module's output."),
        Metric("spread", "Values that span six decades."),
        Metric("size", "The norm of a parameter.", scale="log", bounds=(0.01, 100), title="Size", unit="norm"),
    )

    def on_forward(self, call):
        output = call.output
        values = {"shift": output.mean(), "spread": 1000.0 ** -int(call.name)} if call.name.isdigit() else {}
        if output.shape[1] == 3:
            values["votes"] = torch.bincount(output.argmax(1), minlength=3) / len(output)
        return values

    def on_step(self, param):
        return {"size": param.value.norm()}


METRICS = {metric.name: metric for metric in (*Peak.metrics, *Assorted.metrics)}


def measured_run(folder, *more, steps=6, logs=lambda loss: {"train/loss": loss}, **options):
    """Train a small model with these measurements and `more`, and return its record."""
    model, measure = mlp(), [Peak(), Assorted(), *more]
    with trackdiag.watch(model, every=2, dir=folder, measure=measure, strict=True, **options) as monitor:
        train(model, steps, after=lambda _, loss: monitor.log(logs(loss)))
    return trackdiag.load(folder)
