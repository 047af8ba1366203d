"""Notes what the rules about the loss's course need to know of it, such as the loss of a model that reads no input."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trackdiag.core.observations import (
    BACKPROPAGATED,
    BACKWARD_AT,
    BASELINE,
    CRITIC,
    IN_EVAL_MODE,
    LOSS_FUNCTION,
    MOVING_TARGETS,
    STEPPED_AT,
    Observation,
)
from trackdiag.rules.mistakes._activations import is_a_clipped_ratio
from trackdiag.rules.mistakes._critics import critics
from trackdiag.tracing.events import Backward
from trackdiag.tracing.ops import BINARY, CLASSIFICATION, REGRESSION, Loss, made_by
from trackdiag.tracing.trace import Trace

_BATCHES, _FIRST_VALUES = 6, 4
_MOST_SEEN_ONCE = 0.05  # of the labels. A sample's entropy is too low by about that share, in nats


def baseline(trace: Trace) -> Iterator[Observation]:
    """The loss that a model would have if it did not read its input."""
    scored = [backward for backward in trace.backwards if backward.loss is not None and backward.losses]
    if len(scored) > _BATCHES or not scored or scored[-1] is not trace.backward:
        return
    rows = [backward.once(_of_one_pass) for backward in scored]
    if len(rows) == _BATCHES:
        firsts, levels, counts = zip(*rows, strict=True)
        evidence = {"first loss": firsts[0]} | ({} if critics(trace) else _of_guessing(levels, counts))
        loss = trace.backward.only_loss
        what = "predicting the targets' mean" if loss is not None and loss.name == "mse_loss" else "guessing"
        yield Observation(BASELINE, what, evidence=evidence, source=trace.backward.losses[0].line, level="fact")


def _of_guessing(levels: Sequence[Any], counts: Sequence[Counter[int]]) -> dict[str, float]:
    """The loss and the accuracy of a constant prediction, where the passes show them."""
    evidence, labels = {}, sum(counts, Counter[int]())
    if None not in levels:
        evidence["baseline"] = min(statistics.fmean(levels), _entropy(labels))
    if labels:
        evidence["commonest class"] = statistics.fmean(max(one.values()) / one.total() for one in counts if one)
    return evidence


def _of_one_pass(backward: Backward) -> tuple[Any, ...]:
    """The loss, its baseline, and the count of each label."""
    if (loss := backward.only_loss) is None or backward.loss is None:
        return backward.loss, None, Counter()
    labels = loss.labels
    counts = Counter(() if labels is None else labels[labels != loss.ignore_index].tolist())
    return backward.loss / (backward.terms[0].weight or math.inf), _of_a_guess(loss, bool(counts)), counts


def _of_a_guess(loss: Loss, has_labels: bool) -> float | None:
    """The loss of a constant prediction on this batch: the targets' mean, or all classes alike."""
    if (target := loss.wanted.rows) is None or target.numel() < 8 or loss.is_weighted:
        return None
    if loss.name == "mse_loss":
        return float(target.float().var(0).mean()) if len(target) > 1 else None
    if loss.name in BINARY:
        shares = target.float().mean().clamp(0, 1).view(1)
        return float(torch.special.entr(torch.cat([shares, 1 - shares])).sum())
    return math.log(loss.classes) if has_labels else None


def _entropy(labels: Counter[int]) -> float:
    """The loss of predicting the labels' frequencies, or infinity if there are too few labels to show those."""
    total, counts = labels.total(), list(labels.values())
    if counts.count(1) >= _MOST_SEEN_ONCE * total:
        return math.inf
    # With Miller and Madow's correction, since a small sample's entropy is too low.
    return -sum(count / total * math.log(count / total) for count in counts) + (len(counts) - 1) / (2 * total)


def loss_functions(trace: Trace) -> Iterator[Observation]:
    """What a comparison needs to tell whether two runs' losses are of one kind."""
    for loss in trace.backward.losses if trace.backward is trace.backwards[0] else ():
        evidence = {"classes": float(loss.classes)} if loss.name in CLASSIFICATION else {}
        yield Observation(LOSS_FUNCTION, "", where=loss.name, evidence=evidence, level="fact")


def moving_targets(trace: Trace) -> Iterator[Observation]:
    """A loss whose targets move, such as a value function's, need not fall."""
    backward = trace.backward
    fits_actions = any(loss.name in REGRESSION and "gather" in map(made_by, loss.graded) for loss in backward.losses)
    has_a_target_network = trace.step > 0 and any(
        copy.largest == backward.batch_size and not copy.evaluations for copy in trace.copies
    )
    if fits_actions or has_a_target_network or any(map(is_a_clipped_ratio, backward.loss_ops)):
        yield Observation(MOVING_TARGETS, "", level="fact")


def networks_that_score(trace: Trace) -> Iterator[Observation]:
    """A discriminator or a critic, whose score is a target that moves."""
    for critic in critics(trace):
        yield Observation(MOVING_TARGETS, "", level="fact")
        yield Observation(CRITIC, "", where=trace.model.where(critic), level="fact")


def targets_from_a_network(trace: Trace) -> Iterator[Observation]:
    """A pass with no gradient at nearly every step makes the targets."""
    phase = trace.phases[-1]
    makes_targets = not (phase.grad_enabled or phase.is_scored or phase.ended_by == "close")
    if makes_targets and phase.step > 1 and phase.steps_since_last <= 2:
        yield Observation(MOVING_TARGETS, "", level="fact")


def in_eval_mode(trace: Trace) -> Iterator[Observation]:
    """Only in that mode does batch norm use its running statistics."""
    if not (phase := trace.phases[-1]).training:
        yield Observation(IN_EVAL_MODE, "", where=trace.model.where(phase.network), level="fact")


def backpropagated(trace: Trace) -> Iterator[Observation]:
    """The first losses, which a rule compares with the logged ones, if each step has one backward pass."""
    is_one_each = [backward.step for backward in trace.backwards] == list(range(1, _FIRST_VALUES + 2))
    if is_one_each and all(len(step.passes) == 1 and step.own for step in trace.steps):
        evidence = {
            str(one.step): math.nan if one.loss is None else one.loss for one in trace.backwards[:_FIRST_VALUES]
        }
        yield Observation(BACKPROPAGATED, "", evidence=evidence, source=trace.backward.line, level="fact")


def loop_lines(trace: Trace) -> Iterator[Observation]:
    """The lines of `backward` and `step`, for the findings that come from measured or logged values."""
    for topic, events in ((BACKWARD_AT, trace.backwards), (STEPPED_AT, trace.updates)):
        yield from (Observation(topic, "", where=one.line, source=one.line, level="fact") for one in events[-1:])
