"""The events of a training loop that a trace lists: calls of networks, backward passes, steps and evaluations."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from torch import nn
from torch.optim import Optimizer

from trackdiag.observer.sources import Site
from trackdiag.tracing.loaders import Loader, Progress
from trackdiag.tracing.ops import Loss, Op, producers, upstream
from trackdiag.tracing.replay import Tape
from trackdiag.tracing.terms import Term, terms_of
from trackdiag.tracing.values import Value

T = TypeVar("T")
_MOST_LOSSES = 32


@dataclass(eq=False)
class NetworkCall:
    """One call of the model, or of one of its networks, from outside it.

    Attributes:
        module: The network.
        where: Its name in the model, or "" for the model itself.
        arguments: The tensors that it was given, by their paths among its arguments, such as (0,) or ("mask",).
        outputs: The tensors that it returned.
        training: Its `training` flag.
        grad_enabled: Whether autograd was on.
        ops: The operations that it ran.
    """

    module: nn.Module
    where: str
    site: Site
    arguments: Mapping[tuple[Any, ...], Value]
    training: bool = True
    grad_enabled: bool = True
    outputs: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    @property
    def line(self) -> str:
        return self.site.line

    @property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(self.arguments.values()))

    @property
    def input_has_graph(self) -> bool:
        """Whether another network made an input, or its gradient is wanted."""
        return any(value.requires_grad for value in self.inputs)

    @cached_property
    def batch(self) -> Value | None:
        """The first input that has more than one axis."""
        return next((value for value in self.inputs if value.ndim > 1 and value.summary is not None), None)


class WeightsSeen(NamedTuple):
    """The model just before a call of `backward`."""

    fingerprint: tuple[float, ...]
    had_gradients: bool


@dataclass(eq=False)
class Backward:
    """One call of `backward`, with the operations since the call before it.

    Attributes:
        step: The optimizer step that it belongs to.
        roots: The tensors that it was called on.
        retains_graph: Whether the graph is kept.
        before: The weights and gradients as they were.
        reaches_the_model: Whether any of the model's parameters is in its graph.
        reached: The ids of those that autograd shows there.
        starts_anew: Whether its graph begins at a tensor that is no parameter, and was only told to require a gradient.
        blind_spot: What a part of its graph was hidden by, or "".
        graph_is_alive: Tells whether anything still holds its graph.
        tape: Every operation that was recorded, whether in its graph or not, and the means to replay them.
        is_skipped: Whether `skip_bad_steps` went on to leave its step out.
    """

    step: int
    line: str
    roots: list[Value]
    retains_graph: bool
    before: WeightsSeen
    reaches_the_model: bool
    reached: frozenset[int]
    starts_anew: bool
    blind_spot: str
    graph_is_alive: Callable[[], object]
    tape: Tape
    where: str = ""
    is_skipped: bool = False

    def __post_init__(self) -> None:
        self.values = list(upstream(self.roots))
        self._ops = producers(value for value in self.values if value.requires_grad)
        self._by_name: dict[str, list[Op]] = {}
        for op in self._ops:
            self._by_name.setdefault(op.name, []).append(op)
        calls = dict.fromkeys(value.returned_by for value in self.values if value.returned_by is not None)
        self.calls: list[NetworkCall] = sorted(calls, key=lambda call: call.outputs[0].slot)
        self.losses = [op for op in self._ops if isinstance(op, Loss)][:_MOST_LOSSES]
        self.terms: list[Term] = terms_of(self.roots)
        self.loss = self.roots[0].number if len(self.roots) == 1 else None
        scaling = next((op for op in self._ops if op.scales_the_loss), None)
        self.scale = None if scaling is None else scaling.operands[-1].number  # a `GradScaler`'s
        self._results: dict[Any, Any] = {}

    def ops(self, *names: str) -> list[Op]:
        """The operations of those names, or all of them, that the gradient goes through. The last to run come first."""
        return [op for name in names for op in self._by_name.get(name, ())] if names else self._ops

    @cached_property
    def loss_ops(self) -> list[Op]:
        """The operations between the networks' outputs and the loss."""
        values = upstream(self.roots, stop=lambda value: value.returned_by)
        return producers(value for value in values if value.requires_grad and value.returned_by is None)

    @property
    def given_data(self) -> NetworkCall | None:
        """The call that is given the batch, if only one is. Any others take what it returns."""
        first = [call for call in self.calls if not call.input_has_graph]
        return first[0] if len(first) == 1 and first[0].batch is not None else None

    @property
    def only_loss(self) -> Loss | None:
        """The loss function whose mean is the whole loss, up to a factor, if there is one."""
        only = self.terms[0].value if len(self.terms) == 1 else None
        return next((loss for loss in self.losses if loss.output is only and loss.reduction == "mean"), None)

    @property
    def batch_size(self) -> int | None:
        return next((call.batch.shape[0] for call in self.calls if call.batch is not None), None)

    def once(self, query: Callable[[Backward], T]) -> T:
        """`query(self)`, remembered. A check keeps a result this way, since only the latest pass has operations."""
        if query not in self._results:
            self._results[query] = query(self)
        return self._results[query]

    def retire(self, following: Tape) -> None:
        """Free its operations. It keeps only small copies of its first batch, and of one loss's arguments."""
        batches = [call.batch for call in self.calls if call.batch is not None]  # which takes their summaries
        kept = {*batches[:1], *(value for loss in self.losses[:1] for value in loss.operands)}
        own = kept.union(*(op.operands + op.outputs for op in self.tape.ops), *(call.inputs for call in self.calls))
        for value in own.difference(*(op.operands + op.outputs for op in following.ops)):
            value.forget(keep_a_small_copy=value in kept)
        for call in self.calls:
            call.ops = []
        self.values, self._ops, self._by_name, self.loss_ops, self.tape = [], [], {}, [], Tape()


@dataclass(eq=False)
class OptimizerStep:
    """One call of any optimizer's `step`, when its update is done.

    Attributes:
        step: The watch's step that it belongs to.
        held: The ids of all its parameters.
        own: Those of the model's parameters that it holds, by name.
        passes: The traced backward passes since the model's last step, also those that did not reach the model.
        had_gradients: Whether any of `own` had a gradient other than zero.
        were_cleared: Whether they had none although the last backward left some.
        has_closure: Whether it was given a closure.
        has_state: Whether the optimizer keeps anything, such as a momentum.
        fingerprint: Of `own`, after the update.
        shares_a_backward: Whether the model was stepped before it with no backward since, traced or not.
    """

    step: int
    line: str
    reference: weakref.ref[Optimizer]
    held: frozenset[int] = field(repr=False)
    own: Mapping[str, nn.Parameter] = field(repr=False)
    passes: list[Backward] = field(repr=False)
    had_gradients: bool
    were_cleared: bool
    has_closure: bool
    has_state: bool
    fingerprint: tuple[float, ...]
    where: str = ""
    shares_a_backward: bool = False

    @property
    def optimizer(self) -> Any:
        """None once the program has dropped it."""
        return self.reference()


@dataclass(eq=False)
class Phase:
    """Calls of a network in a row that are not plain training: they have no gradient, or are in eval mode.

    An evaluation is one, and so is a rollout or a teacher's pass.

    Attributes:
        network: The module that was called, or the model around it if that is a single layer.
        training: Its `training` flag.
        grad_enabled: Whether autograd was on.
        in_training_mode: The modules that were in training mode.
        step: The optimizer steps before it.
        steps_since_last: How many of them came after the last phase of this kind.
        calls: The first call, with its operations, and the last.
        count: The number of calls.
        losses: The first calls of loss functions.
        ended_by: What followed: a call in another mode, an optimizer's step, a logged metric, or the end of the watch.
        metric: The key that was logged.
        was_stepped: Whether the optimizer whose step ended it holds some of the network's parameters.
        start: The loop's progress before its first call.
        is_whole: Whether all its calls were followed.
        loader: The one that gave all its batches, if one did.
        inputs: Those of each of its first 64 calls, as far as they fit in 32 MB.
        later_ops: The first operations on what its calls returned.
        trained_on: The fingerprints of the examples in the latest training steps, by step, if it is a validation.
    """

    network: nn.Module
    training: bool
    grad_enabled: bool
    in_training_mode: list[nn.Module]
    step: int
    steps_since_last: int
    calls: list[NetworkCall] = field(default_factory=list)
    count: int = 0
    losses: list[Loss] = field(default_factory=list)
    ended_by: Literal["call", "step", "metric", "close"] = "call"
    metric: str = ""
    was_stepped: bool = False
    start: Progress | None = None
    is_whole: bool = False
    loader: Loader | None = None
    inputs: list[list[Value]] = field(default_factory=list)
    later_ops: list[Op] = field(default_factory=list)
    trained_on: dict[int, list[int]] = field(default_factory=dict)
    _results: dict[Any, Any] = field(default_factory=dict, repr=False)

    def once(self, query: Callable[[Phase], T], key: Any = None) -> T:
        """`query(self)`, remembered under `key` or else itself. Only the latest phase has its inputs and operations."""
        if (key or query) not in self._results:
            self._results[key or query] = query(self)
        return self._results[key or query]

    def retire(self) -> None:
        self.calls = [NetworkCall(one.module, one.where, one.site, {}) for one in self.calls]
        self.losses, self.inputs, self.later_ops, self.trained_on = [], [], [], {}

    @property
    def is_validation(self) -> bool:
        """Whether it is scored, even before the first step, or is a pause in training to go through a loader."""
        return self.is_scored or self.ended_by == "metric" or (self.is_evaluation and self.loader is not None)

    @property
    def is_scored(self) -> bool:
        """Whether a metric or a loss was computed of it. A teacher's pass or a rollout comes at every step."""
        occasional = self.steps_since_last > 2 and self.ended_by != "step"
        return self.step > 0 and (self.ended_by == "metric" or (occasional and bool(self.losses)))

    @property
    def is_evaluation(self) -> bool:
        """Whether it is scored, or is a rare pause in training."""
        return self.is_scored or (self.steps_since_last > 8 and self.ended_by != "step")
