"""Where a NaN or inf was made: only what can be shown, never a guess."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from trackdiag.core.records import StatsTable
from trackdiag.measurements.arguments import PRODUCER
from trackdiag.observer import autograd, nested, shards
from trackdiag.reduce import Partial, partials
from trackdiag.sampling.layers import parent

INPUT = "input"
_MOST_VIEWS = 64


def floats_in(inputs: tuple[Any, Any]) -> list[Tensor]:
    """The floating-point tensors among a call's arguments and keywords."""
    given = (*inputs[0], *inputs[1].values())
    if nested.PLAIN.issuperset(map(type, given)):  # as nearly always, and then there is no need to search
        return [t for t in given if type(t) is Tensor and t.is_floating_point() and not t.is_nested]
    return [shards.local(t) for _, t in nested.tensors(inputs) if t.is_floating_point() and not t.is_nested]


def holds_nonfinite(inputs: Any) -> bool:
    """NaN in any input, or inf in the first: a later one may be a mask, where -inf belongs. It waits for the device."""
    return any(bool(t.isnan().any() if i else (~t.isfinite()).any()) for i, t in enumerate(floats_in(inputs)))


def shows_nonfinite(partial: Partial, padded: Tensor | None = None) -> bool:
    """Whether rows that are on the host count a NaN or inf, or the `padded` tensor that they are a part of has one."""
    is_on_the_host = False
    for row in partial:
        if isinstance(row, np.ndarray):
            is_on_the_host = True
            if row[partials.FINITE] < row[partials.COUNT]:
                return True
    return is_on_the_host and padded is not None and not (padded.sum().isfinite() or padded.isfinite().all())


def made_here(module: nn.Module, inputs: Any, output: Tensor) -> int:
    """2 if `module` made NaN or +inf from finite input and weights, 1 if only -inf, which may be a mask, or else 0."""
    weights = [shards.local(p) for p in module.parameters() if p.is_floating_point()]
    if holds_nonfinite(inputs) or not all(bool(p.isfinite().all()) for p in weights):
        return 0
    values = shards.local(output)
    return 2 if values.is_complex() or bool((values.isnan() | values.isposinf()).any()) else 1


@dataclass(eq=False, slots=True)
class Total:
    """The sum of a tensor on a device, which is finite only if every value is. It crosses with the sample."""

    value: Any  # the sum, or a function that gives it once `rows` are on the host
    rows: Partial | None = None

    @property
    def sum(self) -> float:
        return float(self.value if self.rows is None else self.value())


class CallSums(NamedTuple):
    """Sums of a call's input and output, read later to locate a NaN."""

    inputs: list[Total]
    output: Total
    is_padded: bool  # so that the call's rows leave out some of the output


def _hold_nonfinite(inputs: Sequence[Total]) -> bool:
    """As `holds_nonfinite`."""
    return any(np.isnan(total.sum) if i else not np.isfinite(total.sum) for i, total in enumerate(inputs))


@dataclass
class DeviceCalls:
    """A sample's calls on a device, in forward order. It judges them as the CPU's were, once all is on the host."""

    calls: list[tuple[str, nn.Module, Partial, CallSums]]
    inputs: list[list[list[Total]]]  # for each pass, those of its first call, and those of the model if that was called

    def totals(self) -> list[Total]:
        of_calls = (total for *_, sums in self.calls for total in (*sums.inputs, sums.output))
        return list(dict.fromkeys([*of_calls, *(total for own in self.inputs for part in own for total in part)]))

    def origin(self, rows: Mapping[str, Mapping[str, Partial]], parameters: Mapping[str, Tensor]) -> str | None:
        # At a padded position it does no harm, unless it gets to a real one or to a gradient.
        if not any(shows_nonfinite(own) for signal in ("act", "grad") for own in rows.get(signal, {}).values()):
            return None
        if not (bad := [call for call in self.calls if not np.isfinite(call[3].output.sum)]):
            return None
        if any(all(map(_hold_nonfinite, own)) for own in self.inputs):
            return INPUT
        before_the_step = {
            id(parameters[name]): own for name, own in rows.get("param", {}).items() if name in parameters
        }

        def is_finite(weight: Tensor) -> bool:
            if id(weight) in before_the_step:
                return not shows_nonfinite(before_the_step[id(weight)])
            return bool(shards.local(weight).isfinite().all())

        makers = [
            (sums.output.sum == -np.inf, name)  # only -inf may be a mask
            for name, module, own, sums in bad
            if shows_nonfinite(own) or (sums.is_padded and np.isnan(sums.output.sum))  # a sum may overflow
            if not _hold_nonfinite(sums.inputs)
            if all(is_finite(weight) for weight in module.parameters() if weight.is_floating_point())
        ]
        return min(makers, key=lambda maker: maker[0])[1] if makers else None


def earliest(origins: Collection[str], in_forward_order: Iterable[str]) -> str:
    """Ranks pass a NaN on to each other, so that a later module seems to make it too."""
    return next((name for name in (INPUT, *in_forward_order) if name in origins), min(origins))


def tag(node: Any, name: str) -> None:
    """Note that a module returned the output of an autograd node."""
    node.metadata.setdefault(PRODUCER, name)


def producer_of(value: Any) -> str | None:
    """The module that returned `value`, or a tensor that it is only a view of: a view cannot make a NaN."""
    node: Any = value.grad_fn if isinstance(value, Tensor) else None
    for _ in range(_MOST_VIEWS):
        if node is None:
            return None
        if (name := node.metadata.get(PRODUCER)) is not None or autograd.kind(node) not in autograd.VIEWS:
            return name
        node = autograd.edges(node)[0][0]
    return None


def backward_origin(tables: Mapping[str, StatsTable], producers: Mapping[str, str]) -> str | None:
    """The module that got a finite gradient, and passed one that is not to its input or its parameters."""
    if "act_grad" not in tables:
        return None
    bad = tables["act_grad"].by_name("nonfinite")
    grads = tables["grad"].by_name("nonfinite") if "grad" in tables else {}
    suspects = {name for name, source in producers.items() if bad.get(name) == 0 and bad.get(source)}
    suspects |= {parent(name) for name, count in grads.items() if count and bad.get(parent(name)) == 0}
    innermost = [name for name in suspects if not any(other.startswith(f"{name}.") for other in suspects)]
    return innermost[0] if len(innermost) == 1 else None
