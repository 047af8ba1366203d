"""Finds the networks against whose score another is trained, as a GAN's discriminator or an agent's critics."""

from __future__ import annotations

import functools

from torch import nn

from trackdiag.tracing.events import Backward, NetworkCall
from trackdiag.tracing.ops import BINARY
from trackdiag.tracing.trace import Trace


def critics(trace: Trace) -> list[nn.Module]:
    """Those that the passes so far show. Ask at each backward, while that pass still has its labels.

    The targets of such a program's losses, such as real and fake, are not the data's, and its loss need not fall.
    """
    by_labels = [module for backward in trace.backwards for module in backward.once(_told_real_from_fake)]
    return list(dict.fromkeys([*by_labels, *_trained_through(trace)]))


def _told_real_from_fake(backward: Backward) -> list[nn.Module]:
    """The networks that a pass calls twice, if it has two binary losses that each have one label, and not the same."""
    ends = [loss.target.extremes for loss in backward.losses if loss.name in BINARY and loss.target.size > 4]
    only_labels = {one[0] for one in ends if one is not None and one[0] == one[1]}
    called = [call.module for call in backward.calls]
    return [module for module in called if called.count(module) > 1] if len(only_labels) > 1 else []


def _trained_through(trace: Trace) -> list[nn.Module]:
    """The networks that one update trains on data, and that only score another's output for a second update."""
    if len({step.held for step in trace.updates}) < 2:
        return []
    on_data, scoring = [], set()
    parameters_of = functools.cache(lambda module: set(map(id, module.parameters())))
    for calls, held in _updates(trace):
        for call in calls:
            is_trained = not held.isdisjoint(parameters_of(call.module))
            if is_trained and not call.input_has_graph:
                on_data.append(call.module)
            elif call.input_has_graph and not is_trained:
                scoring.add(call.module)
    return [module for module in on_data if module in scoring]


def _updates(trace: Trace) -> list[tuple[list[NetworkCall], set[int]]]:
    """The calls behind each update, and the ids of what it trained. Several optimizers may step after one backward."""
    updates: list[tuple[list[NetworkCall], set[int]]] = []
    for step in trace.updates:
        if not (updates and step.shares_a_backward):
            updates.append(([call for backward in step.passes for call in backward.calls], set()))
        updates[-1][1].update(step.held)
    return updates[:-1]  # the last may have more optimizers to come, or tracing may have paused before them
