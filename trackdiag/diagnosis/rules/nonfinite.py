"""The rule on NaN and inf."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trackdiag.core.observations import BATCH, SINGULAR, Observation
from trackdiag.core.records import SKIPS_IN_A_ROW, Finding, Report, spoken
from trackdiag.diagnosis.recent_history import RecentHistory, values_by_layer
from trackdiag.diagnosis.rules.base import ALL_BUILT_IN, BuiltInRule, threshold
from trackdiag.diagnosis.rules.reading import module_of, with_nonfinite
from trackdiag.diagnosis.rules.updates import the_rate

_DIVERGED = 100  # times its lowest value, which a loss must have reached


@dataclass(frozen=True)
class Nonfinite(BuiltInRule):
    """Finds NaN or inf, and names the module in which it arose."""

    id = "nonfinite"
    severity = "error"
    explains = (ALL_BUILT_IN,)
    charts = ("act_std", "grad_rms")
    remedies = ("lower_rate", "far_lower_rate", "clipping", "bfloat16")
    fires_when = (
        "The weights, gradients, updates or loss hold NaN or inf, or a `GradScaler` skips {skips} steps in a row. "
        "The finding names the batch, the learning rate or the operation where one is seen to be the cause. "
        "`where` is the module that made the value from finite input, or `input`. It is empty if the value arose "
        "between samples and was not seen again."
    )
    rationale = "After that many skips, a scale that began at the usual value is below 1."
    caveat = "A function that is called between two modules is attributed to the module around them, or to none."

    skips: int = threshold(20, "How many steps in a row a `GradScaler` must skip.")

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        skipped = history.series(SKIPS_IN_A_ROW)
        if len(skipped.values) and skipped.values[-1] >= self.skips:
            yield self.finding(
                "",
                int(skipped.steps[-1]),
                f"The GradScaler has skipped {skipped.values[-1]:.0f} steps in a row: the gradients are NaN or "
                "inf at any scale.",
                {"skipped steps": float(skipped.values[-1])},
                "The forward pass itself overflows float16 or makes NaN. Run it in bfloat16 or float32 to see where.",
            )
        loss = history.loss
        lost = [] if loss is None else loss.steps[~np.isfinite(loss.values)].tolist()
        # An activation that is not finite is no fault by itself, since a mask is -inf by design.
        report = next(
            (r for r in history.reports[-3:] if any(with_nonfinite(r, s) for s in ("param", "grad", "update"))), None
        )
        if report is None and lost and (history.final or history.step > lost[0]):
            report = next((r for r in history.reports if r.step >= lost[0]), Report(lost[0]))
        if report is not None:
            located = self._located(report, min([report.step, *lost]))
            found = self._explained(history, located, report) or located
            # An operation that fails in the very first pass has its line recorded in the second.
            if (
                found.source
                or history.step > 1
                or history.final
                or not any(fact.evidence["seen"] for fact in history.facts(SINGULAR))
            ):
                yield found

    def _explained(self, history: RecentHistory, located: Finding, report: Report) -> Finding | None:
        """The finding with its cause, where the last batches, the last losses or the graph show one."""
        step, evidence = located.step, located.evidence
        for batch in history.facts(BATCH):
            if batch.evidence.get("nonfinite"):
                return self.finding("input", step, batch.message, evidence, batch.advice)
        if located.where == "input":
            return None
        is_float16 = 5e-4 < report.scalars.get("global/weight_epsilon", 0) < 2e-3
        if is_float16 and report.step == 1 and with_nonfinite(report, "update") and not with_nonfinite(report, "grad"):
            message = (
                "The first update is NaN or inf although the gradients are finite. The weights are float16, in which "
                "an epsilon such as Adam's 1e-8 rounds to 0."
            )
            return self.finding("", step, message, evidence, "Keep the weights in float32, and use autocast.")
        if (rise := _rise(history)) is not None:
            message = (
                f"{the_rate(history)} is too high: the loss grew from {rise[0]:.3g} to {rise[1]:.3g}, and then "
                "overflowed."
            )
            return self.finding("", step, message, evidence, "Lower the learning rate tenfold.")
        in_backward = not values_by_layer(report, "nonfinite_forward") or bool(with_nonfinite(report, "param"))
        operation = _operation(history, in_backward)
        if operation is None or (
            located.where and not operation.evidence["seen"] and len(with_nonfinite(report, "param")) < 2
        ):
            return None
        if operation.evidence["seen"]:
            which = "backward" if operation.evidence["in backward"] else "forward"
            message = f"NaN or inf first arises in the {which} pass, from {operation.message}."
        else:
            message = (
                "The weights became NaN while the loss was steady. The one unguarded operation that can cause that "
                f"is {operation.message}."
            )
        return self.finding(located.where, step, message, evidence, operation.advice, operation.source)

    def _located(self, report: Report, step: int) -> Finding:
        """The finding for a report with NaN or inf, at the most specific place that the report supports."""
        weights = list(dict.fromkeys(map(module_of, with_nonfinite(report, "param"))))
        layers = set(map(module_of, report.tensors.get("param", ())))
        forward, backward = (
            list(values_by_layer(report, "nonfinite_forward")),
            list(values_by_layer(report, "nonfinite_backward")),
        )
        if forward == ["input"]:
            where, message = "input", "The model's input holds NaN or inf."
            advice = "Check the data and its preprocessing, such as a division by a standard deviation of zero."
        elif forward:
            where = forward[0]
            message = f"{spoken(where)} made NaN or inf from finite input in the forward pass."
            advice = "Look there for a log, root or division at zero, or an overflow."
        elif len(weights) == 1 and len(layers) > 1 and report.step == step:
            where = weights[0]
            message = f"The weights of {spoken(where)} hold NaN or inf, and no other layer's do."
            advice = "Check how that layer is initialised or loaded, and any code that writes to it."
        elif backward and not weights:
            where = backward[0]
            message = f"{spoken(where)} made NaN or inf from a finite gradient in the backward pass."
            advice = "Look there for a root or norm at zero, or a torch.where whose other branch is not finite."
        elif weights or not (with_nonfinite(report, "grad") or with_nonfinite(report, "update")):
            what = f"The weights of {len(weights)} layers hold" if weights else "The loss was"
            where, message = "", f"{what} NaN or inf. It arose between samples, and its origin was not seen again."
            advice = (
                "Run again from a checkpoint before it with every=1, which will show the module or input that makes it."
            )
        else:
            what = "gradients" if with_nonfinite(report, "grad") else "updates"
            where, message = "", f"The {what} hold NaN or inf, and no watched module was seen to make it."
            advice = "Check the loss function, the targets, the model's own forward, and the optimizer's epsilon."
            if "activation_budget_mb" in report.estimated.get("act", ""):
                advice = f"Raise activation_budget_mb, since some outputs were read only in part. {advice}"
        evidence = {
            f"{signal} tensors affected": float(len(with_nonfinite(report, signal))) for signal in report.tensors
        }
        return self.finding(where, step, message, evidence, advice)


def _rise(history: RecentHistory) -> tuple[float, float] | None:
    """The lowest and the last of the losses just before the first NaN, if they show it running away."""
    values = np.empty(0) if history.loss is None else history.loss.values
    finite = values[: np.argmin(np.append(np.isfinite(values), False))]
    recent = np.abs(finite[-30:])
    is_steady = len(recent) > 1 and (len(recent) < 4 or recent[-2] > 2 * recent.min())  # not one bad batch
    return (
        (float(recent.min()), float(recent[-1]))
        if is_steady and recent[-1] > max(_DIVERGED * recent.min(), 10 * abs(finite[0]))
        else None
    )


def _operation(history: RecentHistory, in_backward: bool) -> Observation | None:
    """The operation that was seen at its singular point, or else the only one that could have been."""
    facts = history.facts(SINGULAR)
    if seen := [fact for fact in facts if fact.evidence["seen"]]:
        lines = {fact.source for fact in facts if fact.message == seen[-1].message and fact.source}
        return replace(seen[-1], source=lines.pop()) if len(lines) == 1 else seen[-1]
    possible = [fact for fact in facts if fact.evidence["in backward"]] if in_backward else []
    possible = possible or [fact for fact in facts if not fact.evidence["in backward"]]
    return possible[0] if len({fact.source for fact in possible}) == 1 else None
