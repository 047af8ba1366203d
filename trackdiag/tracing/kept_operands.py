"""Keeps the operands of the few operations that can make NaN, so that one on an untraced step can be explained.

Autograd has already saved those tensors. A traced pass shows the way from the loss to their nodes, and each later
pass follows it, for a few nodes at most, and holds what it finds. That computes nothing and waits for no device.
"""

from __future__ import annotations

import cmath
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trackdiag.observer import autograd, isolation, patches, torch_private
from trackdiag.tracing.gradients import Graph
from trackdiag.tracing.ops import LOSSES, RESHAPES, Loss, Op, ancestors, origin, upstream
from trackdiag.tracing.values import Value, is_freed, is_readable

MOST_BYTES, _MOST_BYTES_A_PASS = 32 << 20, 8 << 20
_PASSES, _MOST_OPS, _MOST_HOPS = 24, 16, 48
# By the kind of node: the function, and autograd's names for the tensors that it saves.
_SAVED = {
    **{kind: (kind.lower(), ("self",)) for kind in ("Log", "Log2", "Log10", "Log1P", "Logit", "Acos", "Asin", "Atanh")},
    **{kind: (kind.lower(), ("result",)) for kind in ("Sqrt", "Rsqrt", "Exp", "Reciprocal", "Softmax")},
    "Std": ("std", ("self", "result")),
    "LogSoftmax": ("log_softmax", ("result",)),
    "Pow": ("pow", ("self",)),
    "Div": ("div", ("self", "other")),
    "Mul": ("mul", ("self", "other")),
    "MseLoss": ("mse_loss", ("self", "target")),
    "SmoothL1Loss": ("smooth_l1_loss", ("self", "target")),
    "HuberLoss": ("huber_loss", ("self", "target")),
    "BinaryCrossEntropyWithLogits": ("binary_cross_entropy_with_logits", ("self", "target")),
    "NllLoss": ("nll_loss", ("total_weight",)),
    "NllLoss2D": ("nll_loss", ("total_weight",)),
    "Mean": ("mean", ("self_sym_numel",)),
    "CtcLoss": ("ctc_loss", ("result0",)),
}


@dataclass(eq=False)
class Place:
    """A node of the graph, known by the way to it from the loss.

    Attributes:
        onward: The places behind it, by the number of the edge and then by the kind of node.
        op: If its tensors are kept, its operation, with a name and a line and no values.
    """

    onward: dict[int, dict[str, Place]] = field(default_factory=dict)
    op: Op | None = None
    saved: tuple[str, ...] = ()
    power: float | None = None


class KeptOp(NamedTuple):
    place: Place
    tensors: dict[str, tuple[Tensor, int, bool]]  # each with its version, and whether it had a graph

    def read(self) -> Op | None:
        """The operation with its values, as a trace would have it. It waits for the device."""
        known = self.place.op
        is_lost = (is_freed(one) or torch_private.version(one) != version for one, version, _ in self.tensors.values())
        if known is None or any(is_lost):
            return None
        tensors = {name: tensor for name, (tensor, _, _) in self.tensors.items()}
        given, other = tensors.get("self"), tensors.get("other", tensors.get("target", self.place.power))
        result = tensors.get("result", tensors.get("result0"))
        if (count := tensors.get("total_weight", tensors.get("self_sym_numel"))) is not None:
            result = count / count
        elif given is not None and not given.numel() and known.name in LOSSES:
            result = given.mean()
        elif known.name == "div" and other is not None:
            result = torch.div(1.0 if given is None else given, other)
        elif given is not None and known.name == "pow":
            result = given ** (self.place.power or 1)
        elif given is not None and self.place.saved == ("self",):
            result = getattr(torch, known.name)(given)
        graded = {id(tensor) for tensor, _, has_graph in self.tensors.values() if has_graph}
        *args, output = (_read(one, id(one) in graded) for one in (given, other, result))
        operands, outputs = [one for one in args if isinstance(one, Value)], [output] if output else []
        return Op(known.name, operands, known.site, args=tuple(args), outputs=outputs, where=known.where)


def _read(argument: Any, has_graph: bool) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    value = Value(argument)
    value.requires_grad = has_graph
    value.read_extremes(argument)
    return value


class KeptPass(NamedTuple):
    step: int
    loss: Tensor
    ops: list[KeptOp]  # the last to run come first
    bytes: int


class KeptOperands:
    """Holds those tensors for the last few backward passes. It listens to `backward` once it knows of any.

    Args:
        step: Gives the step that is under way, or None on a thread that is not training's.
        is_sampled: Whether a step is.
        on_suspicion: Is called when the passes are worth a search, and that would need no wait.

    Attributes:
        missed: The operations whose tensors were too large, or were in a checkpoint.
    """

    def __init__(
        self,
        step: Callable[[], int | None],
        is_sampled: Callable[[int], bool],
        on_suspicion: Callable[[], None],
        guarded: Callable[..., Any],
    ) -> None:
        self.passes: deque[KeptPass] = deque()
        self.missed: dict[Place, None] = {}
        self._step, self._is_sampled, self._on_suspicion, self._guarded = step, is_sampled, on_suspicion, guarded
        self._top = Place()
        self._ops = self._hops = self._bytes = 0
        self._stop: Callable[[], None] | None = None

    def close(self) -> None:
        stop, self._stop = self._stop, lambda: None  # so that it does not begin again
        if stop is not None:
            stop()
        self.passes.clear()
        self._bytes = 0

    def follow(self, graph: Graph) -> None:
        """Learn from a traced pass where those operations are. The nearest to the loss come first."""
        ways: dict[Any, tuple[Any, int]] = {}  # by which node and edge each is first reached
        for node in graph.values:
            for index, (source, _) in enumerate(autograd.edges(node)):
                ways.setdefault(source, (node, index))
            op, (name, saved) = graph.ops.get(node), _SAVED.get(autograd.kind(node), ("", ()))
            if op is None or not name or not _is_risky(op, name):
                continue
            way, at = list[tuple[int, str]](), node
            while at is not None and len(way) <= _MOST_HOPS:
                before, index = ways.get(at, (None, 0))
                way.append((index, at.name()))
                at = before
            if (place := self._place_at(way[::-1])) is None:
                return
            if place.op is None:
                self._ops += 1
                place.op = Op(op.name if isinstance(op, Loss) else name, site=op.site, where=op.where)
                place.saved, place.power = saved, op.args[1] if name == "pow" else None
                self._stop = self._stop or patches.listen(torch.autograd, "backward", self._guarded(self._called))
            elif place.op.line != op.line:  # two losses have one form
                place.op = Op(place.op.name)

    def _place_at(self, way: list[tuple[int, str]]) -> Place | None:
        """The place at the end of a way, which is added if there is room."""
        place = self._top
        for done, (index, kind) in enumerate(way):
            if kind not in place.onward.get(index, ()):
                if self._ops >= _MOST_OPS or self._hops + len(way) - done > _MOST_HOPS:
                    return None
                self._hops += 1
                place.onward.setdefault(index, {})[kind] = Place()
            place = place.onward[index][kind]
        return place

    def _called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        """It runs at every backward pass. On the CPU, a bad loss can be noticed at once, with no wait."""
        loss = args[0] if args else kwargs.get("tensors")
        loss = loss[0] if type(loss) is tuple and len(loss) == 1 else loss  # as a function mode passes it on
        if type(loss) is not Tensor or isolation.paused() or torch_private.in_backward():
            return None
        if (step := self._step()) is None:
            return None
        with torch_private.unobserved():
            if loss.numel() != 1 or not self._keep(step, loss) or not loss.is_cpu:
                return None
            is_bad = loss.is_floating_point() and not math.isfinite(loss.item())
        if is_bad:
            self._on_suspicion()
        return (lambda _: self._on_suspicion()) if not is_bad and self._is_sampled(step) else None

    def _keep(self, step: int, loss: Tensor) -> bool:
        """Call it before `backward` frees the graph. Returns whether the loss is one of those that were traced."""
        top = loss.grad_fn
        if top is None or (first := self._top.onward.get(0, {}).get(top.name())) is None:
            return False
        waiting, ops, size = [(top, first)], [], 0
        for node, place in waiting:  # it grows on the way
            if place.op is not None:
                tensors, held = _held(node, place.saved, _MOST_BYTES_A_PASS - size)
                size += held
                ops.append(KeptOp(place, tensors)) if tensors else self.missed.setdefault(place)
            edges = autograd.edges(node) if place.onward else ()
            for index, kinds in place.onward.items():
                source = edges[index][0] if index < len(edges) else None
                if source is not None and (further := kinds.get(source.name())) is not None:
                    waiting.append((source, further))
        self.passes.append(KeptPass(step, _alone(loss), ops, size))
        self._bytes += size
        while len(self.passes) > _PASSES or self._bytes > MOST_BYTES:
            self._bytes -= self.passes.popleft().bytes
        return True

    def first_bad(self) -> KeptPass | None:
        """The first pass whose loss is NaN or inf. It waits for the device."""
        return next((one for one in self.passes if not (is_freed(one.loss) or cmath.isfinite(one.loss.item()))), None)


def _held(node: Any, names: tuple[str, ...], room: int) -> tuple[dict[str, tuple[Tensor, int, bool]], int]:
    """A node's saved tensors, and their bytes. There are none if they do not fit."""
    tensors, size = {}, 0
    for name in names:
        saved = torch_private.saved_tensor(node, name)
        if saved is None or not (is_readable(saved) or (type(saved) is Tensor and not saved.numel())):
            continue
        size += saved.nbytes
        if size > room:
            return {}, 0
        tensor = _alone(saved)
        tensors[name] = tensor, torch_private.version(tensor), saved.requires_grad
    return tensors, size


def _alone(tensor: Tensor) -> Tensor:
    """A tensor that keeps nothing else alive: no graph, no larger storage, and none of NumPy's memory."""
    storage = tensor.untyped_storage()
    held = storage.nbytes()
    return tensor.clone() if held and (held > tensor.nbytes or not storage.resizable()) else tensor.detach()


def _is_risky(op: Op, name: str) -> bool:
    """Whether the node of function `name`, which is a part of `op`, is worth keeping."""
    second = op.args[1] if len(op.args) > 1 else None
    if name in ("softmax", "log_softmax"):
        has_a_mask = any("mask" in key for key in op.inputs) if op.func else False
        ends = op.operands[0].extremes if op.name == name else None
        return (has_a_mask or (ends is not None and ends[0] == -math.inf)) and _mask_may_change(op)
    if name == "nll_loss":
        return isinstance(op, Loss) and op.reduction == "mean" and (_ignores_some(op) or _is_a_selection(op.prediction))
    if name == "mean":
        return op.call is None and not op.output.ndim and _is_a_selection(op.operands[0])
    if isinstance(op, Loss):
        return op.name == name
    if op.name != name and (op.name, name) != ("rdiv", "reciprocal"):
        return False
    if name == "mul":  # by a weight or an advantage, in the loss
        return op.call is None and any(v.is_floating and v.size > 1 and not v.requires_grad for v in op.operands)
    if name == "std" and op.call is not None and op.options.get("dim") in (-1, (-1,), [-1]):
        return False  # over a layer's features, whose number is fixed
    if name == "pow" and not (isinstance(second, int | float) and (second % 1 or second < 0)):
        return False
    argument = second if name == "div" else op.operands[0]
    return isinstance(argument, Value) and (op.call is None or name == "exp" or not _is_guarded(argument))


def _mask_may_change(softmax: Op) -> bool:
    """Inside a network, one that owes nothing to the inputs, such as a causal mask, is the same at every step."""
    if softmax.call is None:
        return True
    near = (one.producer for one in itertools.islice(upstream(softmax.operands), 4) if one.producer is not None)
    masks = [one for op in (softmax, *near) for one in op.operands if not one.requires_grad]
    return not set(softmax.call.inputs).isdisjoint(ancestors(masks))


def _is_a_selection(value: Value) -> bool:
    """Whether it was lately picked by a mask, and so may be empty."""
    near = (one.producer for one in itertools.islice(upstream([value]), 8) if one.producer is not None)
    return any(op.name in ("index", "masked_select") and op.operands[-1].dtype is torch.bool for op in near)


def _ignores_some(loss: Loss) -> bool:
    return loss.labels is not None and bool((loss.labels == loss.ignore_index).any())


def _is_guarded(argument: Value) -> bool:
    """Whether a small number was added to it, as in a norm, or it was clamped above 0, or it is the root of such."""
    guard = origin(argument, RESHAPES)
    if guard is not None and guard.name == "sqrt":
        guard = origin(guard.operands[0], RESHAPES)
    if guard is None or guard.name not in ("add", "clamp") or argument.dtype is torch.float16:
        return False
    numbers = [one for one in guard.options.values() if isinstance(one, int | float)]
    return len(guard.operands) == 1 and bool(numbers) and min(numbers) > 0
