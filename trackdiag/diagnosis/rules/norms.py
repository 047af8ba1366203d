"""Rules on normalisation layers: one that does not normalise, and one whose running statistics are wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from trackdiag.core.records import Finding, spoken
from trackdiag.diagnosis.recent_history import RecentHistory
from trackdiag.diagnosis.rules.base import STALLED, BuiltInRule, threshold
from trackdiag.diagnosis.rules.reading import layers_over, the_same_in

_SETTLING = 30  # steps, in which a running mean with a momentum of 0.01 closes a quarter of its gap


@dataclass(frozen=True)
class NormEps(BuiltInRule):
    """Finds a norm layer that divides by its eps rather than by the size of its input."""

    id = "norm_eps"
    explains = STALLED
    charts = ("norm_eps_share", "norm_scale")
    fires_when = (
        "From step {after}, in three samples running, eps is at least {share:.0%} of what a norm layer takes the root "
        "of."
    )
    rationale = "The output is then at most half as large as it should be. A layer that starts at zero soon grows."
    caveat = "Most positions are padding that no mask marks, or a long warm-up keeps a zero layer small."

    share: float = threshold(0.75, "The share of v + eps that eps must be.")
    after: int = threshold(16, "The first step at which the rule can fire.")

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        layers = layers_over(history, "norm_eps_share", self.share) if history.step >= self.after else []
        if layers:
            scalars = history.reports[-1].scalars
            share, scale = scalars[f"norm_eps_share/{layers[0]}"], scalars[f"norm_scale/{layers[0]}"]
            eps, size = share * scale**2, scale * math.sqrt(max(0.0, 1 - share))
            advice = "Scale its input up, or lower its eps far below the input's variance."
            if eps > 2e-3:
                advice = "Lower its eps to about 1e-5. It is the second argument of nn.LayerNorm and nn.RMSNorm."
            yield self.finding(
                layers[0],
                history.step,
                f"The norm {spoken(layers[0])} does not normalise. Its input has a size of about {size:.1g}, so its "
                f"eps of about {eps:.1g} is {share:.0%} of what it takes the root of, and its output still depends on "
                f"the input's scale.{the_same_in(layers)}",
                {"norm_eps_share": share, "norm_scale": scale},
                advice,
            )


@dataclass(frozen=True)
class BatchNormGap(BuiltInRule):
    """Finds a BatchNorm whose running means are not those of its batches, so that evaluation differs from training."""

    id = "batch_norm_gap"
    charts = ("batch_norm_gap",)
    fires_when = (
        "In every sample of the last 30 steps or more, a BatchNorm's batch means are over {gap:g} running standard "
        "deviations from its running means, and the gap has closed by less than 15%."
    )
    rationale = (
        "Batches of 8 independent examples give 0.35. Every run starts with a gap, which any momentum from 0.01 up "
        "closes faster than that."
    )
    caveat = "The model is never used in eval mode, as in many GANs, or its statistics are recomputed afterwards."

    gap: float = threshold(0.75, "The gap, in running standard deviations, that must be passed.")

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        reports = history.reports
        count = 1 + sum(report.step > history.step - _SETTLING for report in reports)
        if count > len(reports) or reports[-count].step < 16:
            return
        keys = {name: f"batch_norm_gap/{name}" for name in layers_over(history, "batch_norm_gap", self.gap, count)}
        layers = [n for n, key in keys.items() if reports[-1].scalars[key] > 0.85 * reports[-count].scalars[key]]
        if layers:
            gap = reports[-1].scalars[keys[layers[0]]]
            yield self.finding(
                layers[0],
                history.step,
                f"The batches that {spoken(layers[0])} sees have means {gap:.2g} standard deviations from its running "
                f"means, and the gap is not closing. In eval mode it will give other outputs than in training."
                f"{the_same_in(layers)}",
                {"batch_norm_gap": gap},
                "Check its momentum, which in torch is the weight of the new batch, usually 0.1. If the batches "
                "differ from each other, shuffle the data, or use GroupNorm or LayerNorm.",
            )
