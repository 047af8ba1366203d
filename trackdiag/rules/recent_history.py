"""`RecentHistory`: the part of a run that the rules see."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from trackdiag.core.clock import clock_of, merged, on_the_clock, split_by_clock
from trackdiag.core.metrics import values_of
from trackdiag.core.notices import InputError
from trackdiag.core.observations import Observation
from trackdiag.core.records import BACKWARD_LOSS, GUARD_SKIPS, Report, Series, loss_key
from trackdiag.rules.per_report import once_per_report

FIRST_REPORTS, LAST_REPORTS = 7, 9
FIRST_VALUES, LAST_VALUES = 50, 1000
_MOST_KEYS = 1000
_SUSTAINED = 3  # values in a row, so that one easy batch is not taken for the level of the loss


class RecentHistory:
    """What a rule receives: the beginning of a run and its recent past, in memory that does not grow with the run.

    Args:
        metrics: The names of the metrics that the run measures.

    Attributes:
        reports: The `Report`s of the first 7 and the latest 9 samples, oldest first. The list can be empty.
        logged: A `Series` for each key that was given to `Monitor.log`, with its first 50 and latest 1,000 values.
            Only the first 1,000 keys are kept.
        lagging: The history of each network that steps less often than the fastest, such as TD3's actor, by name.
            Its reports have the steps of the shared clock, and its `global/` keys are of that network.
        metrics: The names of the metrics that the run measures.
        skipped: The steps that `skip_bad_steps` left out. Their samples and training losses are not in the history.
        final: True on the last call of the rules, when the run has ended.

    Example:
        >>> history = RecentHistory(metrics=["peak"])
        >>> history.add(Report(1, {"peak/encoder": 2.0, "peak/head": 40.0}))
        >>> history.step, history.by_layer("peak")
        (1, {'encoder': 2.0, 'head': 40.0})
        >>> history.series("peak/head").values.tolist()
        [40.0]
    """

    def __init__(self, metrics: Iterable[str] = ()) -> None:
        self.reports: list[Report] = []
        self.logged = _Logged()
        self.lagging: dict[str, RecentHistory] = {}
        self.metrics = frozenset(metrics)
        self._probed = _Logged()
        self.observations: list[Observation] = []
        self.skipped: set[int] = set()
        self.final = False

    def only_line(self, topic: str) -> str:
        """The user's line that the facts of a topic give, if they all give the same one."""
        lines = {seen.source for seen in self.facts(topic)}
        return lines.pop() if len(lines) == 1 else ""

    def facts(self, topic: str) -> list[Observation]:
        """What the checks noted on one of the topics of `core.observations`, for the built-in rules."""
        return [seen for seen in self.observations if seen.topic == topic]

    def is_sample(self, report: Report) -> bool:
        """Whether a report holds tensors or a metric's values, rather than only logged values or a probe's results."""
        return report.sampled and (
            bool(report.tensors) or any(key.partition("/")[0] in self.metrics for key in report.scalars)
        )

    def add(self, report: Report) -> None:
        if not report.sampled:
            self.add_logged(report.step, report.scalars)
            return
        for part in split_by_clock(report):
            if clock_of(part) in self.skipped and self.is_sample(part):
                continue
            if clock_of(part) == part.step:
                self._add_measured(part)
                continue
            name, part = on_the_clock(part)
            if name not in self.lagging:
                self.lagging[name] = RecentHistory(self.metrics)
                self.lagging[name].logged = self.logged
                self.lagging[name].observations = self.observations
            self.lagging[name]._add_measured(part)

    def add_logged(self, step: int, values: Mapping[str, float]) -> None:
        if GUARD_SKIPS in values:
            self.skipped.add(step)
        if step in self.skipped:
            values = {key: value for key, value in values.items() if not _loss_key((key,))}
        self.logged.add(step, values)

    def _add_measured(self, report: Report) -> None:
        is_sample = self.is_sample(report)
        if not is_sample:
            self._probed.add(report.step, report.scalars)
        if self.reports and report.step == self.step:
            self.reports[-1] = merged(self.reports[-1], report)
        elif is_sample and (not self.reports or report.step > self.step):
            self.reports.append(report)
            if len(self.reports) > FIRST_REPORTS + LAST_REPORTS:
                del self.reports[FIRST_REPORTS]

    @property
    def step(self) -> int:
        """The step of the latest sample, or 0 before the first."""
        return self.reports[-1].step if self.reports else 0

    def by_layer(self, metric: str) -> dict[str, float]:
        """One metric's values in the latest sample, by module or parameter. It is empty if that sample has none.

        Args:
            metric: The name of a metric, such as "dead_units". One that the run does not measure is an error, so
                that a misspelt name cannot leave a rule silent.
        """
        values = dict(values_by_layer(self.reports[-1], metric)) if self.reports else {}
        if not values and metric not in self.metrics:
            measured = ", ".join(sorted(self.metrics)) or "none"
            raise InputError(f"this run does not measure the metric {metric!r}. Its metrics are: {measured}")
        return values

    def series(self, key: str) -> Series:
        """One scalar through the run, as `steps` and `values`. Both are empty if the run has no such key.

        Args:
            key: A logged key, a probe's key, or a key of the reports' `scalars`, such as "global/grad_norm".
        """
        if key in self.logged:
            return self.logged[key]
        points = [(report.step, report.scalars[key]) for report in self.reports if key in report.scalars]
        if key in self._probed:
            probed = self._probed[key]
            points = sorted((dict(points) | dict(zip(probed.steps.tolist(), probed.values, strict=True))).items())
        return _series(points)

    @property
    def loss(self) -> Series | None:
        """The training loss, or None if none is logged."""
        key = judged_loss(self.logged)
        return None if key is None else self.logged[key]

    @property
    def is_policy(self) -> bool:
        """Whether the run trains an RL policy, whose loss says nothing about its progress."""
        return of_a_policy(self.logged)

    def progress(self) -> float | None:
        """How far the loss has fallen, as a share of its first value: 0.5 if it has halved, -1 if it has doubled.

        It is None for a policy, and without two values of a loss that starts above zero.
        """
        loss = self.loss
        if loss is None or self.is_policy or len(loss.values) < 2 or not loss.values[0] > 0:
            return None
        start = median(loss.values[: 1 if len(loss.values) < 20 else 3].tolist())
        recent = median(loss.values[-max(1, min(20, len(loss.values) // 3)) :].tolist())
        return 1 - recent / start if math.isfinite(recent) and start > 0 else -np.inf


def judged_loss(logged: Mapping[str, Series], most_apart: int = 10) -> str | None:
    """The key of the logged loss, or of the one from `backward` if the former's values are too many steps apart."""
    key = _loss_key(tuple(logged))
    if key is None or key == BACKWARD_LOSS or BACKWARD_LOSS not in logged:
        return key
    before, last = [0, *map(int, logged[key].steps[-2:])][-2:]
    now = int(logged[BACKWARD_LOSS].steps[-1])
    return BACKWARD_LOSS if now >= last - 1 and max(last - before, now - last) > most_apart else key


def median(values: list[float]) -> float:
    """As numpy's, which is far slower on a short list.

    >>> median([4.0, 1.0, 2.0, 8.0]), median([1.0, math.nan, 2.0])
    (3.0, nan)
    """
    return math.nan if any(map(math.isnan, values)) else statistics.median(values)


def lowest_level(values: np.ndarray) -> float:
    """The lowest level that three values in a row have reached.

    >>> lowest_level(np.array([5.0, 0.0, 4.0, 3.0, 2.0, 3.0]))
    3.0
    """
    if len(values) < _SUSTAINED:
        return np.inf
    return float(np.fmin.reduce(np.lib.stride_tricks.sliding_window_view(values, _SUSTAINED).max(1)))


def of_a_policy(keys: Iterable[str]) -> bool:
    """Whether these logged keys are those of an RL run."""
    return any(key.startswith(("policy/", "episode/")) for key in keys)


@once_per_report
def values_by_layer(report: Report, name: str) -> dict[str, float]:
    """A report's scalars `<name>/<layer>` by layer, in forward order."""
    found = values_of(name, report.scalars)
    order = (*report.tensors.get("act", ()), *found) if found else ()
    return {layer: found[layer] for layer in order if layer in found}


_loss_key = functools.lru_cache(maxsize=8)(loss_key)


def _series(points: Iterable[tuple[int, float]]) -> Series:
    columns = np.fromiter(itertools.chain.from_iterable(points), np.float64).reshape(-1, 2)
    return Series(columns[:, 0].astype(np.int64), columns[:, 1])


class _Logged(Mapping[str, Series]):
    """The first and the latest logged values of each key. A step that is logged twice keeps its later value."""

    def __init__(self) -> None:
        self._points: dict[str, tuple[list[tuple[int, float]], deque[tuple[int, float]]]] = {}
        self._built: dict[str, Series] = {}
        self._lowest: dict[str, float] = {}
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_SUSTAINED))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            if key in self._points or len(self._points) < _MOST_KEYS:
                first, last = self._points.get(key) or self._points.setdefault(key, ([], deque(maxlen=LAST_VALUES)))
                newest = last or first
                if newest and newest[-1][0] == step:
                    newest.pop()
                (first if len(first) < FIRST_VALUES else last).append((step, value))
                self._built.pop(key, None)
                recent = self._recent[key]
                recent.append(value)
                if len(recent) == _SUSTAINED:
                    self.reached(key, max(recent))

    def reached(self, key: str, value: float) -> None:
        if value < self.lowest(key):
            self._lowest[key] = value

    def lowest(self, key: str) -> float:
        """`lowest_level` of the whole run, also of the values that are no longer kept."""
        return self._lowest.get(key, np.inf)

    def __getitem__(self, key: str) -> Series:
        if key not in self._built:
            first, last = self._points[key]
            self._built[key] = _series([*first, *last])
        return self._built[key]

    def __contains__(self, key: object) -> bool:
        return key in self._points

    def __iter__(self) -> Iterator[str]:
        return iter(self._points)

    def __len__(self) -> int:
        return len(self._points)
