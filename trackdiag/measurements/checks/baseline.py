"""Notes the loss that a model would have if it did not read its input, for the rule `not_learning`."""

from __future__ import annotations

import math
from statistics import fmean

import torch

from trackdiag.core.observations import BASELINE, MOVING_TARGETS, Observation
from trackdiag.measurements.checks.base import THE_LOSS, BackwardCall, Check, Found, Interlude, Model
from trackdiag.measurements.checks.losses import BINARY, REGRESSION, Loss, is_a_clipped_ratio

_BATCHES = 6
_MOVING = Observation(MOVING_TARGETS, "", level="fact")


class Baseline(Check):
    """It also notes a loss whose targets move, such as a GAN's or a value function's, which need not fall."""

    subject = THE_LOSS

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._values: list[float] = []
        self._baselines: list[float | None] = []
        self._commonest: list[float] = []

    def on_interlude(self, interlude: Interlude) -> Found:
        makes_targets = not interlude.grad_enabled and not interlude.is_evaluation and interlude.ended_by != "close"
        if makes_targets and interlude.step > 1 and interlude.steps_since_last <= 2:
            yield _MOVING

    def on_backward(self, backward: BackwardCall) -> Found:
        if _has_moving_targets(backward):
            yield _MOVING
        if len(self._values) >= _BATCHES or backward.value is None or not backward.losses:
            return
        loss = backward.only_loss
        self._values.append(float(backward.value) / (1.0 if loss is None else backward.terms[0].weight or math.inf))
        self._baselines.append(None if loss is None else _baseline(loss))
        if (
            loss is not None
            and (labels := loss.labels) is not None
            and bool((counted := labels != loss.ignore_index).any())
        ):
            self._commonest.append(float(labels[counted].unique(return_counts=True)[1].max() / counted.sum()))
        if len(self._values) == _BATCHES:
            known = [baseline for baseline in self._baselines if baseline is not None]
            evidence = {"first loss": self._values[0]} | ({"baseline": fmean(known)} if len(known) == _BATCHES else {})
            evidence |= {"commonest class": fmean(self._commonest)} if self._commonest else {}
            what = "predicting the targets' mean" if loss is not None and loss.function == "mse_loss" else "guessing"
            yield Observation(BASELINE, what, evidence=evidence, source=backward.losses[0].source, level="fact")


def _has_moving_targets(backward: BackwardCall) -> bool:
    fits_actions = any(
        loss.function in REGRESSION and loss.given is not None and loss.given.past().kind == "Gather"
        for loss in backward.losses
    )
    clips_a_ratio = any(map(is_a_clipped_ratio, backward.loss_nodes))
    # A discriminator is scored on a batch that is all real, or all fake.
    targets = (loss.target for loss in backward.losses if loss.function in BINARY and loss.target is not None)
    is_adversarial = len(backward.calls) > 1 and any(
        len(t.flatten()) > 4 and bool((t == t.flatten()[0]).all()) for t in targets
    )
    return fits_actions or clips_a_ratio or is_adversarial


def _baseline(loss: Loss) -> float | None:
    """The lowest loss that a constant prediction can have on this batch."""
    target = loss.target
    if (
        target is None
        or target.numel() < 8
        or loss.options.get("weight") is not None
        or loss.options.get("pos_weight") is not None
    ):
        return None
    if loss.function == "mse_loss":
        return float(target.float().var(0).mean()) if target.ndim and len(target) > 1 else None
    if loss.function in BINARY:
        shares = target.float().mean().clamp(0, 1).view(1)
        return float(torch.special.entr(torch.cat([shares, 1 - shares])).sum())
    if loss.labels is None:
        return None
    counts = target[target != loss.ignore_index].cpu().unique(return_counts=True)[1].double()
    if not len(counts):
        return None
    if int((counts == 1).sum()) > 0.25 * float(counts.sum()):  # too few labels to show the classes' frequencies
        return math.log(loss.classes)
    # With Miller and Madow's correction, since a small sample's entropy is too low.
    return min(
        math.log(loss.classes),
        float(torch.special.entr(counts / counts.sum()).sum() + (len(counts) - 1) / (2 * counts.sum())),
    )
