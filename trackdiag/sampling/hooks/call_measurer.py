"""Runs the measurements' hooks on module calls: `on_forward`, `between_modules`, `on_function` and `on_backward`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trackdiag.measurements.arguments import ModuleCall, made
from trackdiag.measurements.catalog import ChosenMeasurement
from trackdiag.measurements.values import Result
from trackdiag.observer import modules, patches, shards, stack, torch_private
from trackdiag.sampling.hooks.calls import Call, Forward
from trackdiag.sampling.layers import Layers, Site
from trackdiag.sampling.measurer import Measurer
from trackdiag.sampling.padding import masks
from trackdiag.sampling.padding.scopes import Scope
from trackdiag.sampling.padding.selections import UNMATCHED, Selection, Whole


class CallMeasurer:
    """Is told of each module that returns, and leaves the results on its `Call`. Use it inside `unobserved`."""

    def __init__(self, layers: Layers, measurer: Measurer) -> None:
        self._layers, self._measurer, self._timed = layers, measurer, measurer.stopwatch.run
        measurer.note_modules(any(map(layers.selected, layers.modules)))

    def listen(self, running: Callable[[], tuple[Forward, Scope | None] | None], undo: contextlib.ExitStack) -> None:
        """Run `on_function` until `undo`. `running` gives this thread's pass and call, unless they do not count."""

        def called(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
            return lambda output: None if output is None else self._timed(returned, function, args, kwargs)

        def returned(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            module = next((own for own in map(stack.self_of, stack.frames()) if isinstance(own, nn.Module)), None)
            if module is None:
                return
            name = self._layers.name_of(module)
            if name is not None and self._layers.selected(name) and (found := running()) is not None:
                forward, scope = found
                mask = scope.tag.mask if scope is not None else None
                real = mask.on_device if mask is not None and mask.has_padding else None
                with torch_private.unobserved():
                    results = self._measurer.call_on_function(name, module, function, args, kwargs, real)
                forward.in_functions.setdefault(name, []).extend(results)

        for function in {name for one in self._measurer.having("on_function") for name in one.measurement.functions}:
            undo.callback(patches.listen(functional, function, functools.partial(called, function)))

    def follow(
        self, forward: Forward, call: Call | None, site: Site, args: tuple[Any, ...], scope: Scope | None
    ) -> None:
        """`call` is None for a module that is not selected, which still tells what became of the last one's output."""
        if forward.last_call is not None and args and site.is_leaf:
            self._between(forward.last_call, args[0], forward.channel_dim, scope)
        forward.last_call = call
        if call is not None and forward.in_functions:
            call.results += tuple(forward.in_functions.pop(call.name, ()))

    def of_output(
        self, call: Call, called: modules.ModuleCall, output: Tensor, real: Tensor, channel_dim: int, grad_fn: Any
    ) -> None:
        """`real` is `output` without its padding. `grad_fn` is False if no gradient will come."""
        plan = self._measurer.plan(call.site, call.module, output.dtype)
        if plan.is_idle() or shards.is_sharded(output):
            return
        whole = _described(call, called.args, called.kwargs, called.output, output, channel_dim, grad_fn or None)
        seen = self._without_padding(whole, call.selection, real)
        call.results += tuple(self._measurer.call("on_forward", call.name, seen, only=plan.forward))
        if plan.backward and grad_fn is not False and (waiting := self._measurer.wanting_gradient(seen, plan.backward)):
            whole = dataclasses.replace(whole, grad_fn=None, returned=None)
            if any(one.measurement.needs_forward_values for one in waiting):  # a later layer may write over it
                whole = dataclasses.replace(whole, output=whole.output.clone())
            else:
                whole = dataclasses.replace(whole, args=(), kwargs={}, output=whole.output.new_empty(0))
            call.for_backward, call.waiting = whole, waiting

    def _between(self, earlier: Call, value: Any, channel_dim: int, scope: Scope | None) -> None:
        if not isinstance(value, Tensor) or (grad_fn := value.grad_fn) is None:
            return
        base = torch_private.base_of(value) if channel_dim == 1 else None
        if base is not None and base.grad_fn is not None and base.numel() == value.numel():
            value, grad_fn = base, base.grad_fn  # flattened for a linear head, which would hide the channels
        if (able := self._measurer.after_node(grad_fn, earlier.name)) and not shards.is_sharded(value):
            self._of_input(earlier, value, channel_dim, scope, able)

    def _of_input(
        self, earlier: Call, value: Tensor, channel_dim: int, scope: Scope | None, able: list[ChosenMeasurement]
    ) -> None:
        tag, grad_fn = earlier.tag, value.grad_fn
        if tag is None or scope is None or not masks.has_dense_values(value):
            tag = None
        elif tag.shape != value.shape:
            tag = scope.padding.described(scope, value, channel_dim)

        def measure(value: Tensor, selection: Selection | Whole) -> None:
            whole = _described(earlier, (), {}, None, value, channel_dim, grad_fn)
            seen = self._without_padding(whole, selection)
            results = self._measurer.call("between_modules", earlier.name, seen, only=able)
            earlier.results += tuple(results)
            earlier.may_hold_padding |= bool(results) and selection is UNMATCHED

        earlier.when_known(tag, value, measure)

    def _without_padding(
        self, whole: ModuleCall, selection: Selection | Whole, real: Tensor | None = None
    ) -> ModuleCall:
        output = whole.output
        if not isinstance(selection, Selection):
            return whole
        if output.numel() and real is None:
            real = selection.take(output)
        args, shape = whole.args, output.shape

        def unpadded(tensor: Tensor) -> Tensor:
            return selection.take(tensor) if _has_the_positions(tensor, shape, selection) else tensor.detach()

        if args and self._measurer.has_users_own and _has_the_positions(args[0], shape, selection):
            args = (selection.take(args[0]), *args[1:])
        return dataclasses.replace(
            whole,
            args=args,
            output=output if real is None else real,
            # The layer before may have been a convolution, whose output has been transposed since.
            channel_dim=-1 if whole.channel_dim == selection.token_dim else whole.channel_dim,
            padded=whole,
            mask=selection.mask(output.device),
            lengths=selection.lengths,
            token_dim=selection.token_dim,
            unpadded=unpadded,
        )

    def of_gradient(self, call: Call, gradient: Tensor, scale: Tensor | None) -> list[Result]:
        """`gradient` is without padding, and `scale` is the loss scale that it has been multiplied by."""
        if call.for_backward is None or shards.is_sharded(gradient):
            return []
        # float16 could not hold the unscaled values.
        unscaled = gradient.detach() if scale is None else gradient.float() / scale.to(gradient.device)
        seen = self._without_padding(call.for_backward, call.selection)
        if scale is not None:
            seen = dataclasses.replace(seen, loss_scale=scale.to(gradient.device))
        return self._measurer.call("on_backward", call.name, seen, unscaled, only=call.waiting)


def _described(
    call: Call, args: Any, kwargs: Any, returned: Any, output: Tensor, channel_dim: int, grad_fn: Any
) -> ModuleCall:
    fields = {
        "name": call.name,
        "module": call.module,
        "args": args,
        "kwargs": kwargs,
        "output": output.detach(),
        "parents": call.site.parents,
        "channel_dim": channel_dim,
        "grad_fn": grad_fn,
        "returned": returned,
        "unpadded": Tensor.detach,
    }
    return made(ModuleCall, fields)


def _has_the_positions(value: Any, shape: tuple[int, ...], selection: Selection) -> bool:
    is_alike = isinstance(value, Tensor) and masks.has_dense_values(value) and value.ndim > selection.token_dim
    return is_alike and len(shape) > selection.token_dim and all(value.shape[d] == shape[d] for d in selection.dims)


def results_of(forwards: Iterable[Forward], more: Mapping[Call, Collection[Result]]) -> list[Result]:
    """The results of the calls in `more`, and those that `more` adds, each marked with its call's site."""
    results = []
    for forward in forwards:
        sites: dict[str, int] = {}
        for call in forward.calls:
            if call in more:
                site = sites[call.name] = sites.get(call.name, -1) + 1
                for result in (*call.results, *more[call]):
                    results.append(result.at(call.name, site))
    return results
