"""Rules on activations: stuck units, collapsed representations and growing attention logits."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trackdiag.core.clock import ancestry
from trackdiag.core.records import Finding, Report, spoken
from trackdiag.core.rounding import percent
from trackdiag.rules.dynamics.advice import advise, lower_the_rate, structure, the_rate
from trackdiag.rules.dynamics.base import STALLED, UNSTABLE, Symptom, threshold
from trackdiag.rules.dynamics.gradients import depth_ratios
from trackdiag.rules.dynamics.progress import has_moving_targets, is_at_chance, trend
from trackdiag.rules.dynamics.reading import (
    LEARNT,
    first_to_last,
    gradient_profile,
    in_every_sample,
    is_learning,
    layers_over,
    listed,
    module_of,
)
from trackdiag.rules.dynamics.updates import largest_ratio
from trackdiag.rules.recent_history import FIRST_REPORTS, LAST_REPORTS, RecentHistory, values_by_layer

_ALL_BUT = 0.98
_SCALED_ALIKE = 0.9
_HAS_HAD_TIME = 100  # steps
_LONGEST_PLATEAU = 1000  # steps


def _layers_over(history: RecentHistory, measure: str, share: float) -> list[str]:
    return layers_over(history, measure, share) if history.step >= 8 else []


def _and_the_others(layers: list[str]) -> str:
    return f", and so are most in {listed(layers[1:])}" if layers[1:] else ""


def _how_stuck(history: RecentHistory, key: str, share: float, mend_the_start: str) -> tuple[str, str]:
    """A sentence on how a layer's units came to be stuck, and the advice that follows from it."""
    first = history.reports[0].scalars.get(key, 0)
    if first >= 0.9 * share and history.reports[0].step == 1:
        return "They were so from the first step.", mend_the_start
    if largest_ratio(history) > 0.03 and (history.step <= 200 or history.progress() is not None):
        return (
            f"{the_rate(history)} is too high, and has driven them there from {first:.0%}.",
            lower_the_rate(history),
        )
    for before, after in itertools.pairwise(history.reports[FIRST_REPORTS - 1 :]):
        then, now = (report.scalars.get(key, math.nan) for report in (before, after))
        is_next = (
            before is not history.reports[FIRST_REPORTS - 1] or len(history.reports) < FIRST_REPORTS + LAST_REPORTS
        )
        if is_next and now - then > 0.7 * share:
            return (
                f"It happened at once, from {then:.0%} at step {before.step} to {now:.0%} at step {after.step}.",
                "Look for what changed between those steps: a bad batch, a jump in the learning rate, or a write to "
                "the weights or biases of the layer before it.",
            )
    return (
        f"Training has gradually driven them there from {first:.0%}.",
        "Scale the targets, or a critic's returns, to a size of about 1. For a classifier, lower the learning rate.",
    )


@dataclass(frozen=True)
class DeadUnits(Symptom):
    """Finds ReLU-like layers in which most units never activate."""

    id = "dead_units"
    explains = STALLED
    charts = ("dead_units",)
    remedies = ("lower_rate", "pre_norm")
    fires_when = "In three samples running, at least {share:.0%} of a ReLU-like layer's units are zero for every input."
    rationale = "Half of a healthy layer's outputs are zero, but few of its units are always zero."
    caveat = "The code is meant to be sparse, or the inputs in a batch are nearly equal."

    share: float = threshold(0.85, "The share of a layer's units that must be dead.")

    def shows_in(self, report: Report, where: str) -> bool:
        return report.scalars.get(f"dead_units/{where}", 0) >= self.share

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        layers = _layers_over(history, "dead_units", self.share)
        if layers:
            share = history.reports[-1].scalars[f"dead_units/{layers[0]}"]
            cause, advice = _how_stuck(
                history,
                f"dead_units/{layers[0]}",
                self.share,
                "Check the biases of the layer before it: they start too low for its input.",
            )
            yield self.finding(
                layers[0],
                history.step,
                f"{percent(share).capitalize()} of the units in {spoken(layers[0])} are zero for every input"
                f"{_and_the_others(layers)}. They pass no gradient, so will not recover. {cause}",
                {"dead_units": share},
                advice,
            )


@dataclass(frozen=True)
class SaturatedUnits(Symptom):
    """Finds tanh and sigmoid layers whose outputs are mostly at their bounds."""

    id = "saturated_units"
    explains = STALLED
    charts = ("saturation",)
    remedies = ("lower_rate", "pre_norm")
    fires_when = (
        "In three samples running, at least {share:.0%} of a tanh or sigmoid layer's outputs are within 1% of a bound."
    )
    rationale = (
        "The slope there is under 2% of its peak. Healthy actors and critics learn to saturate, so with no loss that "
        "should fall, it is only an `info` unless it is over 98% or was there from the start."
    )
    caveat = "The layer is a gate that is meant to be hard."

    share: float = threshold(0.75, "The share of a layer's outputs that must be saturated.")

    def shows_in(self, report: Report, where: str) -> bool:
        return report.scalars.get(f"saturation/{where}", 0) >= self.share

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        layers = _layers_over(history, "saturation", self.share)
        leaves = list(history.reports[-1].tensors.get("act", ())) if layers else []
        # A confident output saturates by design, once the model has learnt to be right.
        if layers and is_learning(history) and not _stuck_from_the_start(history, layers[0], self.share):
            layers = [name for name in layers if name not in leaves[-2:]]
        if layers:
            share = history.reports[-1].scalars[f"saturation/{layers[0]}"]
            cause, advice = _how_stuck(
                history,
                f"saturation/{layers[0]}",
                self.share,
                "Make the initial weights of the layer before it smaller.",
            )
            finding = self.finding(
                layers[0],
                history.step,
                f"{percent(share).capitalize()} of the outputs of {spoken(layers[0])} are at the activation's bounds"
                f"{_and_the_others(layers)}, where it passes almost no gradient. {cause}",
                {"saturation": share},
                advice,
            )
            is_an_agent = has_moving_targets(history) or history.loss is None
            may_be_learnt = (
                is_an_agent and share < _ALL_BUT and not _stuck_from_the_start(history, layers[0], self.share)
            )
            yield replace(finding, severity="info") if may_be_learnt else finding


def _stuck_from_the_start(history: RecentHistory, layer: str, share: float) -> bool:
    return history.reports[0].scalars.get(f"saturation/{layer}", 0) >= share


@dataclass(frozen=True)
class RepresentationCollapse(Symptom):
    """Finds the block from which on different inputs have the same representation."""

    id = "representation_collapse"
    severity = "error"
    explains = ("update_too_large", *UNSTABLE)
    charts = ("token_similarity", "sample_similarity")
    remedies = ("pre_norm", "warm_up", "lower_rate")
    fires_when = (
        "From some block to the last one before the head, different inputs have a mean cosine over {similarity:g}, "
        "and over 0.9 with the channels scaled. A "
        "cosine over {noisy_similarity:g} is enough if the first layers' gradient has also fallen under 1e-3 of the "
        "last layers'."
    )
    rationale = (
        "Healthy runs pass through 0.97. The lower threshold is needed because dropout keeps equal vectors apart. A "
        "language model can pass 0.999 while it learns the words' frequencies, and then recover. So for the first "
        f"{_LONGEST_PLATEAU:,} steps it is only an `info` if the loss has fallen by 20%, or has fallen and is still "
        "falling, and the first layers still get over 1e-4 of the last layers' gradient."
    )
    caveat = "The vectors share a large constant part but still differ."

    similarity: float = threshold(0.999, "The mean cosine between examples above which a block has collapsed.")
    noisy_similarity: float = threshold(0.7, "The mean cosine that is enough once the gradient has vanished too.")

    def shows_in(self, report: Report, where: str) -> bool:
        return bool(self._collapsed(report, self.similarity, variety=1))

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        reports = history.reports
        if history.step < 16 or len(reports) < 3 or is_learning(history, 0.2 if history.step < 50 else LEARNT):
            return
        first = list(gradient_profile(reports[0]).values())
        if self._collapsed(reports[0], self.similarity) and len(first) > 3 and first_to_last(first) < 1e-3:
            return  # a model that starts collapsed is too deep for its initialisation: see vanishing_gradients
        # Once every stage has collapsed, none of them shows how varied the inputs are. A deep network's outputs can
        # begin far more alike than its inputs and still learn, so the inputs count only for one that has not.
        variety = _variety(reports[0])
        if history.step >= _HAS_HAD_TIME and is_at_chance(history):
            variety = max(variety, structure(history).get("input variety", 0))
        level = self.similarity
        blocks = in_every_sample(reports, 2, lambda report: self._collapsed(report, level, variety))
        if not blocks and (ratios := depth_ratios(reports[-2:])) and max(ratios) < 1e-3 <= first_to_last(first):
            level = self.noisy_similarity
            blocks = in_every_sample(reports, 2, lambda report: self._collapsed(report, level, variety))
        if not blocks:
            return
        where, scalars = self._collapsed(reports[-1], level, variety)[0], reports[-1].scalars
        evidence = {
            m: scalars[f"{m}/{where}"] for m in ("token_similarity", "sample_similarity") if f"{m}/{where}" in scalars
        }
        for ratio in depth_ratios(reports[-1:]):
            evidence["first:last gradient"] = ratio
        tokens = evidence.get("token_similarity", 0) >= level
        last = ("pre_norm", "put the norm before each block (pre-norm)")
        advice = advise(history, "lower the learning rate", ("warm_up", "warm it up"), *([last] if tokens else []))
        advice += "" if tokens else " Check that a constant output cannot satisfy the loss."
        finding = self.finding(
            where,
            history.step,
            f"Every {'token' if tokens else 'input'} has the same vector from {spoken(where)} on (mean cosine "
            f"{evidence['token_similarity' if tokens else 'sample_similarity']:.4f}), so the output no longer "
            "depends on the input.",
            evidence,
            advice,
        )
        if _may_be_a_plateau(history):
            message = f"{finding.message} This is common while a model learns how frequent each target is."
            advice = f"Wait, since it often passes. If the loss stays level: {advice[0].lower()}{advice[1:]}"
            finding = replace(finding, severity="info", message=message, advice=advice)
        yield finding

    def _collapsed(self, report: Report, level: float, variety: float = 0.0) -> list[str]:
        """The unbroken run of stages, up to the last, in which inputs are alike that differ by at least `variety`."""
        alike = _similarities(report)
        stages = _stages(tuple(alike), report.tensors["param"].names if "param" in report.tensors else ())
        # The limit is relative to the most varied stage, since the inputs may be alike, as a game's frames are.
        variety = max(variety, _variety(report))
        limit = 1 - min(1 - level, variety * (0.01 if level > 0.99 else 0.7))
        if level < 0.99:  # under dropout, one block may fall short of the rest
            run = [name for name in stages if alike[name] > limit]
            return run if len(run) > 1 else []
        # A few huge channels make a healthy language model's vectors alike too, until the channels are scaled.
        scaled = values_by_layer(report, "scaled_sample_similarity")
        is_alike = {name: alike[name] > limit and scaled.get(name, 1) > _SCALED_ALIKE for name in stages}
        return list(itertools.takewhile(is_alike.__getitem__, reversed(stages)))[::-1]


@functools.lru_cache(maxsize=8)
def _stages(modules: tuple[str, ...], parameters: tuple[str, ...]) -> list[str]:
    """The innermost of `modules`, without the head: early on that predicts the classes' prior, whatever its input."""
    holders = {above for name in modules for above in ancestry(name)[:-1]}
    stages = [name for name in modules if name not in holders]
    weighted = {above for name in parameters for above in ancestry(module_of(name))}
    heads = [i for i, name in enumerate(stages) if name in weighted]
    return stages[: heads[-1]] if len(heads) > 1 else stages[:-1]


def _may_be_a_plateau(history: RecentHistory) -> bool:
    """Whether a constant output is lowering the loss early on, or has, and a gradient still leads away from it."""
    profile, course = list(gradient_profile(history.reports[-1]).values()), trend(history)
    is_falling = course is not None and course.is_falling and course.recent < course.first
    is_early = history.step < _LONGEST_PLATEAU
    return is_early and (is_falling or is_learning(history, 0.2)) and bool(profile) and first_to_last(profile) > 1e-4


def _similarities(report: Report) -> dict[str, float]:
    # An expert is no stage of the model, and the few tokens that it is sent may well be alike.
    return {n: x for n, x in values_by_layer(report, "sample_similarity").items() if "experts" not in n.split(".")}


def _variety(report: Report) -> float:
    """One less the mean cosine between examples, in the stage where they differ most."""
    return max((1 - value for value in _similarities(report).values()), default=0)


@dataclass(frozen=True)
class AttentionLogitGrowth(Symptom):
    """Finds attention layers whose logits have grown until the softmax is one-hot."""

    id = "attention_logit_growth"
    explains = ("exploding_gradients", *UNSTABLE)
    charts = ("attention_logit",)
    remedies = ("qk_norm", "lower_rate")
    fires_when = (
        "A layer's largest attention logit is over {logit:g} and over {growth:g} times its first value. The rule "
        "needs the `attention` measurement."
    )
    rationale = (
        "Runs that pass this size diverge (Wortsman et al. 2023), but some pretrained models start with very large "
        "logits. Entropy alone would mislead, since healthy runs reach 0.02."
    )
    caveat = "It misses attention that neither `nn.MultiheadAttention` nor `F.scaled_dot_product_attention` computes."

    logit: float = threshold(1e4, "The size that the largest logit must pass.")
    growth: float = threshold(10.0, "The factor by which it must have grown since the first sample.")

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        first = values_by_layer(history.reports[0], "attention_logit") if history.reports else {}
        for layer, logit in values_by_layer(history.reports[-1], "attention_logit").items() if first else ():
            if logit > max(self.logit, self.growth * first.get(layer, 0)):
                yield self.finding(
                    layer,
                    history.step,
                    f"The largest attention logit in {spoken(layer)} has grown from {first.get(layer, 0):.3g} "
                    f"to {logit:.3g}, so attention is one-hot and passes no gradient.",
                    {"attention_logit": logit},
                    advise(history, ("qk_norm", "normalise the queries and keys (qk-norm)"), "lower the learning rate"),
                )
