"""Reads one sampled step of one optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from trackdiag.core.notices import Notices, Reason
from trackdiag.core.records import SIGNALS
from trackdiag.measurements.arguments import Group
from trackdiag.measurements.catalog import BACKWARD_HOOKS
from trackdiag.measurements.values import WEIGHT_HOOKS
from trackdiag.observer import distributed_private, shards, torch_private
from trackdiag.sampling.clock.optimizers import TrackedOptimizer
from trackdiag.sampling.hooks.backward import BackwardPass
from trackdiag.sampling.hooks.pass_hooks import PassHooks
from trackdiag.sampling.layers import Layers, parent
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.ownership import Ownership
from trackdiag.sampling.parameter_steps import ParameterSteps, measure_weights
from trackdiag.sampling.sample import ACTIVATIONS, NO_SCALER, OptimizerSample
from trackdiag.sampling.settings import Settings
from trackdiag.sampling.transfer import bring_to_host
from trackdiag.sampling.updates import Updates
from trackdiag.sampling.weights import WeightRows

_FLATTENED = Reason(
    "FSDP1, DeepSpeed stage 3, and DDP around tensor parallelism hold parameters in pieces that cannot be read"
)


def _not_weights(names: list[str]) -> Reason:
    more = f" and {len(names) - 1} more" if names[1:] else ""
    text = f"the integers in {names[0]}{more} may be packed or scaled, so their statistics are not those of weights"
    return Reason(f"{text}. `exclude` leaves them out with no warning", "integer parameters")


def _selected_names(layers: Layers) -> list[str]:
    return list(filter(layers.selected, (*layers.parameters, *layers.modules)))


class StepReader:
    """Fills an `OptimizerSample`.

    Call `read_weights`, `before_step`, `read_passes`, `after_step` and `finish`, in that order.
    """

    def __init__(
        self,
        tracked: TrackedOptimizer,
        ownership: Ownership,
        layers: Layers,
        options: Settings,
        measurer: Measurer,
        notices: Notices,
        weights: WeightRows,
    ) -> None:
        self.sample = OptimizerSample(tracked.count + 1, tracked.number, tracked.count + 1, tracked.by_hand)
        self._ownership, self._layers, self._options = ownership, layers, options
        self._held, self._parameters = ownership.held, ownership.parameters
        self._measurer, self._notices, self._weights = measurer, notices, weights
        self._updates: Updates | None = None
        self._parameter_steps: ParameterSteps | None = None
        self._running: BackwardPass | None = None
        self._has_gradients = self._is_flattened = False

    def is_for(self, step: int, ownership: Ownership) -> bool:
        """Whether a reader that was made ahead of its step still fits it."""
        same = [(n, id(p)) for n, p in self._parameters.items()] == [
            (n, id(p)) for n, p in ownership.parameters.items()
        ]
        return same and step == self.sample.step

    @property
    def _budget(self) -> float:
        return self._options.update_budget_mb * 2**20

    @property
    def _left(self) -> float:
        """The bytes that a copy of the gradients may take. For the default measurements alone, the two copies share."""
        if self._updates is None or any(one.measurement.needs_grad for one in self._measurer.having("on_step")):
            return self._budget
        return self._budget - self._updates.bytes

    @contextlib.contextmanager
    def _measuring(self, *signals: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = self._notices.fault(f"measuring {' and '.join(signals)}", error)
            for signal in signals:
                self.sample.withhold(signal, reason)

    def read_weights(self, leads: bool) -> None:
        """`leads` says that no other optimizer has taken a step of this number."""
        signals, sample, ownership = set(self._options.signals), self.sample, self._ownership
        is_flattened = any(map(torch_private.is_flattened, self._parameters.values()))
        if is_flattened or distributed_private.hides_dtensors(self._layers.root):
            self._is_flattened, self._parameters = True, {}
            for signal in signals - set(ACTIVATIONS) | self._measurer.subjects([*WEIGHT_HOOKS, "on_gradient"]):
                sample.withhold(signal, _FLATTENED)
        if not shards.are_ordinary(self._parameters.values()):
            sample.share.pieces = {n: shards.piece_of(p) for n, p in self._parameters.items() if shards.is_sharded(p)}
        if trainable := self._readable(ownership.trainable).values():
            # Of the type that most weights have: norms often stay in float32.
            sample.scalars["global/weight_epsilon"] = torch.finfo(max(trainable, key=torch.numel).dtype).eps
        watched = self._readable(ownership.watched)
        if "param" in signals:
            with self._measuring("param"):
                sample.partials["param"] = self._weights.reduce(watched)
            if ownership.integers:
                sample.withhold("integer parameters", _not_weights(ownership.integers))
        if self._parameters and (subjects := self._measurer.subjects(["before_step"])):
            with self._measuring(*subjects), torch_private.unobserved():
                self._measure_weights(leads)
        if "update" in signals or any(one.measurement.needs_previous for one in self._measurer.having("on_step")):
            moving = {name: p for name, p in watched.items() if name in ownership.trainable or p.grad is not None}
            with self._measuring("update"), torch_private.unobserved():
                self._updates = Updates(moving, self._budget)

    def _readable(self, parameters: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
        """One of the ownership's tables, or nothing if the parameters are held in pieces."""
        return {} if self._is_flattened else parameters

    def _measure_weights(self, leads: bool) -> None:
        ownership, able = self._ownership, self._measurer.having("before_step")
        of_all = [one for one in able if one.measurement.needs_every_parameter]
        others = [one for one in able if one not in of_all]
        measure_weights(ownership.watched_and_trained, self._measurer, others, self.sample)
        measure_weights(ownership.trained if leads else {}, self._measurer, of_all, self.sample)

    def before_step(self, optimizer: Optimizer, clock: int, groups: dict[int, Group]) -> None:
        sample, ownership = self.sample, self._ownership
        sample.groups = groups
        rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
        if rates:
            sample.scalars["global/lr"] = float(max(rates))
        sample.clock, sample.networks, sample.shared_modules = clock, ownership.networks(), ownership.shared_modules
        sample.share.may_drift = distributed_private.in_local_sgd()
        sample.top_names = ownership.top_names() if sample.shared_modules else []

    def read_passes(self, hooks: PassHooks | None, with_saliency: bool) -> None:
        """Call when backward is over and the weights are still those it used."""
        self._has_gradients = True
        if subjects := self._measurer.subjects(["on_step"]):
            own = self._readable(self._ownership.stepped)
            with self._measuring(*subjects), torch_private.unobserved():
                self._parameter_steps = ParameterSteps(own, self._measurer, self.sample.scale_at_step, self._left)
        if hooks is None:
            self._withhold_passes("this optimizer's step was not expected, so the hooks were off during its passes")
            return
        self.sample.share.stages = list(hooks.stages.seen.values())
        for name, parameter in self._readable(self._ownership.outside).items():
            if parameter.grad is not None:
                self.sample.scalars[f"outside_optimizer/{parent(name) or name}"] = 1.0
        with self._measuring("grad"):
            hooks.read_gradients(self.sample, self._parameters, self._held)
        if torch_private.in_backward():  # an optimizer that steps inside backward: the rest of the pass is yet to come
            self._running = hooks.backward.current()
        else:
            self._read_activations(hooks, hooks.passes_of(self._held))
        if with_saliency and self._options.saliency:
            with self._measuring("saliency"):
                hooks.read_saliency(self.sample)

    def _withhold_passes(self, reason: str) -> None:
        measured = self._measurer.subjects() | self._measurer.subjects(BACKWARD_HOOKS)
        for subject in {"grad", *ACTIVATIONS}.intersection(self._options.signals) | measured:
            self.sample.withhold(subject, Reason(reason))

    def _read_activations(self, hooks: PassHooks, passes: list[BackwardPass]) -> None:
        with self._measuring(*ACTIVATIONS, *sorted(self._measurer.subjects().difference(ACTIVATIONS))):
            hooks.read_results(self.sample, passes, self._parameters)
            hooks.read_activations(self.sample, passes, self._ownership.owns)

    def withhold_update(self, reason: Reason) -> None:
        self._updates = self._parameter_steps = None
        for subject in {"update"}.intersection(self._options.signals) | self._measurer.subjects(["on_step"]):
            self.sample.withhold(subject, reason)

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._has_gradients:
            self._withhold_passes("the optimizer did not call its closure")
        if self._parameter_steps is not None:
            with self._measuring(*self._measurer.subjects(["on_step"])), torch_private.unobserved():
                self._parameter_steps.measure(optimizer, self._updates, self.sample)
            self._parameter_steps = None
        if "update" not in self._options.signals:
            self._updates = None
        if self._updates is not None:
            with self._measuring("update"), torch_private.unobserved(), torch.inference_mode():
                self._updates.measure(self._options.histograms)

    def finish(self, hooks: PassHooks | None) -> OptimizerSample:
        """Call outside backward. This is where the sample crosses to the host."""
        sample = self.sample
        if self._running is not None and hooks is not None:
            self._read_activations(hooks, [self._running])
        if sample.loss_scale != 1 and self._options.scaler is None:
            # A fused optimizer tells the scale at the step, in time for the signals but too late for these hooks.
            for subject in self._measurer.subjects(["on_backward", "on_gradient"]).difference(SIGNALS):
                sample.withhold(subject, NO_SCALER)
        with torch_private.unobserved():
            self._measurer.settle(sample.results)
        for name, reason in list(self._measurer.dropped.items()):
            sample.withhold(name, reason)
        if self._updates is not None and "update" not in sample.withheld:
            sample.partials["update"] = self._updates.partials
            if self._updates.least_stride > 1:
                sample.estimated["update"] = (
                    f"from about one value in {self._updates.least_stride} of each large tensor, "
                    "to keep the copy within update_budget_mb"
                )
        bring_to_host(sample)
        calls, sample.device_calls = sample.device_calls, None
        if calls is not None and (origin := calls.origin(sample.partials, self._layers.parameters)) is not None:
            sample.scalars[f"nonfinite_forward/{origin}"] = 1.0
        sample.shown = self._layers.in_forward_order(self._layers.planned(_selected_names))
        return sample
