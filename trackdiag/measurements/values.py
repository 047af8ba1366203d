"""What a measurement's hooks return: checking it, pooling it, and turning it into a report's scalars."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from trackdiag.core.metrics import GLOBAL, metric_key
from trackdiag.core.notices import near
from trackdiag.measurements.arguments import WholeStep
from trackdiag.measurements.base import Estimated, Measurement, Sharding, Values, Withheld
from trackdiag.reduce import snapshot

MOST_ELEMENTS = 1024  # of a recorded vector, since each element is a key
_UNSPLIT = Sharding()
_NUMBERS = frozenset({float, int, bool, np.float64, np.float32})
WEIGHT_HOOKS = ("before_step", "on_step")  # every replica gives these the same values, and other hooks its own batch
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "max": np.maximum,
    "min": np.minimum,
    "sum": np.add,
    "rows": lambda above, below: np.concatenate([above, below]),
}


@dataclass(eq=False, slots=True)
class Value:
    """A number or a vector. It and its weight may be tensors until the sample crosses to the host."""

    pool: str
    data: Any
    weight: Any = None  # None counts as 1

    def merged(self, other: Value) -> Value:
        if self.pool != "mean":
            return Value(self.pool, _COMBINE[self.pool](self.data, other.data))
        own, theirs = (1.0 if value.weight is None else value.weight for value in (self, other))
        if own < 0 or theirs < 0:  # kept as it is, for `check_weights` to find on rank 0
            return self if own < 0 else other
        if not (own and theirs):  # the mean of nothing is NaN, and must not spoil the rest
            return self if own else other
        return Value("mean", (self.data * own + other.data * theirs) / (own + theirs), own + theirs)


@dataclass(eq=False)
class Result:
    """What one measurement gave for one module or parameter.

    Attributes:
        measurement: The measurement's name.
        subject: The signal or measurement with which the result is withheld.
        place: The module's or parameter's name.
        values: By the name of a metric or a total.
        site: Which of the module's calls within a forward pass this was.
        per_rank: Whether each rank holds a different part. If not, rank 0's result stands for all.
        hook: The hook that returned it.
        sharding: As the measurement declares it.
        shard: Which shard of the parameter it is of.
        withheld: By metric, why there is no value.
        estimated: By metric, how the value is estimated.
        later: What the hook returned in place of values, until that has been called.
    """

    measurement: str
    subject: str
    place: str
    values: Mapping[str, Value] = field(default_factory=dict)
    site: int = 0
    per_rank: bool = True
    hook: str = "on_forward"
    sharding: Sharding = _UNSPLIT
    shard: tuple[int, ...] = ()
    withheld: Mapping[str, str] = field(default_factory=dict)
    estimated: Mapping[str, str] = field(default_factory=dict)
    later: Callable[[], Values] | None = None

    def at(self, place: str, site: int = 0) -> Result:
        """A copy, for that call of that module. It shares the mappings, which are only ever replaced."""
        copy = object.__new__(Result)
        copy.__dict__ = vars(self).copy()
        copy.place, copy.site = place, site
        return copy

    def take(self, returned: Any, pools: Mapping[str, str], totals: Mapping[str, str], is_own: bool = False) -> None:
        """Replace its values and notes with copies of what a hook returned. It raises if that was not declared.

        `is_own` says that nothing else can write to the tensors, so that those on a device need no copy. A built-in
        measurement returns only tensors that it has just made, and a user's may return a buffer.
        """
        if type(returned) is not dict and not isinstance(returned, Mapping):
            raise TypeError(f"a hook returns None or a dict by metric name, not a {type(returned).__name__}")
        values, withheld, estimated = {}, {}, {}
        for name, given in returned.items():
            if (pool := pools.get(name)) is None:
                raise ValueError(
                    f"it returned {name!r}, which it does not declare. It declares {near(str(name), pools)}"
                )
            if type(given) in _NUMBERS and pool != "rows":  # as most are
                values[name] = Value(pool, float(given))
                continue
            if isinstance(given, Estimated):
                estimated[name], given = given.how, given.value
            if isinstance(given, Withheld):
                withheld[name] = given.reason
            elif given is not None:
                most = np.inf if name in totals else MOST_ELEMENTS
                value = values[name] = _checked(name, given, pool, most, is_own)
                if value.weight is not None:
                    check_weights({name: value})
        self.values, self.withheld, self.estimated = values, withheld, estimated


@dataclass
class Outcome:
    """What the measurements add to a report. The notes are by metric."""

    scalars: dict[str, float] = field(default_factory=dict)
    withheld: dict[str, str] = field(default_factory=dict)
    estimated: dict[str, str] = field(default_factory=dict)


def pools_of(measurement: Measurement) -> dict[str, str]:
    """How each name that a hook may return is pooled."""
    return {**measurement.totals, **{metric.name: metric.pool for metric in measurement.metrics}}


def _checked(name: str, given: Any, pool: str, most: float, is_own: bool) -> Value:
    if pool == "rows":
        if not isinstance(given, Tensor) or given.ndim != 2:
            raise TypeError(f"{name} pools as rows, so it must be a tensor with two dimensions")
        return Value(pool, snapshot(given, is_own))
    if isinstance(given, tuple) and type(given) is not tuple:  # what aminmax() and max(dim) return
        raise TypeError(
            f"{name} is the named tuple {type(given).__name__!r}, and only a plain tuple stands for "
            "(value, weight). Return one of its parts, or give each part a metric of its own"
        )
    if isinstance(given, tuple) and (len(given) != 2 or pool != "mean"):
        raise TypeError(f"{name} is a tuple, which stands for (value, weight) and needs pool='mean'")
    data, weight = given if isinstance(given, tuple) else (given, None)
    weight = None if weight is None else _copied(weight, f"the weight of {name}", 1, is_own)
    return Value(pool, _copied(data, name, most, is_own), weight)


def check_weights(values: Mapping[str, Value]) -> None:
    """Refuse a negative weight. One that is a tensor is checked once it is on the host, so that nothing waits."""
    for name, value in values.items():
        if value.weight is not None and not isinstance(value.weight, Tensor) and value.weight < 0:
            raise ValueError(f"{name} is a tuple, which stands for (value, weight), but {value.weight:g} is negative")


def _copied(value: Any, label: str, most: float, is_own: bool) -> Any:
    if type(value) is Tensor:
        if (not value.ndim or (value.ndim == 1 and 1 < value.numel() <= most)) and not value.is_complex():
            return snapshot(value, is_own)
    elif type(value) is np.ndarray and value.ndim == 1 and 1 < value.size <= most and value.dtype.kind == "f":
        return value.astype(np.float64)
    elif type(value) in _NUMBERS or isinstance(value, numbers.Real):
        return float(value)
    array = value if isinstance(value, Tensor) else np.asarray(value)
    if array.is_complex() if isinstance(array, Tensor) else array.dtype.kind not in "biuf":
        raise TypeError(f"{label} must be a real number or a tensor of them, not {value!r:.60}")
    size = array.numel() if isinstance(array, Tensor) else array.size
    if size != 1 and (array.ndim > 1 or size > most):
        allowed = "one number" if most == 1 else "one number or a vector" + f" of up to {most}" * (most < np.inf)
        raise ValueError(f"{label} has shape {tuple(array.shape)}, and must be {allowed}")
    if size == 1 and array.ndim:
        array = array.reshape(())
    return snapshot(array, is_own) if isinstance(array, Tensor) else array.astype(np.float64)


def pooled(results: Iterable[Result]) -> list[Result]:
    """One result for each site, from results that are on the host. Vectors of different lengths stay apart."""
    groups: dict[tuple[str, str, int, bool], list[Result]] = defaultdict(list)
    with np.errstate(all="ignore"):
        for result in results:
            group = groups[result.measurement, result.place, result.site, result.hook in WEIGHT_HOOKS]
            for index, other in enumerate(group):
                if _fit(other.values, result.values):
                    group[index] = _merged(other, result)
                    break
            else:
                group.append(result)
    return [result for group in groups.values() for result in group]


def _fit(values: Mapping[str, Value], others: Mapping[str, Value]) -> bool:
    # Rows stack if they are equally wide.
    shared = values.keys() & others.keys()
    return not shared or all(np.shape(values[name].data)[-1:] == np.shape(others[name].data)[-1:] for name in shared)


def _merged(first: Result, second: Result) -> Result:
    values = dict(first.values)
    _merge(values, second.values.items())
    withheld, estimated = {**second.withheld, **first.withheld}, {**second.estimated, **first.estimated}
    merged = first.at(first.place, first.site)
    merged.values, merged.withheld, merged.estimated = values, withheld, estimated
    return merged


def _merge(into: dict[str, Value], values: Iterable[tuple[str, Value]]) -> None:
    for name, value in values:
        into[name] = into[name].merged(value) if name in into else value


def outcome_of(measurement: Measurement, results: Iterable[Result], step: WholeStep | None) -> Outcome:
    """What all of one measurement's results in a sample come to. With a `step`, its `combine` is called too."""
    outcome, by_key, all_totals = Outcome(), dict[str, Value](), []
    pools = {metric.name: metric.pool for metric in measurement.metrics}

    derives = getattr(measurement.derive, "__func__", None) is not Measurement.derive

    def add(result: Result) -> None:
        if result.withheld or result.estimated:
            outcome.withheld |= result.withheld
            outcome.estimated |= result.estimated
        for name, value in result.values.items():
            if name not in pools or name in result.withheld:
                continue
            if type(value.data) is not float and np.ndim(value.data):
                keys = (metric_key(name, result.place, index) for index in range(len(value.data)))
                _merge(by_key, zip(keys, (Value(value.pool, x, value.weight) for x in value.data), strict=True))
            else:
                key = metric_key(name, result.place)
                by_key[key] = by_key[key].merged(value) if key in by_key else value

    def add_returned(returned: Values, place: str, withheld: Mapping[str, str]) -> None:
        if returned is not None:
            (result := Result("", "", place)).take(returned, pools, {})
            result.withheld = {**result.withheld, **withheld}
            add(result)

    with np.errstate(all="ignore"):
        for result in pooled(results):
            add(result)
            if totals := {name: np.asarray(value.data) for name, value in result.values.items() if name not in pools}:
                all_totals.append((result.place, totals))
                if derives:
                    add_returned(measurement.derive(totals), result.place, result.withheld)
        combined = None if step is None else measurement.combine(replace(step, totals=all_totals))
        for name, given in (combined or {}).items():
            is_one = name.startswith(GLOBAL) or not isinstance(given, Mapping)
            if is_one and not (name.startswith(GLOBAL) or given is None or isinstance(given, Withheld)):
                raise TypeError(f"{name} is not a global/ metric, so combine must give it a dict of values by name")
            for place, value in [("", given)] if is_one else given.items():
                add_returned({name: value}, str(place), {})
    outcome.scalars = {key: float(value.data) for key, value in by_key.items() if value.weight != 0}
    given_names = {key if key.startswith(GLOBAL) else key.partition("/")[0] for key in outcome.scalars}
    outcome.estimated = {name: how for name, how in outcome.estimated.items() if name in given_names}
    return outcome
