"""What a built-in rule declares about itself. The engine, the page and the docs' tables read these declarations."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from trackdiag.core.records import Finding, Report, Severity
from trackdiag.diagnosis.recent_history import RecentHistory
from trackdiag.diagnosis.rules.progress import has_stalled

ALL_BUILT_IN = "*"  # in `explains`, this stands for every built-in rule

# Two groups of symptoms that several causes share.
STALLED = (
    "vanishing_gradients",
    "no_gradient",
    "adam_eps",
    "update_too_small",
    "representation_collapse",
    "not_learning",
)
UNSTABLE = ("loss_spike", "dead_units", "saturated_units", *STALLED)


def threshold(default: float, doc: str) -> Any:
    """Declares a number that a user can change, as in `rules={"dead_units": {"share": 0.9}}`."""
    return dataclasses.field(default=default, metadata={"doc": doc})


@dataclasses.dataclass(frozen=True)
class BuiltInRule:
    """The base of the built-in rules. Each is a frozen dataclass whose fields are its thresholds.

    To add a rule, write its class in the file of its family, list it in `catalog.py`, and run
    `python -m tools.doc_tables`.

    Attributes:
        id: The name under which the rule's findings appear, and by which a user tunes it or turns it off.
        severity: The severity of its findings.
        explains: The ids of the rules that report its symptoms. They stay silent once this rule has a finding.
        charts: The keys of the charts that show its evidence, best first. "loss" is the training loss's curve.
        remedies: The changes that `trackdiag cure` tries, likeliest first, by their names in `remedies.REMEDIES`.
        reads_samples: False if it reads only logged values, so that it need not run for each network that lags.
        fires_when: For the docs, the condition. This text and the next two are formatted with the thresholds.
        rationale: For the docs, why the thresholds have their values.
        caveat: For the docs, when the rule can be wrong.
    """

    id: ClassVar[str]
    severity: ClassVar[Severity] = "warning"
    explains: ClassVar[tuple[str, ...]] = ()
    charts: ClassVar[tuple[str, ...]]
    remedies: ClassVar[tuple[str, ...]] = ()
    reads_samples: ClassVar[bool] = True
    fires_when: ClassVar[str]
    rationale: ClassVar[str] = ""
    caveat: ClassVar[str] = ""

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        """Yields what the samples and logged values show, the likeliest finding first. Only the first is reported."""
        return iter(())

    def shows_in(self, report: Report, where: str) -> bool:
        """Whether one sample has the fault at `where`. A rule that waits says so, and the page then finds its onset."""
        return False

    def observed(self, history: RecentHistory) -> Iterator[Finding]:
        """Yields what the checks saw for this rule. It comes before the rest, since it names the mistake itself."""
        for seen in sorted(history.facts(self.id), key=lambda seen: seen.level == "info"):
            if seen.level != "suspected" or has_stalled(history):
                step = history.step if seen.level == "suspected" else seen.step
                finding = self.finding(seen.where, step, seen.message, seen.evidence, seen.advice, seen.source)
                yield dataclasses.replace(finding, severity="info") if seen.level == "info" else finding

    def finding(
        self, where: str, step: int, message: str, evidence: Mapping[str, float], advice: str, source: str = ""
    ) -> Finding:
        return Finding(self.id, self.severity, where, step, message, evidence, advice, source)
