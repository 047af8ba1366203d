"""A permanent hook on each network that the loop calls. It keeps recent batches, and notices changes of mode."""

from __future__ import annotations

import contextlib
from typing import Protocol

from torch import is_grad_enabled, nn

from trackdiag.core.notices import Notices
from trackdiag.observer import isolation, modules, torch_private
from trackdiag.observer.modules import After, ModuleCall
from trackdiag.observer.wrapped_modules import unwrap
from trackdiag.tracing.kept_batches import KeptBatches

Mode = tuple[bool, bool]  # whether autograd is on, and the module's `training` flag
TRAINING = (True, True)
_MOST_FOUND = 3


class Listener(Protocol):
    step: int  # the optimizer steps so far
    wants_every_call: bool
    notices: Notices
    batches: KeptBatches
    period: int  # counts the optimizer steps and the logged evaluations

    def network_called(self, network: Network, mode: Mode, call: ModuleCall) -> After | None: ...


class Network:
    """A module that the training loop calls.

    Attributes:
        mode: That of its latest call.
        period: The listener's, at that call.
        training_calls: How many calls it has had with autograd on, in training mode.
        other_calls: How many others.
    """

    def __init__(self, module: nn.Module, listener: Listener) -> None:
        self.module, self.mode, self._listener = unwrap(module), TRAINING, listener
        self.period, self.training_calls, self.other_calls = -1, 0, 0

    def called(self, call: ModuleCall) -> After | None:
        listener, mode = self._listener, (is_grad_enabled(), self.module.training)
        is_paused = isolation.paused()
        if mode == TRAINING:
            self.training_calls += not is_paused
        else:
            self.other_calls += not is_paused
        self.period = listener.period
        if mode[0] and not is_paused:
            try:
                keep, step = listener.batches.keep, listener.step + 1
                listener.notices.stopwatches.checks.run(keep, step, self.module, call.args, call.kwargs)
            except Exception as error:
                listener.notices.fault("keeping the last batches", error)
        if mode != self.mode or listener.wants_every_call:
            return listener.network_called(self, mode, call)
        return None


class Networks:
    """Hooks the model. Where that only holds networks, or its own `forward` is passed by, it hooks those instead."""

    def __init__(self, model: nn.Module, listener: Listener) -> None:
        self.all: list[Network] = []
        self._listener = listener
        self._undo = contextlib.ExitStack()
        self._covered: set[int] = set()
        self._found = 0
        self._hook_from(model)
        if any(network.module is unwrap(model) for network in self.all):
            self._covered = {id(model), id(unwrap(model))}

    def _hook_from(self, module: nn.Module) -> None:
        if getattr(type(unwrap(module)), "forward", None) is nn.Module.forward:
            for child in unwrap(module).children():
                self._hook_from(child)
        elif id(module) not in self._covered and next(module.parameters(), None) is not None:
            self._hook(module)

    def _hook(self, module: nn.Module) -> Network:
        self._covered.update(map(id, module.modules()))
        # Around torch.compile's wrapper, which is outside the compiled code. DDP calls the module inside it.
        hooked = module if torch_private.uncompiled(module) is not module else unwrap(module)
        self.all.append(network := Network(module, self._listener))
        self._undo.callback(modules.listen(network.called, hooked))
        return network

    def called_directly(self, module: nn.Module) -> Network | None:
        """One of the model's modules is being called, and not by a network. Returns it if it is now hooked as one."""
        if id(module) in self._covered or self._found == _MOST_FOUND or next(module.parameters(), None) is None:
            return None
        self._found += 1
        return self._hook(module)

    def close(self) -> None:
        self._undo.close()
