"""Runs the measurements' hooks on parameters: `before_step`, and `on_step` with the gradient that the optimizer got."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trackdiag.core.notices import Reason
from trackdiag.measurements.arguments import ParameterStep, Weights, made
from trackdiag.measurements.catalog import ChosenMeasurement
from trackdiag.measurements.values import Result
from trackdiag.observer import shards, torch_private
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.sample import OptimizerSample
from trackdiag.sampling.updates import Updates

_REWRITTEN = Reason(
    "the optimizer writes over the gradients in its step, and a copy of them would be larger than update_budget_mb"
)
_NO_PREVIOUS = Reason(
    "it needs a whole copy of the weights from before the step, which update_budget_mb does not allow"
)
_UNWEIGHTED = Reason(
    "each rank holds a shard of the parameter, and a mean over shards needs weights. "
    "Return (value, param.value.numel()), or pool by max, min or sum"
)
_OTHER_LAYOUT = Reason(
    "a gradient is spread over the ranks in another way than its parameter, as that of a norm layer is under sequence "
    "parallelism, so such parameters are left out"
)


def _applying(
    parameters: Mapping[str, nn.Parameter], by_dims: Sequence[list[ChosenMeasurement]]
) -> Iterator[tuple[str, Tensor, shards.Piece, list[ChosenMeasurement]]]:
    """Each parameter that a measurement applies to, with this rank's values, which piece they are, and those."""
    are_whole = shards.are_ordinary(parameters.values())
    for name, parameter in parameters.items():
        if able := by_dims[min(parameter.ndim, 2)]:
            value = (parameter if are_whole else shards.local(parameter)).detach()
            if value.numel():
                yield name, value, shards.WHOLE if are_whole else shards.piece_of(parameter), able


def measure_weights(
    parameters: Mapping[str, nn.Parameter], measurer: Measurer, able: Sequence[ChosenMeasurement], into: OptimizerSample
) -> None:
    """Call the `before_step` of the measurements in `able`."""
    found: list[Result] = []
    by_dims, read = measurer.by_dims(able), into.partials.get("param", ())
    if len(able) == 1 and (same := measurer.in_signal(able[0])) and shards.are_ordinary(parameters.values()):
        known = {name: None for name, p in parameters.items() if name in read and p.requires_grad and p.numel()}
        into.results += [same.at(name) for name in known]
        parameters = {name: p for name, p in parameters.items() if name not in known}
    for name, value, piece, now in _applying(parameters, by_dims) if able else ():
        own = {"name": name, "value": value, "trainable": parameters[name].requires_grad, "shard": piece.shard}
        own["is_in_signal"] = name in read
        found += _of_piece(measurer.call("before_step", name, made(Weights, own), only=now), piece)
    _keep(found, measurer, into)


class ParameterSteps:
    """Made just before an optimizer uses the gradients, and measured just after.

    Some optimizers write over `.grad`: Nesterov's SGD does, and so does a fused one that unscales it. So the gradients
    are copied if a measurement needs them and the budget allows. Otherwise they are used only if they are as they were.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], measurer: Measurer, scale: float, budget: float) -> None:
        grads: dict[str, Any] = {name: grad for name, p in parameters.items() if (grad := p.grad) is not None}
        self._parameters, self._measurer = {name: parameters[name] for name in grads}, measurer
        if not shards.are_ordinary((*self._parameters.values(), *grads.values())):
            alike = (name for name, p in self._parameters.items() if shards.piece_of(p) == shards.piece_of(p.grad))
            grads = {name: shards.local(grads[name]) for name in alike}
        is_needed = scale != 1 or any(one.measurement.needs_grad for one in measurer.having("on_step"))
        copies = is_needed and sum(grad.numel() * grad.element_size() for grad in grads.values()) <= budget
        self._grads = {name: grad / scale for name, grad in grads.items()} if copies else grads
        self._versions = torch_private.versions(self._grads.values())
        self._still_scaled = not copies and scale != 1

    def measure(self, optimizer: Optimizer, updates: Updates | None, into: OptimizerSample) -> None:
        grads = {} if self._still_scaled else self._grads
        is_unchanged = map(operator.eq, torch_private.versions(grads.values()), self._versions)
        grads = dict(itertools.compress(grads.items(), is_unchanged))
        previous = {} if updates is None else updates.whole_copies()
        able = [one for one in self._measurer.having("on_step") if self._can_run(one, grads, previous, into)]
        groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
        found: list[Result] = []
        for name, value, piece, now in _applying(self._parameters, self._measurer.by_dims(able)):
            parameter = self._parameters[name]
            state = dict(optimizer.state.get(parameter, {}))
            if not shards.are_ordinary(state.values()):
                state = {key: shards.local(item) if isinstance(item, Tensor) else item for key, item in state.items()}
            fields = {
                "name": name,
                "value": value,
                "grad": grads.get(name),
                "state": state,
                "group": groups[id(parameter)],
                "previous": previous.get(name),
                "pair": None if updates is None else updates.pair(name),
            }
            now = now if name in grads else [one for one in now if not one.measurement.needs_grad]
            found += _of_piece(self._measurer.call("on_step", name, made(ParameterStep, fields), only=now), piece)
        _keep(found, self._measurer, into)

    def _can_run(
        self, one: ChosenMeasurement, grads: Mapping[str, Tensor], previous: Mapping[str, Tensor], into: OptimizerSample
    ) -> bool:
        own = one.measurement
        if own.needs_grad and len(grads) < len(self._grads):
            into.withheld[one.name] = _REWRITTEN
            return False
        if own.needs_previous is True and not previous:
            into.withheld[one.name] = _NO_PREVIOUS
            return False
        if own.needs_grad and len(self._grads) < len(self._parameters):
            into.withheld[one.name] = _OTHER_LAYOUT
        return True


def _of_piece(results: list[Result], piece: shards.Piece) -> list[Result]:
    for result in () if piece is shards.WHOLE else results:
        result.per_rank, result.shard = piece.shards > 1, piece.shard
    return results


def _keep(found: list[Result], measurer: Measurer, into: OptimizerSample) -> None:
    measurer.settle(found)
    for result in found:
        if result.per_rank and _drop_unweighted_means(result):
            into.withheld[result.measurement] = _UNWEIGHTED
    into.results += found


def _drop_unweighted_means(result: Result) -> bool:
    count = len(result.values)
    result.values = {name: v for name, v in result.values.items() if v.pool != "mean" or v.weight is not None}
    return len(result.values) < count
