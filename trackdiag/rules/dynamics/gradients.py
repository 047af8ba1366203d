"""Rules on gradients: shrinking or growing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trackdiag.core.observations import CRITIC
from trackdiag.core.records import Finding, Report, spoken
from trackdiag.rules.dynamics.advice import advise, lower_the_rate, structure, the_rate
from trackdiag.rules.dynamics.base import STALLED, UNSTABLE, Symptom, threshold
from trackdiag.rules.dynamics.progress import has_moving_targets
from trackdiag.rules.dynamics.reading import (
    first_to_last,
    gradient_profile,
    inside,
    is_learning,
    module_of,
    with_nonfinite,
)
from trackdiag.rules.dynamics.updates import UpdateTooLarge, first_step_ratio
from trackdiag.rules.recent_history import RecentHistory

_LEAST_LAYERS = 4
Network = Callable[[str], bool]  # whether a layer belongs to it
_WHOLE = inside("")


def _critics(history: RecentHistory) -> list[str]:
    return [seen.where for seen in history.facts(CRITIC)]


def _networks(history: RecentHistory) -> list[Network]:
    """The parts whose depth is judged: each critic, which has a loss of its own, and the rest of the model."""
    critics = _critics(history)
    is_a_critics = inside(*critics)
    return [*map(inside, critics), lambda layer: not is_a_critics(layer)]


def _only_follows_a_critic(history: RecentHistory) -> bool:
    """Whether this is a generator's history. Its gradient is the critic's slope, which may begin near zero."""
    critics = _critics(history)
    return bool(critics) and not any(_profile(report, inside(*critics)) for report in history.reports)


def _profile(report: Report, network: Network) -> dict[str, float]:
    return {name: size for name, size in gradient_profile(report).items() if network(name)}


def depth_ratios(reports: Sequence[Report], network: Network = _WHOLE) -> list[float]:
    """The first layers' gradient over the last layers', in each report. The list is empty for a shallow model."""
    profiles = [list(_profile(report, network).values()) for report in reports]
    return [first_to_last(p) for p in profiles] if min(map(len, profiles), default=0) >= _LEAST_LAYERS else []


def _ratios_around(report: Report, where: str) -> list[float]:
    """Of each module that has this layer, since a report alone does not say which of them is its network."""
    path = where.split(".")
    return [ratio for end in range(len(path)) for ratio in depth_ratios([report], inside(".".join(path[:end])))]


def _deepest_beyond(report: Report, network: Network, factor: float) -> str:
    """The last layer from which, down to the input, the gradient is beyond `factor` times the last layers'."""
    profile = _profile(report, network)
    sizes = np.array(list(profile.values()))
    limit = factor * sizes[-max(1, len(sizes) // 6) :].max()
    beyond = np.maximum.accumulate(sizes) < limit if factor < 1 else sizes > limit
    return list(profile)[int(np.flatnonzero(beyond)[-1])]


@dataclass(frozen=True)
class VanishingGradients(Symptom):
    """Finds a gradient that shrinks on its way back through the layers."""

    id = "vanishing_gradients"
    explains = STALLED
    charts = ("grad_rms",)
    remedies = ("pre_norm",)
    fires_when = (
        "From step {after}, the gradient that reaches the first layers is under {ratio:g} of the last layers', and "
        "the loss has fallen by less than 20%. A discriminator or a critic is judged apart from the other layers."
    )
    rationale = (
        "The ratio is near 1 in healthy deep networks. The rule waits because Adam often recovers from a poor start."
    )
    caveat = "The model has parallel towers of very different scale."

    ratio: float = threshold(1e-4, "The lowest healthy ratio of the first layers' gradient to the last layers'.")
    after: int = threshold(50, "The first step at which the rule can fire.")

    def shows_in(self, report: Report, where: str) -> bool:
        return any(0 <= ratio < self.ratio for ratio in _ratios_around(report, where))

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        if history.step < self.after or is_learning(history, 0.2):
            return
        for network in _networks(history):
            ratios = depth_ratios(history.reports[-2:], network)
            is_small = ratios and all(0 <= ratio < self.ratio for ratio in ratios)
            if not (is_small and any(depth_ratios(history.reports, network))):
                continue
            where = _deepest_beyond(history.reports[-1], network, self.ratio)
            yield self.finding(
                where,
                history.step,
                f"The gradient shrinks on its way back: from {spoken(where)} down it is under {self.ratio:g} of the "
                f"last layers', and {ratios[-1]:.1e} of it at the first.",
                {"first:last gradient": ratios[-1]},
                advise(
                    history,
                    *(["replace the sigmoids"] if "sigmoids" in structure(history) else []),
                    ("residuals", "add residual connections"),
                    ("norms", "add normalisation"),
                    "use an initialisation that suits the activation (He for ReLU, Xavier for tanh)",
                ),
            )


@dataclass(frozen=True)
class ExplodingGradients(Symptom):
    """Finds a gradient that grows, either on its way back through the layers or from step to step."""

    id = "exploding_gradients"
    severity = "error"
    explains = ("update_too_large", *UNSTABLE)
    charts = ("grad_rms",)
    remedies = ("lower_rate", "far_lower_rate", "clipping", "pre_norm")
    fires_when = (
        "The gradient that reaches the first layers is over {ratio:g} times the last layers'. A discriminator or a "
        "critic is judged apart from the other layers. Or the gradient norm is over {growth:g} times its first value, "
        "and the loss has doubled."
    )
    rationale = "Normalised networks with small embeddings reach a ratio of about 100."
    caveat = "The output layer is tiny by design."

    ratio: float = threshold(1e3, "The highest healthy ratio of the first layers' gradient to the last layers'.")
    growth: float = threshold(
        100.0, "The factor by which the gradient norm must grow. With no loss, it is ten times this."
    )

    def shows_in(self, report: Report, where: str) -> bool:
        return any(ratio > self.ratio for ratio in _ratios_around(report, where))

    def __call__(self, history: RecentHistory) -> Iterator[Finding]:
        finite = [report for report in history.reports[-3:] if not with_nonfinite(report, "grad")]
        finite = [report for report in finite if np.isfinite(depth_ratios([report])).all()]  # squares may overflow
        if len(history.reports) < 2 or not finite:
            return
        overshot = first_step_ratio(history) > UpdateTooLarge.early_ratio
        # The rule waits for three samples, unless the run is diverging too fast to give three finite ones.
        is_urgent = overshot or len(finite) < len(history.reports[-3:])
        judged = finite[:1] if is_urgent else finite if len(finite) == 3 else []
        report = finite[0 if is_urgent else -1]
        for network in _networks(history):
            if not (ratios := depth_ratios(judged, network)) or not min(ratios) > self.ratio:
                continue
            where = _deepest_beyond(report, network, self.ratio)
            yield self.finding(
                where,
                history.step,
                f"The gradient grows on its way back: from {spoken(where)} down it is over {self.ratio:g} times the "
                f"last layers', and {ratios[-1]:.1e} times at the first.",
                {"first:last gradient": ratios[-1]},
                "Make the initial weights smaller, so that each layer keeps the size of its input.",
            )
        norms = history.series("global/grad_norm").values
        norms = norms[np.isfinite(norms)]
        progress = history.progress()
        if overshot or len(norms) < 2 or (progress is not None and progress > -1) or _only_follows_a_critic(history):
            return
        # Compare with the start, not the lowest value: a converged run's norm swings by orders of magnitude.
        start = norms[: 1 if progress is not None else 3].max()
        if start > 0 and norms[-1] > self.growth * start * (1 if progress is not None else 10):
            is_sudden = history.step <= 100
            advice = (
                lower_the_rate(history)
                if is_sudden
                else "Look for what makes the targets keep growing."
                if has_moving_targets(history)
                else "If the targets come from a network, look for what makes them grow. If not, lower the rate."
            )
            rms = report.tensors["grad"].by_name("rms") if "grad" in report.tensors else {}
            where = module_of(max(rms, key=lambda name: np.nan_to_num(rms[name]))) if rms else ""
            yield self.finding(
                where,
                history.step,
                f"The gradient norm has grown from {start:.3g} to {norms[-1]:.3g}"
                + (f", and is largest in {spoken(where)}." if where else ".")
                + (f" {the_rate(history)} is too high for this model." if is_sudden else ""),
                {"first gradient norm": float(start), "gradient norm": float(norms[-1])},
                advice,
            )
