"""Finds the first sample at which two runs part, and the tensor that parts first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trackdiag.core.records import Report

_ROUNDING = 1e-6  # of a tensor's RMS, since the reducers differ in their last digits
_NOISE = 1e-4  # of a signal's typical size. A gradient that is zero in theory, such as a key bias's, lies below it
_LEAST_FACTOR, _DEVIATIONS, _SAMPLES_TO_CONFIRM = 3, 6, 3
FEWEST_VALUES = 16  # the size of fewer varies too much between seeds


class Gap(NamedTuple):
    """How one tensor differs between two samples of one step."""

    signal: str
    name: str
    elements: float
    sizes: tuple[float, float]  # its RMS in each run, or inf if it holds NaN or inf
    is_equal: bool

    @property
    def log_ratio(self) -> float:
        first, second = (math.log(min(max(size, 1e-300), 1e300)) for size in self.sizes)
        return second - first


def gaps(first: Report, second: Report, signal: str) -> list[Gap]:
    """Those of the tensors that both samples have, in the first one's order."""
    if signal not in first.tensors or signal not in second.tensors:
        return []
    names = [name for name in first.tensors[signal] if name in second.tensors[signal]]
    tables = [report.tensors[signal].select(names) for report in (first, second)]
    sizes = np.array([np.where(table.column("nonfinite") > 0, np.inf, table.column("rms")) for table in tables])
    one, other = (np.array([table.column(own) for own in ("mean", "std", "min", "max")]) for table in tables)
    tolerance = _ROUNDING * np.nan_to_num(np.maximum(tables[0].column("rms"), np.abs(one)))
    is_equal = np.isclose(one, other, rtol=0, atol=tolerance, equal_nan=True).all(0)
    is_equal &= tables[0].column("nonfinite") == tables[1].column("nonfinite")
    columns = tables[0].column("count").tolist(), map(tuple, sizes.T.tolist()), is_equal.tolist()
    return [Gap(signal, *own) for own in zip(names, *columns, strict=True)]


def first_to_part(first: Report, second: Report) -> Gap | None:
    """For runs that were equal until this sample. Within a step, each signal causes those after it."""
    found = {signal: gaps(first, second, signal) for signal in ("param", "act", "act_grad", "grad", "update")}
    parted = {signal: [gap for gap in own if not gap.is_equal] for signal, own in found.items()}
    if parted["param"]:  # then it began before this sample, and may have spread
        has_spread = 2 * len(parted["param"]) > len(found["param"])
        return _largest([*parted["param"], *_above_the_noise(parted["update"]) * has_spread])
    if parted["act"]:
        return parted["act"][0]
    return _largest(_above_the_noise(parted["grad"]) or parted["update"] or parted["act_grad"])


def _above_the_noise(found: Sequence[Gap]) -> list[Gap]:
    floor = _NOISE * np.median([min(gap.sizes) for gap in found]) if found else 0
    return [gap for gap in found if max(gap.sizes) >= floor]


def _largest(found: Sequence[Gap]) -> Gap | None:
    """A layer's weight goes before its bias, and small tensors count only if no others differ."""
    found = [gap for gap in found if gap.elements >= FEWEST_VALUES] or found
    most = max((abs(gap.log_ratio) for gap in found), default=0)
    return max((gap for gap in found if abs(gap.log_ratio) >= most / 2), key=_rank, default=None)


def _rank(gap: Gap) -> tuple[bool, float]:
    return not gap.name.endswith("bias"), abs(gap.log_ratio)


def first_to_stand_out(pairs: Iterator[tuple[Report, Report]]) -> tuple[int, Gap, bool] | None:
    """For runs with different seeds: the step, the tensor, and whether the other layers differ about as much."""
    streaks: dict[tuple[str, str], tuple[int, int, Gap, bool]] = {}  # the length, and the first step's result
    for first, second in pairs:
        now = {(gap.signal, gap.name): (gap, is_general) for gap, is_general in _standing_out(first, second)}
        # A network that steps less often is missing from some samples, which does not end its streak.
        waiting = {key: own for key, own in streaks.items() if key[1] not in first.tensors.get(key[0], ())}
        streaks = waiting | {
            key: (streaks[key][0] + 1, *streaks[key][1:]) if key in streaks else (1, first.step, *found)
            for key, found in now.items()
        }
        if any(length >= _SAMPLES_TO_CONFIRM for length, *_ in streaks.values()):
            break
    is_confirmed = any(length >= _SAMPLES_TO_CONFIRM for length, *_ in streaks.values())
    # At the end of the runs there is no later sample to wait for, so a tensor that stands out alone then counts.
    kept = [own[1:] for own in streaks.values() if (own[0] >= _SAMPLES_TO_CONFIRM if is_confirmed else not own[3])]
    return min(kept, key=lambda own: (own[0], -abs(own[1].log_ratio)), default=None)


def _standing_out(first: Report, second: Report) -> Iterator[tuple[Gap, bool]]:
    least = math.log(_LEAST_FACTOR)
    for signal in ("update", "grad", "param"):
        found = [gap for gap in gaps(first, second, signal) if not gap.name.endswith("bias")]
        found = _above_the_noise([gap for gap in found if gap.elements >= FEWEST_VALUES] or found)
        ratios = np.array([gap.log_ratio for gap in found])
        for i in np.flatnonzero(np.abs(ratios) > least):
            others = np.delete(ratios, i) if len(ratios) > 1 else ratios
            centre = float(np.median(others))
            spread = 1.48 * float(np.median(np.abs(others - centre)))  # a standard deviation that ignores outliers
            if abs(ratios[i] - centre) > max(least, _DEVIATIONS * spread):
                yield found[i], False
            elif abs(centre) > 2 * least:  # every gradient may be a few times larger on an unlucky batch
                yield found[i], True
