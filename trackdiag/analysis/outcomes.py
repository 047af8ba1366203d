"""Each run of a sweep as one observation: its levels, its seed and its score."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trackdiag.core.records import loss_key
from trackdiag.store.runs import Run

_LEAST_SPAN_FOR_RATIOS = 5


@dataclass(frozen=True, eq=False)
class Outcome:
    """A run that finished or diverged.

    Attributes:
        levels: Its level of each factor.
        score: Its smoothed final value. A run that diverged has the worst value that any other run logged.
        course: A hash of what it logged. Runs that share it are one experiment, done twice.
    """

    levels: Mapping[str, str]
    seed: str
    score: float
    diverged: bool = False
    course: str = ""
    run: Run | None = None


def outcomes_of(
    runs: Sequence[Run], levels: Sequence[Mapping[str, str]], metric: str, higher_is_better: bool
) -> list[Outcome]:
    """A run that crashed or has not ended says nothing about its setting, and is left out."""
    scores = [run.final(metric) for run in runs]
    logged = [run.logged[metric].values for run, score in zip(runs, scores, strict=True) if score is not None]
    if not logged:
        return []
    values = np.concatenate(logged)
    worst = float((np.min if higher_is_better else np.max)(values[np.isfinite(values)]))
    return [
        Outcome(own, str(run.info.get("config", {}).get("seed")), score, False, _course(run, metric), run)
        if score is not None
        else Outcome(own, str(run.info.get("config", {}).get("seed")), worst, True, _course(run, metric), run)
        for run, own, score in zip(runs, levels, scores, strict=True)
        if score is not None or _diverged(run, metric)
    ]


def _diverged(run: Run, metric: str) -> bool:
    return run.has_diverged or (metric in run.logged and not math.isfinite(run.last[metric][1]))


def _course(run: Run, metric: str) -> str:
    """Empty if too little was logged to rule out a tie by chance, as on a coarse accuracy."""
    keys = dict.fromkeys(key for key in (loss_key(run.logged), metric) if key in run.logged)
    series = [run.logged[str(key)].values for key in keys]
    if not any(len(np.unique(values[np.isfinite(values)])) > 1 for values in series):
        return ""
    return hashlib.sha256(b"".join(values.tobytes() for values in series)).hexdigest()


def needs_ratios(outcomes: Sequence[Outcome], higher_is_better: bool) -> bool:
    """Losses that span a wide range vary in proportion to their size, and one bad run would swamp a difference."""
    scores = [outcome.score for outcome in outcomes]
    return not higher_is_better and 0 < _LEAST_SPAN_FOR_RATIOS * min(scores, default=0) < max(scores, default=0)
