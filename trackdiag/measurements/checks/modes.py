"""Checks that the model trains in training mode, and is scored in eval mode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from trackdiag.core.observations import Level, Observation
from trackdiag.measurements.checks.base import BackwardCall, Check, Found, Interlude, LayerCall, Model, StepCall

_FEW_VALUES = 4  # for each channel, from which batch norm cannot estimate a mean and a variance


def _with_a_mode(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that compute something else in eval mode."""

    def has_a_mode(module: nn.Module) -> bool:
        if isinstance(module, nn.RNNBase):
            return module.dropout > 0 and module.num_layers > 1
        if isinstance(module, _BatchNorm):
            return module.track_running_stats
        return isinstance(module, _DropoutNd) and module.p > 0

    return list(filter(has_a_mode, modules))


def _has_never_measured(norm: _BatchNorm) -> bool:
    trains = norm.weight is not None and norm.weight.requires_grad
    return trains and norm.running_mean is not None and not norm.running_mean.any()


def _effect(module: nn.Module, training: bool) -> str:
    if isinstance(module, _BatchNorm):
        return (
            "normalises by each batch's own statistics, and learns them"
            if training
            else "no longer updates its statistics"
        )
    return "drops units at random" if training else "drops nothing"


class Modes(Check):
    subject = "training and eval modes"
    needs = "on_interlude"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._trained_in_training_mode: set[nn.Module] = set()
        self._scored_by_a_loss: set[nn.Module] = set()
        self._evaluated: set[nn.Module] = set()
        self._norm_sizes: dict[nn.Module, int] = {}  # the most values for each channel in any call
        self._passes = 0
        self._reached: list[nn.Module] = []

    def on_layer(self, layer: LayerCall) -> Found:
        module, where = layer.module, self.model.where(layer.module)
        if isinstance(module, _BatchNorm) and module.training and layer.input is not None:
            size = layer.input.numel() // module.num_features
            self._norm_sizes[module] = max(size, self._norm_sizes.get(module, 0))
        elif isinstance(module, _DropoutNd) and module.training and module.p > 0.6:
            message = (
                f"{self.model.named(module)} drops {module.p:.0%} of its inputs. In PyTorch, p is the share that is "
                "dropped, not the share that is kept."
            )
            level: Level = "certain" if module.p > 0.85 else "suspected"
            yield Observation(
                "mode", message, f"Use p={1 - module.p:.2g}.", where, {"p": module.p}, layer.network.source, level
            )

    def on_backward(self, backward: BackwardCall) -> Found:
        self._reached += [call.module for call in backward.calls if call.training]
        targets = [loss.target for loss in backward.losses if loss.target is not None]
        # A generator is scored against a constant, and is often run in training mode to draw samples.
        if backward.given_data is not None and any(bool(target.min() < target.max()) for target in targets):
            self._scored_by_a_loss.add(backward.given_data.module)
        self._passes += 1
        return self._norms_on_few_values(backward) if self._passes == 4 else ()

    def _norms_on_few_values(self, backward: BackwardCall) -> Iterator[Observation]:
        if small := [module for module, size in self._norm_sizes.items() if size <= _FEW_VALUES]:
            values = self._norm_sizes[small[0]]
            message = (
                f"{self.model.named(small[0])} is trained on {values} values for each channel, too few to estimate "
                "their mean and variance."
            )
            # A network can bear one such norm, as on a branch that pools the whole image.
            level: Level = "certain" if 2 * len(small) > len(self._norm_sizes) else "suspected"
            source = next((call.source for call in backward.calls), backward.source)
            advice, where = "Use larger batches, or GroupNorm or LayerNorm.", self.model.where(small[0])
            yield Observation("mode", message, advice, where, {"values": values}, source, level)

    def on_step(self, step: StepCall) -> Found:
        held = set(map(id, step.held.values()))
        for module in set(self._reached) if held else ():
            if not held.isdisjoint(map(id, module.parameters())):
                self._trained_in_training_mode |= {module, self.model.root}
        self._reached = []
        return ()

    def on_interlude(self, interlude: Interlude) -> Found:
        network = interlude.network
        if interlude.training:
            yield from self._scored_in_training_mode(interlude)
        elif interlude.grad_enabled and interlude.ended_by == "step":
            yield from self._trained_in_eval_mode(interlude)
        if not interlude.training and not (interlude.grad_enabled and interlude.ended_by == "step"):
            self._evaluated.add(network)
        if not interlude.training and interlude.is_evaluation and network in self._trained_in_training_mode:
            yield from self._running_statistics(interlude)

    def _scored_in_training_mode(self, interlude: Interlude) -> Iterator[Observation]:
        active, calls = _with_a_mode(interlude.in_training_mode), interlude.calls
        # With no metric and no loss to show it, only a pause in plain supervised training is taken for an evaluation.
        is_a_pause = (
            calls[0].module in self._scored_by_a_loss
            and interlude.steps_since_last > 8
            and interlude.ended_by != "step"
        )
        if not (
            active and (interlude.is_evaluation or is_a_pause) and interlude.network in self._trained_in_training_mode
        ):
            return
        first, last = calls[0].batch, calls[-1].batch
        draws_samples = (
            interlude.count > 1
            and first is not None
            and last is not None
            and first.shape == last.shape
            and torch.equal(first, last)
        )
        if not (draws_samples or (interlude.recalibrates and not interlude.losses)):
            module = active[0]
            when = f"to compute {interlude.metric}" if interlude.metric else "to evaluate it"
            message = (
                f"The model is run in training mode {when}, so {self.model.named(module)} {_effect(module, True)}."
            )
            advice = "Call model.eval() before evaluating, and model.train() after it."
            yield Observation(
                "mode", message, advice, self.model.where(module), {"modules": len(active)}, calls[0].source
            )

    def _trained_in_eval_mode(self, interlude: Interlude) -> Iterator[Observation]:
        network, source = interlude.network, interlude.calls[-1].source
        idle = _with_a_mode(module for module in network.modules() if not module.training)
        if not idle or not interlude.was_stepped:
            return
        fresh = [module for module in idle if isinstance(module, _BatchNorm) and _has_never_measured(module)]
        if network in self._trained_in_training_mode and network in self._evaluated:
            message = (
                f"Training has gone on in eval mode since an evaluation, so {self.model.named(idle[0])} "
                f"{_effect(idle[0], False)}."
            )
            advice = "Call model.train() after each evaluation, or at the start of each epoch."
            yield Observation("mode", message, advice, self.model.where(idle[0]), {"modules": len(idle)}, source)
        elif fresh:
            message = (
                f"The model trains in eval mode, so {self.model.named(fresh[0])} has never measured a batch, and "
                "normalises nothing."
            )
            yield Observation(
                "mode", message, "Call model.train() before training.", self.model.where(fresh[0]), source=source
            )

    def _running_statistics(self, interlude: Interlude) -> Iterator[Observation]:
        for module in interlude.network.modules():
            if isinstance(module, _BatchNorm) and module.track_running_stats and (module.momentum or 0) >= 0.9:
                message = (
                    f"{self.model.named(module)} has momentum={module.momentum:g}. In PyTorch that is the weight of "
                    "the "
                    "newest batch, so evaluation uses the statistics of the last batch alone."
                )
                yield Observation(
                    "mode",
                    message,
                    f"Use momentum={max(0.01, 1 - (module.momentum or 0)):.2g}.",
                    self.model.where(module),
                    source=interlude.calls[0].source,
                )
