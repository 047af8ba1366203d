"""Rules on normalisation layers: one that does not normalise, and one whose running statistics are wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trackdiag.core.observations import IN_EVAL_MODE
from trackdiag.core.records import Finding, Report, spoken
from trackdiag.rules.dynamics.base import STALLED, Symptom, threshold
from trackdiag.rules.dynamics.reading import inside, layers_over, the_same_in
from trackdiag.rules.recent_history import RecentHistory

_SETTLING = 30  # steps, in which a running mean with a momentum of 0.01 closes a quarter of its gap
_SLOWEST = 0.0025  # half of what that momentum takes off the log of a standard deviation in a step


@dataclass(frozen=True)
class NormEps(Symptom):
    """Finds a norm layer that divides by its eps rather than by the size of its input."""

    id = "norm_eps"
    explains = STALLED
    charts = ("norm_eps_share", "norm_scale")
    remedies = ("smaller_norm_eps",)
    fires_when = (
        "From step {after}, in three samples running, eps is at least {share:.0%} of a norm layer's variance plus eps."
    )
    rationale = "The output is then at most half as large as it should be. A layer that starts at zero soon grows."
    caveat = "Most positions are padding that no mask marks, or a long warm-up keeps a zero layer small."

    share: float = threshold(0.75, "The share of v + eps that eps must be.")
    after: int = threshold(16, "The first step at which the rule can fire.")

    def shows_in(self, report: Report, where: str) -> bool:
        return report.scalars.get(f"norm_eps_share/{where}", 0) >= self.share

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        layers = layers_over(history, "norm_eps_share", self.share) if history.step >= self.after else []
        if layers:
            scalars = history.reports[-1].scalars
            share, scale = scalars[f"norm_eps_share/{layers[0]}"], scalars[f"norm_scale/{layers[0]}"]
            eps, variance = share * scale**2, (1 - share) * scale**2
            advice = "Scale its input up, or lower its eps far below the input's variance."
            if eps > 2e-3:
                advice = "Lower its eps to about 1e-5. Check that no other argument has landed in its place."
            yield self.finding(
                layers[0],
                history.step,
                f"The norm {spoken(layers[0])} does not normalise. It divides by sqrt(variance + eps), and its eps of "
                f"about {eps:.1g} swamps its input's variance of about {variance:.1g}.{the_same_in(layers)}",
                {"norm_eps_share": share, "norm_scale": scale},
                advice,
            )


@dataclass(frozen=True)
class BatchNormGap(Symptom):
    """Finds a BatchNorm whose running means are not those of its batches, so that evaluation differs from training."""

    id = "batch_norm_gap"
    charts = ("batch_norm_gap", "batch_norm_scale_gap")
    remedies = ("group_norm",)
    fires_when = (
        "In every sample of the last 30 steps or more, a BatchNorm's batch means are over {gap:g} running standard "
        "deviations from its running means, and the gap has closed by less than 15%. Or, from step 100, the log of the "
        "ratio of their standard deviations is as large, and closes by under 0.0025 a step. If the checks never see "
        "the layer run in eval mode, as in many GANs, it is only noted at the end, as info."
    )
    rationale = (
        "Batches of 8 independent examples give 0.35. Every run starts with gaps, which any momentum from 0.01 up "
        "closes faster than that."
    )
    caveat = "Its statistics are recomputed before the model is used."

    gap: float = threshold(0.75, "The size that either gap must pass.")

    def shows_in(self, report: Report, where: str) -> bool:
        return any(report.scalars.get(f"{metric}/{where}", 0) >= self.gap for metric in self.charts)

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        reports = history.reports
        count = 1 + sum(report.step > history.step - _SETTLING for report in reports)
        if count > len(reports) or reports[-count].step < 16:
            return
        then, now = reports[-count], reports[-1]
        for metric in self.charts if history.step >= 100 else self.charts[:1]:
            is_of_means = metric == "batch_norm_gap"
            keys = {name: f"{metric}/{name}" for name in layers_over(history, metric, self.gap, count)}
            closed = {name: then.scalars[key] - now.scalars[key] for name, key in keys.items()}
            least = {
                name: 0.15 * then.scalars[key] if is_of_means else _SLOWEST * (now.step - then.step)
                for name, key in keys.items()
            }
            gaps = [name for name in keys if closed[name] < least[name]]
            used = [name for name in gaps if _runs_in_eval_mode(history, name)]
            if layers := used or (gaps if history.final else []):
                gap = now.scalars[keys[layers[0]]]
                how = (
                    f"means that are {gap:.2f} standard deviations from its running means"
                    if is_of_means
                    else f"standard deviations that are off its running ones by a factor of {math.exp(gap):.2g}"
                )
                found = self.finding(
                    layers[0],
                    history.step,
                    f"The batches that {spoken(layers[0])} sees have {how}, and the gap is not closing. In eval mode "
                    f"it will give other outputs than in training.{the_same_in(layers)}",
                    {metric: gap},
                    "Check its momentum, which in torch is the weight of the new batch, usually 0.1. If the batches "
                    "are tiny or differ from each other, shuffle the data, or use GroupNorm or LayerNorm.",
                )
                yield found if used else replace(found, severity="info")


def _runs_in_eval_mode(history: RecentHistory, layer: str) -> bool:
    """Without the checks that is not known, and is assumed."""
    networks = (seen.where for seen in history.facts(IN_EVAL_MODE))
    return not history.observations or inside(*networks)(layer)
