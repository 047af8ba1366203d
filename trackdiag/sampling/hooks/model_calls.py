"""Keep what the model was called with on a sampled step, to run it again apart from training.

Two opt-in measurements need this: saliency, and the replay of activations that compiled code hides.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trackdiag.attribution.saliency import saliency
from trackdiag.core.records import FeatureScores
from trackdiag.observer import isolation, nested, torch_private
from trackdiag.sampling.hooks.backward import Backward, BackwardPass
from trackdiag.sampling.hooks.output_gradients import GradientHooks
from trackdiag.sampling.hooks.replay import ReplayRecorder
from trackdiag.sampling.layers import Layers

_WHOLE_BATCH = sys.maxsize  # training has shown that the model takes it, and that it fits in memory
_MOST_UNTRAINED = 16  # calls kept for each thread that no backward has reached yet


@dataclass(eq=False)
class ModelCall:
    """A copy of all that is needed to repeat one call of the model."""

    args: Any
    kwargs: Any = None
    autocast: Callable[[], Any] = contextlib.nullcontext
    random_state: Any = None
    buffers: dict[tuple[nn.Module, str], Tensor | None] = field(default_factory=dict)
    thread: threading.Thread = field(default_factory=threading.current_thread)
    passes: list[int] = field(default_factory=list)  # the backward passes that reached its output, by number
    output_gradients: list[tuple[int, nested.Path, Tensor]] = field(default_factory=list)


def _copied(value: Any) -> Any:
    with torch_private.unobserved():
        return nested.replace(value, lambda _, tensor: tensor.detach().clone())


class ModelCalls:
    """Keeps the model's calls that may yet be trained on. Without `replay`, only the last of those that were."""

    def __init__(self, layers: Layers, backward: Backward, replay: bool) -> None:
        self._layers, self._backward, self._replay = layers, backward, replay
        self._calls: list[ModelCall] = []
        self._begun: dict[int, ModelCall] = {}  # by thread
        self._lock = threading.Lock()
        self._hooks = GradientHooks(self._arrived)
        self.skipped_hooks = False

    def close(self) -> None:
        with self._lock:
            self._calls = []
            self._hooks.remove()

    def before(self, args: tuple[Any, ...]) -> None:
        if any(torch_private.is_transformed(tensor) for _, tensor in nested.tensors(args)):
            return
        call = self._begun[threading.get_ident()] = ModelCall(_copied(args))  # forward may write to its input
        if self._replay:
            call.random_state = isolation.random_state()
            call.buffers = _copied(isolation.buffers_of(self._layers.root))

    def after(self, kwargs: dict[str, Any], output: Any) -> None:
        call = self._begun.pop(threading.get_ident(), None)
        outputs = [(path, tensor) for path, tensor in nested.tensors(output) if tensor.requires_grad]
        if call is None:
            return
        call.kwargs = _copied(kwargs)
        device = next(self._layers.root.parameters()).device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            call.autocast = lambda: torch.autocast(device, dtype)
        with self._lock, torch_private.unobserved():
            dropped = [c for c in self._calls if not c.passes and c.thread is call.thread][:-_MOST_UNTRAINED]
            if not self._replay:
                trained = self._trained()
                dropped += [c for c in self._calls if c.passes and c not in trained[-1:]]
            self._calls = [*(c for c in self._calls if c not in dropped), call]
            for path, tensor in {id(tensor): (path, tensor) for path, tensor in outputs}.values():
                self._hooks.add(tensor, (call, path))

    def _trained(self) -> list[ModelCall]:
        return [call for call in self._calls if any(map(self._backward.may_count, call.passes))]

    def _arrived(self, output: tuple[ModelCall, nested.Path], gradient: Tensor | None) -> None:
        call, path = output
        if gradient is not None and not isolation.paused():
            call.passes.append(self._backward.current().number)
            if self._replay:
                call.output_gradients.append((call.passes[-1], path, _copied(gradient)))

    @contextlib.contextmanager
    def _apart(self, call: ModelCall, evaluate: bool) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            self.skipped_hooks = torch_private.without_users_hooks(self._layers.root, undo)
            with isolation.isolated(self._layers.root, call.args, call.kwargs, evaluate=evaluate):
                yield

    def saliency(self, names: Any) -> FeatureScores | None:
        """Saliency on the latest batch that was trained on, or None if the model itself was not called."""
        # A loss may be made of what the model keeps, not of what it returns. Then this thread's last call stands in.
        calls = self._trained() or [call for call in self._calls if call.thread is threading.current_thread()]
        if not calls:
            return None
        call = calls[-1]
        root = self._layers.root
        with self._apart(call, evaluate=True), call.autocast():
            if not call.kwargs:
                return saliency(root, call.args, names=names, chunk_size=_WHOLE_BATCH)
            keywords = dict(call.kwargs)
            targets = {key: keywords.pop(key) for key in ("labels", "target", "targets") if key in keywords}
            inputs = {**{f"input{i}": arg for i, arg in enumerate(call.args)}, **keywords, **targets}

            def model(inputs: dict[str, Any], /) -> Any:
                named = dict(inputs)
                return root(*(named.pop(f"input{i}") for i in range(len(call.args))), **named)

            return saliency(model, (inputs,), names=names, fixed=list(targets), chunk_size=_WHOLE_BATCH)

    def replay(self, passes: list[BackwardPass], recorder: ReplayRecorder) -> None:
        """Run the calls that `passes` trained on again, in eager mode, and show them to `recorder`."""
        layers, live = self._layers, {backward.number for backward in passes}
        for call in self._calls:
            gradients = [(path, gradient) for number, path, gradient in call.output_gradients if number in live]
            if not gradients:
                continue
            with self._apart(call, evaluate=False), torch.enable_grad():
                isolation.set_random_state(call.random_state)
                for (module, name), buffer in call.buffers.items():
                    setattr(module, name, _copied(buffer))
                with recorder.recording(), call.autocast():
                    outputs = dict(nested.tensors(layers.root(*_copied(call.args), **_copied(call.kwargs))))
                if recorder.needs_gradients:
                    torch.autograd.grad(
                        [outputs[path] for path, _ in gradients],
                        [parameter for parameter in layers.parameters.values() if parameter.requires_grad],
                        [gradient for _, gradient in gradients],
                        allow_unused=True,
                    )
