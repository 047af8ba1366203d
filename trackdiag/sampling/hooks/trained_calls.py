"""Picks the module calls that an optimizer's step trained on, and puts what was measured of them into its sample."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping

from trackdiag.core.notices import Reason
from trackdiag.core.records import spoken
from trackdiag.observer import distributed_private
from trackdiag.reduce import to_host
from trackdiag.sampling.distributed import splits
from trackdiag.sampling.hooks import origins
from trackdiag.sampling.hooks.backward import BackwardPass
from trackdiag.sampling.hooks.call_measurer import results_of
from trackdiag.sampling.hooks.calls import Call, Forward, MeasuredGradient
from trackdiag.sampling.layers import Layers
from trackdiag.sampling.sample import OptimizerSample, Share


def forwards_of(passes: Iterable[BackwardPass]) -> list[Forward]:
    return list({forward: None for backward in passes for forward in backward.forwards})


def trained_calls(passes: list[BackwardPass], layers: Layers, failed: Collection[str]) -> tuple[list[Call], set[str]]:
    """The calls that `passes` trained on, in forward order, and the modules of which that cannot be told."""
    live = {backward.number for backward in passes}
    calls: list[Call] = []
    doubtful: set[str] = set()
    for forward in forwards_of(passes):
        layers.ran(list(forward.ran.values()))
        for call in forward.calls:  # a module may have been moved or taken out since it ran
            site = layers.sites.get(id(call.module))
            call.name = "" if site is None else site.name
        if forward.whole:
            calls += forward.calls
            continue
        # The model itself was not called, so evaluation may have run among these calls. Gradients tell them
        # apart, except for a frozen or detached layer, which gets none either way.
        trained = {call.name for call in forward.calls if not live.isdisjoint(call.passes)}
        own = [call for call in forward.calls if call.name not in trained or not live.isdisjoint(call.passes)]
        if any(call.name in trained and not call.passes for call in forward.calls):
            doubtful.update(call.name for call in own if call.name not in trained)
        calls += own
    left_out = {"", *failed, *doubtful}
    calls = [call for call in calls if not (call.padding and call.padding.failed)]
    return [call for call in calls if call.name not in left_out], doubtful - {""}


def unreadable(signal: str, module: str) -> Reason:
    what = "the output" if signal == "act" else "the gradient of the output"
    return Reason(
        f"no rank holds {what} of {spoken(module)} in a form that can be measured: it has yet to be summed or "
        "gathered over ranks. Such modules are left out",
        cause=f"unreadable {signal}",
    )


def read_calls(
    gradients: Mapping[Call, MeasuredGradient],
    forwards: list[Forward],
    layers: Layers,
    signals: Collection[str],
    into: OptimizerSample,
) -> None:
    """Read the calls that `gradients` has, which are those of `forwards` that belong to the sample."""
    left_out = {(signal, call.name) for call in gradients for signal in call.unreadable}
    meshes = distributed_private.parallel_meshes(layers.root.modules())
    meshes += {key: mesh for forward in forwards for key, mesh in forward.meshes.items()}.values()
    share = into.share
    share.peers = {rank for mesh in meshes for rank in splits.ranks_of(mesh)}
    for signal in signals:
        table = into.partials[signal] = {}
        for call, gradient in gradients.items():
            if (rows := call.output if signal == "act" else gradient.partial) and (signal, call.name) not in left_out:
                table.setdefault(call.name, []).extend(rows)
    if meshes:
        _note_splits(gradients, forwards, left_out, share)
    more = {call: () if ("act_grad", call.name) in left_out else own.results for call, own in gradients.items()}
    into.results += [result for result in results_of(forwards, more) if ("act", result.place) not in left_out]
    into.producers = {call.name: call.producer for call in gradients if call.producer is not None}
    masks = {call.tag.mask for call in gradients if call.tag is not None}
    share.positions = sum(mask.real.size for mask in masks if mask is not None and mask.real is not None)
    _note_nonfinite(gradients, forwards, into)


def _note_splits(
    gradients: Mapping[Call, MeasuredGradient], forwards: list[Forward], left_out: set[tuple[str, str]], share: Share
) -> None:
    """Under tensor parallelism: which of a module's calls each row is of, and how that call was spread over ranks."""
    forward_of = {call: forward for forward in forwards for call in forward.calls}
    sites: dict[tuple[Forward, str], int] = {}
    for call, gradient in gradients.items():  # in the order of the rows
        key = forward_of[call], call.name
        site = sites[key] = sites.get(key, -1) + 1
        for signal, rows, split in (
            ("act", call.output, call.split),
            ("act_grad", gradient.partial, call.gradient_split),
        ):
            if split is not None:
                share.splits[signal, call.name, site] = split
            if share.peers and rows and (signal, call.name) not in left_out:
                share.sites.setdefault((signal, call.name), []).extend([site] * len(rows))


def _note_nonfinite(calls: Collection[Call], forwards: list[Forward], into: OptimizerSample) -> None:
    maker = max(calls, key=operator.attrgetter("made_nonfinite"), default=None)
    bad_input = any(forward.bad_input for forward in forwards)
    origin = origins.INPUT if bad_input else maker.name if maker and maker.made_nonfinite else None
    if origin is not None:
        # At a padded position it does no harm, unless it gets to a real one or to a gradient.
        rows = [*(call.output for call in calls), *into.partials.get("grad", {}).values()]
        to_host(rows)
        if any(map(origins.shows_nonfinite, rows)):
            into.scalars[f"nonfinite_forward/{origin}"] = 1.0
    elif watched := [(call.name, call.module, call.output, call.sums) for call in calls if call.sums is not None]:
        into.device_calls = origins.DeviceCalls(watched, [forward.inputs for forward in forwards if forward.inputs])
