"""The hooks of one look at training: on every module, on the loss functions and on `backward`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trackdiag.capture.checks.loss_calls import listen_to_losses
from trackdiag.capture.checks.outcomes import Outcomes
from trackdiag.measurements.checks.base import BackwardCall, LayerCall, NetworkCall, is_plain
from trackdiag.measurements.checks.losses import Loss, first_rows
from trackdiag.torch_access import call_hook, graph, isolation, nested, sources, torch_private, wrapping

_MOST_CALLS = 16  # kept between two backward passes
_MOST_LAYERS = 5000  # calls of modules shown to the checks between two backward passes
# A look ends early once it has seen this many nodes' worth, about a third of a second. A large model can afford more.
_WORK, _PARAMETERS_PER_NODE, _NODES_PER_LAYER = 25_000, 500, 5
_numbers = itertools.count()


class Look:
    """Shows the checks the next `passes` backward passes, with the calls before each. Later ones are only counted."""

    def __init__(
        self, outcomes: Outcomes, passes: int, step: Callable[[], int], called_directly: Callable[[nn.Module], None]
    ) -> None:
        self.passes_left = passes
        self.left_gradients = False  # the latest backward did
        self.follows_nonfinite = False
        self.backwards = 0
        self.thread: int | None = None  # the one that trains, once that is known
        self._outcomes, self._step, self._called_directly = outcomes, step, called_directly
        self._calls: dict[int, NetworkCall] = {}
        self._graphless: list[Loss] = []
        self._losses_by_line: Counter[str] = Counter()
        self._last_target: Tensor | None = None
        self._running: list[NetworkCall] = []
        self._layers = self._work = 0
        self._has_begun = self._model_ran = self._hears_losses = False
        # The hooks on the modules and the loss functions come off before the one that counts backward passes.
        self._undo, self._undo_detail = contextlib.ExitStack(), contextlib.ExitStack()
        self._undo.callback(self._undo_detail.close)
        self._undo.enter_context(
            wrapping.listening(torch.autograd, "backward", outcomes.guarded(self._backward_called))
        )

    def close(self) -> None:
        self._undo.close()
        self._calls, self._graphless = {}, []

    def _is_ours(self) -> bool:
        is_training = self.thread in (None, threading.get_ident()) and not torch_private.in_backward()
        return is_training and not (isolation.paused() or torch.jit.is_tracing())

    def listen_to_losses(self) -> None:
        """`F.mse_loss(model(x), y)` looks the function up before the model runs, so the sooner the better."""
        if not (self._hears_losses or call_hook.compile_was_called()):
            self._hears_losses = True
            listen_to_losses(self._loss_called, self._outcomes.guarded, self._undo_detail)

    def _begin(self, runs_eagerly: bool) -> None:
        """At the first pass and no sooner, when it is known whether code is compiled. That would compile again."""
        if self._has_begun:
            return
        self._has_begun = True
        modules = list(self._outcomes.model.root.modules())
        self.listen_to_losses()
        if (runs_eagerly or not call_hook.compile_was_called()) and not any(map(torch_private.is_opaque, modules)):
            for module in modules:
                listener = self._outcomes.guarded(functools.partial(self._module_called, module))
                self._undo_detail.callback(call_hook.listen(module, listener))

    def network_called(self, call: Callable[[], NetworkCall], is_compiled: bool) -> Callable[[Any], None] | None:
        if self.passes_left <= 0 or not self._is_ours():
            return None
        self._begin(runs_eagerly=not (is_compiled or call_hook.inside_compile()))
        number, self._model_ran = next(_numbers), True
        self._calls[number] = made = call()
        self._running.append(made)
        if len(self._calls) > _MOST_CALLS:
            del self._calls[next(iter(self._calls))]

        def returned(output: Any) -> None:
            self._running.remove(made)
            for _, tensor in itertools.islice(nested.tensors(output), 16):
                if tensor.grad_fn is not None and is_plain(tensor):
                    graph.tag(
                        tensor, call=number, of_data=not made.input_has_graph, sums_to_one=_hides_a_softmax(tensor)
                    )

        return self._outcomes.guarded(returned)

    def _module_called(self, module: nn.Module, args: tuple[Any, ...], _kwargs: Any) -> Callable[[Any], None] | None:
        if self._layers >= _MOST_LAYERS or not (self._running or torch.is_grad_enabled()) or not self._is_ours():
            return None
        self._layers, self._model_ran = self._layers + 1, True
        if not self._running:
            self._called_directly(module)
        return self._outcomes.guarded(functools.partial(self._module_returned, module, args))

    def _module_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        firsts = map(nested.first_floating, (args, output))
        given, made = (one if one is not None and is_plain(one) else None for one in firsts)
        if made is not None and (made is not given or (getattr(module, "inplace", False) and module.training)):
            graph.tag(made, module=module)
        if self._running and output is not None:
            self._outcomes.run("on_layer", LayerCall(module, given, made, torch.is_grad_enabled(), self._running[-1]))

    def _loss_called(self, loss: Loss, result: Tensor) -> None:
        if result.grad_fn is not None:
            is_training = self._calls and next(reversed(self._calls.values())).training
            if is_training and not _is_same_data(loss.target, self._last_target):
                self._losses_by_line[loss.source] += 1
            graph.tag(result, loss=loss, nth_of_its_line=self._losses_by_line[loss.source])
            self._last_target = loss.target
        elif torch.is_grad_enabled() and self._calls:
            self._graphless = [*self._graphless[-3:], loss]

    def _backward_called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        if not self._is_ours():
            return None
        self.backwards += 1
        source = sources.users_line()
        given = args[0] if args else kwargs["tensors"]
        roots = [root for root in ([given] if isinstance(given, Tensor) else given) if isinstance(root, Tensor)]
        backward = None
        if self.passes_left > 0:
            keeps = bool(kwargs.get("retain_graph") or kwargs.get("create_graph") or any(args[2:4]))
            backward = self._read(roots, keeps, source)
        if not self._step():
            self._outcomes.run("on_any_backward", source)
        return self._outcomes.guarded(lambda _: self._backward_returned(backward))

    def _read(self, roots: list[Tensor], retains_graph: bool, source: str) -> BackwardCall | None:
        whole, own = graph.Graph(roots), set(map(id, self._outcomes.model.parameters().values()))
        numbers = {node.tags["call"] for node in whole.nodes if "call" in node.tags}
        reaches_the_model = any(id(node.leaf) in own for node in whole.of_kind("AccumulateGrad"))
        if not (self._calls or reaches_the_model or self._model_ran):  # another model's
            whole.close()
            return None
        self._begin(runs_eagerly=False)
        calls = [self._calls.pop(number) for number in list(self._calls) if number in numbers]
        value = roots[0].detach() if len(roots) == 1 and roots[0].numel() == 1 and is_plain(roots[0]) else None
        self._work += len(whole.nodes) + _NODES_PER_LAYER * self._layers
        graphless, lines = self._graphless, self._losses_by_line
        self._graphless, self._losses_by_line, self._last_target, self._layers = [], Counter(), None, 0
        backward = BackwardCall(
            self._step() + 1, whole, value, calls, graphless, lines, retains_graph, self.follows_nonfinite, source
        )
        is_the_models = reaches_the_model or bool(calls) or not whole.is_whole
        self.passes_left = 0 if self._is_spent() else self.passes_left - 1
        self._outcomes.run("on_backward" if is_the_models else "on_other_backward", backward)
        self._outcomes.pass_ended()
        if not is_the_models:
            whole.close()
        return backward if is_the_models else None

    def _is_spent(self) -> bool:
        if self._work < _WORK or self.backwards < 2 or self._outcomes.is_tracing:
            return False
        size = sum(parameter.numel() for parameter in self._outcomes.model.parameters().values())
        return self._work > _WORK + size / _PARAMETERS_PER_NODE

    def _backward_returned(self, backward: BackwardCall | None) -> None:
        self.left_gradients = any(p.grad is not None for p in self._outcomes.model.parameters().values())
        if backward is not None:
            try:
                self._outcomes.run("after_backward", backward)
            finally:
                backward.graph.close()
        if self.passes_left <= 0:
            self._undo_detail.close()
            self._calls = {}


def _is_same_data(one: Tensor | None, other: Tensor | None) -> bool:
    return one is not None and other is not None and one.data_ptr() == other.data_ptr()


def _hides_a_softmax(output: Tensor) -> bool:
    if (
        output.grad_fn is None
        or not output.grad_fn.name().startswith("Compiled")
        or output.ndim < 2
        or output.shape[-1] < 2
    ):
        return False
    with torch_private.unobserved():
        rows = first_rows(output)
        return bool((rows >= 0).all() and ((rows.sum(-1) - 1).abs() < 0.02).all())
