"""Recognises a program in which one network is trained against another's score, as in a GAN or an actor-critic."""

from __future__ import annotations

from trackdiag.tracing.events import Backward
from trackdiag.tracing.ops import BINARY
from trackdiag.tracing.trace import Trace


def has_a_critic(trace: Trace) -> bool:
    """Whether any pass so far shows one. Ask at each backward, while that pass still has its labels.

    The targets of such a program's losses, such as real and fake, are not the data's, and its loss need not fall.
    """
    return any(backward.once(_is_all_real_or_all_fake) for backward in trace.backwards) or _trains_through_one(trace)


def _is_all_real_or_all_fake(backward: Backward) -> bool:
    """Whether a pass through several networks has a binary loss whose labels are all the same."""
    ends = (loss.target.extremes for loss in backward.losses if loss.name in BINARY and loss.target.size > 4)
    return len(backward.calls) > 1 and any(one is not None and one[0] == one[1] for one in ends)


def _trains_through_one(trace: Trace) -> bool:
    """Whether a network that one pass trains on data only scores another's output in a second, with two optimizers.

    That is so of a discriminator, whatever its loss.
    """
    if len({frozenset(step.held) for step in trace.steps if step.own}) < 2:
        return False
    given_data = [{call.module for call in one.calls if not call.input_has_graph} for one in trace.backwards]
    ever = set().union(*given_data)
    passes = zip(trace.backwards, given_data, strict=True)
    return any(call.module in ever - own for backward, own in passes for call in backward.calls)
