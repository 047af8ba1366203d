"""Groups runs into settings, ranks the settings, and gathers what can be said of each factor."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trackdiag.analysis import sentences
from trackdiag.analysis.differences import differences
from trackdiag.analysis.effects import Design, Effect
from trackdiag.analysis.explanations import Clue, Explainer
from trackdiag.analysis.outcomes import outcomes_of
from trackdiag.analysis.significance import differ
from trackdiag.core.records import loss_key
from trackdiag.store import run_file
from trackdiag.store.runs import Run

# The logged keys to rank by when the runs name none, each with whether higher is better.
_KNOWN_METRICS = {"val/accuracy": True, "episode/return": True, "val/loss": False, "eval/loss": False}
_EFFECT_FIELDS = ("factor", "levels", "difference", "interval", "significant", "no_effect", "means", "wins")


@dataclass(eq=False)
class Setting:
    """The runs that differ by their seed alone, with the final score of each that finished."""

    values: dict[str, str]
    runs: list[Run]
    scores: list[float]

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.values.items() if value) or "all runs"

    @property
    def mean(self) -> float | None:
        return float(np.mean(self.scores)) if self.scores else None

    @property
    def std(self) -> float | None:
        return float(np.std(self.scores, ddof=1)) if len(self.scores) > 1 else None


class Comparison:
    """Several runs, grouped into settings and ranked by the smoothed final value of one logged key.

    Attributes:
        runs: The runs, as they were given.
        metric: The logged key that ranks them, or None if they share none.
        higher_is_better: The direction of that key.
        settings: The groups of runs, best first. Those in which a run failed come last.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = list(runs)
        self.metric, self.higher_is_better = self._metric()
        by_values: dict[tuple[Any, ...], list[Run]] = {}
        self._levels = differences(self.runs)
        for run, values in zip(self.runs, self._levels, strict=True):
            by_values.setdefault(tuple(values.items()), []).append(run)
        self.settings = [
            Setting(dict(values), own, [score for run in own if (score := run.final(self.metric)) is not None])
            for values, own in by_values.items()
        ]
        sign = -1 if self.higher_is_better else 1
        self.settings.sort(key=lambda s: (len(s.scores) < len(s.runs), math.inf if s.mean is None else sign * s.mean))

    def _metric(self) -> tuple[str | None, bool]:
        declared = {(run.info["metric"], run.info["higher_is_better"]) for run in self.runs if "metric" in run.info}
        if len(declared) == 1:
            return declared.pop()
        logged = [run.logged for run in self.runs if run.logged]
        shared = [key for key in (logged[0] if logged else ()) if all(key in other for other in logged)]
        return next(((k, up) for k, up in _KNOWN_METRICS.items() if k in shared), (loss_key(shared), False))

    @functools.cached_property
    def design(self) -> Design:
        """The effects of the factors, and their interactions."""
        outcomes = outcomes_of(self.runs, self._levels, self.metric, self.higher_is_better) if self.metric else []
        return Design(outcomes, self.higher_is_better)

    @functools.cached_property
    def _clues(self) -> dict[int, list[Clue]]:
        real = {i: effect for i, effect in enumerate(self.design.effects) if effect.significant}
        explainer = Explainer(self.runs if real else ())
        return {i: explainer.clues(effect) for i, effect in real.items()}

    def summary(self) -> list[str]:
        """A few short paragraphs: each factor's effect, what goes with it, and the verdict."""
        verdict, said = self.verdict(), sentences.paragraphs(self.design, str(self.metric), self._clues)
        if self._nothing_had_an_effect():
            return [*self._settings_without_effect(), verdict]
        said += self._settings_without_effect()
        if left_out := len(self.runs) - len(self.design.outcomes) if self.design.effects else 0:
            said.append(f"{left_out} of the runs crashed or did not end, and the effects leave those out.")
        return [*said, verdict]

    def _settings_without_effect(self) -> list[str]:
        """What the jobs said before they trained, where it holds for every run with that value."""
        reasons: dict[tuple[str, str], list[str | None]] = collections.defaultdict(list)
        for key in dict.fromkeys(key for run in self.runs for key in run.info.get("no_effect", {})):
            for run in self.runs:
                value = str(run_file.flat(run.info.get("config", {})).get(key)).lower()
                reasons[key, value].append(run.info.get("no_effect", {}).get(key))
        values: dict[tuple[str, str | None], list[str]] = collections.defaultdict(list)
        for (key, value), own in reasons.items():
            values[key, own[0]] += [value] * all(own)
        return [f"{key}={','.join(own)} had no effect: {why}." for (key, why), own in values.items() if own]

    def _nothing_had_an_effect(self) -> bool:
        return bool(self.design.effects) and all(effect.no_effect for effect in self.design.effects)

    def verdict(self) -> str:
        """A sentence or two on whether any setting is clearly best."""
        whole = [s for s in self.settings if len(s.scores) == len(s.runs)]
        if len(self.runs) == 1:
            return "There is only one run."
        if self.metric is None:
            return "These runs share no logged metric, so they are not ranked."
        if len(self.settings) == 1:
            return "These runs differ by their seed alone."
        if len(whole) < 2:
            which = f"Only {whole[0].label}" if whole else "No setting"
            return f"{which} finished with a finite {self.metric} in every run, so there is nothing to compare."
        if self._nothing_had_an_effect():
            return sentences.no_effect(list(dict.fromkeys(effect.factor for effect in self.design.effects)))
        best, others = whole[0], whole[1:]
        if min(len(s.scores) for s in whole) < 2:
            return (
                f"No setting is clearly best on {self.metric}: at least one has a single seed, so its variation "
                f"between seeds is unknown. The best result came from {best.label}."
            )
        groups = [s.scores for s in whole]
        close = sum(not differ(best.scores, s.scores, groups) for s in others)
        is_any_clear = any(effect.significant for effect in self.design.effects)
        if self.design.effects and not (is_any_clear or self.design.interactions):  # the two tests must not disagree
            close = close or 1
        if close and is_any_clear:
            return f"The best mean {self.metric}, {best.mean:.3g}, came from {best.label}."
        if close:
            rivals = "the other setting" if len(others) == 1 else f"{close} of the {len(others)} other settings"
            return (
                f"No setting is clearly best on {self.metric}. The best mean came from {best.label}, but its "
                f"lead over {rivals} could come from the variation between seeds."
            )
        return (
            f"The best setting on {self.metric} is {best.label}. Its lead over every other setting is too large to "
            "come from the variation between seeds (Tukey's test at 5%)."
        )

    def effect_rows(self) -> list[dict[str, Any]]:
        """A table with one row for each pair of a factor's levels."""
        return [
            {
                "factor": effect.factor,
                "better": effect.levels[0],
                "worse": effect.levels[1],
                "difference": effect.difference,
                "low": effect.interval and effect.interval[0],
                "high": effect.interval and effect.interval[1],
                "verdict": _in_a_word(effect),
            }
            for effect in self.design.effects
        ]

    def as_json(self) -> dict[str, Any]:
        """All of the comparison, in plain values."""
        effects = [
            {
                **{name: getattr(effect, name) for name in _EFFECT_FIELDS},
                "ratio": effect.ratio and effect.ratio.value,
                "pairs": len(effect.pairs),
                "why": [dataclasses.asdict(clue) for clue in self._clues.get(i, ())],
            }
            for i, effect in enumerate(self.design.effects)
        ]
        return {
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "effects": effects,
            "interactions": [dataclasses.asdict(interaction) for interaction in self.design.interactions],
            "summary": self.summary(),
            "settings": self.rows(),
            "runs": self.run_rows(),
        }

    def rows(self) -> list[dict[str, Any]]:
        """A table with one row for each setting, best first."""

        def problems(setting: Setting) -> str:
            states = [run.status for run in setting.runs if run.status not in ("finished", "recorded")]
            return ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))

        return [
            {
                **s.values,
                "runs": len(s.runs),
                f"{self.metric or 'metric'} mean": s.mean,
                "std": s.std,
                "problems": problems(s),
                "findings": _rules(s.runs),
            }
            for s in self.settings
        ]

    def run_rows(self) -> list[dict[str, Any]]:
        """A table with one row for each run."""
        return [
            {
                "folder": str(run.folder),
                "setting": setting.label,
                "seed": run.info.get("config", {}).get("seed"),
                "status": run.status,
                "steps": max(
                    [*(run.record.steps if run.record else ()), *(step for step, _ in run.last.values())],
                    default=0,
                ),
                self.metric or "metric": run.final(self.metric),
                "findings": _rules([run]),
                "error": run.info.get("error") or "",
            }
            for setting in self.settings
            for run in setting.runs
        ]


def _in_a_word(effect: Effect) -> str:
    if effect.no_effect:
        return "no effect"
    return "clear" if effect.significant else "too few seeds" if effect.interval is None else "unclear"


def _rules(runs: Sequence[Run]) -> str:
    findings = (f for run in runs if run.record is not None for f in run.record.findings if f.severity != "info")
    return ", ".join(dict.fromkeys(finding.rule for finding in findings))
