"""Calls the measurements' hooks, and keeps their faults and side effects away from training."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from trackdiag.core.metrics import Metric
from trackdiag.core.notices import UNSPOKEN, Notices, Reason
from trackdiag.measurements.arguments import ModuleCall, Place, WholeStep
from trackdiag.measurements.catalog import BUILT_IN, HOOKS, MODULE_HOOKS, ChosenMeasurement
from trackdiag.measurements.guards import run_hook
from trackdiag.measurements.stacking import Deferred
from trackdiag.measurements.values import WEIGHT_HOOKS, Outcome, Result, check_weights, outcome_of, pools_of
from trackdiag.observer import sources
from trackdiag.observer.autograd import kind
from trackdiag.sampling.layers import Site
from trackdiag.sampling.sample import OptimizerSample

T = TypeVar("T")
# A measurement may rightly wait for a later step or a slower optimizer, so it has this many samples before a warning.
_SAMPLES_OF_GRACE = 10
_MAY_DEFER = ("on_forward", "on_loss", *WEIGHT_HOOKS)


class Plan(NamedTuple):
    """The measurements that may find something in the calls of one module."""

    forward: list[ChosenMeasurement]
    backward: list[ChosenMeasurement]
    is_idle: Callable[[], bool]  # whether they would do nothing with a call now, which then need not be described


def _blank(one: ChosenMeasurement, hook: str) -> Result:
    """What each result of that hook is a copy of."""
    per_rank, sharding = hook not in WEIGHT_HOOKS, one.measurement._sharding
    return Result(one.name, one.subject(hook), "", per_rank=per_rank, hook=hook, sharding=sharding)


class Measurer:
    """The measurements of one watch. One that raises is dropped for the rest of the run, with one warning."""

    def __init__(self, chosen: Sequence[ChosenMeasurement], notices: Notices) -> None:
        self._chosen, self._notices = {one.name: one for one in chosen}, notices
        self.stopwatch = notices.stopwatches.sampling
        self._pools = {one.name: pools_of(one.measurement) for one in chosen}
        self._by_hook = {hook: [one for one in chosen if one.has(hook)] for hook in (*HOOKS, "combine")}
        self._users_own = {one.name for one in chosen if type(one.measurement) is not BUILT_IN.get(one.name)}
        self.has_users_own = bool(self._users_own)
        self._hooks = {
            (one.name, hook): (self._function(one, hook), _blank(one, hook))
            for hook in HOOKS
            for one in self.having(hook)
        }
        self._after_node: dict[str, list[ChosenMeasurement]] = {}
        self._takes_mask = {
            one.name for one in chosen if "mask" in inspect.signature(one.measurement.on_function).parameters
        }
        self.dropped: dict[str, Reason] = {}
        self._failed_on_host: dict[str, Reason] = {}  # found only after the sample was taken
        self._has_modules = True
        self._samples = 0
        self._gave_values: set[str] = set()
        self._just_answered: set[str] = set()  # those that gave a value or a reason in the latest sample

    @property
    def metrics(self) -> list[Metric]:
        return [metric for one in self._chosen.values() for metric in one.measurement.metrics]

    def _function(self, one: ChosenMeasurement, hook: str) -> Callable[..., Any]:
        """The tests hold a built-in measurement to what it declares, so it needs no guard."""
        if one.measurement.pure and one.name not in self._users_own:
            return getattr(one.measurement, hook)
        return functools.partial(run_hook, one.measurement, hook)

    def plan(self, site: Site, module: nn.Module, dtype: torch.dtype) -> Plan:
        """For a module whose output has that type. It is worked out once for each structure of the model."""
        if (plan := site.plans.get(key := (type(module), dtype))) is None:
            place = Place(site.name, module, site.parents, dtype)
            forward, backward = (
                [
                    one
                    for one in self.having(hook)
                    if self._passes(one, hook, site.name, one.measurement._applies_to, place)
                ]
                for hook in ("on_forward", "on_backward")
            )
            plan = site.plans[key] = Plan(forward, backward, self._idle_test(forward, backward, place))
        return plan

    def _idle_test(
        self, forward: list[ChosenMeasurement], backward: list[ChosenMeasurement], place: Place
    ) -> Callable[[], bool]:
        if backward or len(forward) > 1 or any(one.name in self._users_own for one in forward):
            return lambda: False
        return functools.partial(forward[0].measurement._is_idle, place) if forward else lambda: True

    def _passes(self, one: ChosenMeasurement, hook: str, place: str, test: Callable[[T], bool], of: T) -> bool:
        """Whether a built-in measurement's own test lets `hook` be called. A user's measurement gets every call."""
        try:
            return one.name not in self.dropped and (one.name in self._users_own or test(of))
        except Exception as error:
            self._drop(one, hook, place, error)
            return False

    def after_node(self, node: Any, place: str) -> list[ChosenMeasurement]:
        """Those whose `between_modules` may find something in the output of an autograd node."""
        if (able := self._after_node.get(name := node.name())) is None:
            able = self._after_node[name] = [
                one
                for one in self.having("between_modules")
                if one.name in self._users_own or (own := one.measurement._after_nodes) is None or kind(node) in own
            ]
        return [one for one in able if self._passes(one, "between_modules", place, one.measurement._finds_after, node)]

    def by_dims(self, able: Sequence[ChosenMeasurement]) -> list[list[ChosenMeasurement]]:
        """Those of `able` that may find something in a parameter with 0, 1, and 2 or more dimensions."""
        return [
            [one for one in able if one.name in self._users_own or one.measurement._least_dims <= dims]
            for dims in range(3)
        ]

    def having(self, hook: str) -> list[ChosenMeasurement]:
        """The measurements that implement `hook` and have not been dropped."""
        return self._by_hook[hook]

    def subjects(self, hooks: Iterable[str] = MODULE_HOOKS) -> set[str]:
        """What to mark as withheld when `hooks` could not be called."""
        return {one.subject(hook) for hook in hooks for one in self.having(hook)}

    def note_modules(self, any_selected: bool) -> None:
        """Learn whether there is a submodule for the hooks on module calls to see."""
        self._has_modules = any_selected

    def call(
        self, hook: str, place: str, *arguments: Any, only: Sequence[ChosenMeasurement] | None = None, **keywords: Any
    ) -> list[Result]:
        """The results of `hook` for one module or parameter. Call it inside `torch_private.unobserved`."""
        results = []
        for one in self._by_hook[hook] if only is None else only:
            if (name := one.name) in self.dropped:
                continue
            function, blank = self._hooks[name, hook]
            try:
                if (returned := function(*arguments, **keywords)) is None:
                    continue
                result = blank.at(place)
                if callable(returned) and hook in _MAY_DEFER:
                    result.later = returned
                else:
                    result.take(returned, self._pools[name], one.measurement.totals, name not in self._users_own)
                if result.later or result.values or result.withheld:
                    results.append(result)
            except Exception as error:
                self._drop(one, hook, place, error)
        return results

    def in_signal(self, one: ChosenMeasurement) -> Result | None:
        """What its `before_step` would give for any trainable weights that the `param` signal has read, if it says."""
        if one.name in self._users_own or (values := one.measurement._if_in_signal) is None:
            return None
        result = _blank(one, "before_step")
        result.take(values, self._pools[one.name], one.measurement.totals)
        return result

    def step_ended(self) -> None:
        for one in self.having("on_forward"):
            one.measurement._step_ended()

    def settle(self, results: Iterable[Result]) -> None:
        """Make `results` need no tensor of training's. Those that are `Deferred` get their values in `complete`."""
        for result in results:
            if (later := result.later) is None:
                continue
            try:
                if (name := result.measurement) in self.dropped:
                    result.later = None
                elif type(later) is Deferred:
                    later.run_stacks()
                else:
                    result.later, totals = None, self._chosen[name].measurement.totals
                    if (returned := later()) is not None:
                        result.take(returned, self._pools[name], totals, name not in self._users_own)
            except Exception as error:
                result.later = None
                self._drop(self._chosen[result.measurement], result.hook, result.place, error)

    def complete(self, sample: OptimizerSample) -> None:
        """Give values to the `Deferred` results of a sample that is on the host. It can run off the training thread."""
        kept, failed = [], []
        for result in sample.results:
            if (later := result.later) is not None:
                one = self._chosen[result.measurement]
                result = result.at(result.place, result.site)  # another optimizer's sample may share it
                result.later = None
                try:
                    if (returned := later()) is not None:
                        result.take(returned, self._pools[one.name], one.measurement.totals)
                except Exception as error:
                    self._drop(one, result.hook, result.place, error)
                    failed.append(one.name)
            if result.values or result.withheld:
                kept.append(result)
        sample.results = kept
        for name in dict.fromkeys(failed):  # a part of the step must not pass for the whole
            sample.withhold(name, self.dropped[name])

    def wanting_gradient(self, call: ModuleCall, able: Sequence[ChosenMeasurement]) -> list[ChosenMeasurement]:
        """Those of `able` whose `on_backward` is to see this call."""
        wanting = []
        for one in able:
            try:
                if one.name not in self.dropped and run_hook(one.measurement, "wants_gradient", call):
                    wanting.append(one)
            except Exception as error:
                self._drop(one, "wants_gradient", call.name, error)
        return wanting

    def call_on_function(
        self, place: str, module: Any, function: str, args: Any, kwargs: Any, mask: Any
    ) -> list[Result]:
        results = []
        for one in self.having("on_function"):
            if function in one.measurement.functions:
                more = {"mask": mask} if one.name in self._takes_mask else {}
                results += self.call("on_function", place, module, function, args, kwargs, only=[one], **more)
        return results

    def outcome(self, results: Iterable[Result], step: WholeStep) -> tuple[Outcome, dict[str, Reason]]:
        """What a sample's results add to its report, once they are on the host, and why any metric is withheld."""
        by_measurement: dict[str, list[Result]] = defaultdict(list)
        for result in results:
            by_measurement[result.measurement].append(result)
        whole, reasons, self._just_answered = Outcome(), dict[str, Reason](), set()
        for name in dict.fromkeys([*by_measurement, *(one.name for one in self.having("combine"))]):
            one = self._chosen[name]
            own = self._outcome_of(one, by_measurement[name], step)
            if own.scalars or own.withheld:
                self._gave_values.add(name)
                self._just_answered.add(name)
            whole.scalars |= own.scalars
            whole.estimated |= own.estimated
            # Only a user who named the measurement is warned. Otherwise the reason is in the record and on the page.
            reasons |= {key: Reason(why, key if one.asked_for else UNSPOKEN) for key, why in own.withheld.items()}
        return whole, reasons

    def _outcome_of(self, one: ChosenMeasurement, results: list[Result], step: WholeStep) -> Outcome:
        try:
            for result in results:
                hook, place = result.hook, result.place
                check_weights(result.values)
            hook, place = "derive" if one.has("derive") else "combine", ""
            return outcome_of(one.measurement, results, step if one.has("combine") else None)
        except Exception as error:
            self._drop(one, hook, place, error)
            self._failed_on_host[one.name] = self.dropped[one.name]
            return Outcome()

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, one in self._chosen.items():
            try:
                states[name] = one.measurement.state_dict()
            except Exception as error:
                self._drop(one, "state_dict", "", error)
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, one in self._chosen.items():
            try:
                one.measurement.load_state_dict(states.get(name, {}))
            except Exception as error:
                self._drop(one, "load_state_dict", "", error)

    def unanswered(self, results: Iterable[Result]) -> dict[str, Reason]:
        """Why each measurement that the user asked for has no result. Call it once for each sample, after `outcome`."""
        self._samples += 1
        answered = {result.measurement for result in results} - {one.name for one in self.having("combine")}
        answered |= self._just_answered
        reasons = {name: self._why_empty(one, name in answered) for name, one in self._chosen.items() if one.asked_for}
        return {name: reason for name, reason in reasons.items() if reason is not None} | self._failed_on_host

    def _why_empty(self, one: ChosenMeasurement, answered: bool) -> Reason | None:
        if (own_words := one.measurement.if_empty) is not None:
            return Reason(own_words) if own_words and not answered else None
        if one.name in self._gave_values:
            return None
        if not self._has_modules and not any(map(one.has, set(self._by_hook) - set(MODULE_HOOKS))):
            return Reason(
                f"{one.label} measures the calls of submodules, and the model has none that is watched. "
                "Put a single layer in an nn.Sequential, or check include and exclude"
            )
        text = f"{one.label} has given no value so far: its hooks were not called, or returned nothing to record"
        return Reason(text, cause=UNSPOKEN if self._samples < _SAMPLES_OF_GRACE else "")

    def _drop(self, one: ChosenMeasurement, hook: str, place: str, error: Exception) -> None:
        detail = (
            f"in {hook}" + f" for {place!r}" * bool(place) + sources.failed_at(getattr(one.measurement, hook), error)
        )
        self.dropped[one.name] = self._notices.fault(f"the measurement {one.label}", error, detail)
        self._by_hook = {hook: [other for other in own if other is not one] for hook, own in self._by_hook.items()}
