"""Brings all that a sample has left on a device to the host, in one transfer."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor

from trackdiag.measurements.stacking import Deferred
from trackdiag.observer import torch_private
from trackdiag.reduce import to_host
from trackdiag.sampling.reducing import PieceRows
from trackdiag.sampling.sample import OptimizerSample


def bring_to_host(sample: OptimizerSample) -> None:
    """Replace the sample's tensors with arrays. Call it once the results have been settled."""
    partials = list(itertools.chain.from_iterable(table.values() for table in sample.partials.values()))
    pieces = _pieces_of(sample) if PieceRows in map(type, partials) else {}
    values = [value for result in sample.results for value in result.values.values()]
    slots: list[tuple[Any, str]] = [(own, "data") for own in values if type(own.data) is not float]
    slots += [(own, "weight") for own in values if own.weight is not None]
    slots += [(rows, "values") for rows in pieces.values()]
    if sample.device_calls is not None:
        totals = sample.device_calls.totals()
        partials += [rows for _, _, rows, _ in sample.device_calls.calls] + [own.rows for own in totals if own.rows]
        slots += [(own, "value") for own in totals]
    slots = [slot for slot in slots if isinstance(getattr(*slot), Tensor)]
    deferred = (result.later for result in sample.results if type(result.later) is Deferred)
    stacks = [stack for stack in {stack: None for own in deferred for stack, _ in own.parts} if stack.is_on_a_device]
    with torch_private.unobserved():
        tensors = [*itertools.starmap(getattr, slots), *(output for stack in stacks for output in stack.outputs)]
        arrays = iter(to_host(partials, tensors))
    for holder, name in slots:
        setattr(holder, name, next(arrays))
    for stack in stacks:
        stack.outputs = [next(arrays) for _ in stack.outputs]
    sample.share.gradient_pieces = {key: (rows.piece, rows.values) for key, rows in pieces.items()}


def _pieces_of(sample: OptimizerSample) -> dict[tuple[str, str], PieceRows]:
    tables = ((signal, table) for signal, table in sample.partials.items() if signal != "param")
    return {(s, name): rows for s, table in tables for name, rows in table.items() if isinstance(rows, PieceRows)}
