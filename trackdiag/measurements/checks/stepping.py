"""Checks that backward passes and optimizer steps follow one another, and concern the same weights."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from trackdiag.core.observations import Observation
from trackdiag.measurements.checks.base import THE_OPTIMIZER, BackwardCall, Check, Found, Model, StepCall, is_plain
from trackdiag.measurements.checks.weights import fingerprint, shapes

_DISCARDED = 50  # backward passes whose gradients were cleared with no step. Estimating a saliency takes fewer
_PILED_UP = 1000  # passes with neither, which is more than gradient accumulation takes
_IN_A_ROW = 3


class _Pass(NamedTuple):
    reaches_the_model: bool
    starts_anew: bool  # from a tensor that is no parameter, and was only told to require a gradient
    source: str
    from_zero: bool  # no gradient was there to add to


class Stepping(Check):
    subject = THE_OPTIMIZER

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._stepped = False
        self._weights: tuple[float, ...] | None = None
        self._idle_weights: tuple[float, ...] | None = None
        self._discarded = self._piled_up = self._carried_over = self._idle_steps = self._foreign_steps = 0
        self._passes: list[_Pass] = []  # since the last step
        self._used_once: list[weakref.ref[Optimizer]] = []
        self._wants_input_gradients = False

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters().values() if parameter.requires_grad]

    def on_backward(self, backward: BackwardCall) -> Found:
        own, graph = set(map(id, self._trainable())), backward.graph
        leaves = [node.leaf for node in graph.of_kind("AccumulateGrad")]
        hidden = not graph.is_whole or bool(graph.of_kind("CheckpointFunction"))
        reaches, starts_anew = (
            hidden or not own.isdisjoint(map(id, leaves)),
            not all(isinstance(leaf, nn.Parameter) for leaf in leaves),
        )
        from_zero = not any(fingerprint(p.grad for p in self._trainable() if p.grad is not None))
        self._passes.append(_Pass(reaches, starts_anew or not graph.nodes, backward.source, from_zero))
        self._wants_input_gradients |= any(call.input_has_graph for call in backward.calls)
        return ()

    on_other_backward = on_backward

    def on_any_backward(self, source: str) -> Found:
        """For the loops in which no optimizer steps the model."""
        if self._stepped or not any(one.reaches_the_model for one in self._passes):
            return
        trainable = self._trainable()
        weights, gradients = fingerprint(trainable), fingerprint(p.grad for p in trainable if p.grad is not None)
        moved, self._weights = self._weights not in (None, weights), weights
        if moved:
            self._discarded = self._piled_up = self._foreign_steps = -_PILED_UP
            self._carried_over = self._carried_over + 1 if any(gradients) else 0
        elif any(gradients):
            self._piled_up += 1
            self._carried_over = 0
        else:
            self._discarded += 1
        if self._carried_over == _IN_A_ROW:
            message = (
                "The weights are updated by hand and the gradients are never cleared, so each update uses the sum of "
                "all before it."
            )
            yield Observation("stale_gradients", message, "Call model.zero_grad() after each update.", source=source)
        elif (self._discarded == _DISCARDED and not self._wants_input_gradients) or self._piled_up == _PILED_UP:
            message = (
                f"backward() has run {self._discarded + self._piled_up} times and no weight has changed: "
                "optimizer.step() is never called."
            )
            advice = (
                "Call optimizer.step(), with its parentheses, after each backward(). It is fine if these passes only "
                "measure gradients."
            )
            yield Observation("optimizer", message, advice, source=source)

    def on_step(self, step: StepCall) -> Found:
        if not step.held:
            yield from self._of_another_model(step)
            return
        self._stepped = True
        passes, self._passes = self._passes, []
        yield from self._without_gradients(step, passes)
        yield from self._built_anew(step)
        # A closure is meant to be called many times, and an attack or SAM has another line for its last pass.
        is_one_loop = len(passes) > 3 and len({one.source for one in passes}) == 1 and not self._wants_input_gradients
        if (
            is_one_loop
            and all(one.reaches_the_model and one.from_zero for one in passes)
            and not step.has_closure
            and step.step > 1
        ):
            message = (
                f"The gradients are cleared before each of the {len(passes)} backward passes of one step, so the step "
                "uses only the last."
            )
            advice = (
                "Call optimizer.step() after each backward(), or to accumulate, call zero_grad() only after the step."
            )
            yield Observation("optimizer", message, advice, source=passes[0].source)
        yield from _decay(step)

    def _of_another_model(self, step: StepCall) -> Iterator[Observation]:
        held = [parameter for group in step.optimizer.param_groups for parameter in group["params"]]
        is_a_copy = bool(held) and not Counter(shapes(held)) - Counter(shapes(self.model.parameters().values()))
        if (
            not self._stepped
            and is_a_copy
            and all(p.grad is None for p in held)
            and any(one.reaches_the_model for one in self._passes)
        ):
            self._foreign_steps += 1
            if self._foreign_steps == _IN_A_ROW:
                message = (
                    f"The {type(step.optimizer).__name__} optimizer holds the parameters of another copy of the "
                    "model. They get no gradient, and the model that does is never updated."
                )
                advice = "Build the optimizer after the model is built, loaded or copied for the last time."
                yield Observation("optimizer", message, advice, source=step.source)

    def _needs_no_gradients(self, step: StepCall) -> bool:
        """Whether the weights move all the same: the optimizer is handed its gradients, or estimates them."""
        before, self._idle_weights = self._idle_weights, fingerprint(step.held.values())
        return before not in (None, self._idle_weights) and all(p.grad is None for p in step.held.values())

    def _without_gradients(self, step: StepCall, passes: list[_Pass]) -> Iterator[Observation]:
        if step.had_gradients or self._idle_steps < 0 or self._needs_no_gradients(step):
            self._idle_steps = -1
            return
        self._idle_steps += 1
        if self._idle_steps < _IN_A_ROW:
            return
        said, source = "The optimizer steps with no gradients, so nothing is learnt: ", step.source
        if not any(parameter.requires_grad for parameter in step.held.values()):
            cause, advice = "all of its parameters have requires_grad=False.", "Unfreeze the layers that should train."
        elif not passes:
            cause, advice = (
                "backward() is not called before it.",
                "Call loss.backward(), with its parentheses, before optimizer.step().",
            )
        elif any(one.reaches_the_model for one in passes):
            if not step.were_cleared:
                return
            cause, advice = (
                "they are cleared between backward() and step().",
                "Call zero_grad() before backward(), or after step().",
            )
        else:
            cause, source = "the loss's graph is cut, and does not reach the model.", passes[-1].source
            advice = (
                "Compute the loss from the model's output as it is, with no argmax, round, detach(), numpy() or new "
                "tensor on the way. Setting requires_grad on the result only hides the cut."
                if passes[-1].starts_anew
                else "Remove the detach() or no_grad between this model's output and its loss."
            )
        yield Observation("no_gradient", said + cause, advice, source=source)

    def _built_anew(self, step: StepCall) -> Iterator[Observation]:
        if any(earlier() is step.optimizer for earlier in self._used_once) or not any(step.optimizer.state.values()):
            self._used_once = [weakref.ref(step.optimizer)]
            return
        self._used_once.append(weakref.ref(step.optimizer))
        if sum(earlier() is None for earlier in self._used_once) > _IN_A_ROW:
            message = (
                f"A new {type(step.optimizer).__name__} optimizer is built for each step, so its momentum and other "
                "state are lost every time."
            )
            yield Observation("optimizer", message, "Build the optimizer once, before the loop.", source=step.source)


# These add the decay to the gradient. Others, such as Muon and Lion, apply it beside a step of a fixed size.
_COUPLED = (optim.SGD, optim.Adam, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam)


def _decay(step: StepCall) -> Iterator[Observation]:
    """Weight decay that is stronger than the loss."""
    optimizer = step.optimizer
    for group in optimizer.param_groups:
        decay, rate = float(group.get("weight_decay") or 0), float(group.get("lr") or 0)
        weights: list[Tensor] = [
            p for p in group["params"] if p.ndim > 1 and is_plain(p) and p.grad is not None and is_plain(p.grad)
        ][:8]
        if decay < 1e-3 or not weights:
            continue
        if (
            group.get("decoupled_weight_decay")
            or "AdamW" in type(optimizer).__name__
            or not isinstance(optimizer, _COUPLED)
        ):
            ratio = decay * float(np.median([float(p.float().square().mean().sqrt()) for p in weights]))
        else:
            ratio = float(np.median([decay * float(p.norm()) / (float(p.grad.norm()) or np.inf) for p in weights]))  # type: ignore[union-attr]
        if ratio > 1 and rate > 0:
            message = (
                f"weight_decay={decay:g} pulls the weights towards zero {ratio:.2g} times as hard as the loss pulls "
                "them anywhere."
            )
            yield Observation(
                "optimizer",
                message,
                "Lower weight_decay a hundredfold.",
                evidence={"ratio": ratio},
                source=step.source,
                level="certain" if ratio > 5 and decay >= 0.05 else "suspected",
            )
