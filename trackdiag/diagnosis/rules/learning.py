"""Rules on a loss that goes nowhere."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trackdiag.core.observations import BACKPROPAGATED
from trackdiag.core.records import Finding, Series, evaluation_key
from trackdiag.diagnosis.recent_history import RecentHistory
from trackdiag.diagnosis.rules import mistakes
from trackdiag.diagnosis.rules.base import BuiltInRule, threshold
from trackdiag.diagnosis.rules.progress import baseline, chance, is_at_chance, restarts_regularly, trend
from trackdiag.diagnosis.rules.updates import largest_ratio, the_rate

_BRISK = 0.05  # an update ratio at which the weights turn over in about twenty steps
_MOST_TERMS = 8
_DECAY = re.compile(r"(?i)decay|l2|regulari|(^|[_/])reg$")  # a term that the optimizer may apply by itself
_SIGN = "Check the sign of the loss that you backpropagate."
_PAIRS = "Check that each input still has its own target after shuffling, splitting and reshaping."


@dataclass(frozen=True)
class LossTerms(mistakes.LossTerms):
    """Adds the terms that only their logged values show to be left out, or constant."""

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        loss = history.loss
        if loss is None or _is_constant(loss.values):
            return
        for seen in history.facts(BACKPROPAGATED):
            if found := _left_out(history, loss, np.array(list(seen.evidence.values()))):
                message = (
                    f"backward() is called on {found[0]} alone, although the logged loss also adds up "
                    f"{' and '.join(found[1])}. What is left out trains nothing."
                )
                advice = "Call backward() on the whole sum. It is fine if the rest is only there to be watched."
                yield self.finding("", history.step, message, {}, advice, seen.source)
        for key in history.logged:
            values = history.logged[key].values if "loss" in key.lower() else np.empty(0)
            is_a_term = evaluation_key(frozenset({key})) is None and not re.search("scale|weight|coef|best", key)
            if is_a_term and len(values) >= 50 and values[0] and _is_constant(values):
                message = (
                    f"{key} has been {values[0]:.4g} in all of {len(values)} steps, whatever the batch and the "
                    "weights. A term that is constant has no gradient, and trains nothing."
                )
                advice = (
                    "Look in that term for something that always sums or averages to the same number, such as a "
                    "softmax."
                )
                yield self.finding("", history.step, message, {key: float(values[0])}, advice)


def _left_out(history: RecentHistory, loss: Series, backpropagated: np.ndarray) -> tuple[str, list[str]] | None:
    """The logged term that was backpropagated, and the others which make up the logged loss together with it."""
    count = len(backpropagated)
    if len(loss.values) < count or np.allclose(loss.values[:count], backpropagated, rtol=0.01, atol=0):
        return None
    logged = ((key, history.logged[key]) for key in history.logged if not _DECAY.search(key))
    terms = {key: one.values[:count] for key, one in logged if np.array_equal(one.steps[:count], loss.steps[:count])}
    kept = next((key for key, values in terms.items() if np.allclose(values, backpropagated, rtol=1e-5, atol=0)), "")
    others = [key for key in terms if key != kept][:_MOST_TERMS] if kept else []
    for some in (some for size in range(len(others)) for some in itertools.combinations(others, size + 1)):
        if np.allclose(backpropagated + sum(terms[key] for key in some), loss.values[:count], rtol=1e-5, atol=0):
            return kept, list(some)
    return None


def _is_constant(values: np.ndarray) -> bool:
    return bool(np.ptp(values) < 1e-5 * abs(values[0]))


@dataclass(frozen=True)
class Data(mistakes.Data):
    """Adds a validation set that the model never gets any better on, although it learns the training set."""

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        course, level, seen = trend(history), chance(history), baseline(history)
        if course is None or not level or seen is None or course.recent > 0.5 * level:
            return
        commonest = seen.evidence.get("commonest class", 1)
        for key in (key for key in history.logged if evaluation_key(frozenset({key}))):
            values = history.logged[key].values
            if "acc" in key.lower() and commonest < 0.6:
                is_no_better = (values / (100 if values.max() > 1 else 1)).max() < 1.1 * commonest
            else:  # an overfitting model's loss falls before it rises
                is_no_better = (
                    "loss" in key.lower()
                    and len(values) > 2
                    and level < values.min() < 5 * level
                    and values.argmin() == 0
                    and _began_early(history, key, level)
                )
            if is_no_better and (len(values) > 2 or history.final):
                message = (
                    f"The training loss has fallen to {course.recent:.2g}, and {key} has never been better than "
                    f"guessing (it is {values[-1]:.3g}). What holds in the training data does not hold in the "
                    "validation data at all."
                )
                advice = (
                    "Encode both sets in the same way: one vocabulary, one numbering of the classes, and each input "
                    "with its own label."
                )
                yield self.finding("", history.step, message, {key: float(values[-1]), "loss": course.recent}, advice)


def _began_early(history: RecentHistory, key: str, level: float) -> bool:
    """Whether the first evaluation came before the model could have overfitted."""
    loss = history.loss
    assert loss is not None
    until_then = loss.values[loss.steps <= history.logged[key].steps[0]]
    return len(until_then) > 0 and until_then[-5:].mean() > 0.5 * level


@dataclass(frozen=True)
class NotLearning(BuiltInRule):
    """Finds a loss that stays at chance or keeps rising, when no other rule knows why."""

    id = "not_learning"
    charts = ("loss",)
    remedies = ("lower_rate", "pre_norm")
    reads_samples = False
    fires_when = (
        "From step {after}, and after any warm-up, a loss with fixed targets has stopped falling within 5% of that "
        "of guessing, or of the targets' variance. Or it keeps rising, or has given back a third of its fall under "
        "large steps, and not in jumps at even intervals."
    )
    rationale = "The losses of policies, value functions and GANs need not fall, and are left alone."
    caveat = "The task has a long plateau before the model finds anything, as parity does."

    after: int = threshold(200, "The first step at which the rule can fire.")

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        course, seen, rates = trend(history), baseline(history), history.series("global/lr").values
        if course is None or seen is None or history.loss is None or history.step < self.after:
            return
        if len(rates) > 1 and rates[-1] > rates[-2]:
            return
        ratio, level, window = largest_ratio(history), chance(history), len(history.loss.values) // 10 + 1
        best = float(np.convolve(history.loss.values, np.ones(window) / window, "valid").min())
        too_high = f"{the_rate(history)} is too high: a step has moved the typical weight by {ratio:.0%} of its size."
        evidence, slower = {"loss": course.recent, "lowest loss": best}, "Lower the learning rate tenfold."
        given_back = (
            course.recent - best > max((course.first - best) / 3, 6 * course.error) and best < 0.8 * course.first
        )
        if given_back and ratio > _BRISK and not (course.is_falling or restarts_regularly(history)):
            message, advice = (
                f"The loss fell to {best:.3g}, and has gone back up to {course.recent:.3g}. {too_high}",
                slower,
            )
        elif course.recent > 1.5 * course.first > 0 and course.recent - course.earlier > 2 * course.error:
            message = f"The loss keeps rising, from {course.first:.3g} to {course.recent:.3g}."
            message, advice = (f"{message} {too_high}", slower) if ratio > _BRISK else (message, _SIGN)
        elif level is not None and is_at_chance(history):
            message = (
                f"The loss is {course.recent:.3g} and is not falling, and {seen.message} would give {level:.3g}. The "
                "model has learnt nothing from its input."
            )
            message, advice = (f"{message} {too_high}", slower) if ratio > _BRISK else (message, _PAIRS)
            if (commonest := seen.evidence.get("commonest class", 0)) > 0.8 and advice is _PAIRS:
                message += f" One class has {commonest:.0%} of the labels, and the model only predicts that one."
                advice = "Weight the classes in the loss, or sample the rare ones more often."
        else:
            return
        yield self.finding("", history.step, message, evidence, advice, seen.source)
