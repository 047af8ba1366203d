"""What is waiting to be sent to one W&B run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from trackdiag.core.clock import When

BuildRow = Callable[[], dict[str, Any]]  # called only when the row is sent, so a row that is dropped costs nothing
Job = Callable[[Any], None]  # a call on the run that needs no row, such as logging an artifact


@dataclass(frozen=True)
class Part:
    """A part of the row of one step: one watch's sample, or some tables and charts.

    Attributes:
        build: Makes its values.
        scalars: Makes its numbers alone. It is None for tables and charts, whose logging waits for the server.
        watch: The name of the watch that it is from.
        tensors: How many tensors' statistics it holds in memory.
        axes: Its x values besides the step.
        hidden: Once it is built, those of its keys for which W&B is to draw no panel.
    """

    build: BuildRow
    scalars: BuildRow | None = None
    watch: str = ""
    tensors: int = 0
    axes: Mapping[str, float] = field(default_factory=dict)
    hidden: Collection[str] = ()


@dataclass
class Backlog:
    """Samples and logged values by step, and jobs in order of arrival. The outbox's lock guards it."""

    samples: dict[When, list[Part]] = field(default_factory=dict)
    logged: dict[When, dict[str, float]] = field(default_factory=dict)
    jobs: deque[Job] = field(default_factory=deque)

    @property
    def has_rows(self) -> bool:
        return bool(self.samples or self.logged)

    def pop_media(self) -> list[BuildRow]:
        """Remove the tables and charts, and leave the samples."""
        media = [part.build for parts in self.samples.values() for part in parts if part.scalars is None]
        kept = {step: [part for part in parts if part.scalars is not None] for step, parts in self.samples.items()}
        self.samples = {step: parts for step, parts in kept.items() if parts}
        return media

    def pop_row(self, samples_first: bool) -> tuple[When, list[Part], dict[str, float]] | None:
        """Remove the next step's sample and logged values. Each key comes out in step order.

        With `samples_first`, a sample goes ahead of logged values from earlier steps.
        """
        sample, logged = next(iter(self.samples), None), next(iter(self.logged), None)
        step = logged if sample is None or (not samples_first and logged is not None and logged < sample) else sample
        if step is None:
            return None
        return step, self.samples.pop(step, []), self.logged.pop(step) if step == logged else {}
