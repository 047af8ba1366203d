"""The interface that every measurement implements, built in or not."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from trackdiag.core.metrics import Metric, Pool
from trackdiag.measurements.arguments import LossCall, ModuleCall, ParameterStep, Place, Weights, WholeStep

# By metric name: a number, a tensor of one value, a short vector, or for a weighted mean (value, weight).
Values = Mapping[str, Any] | None
TotalPool = Pool | Literal["rows"]


@dataclass(frozen=True)
class Withheld:
    """A hook returns this in place of a metric's value that applies but cannot be taken.

    Example:
        >>> values = {"peak": Withheld("the output is sparse")}  # report.withheld["peak"] then gives the reason
    """

    reason: str


@dataclass(frozen=True)
class Estimated:
    """A hook returns this for a metric whose value is an estimate. Leave `value` out if `derive` computes it.

    Example:
        >>> values = {"peak": Estimated("from the first example", 3.0)}  # report.estimated["peak"] then says how
    """

    how: str
    value: Any = None


@dataclass(frozen=True)
class Sharding:
    """How a measurement's results are put together when tensor parallelism splits what it measures.

    Attributes:
        needs: What must be whole on one rank. "heads" is for a measurement of the rank's own attention heads, and not
            of the module's output, so that every rank's result counts.
        by_unit: The totals that have an element for each unit. The ranks' vectors are put side by side.
    """

    needs: Literal["examples", "values", "heads"] = "examples"
    by_unit: tuple[str, ...] = ()


class Measurement:
    """Computes numbers from a model as it trains. Subclass it, declare `metrics`, and write one or more hooks.

    The hooks run only on sampled steps, with autograd and autocast off. Each returns None, or a mapping from metric
    names to values. A value is a number, a tensor with one element, or a short vector. For a weighted mean, return
    `(value, weight)`. Leave values on their device: they cross to the host with the rest of the sample.

    A hook must not write to the tensors that it is given. If one does, or raises, trackdiag warns once, drops the
    measurement and lets training go on. Its draws from the global random generators are undone.

    Attributes:
        metrics: The `Metric` of each number that the measurement reports.
        totals: Values that hooks may return for `derive` or `combine` to use, each with how it pools. A total that is
            a matrix pools as "rows", which stacks them. Totals are not recorded.
        functions: Names in `torch.nn.functional` whose calls `on_function` is to see.
        losses: Names of loss functions in `torch.nn.functional` whose calls `on_loss` is to see.
        needs_previous: Whether `on_step` needs `param.previous`. It shares the copy that the `update` signal makes.
            With "sample" it reads `param.pair` instead, and so works for a model of any size.
        needs_grad: Whether `on_step` needs `param.grad` of every parameter, for which the gradients are copied.
        needs_every_parameter: Whether `before_step` is to see the whole model at once, whichever optimizer steps and
            whatever `include` and `exclude` say. It should then return only totals.
        needs_forward_values: Whether `on_backward` reads the call's `output`, `args` or `kwargs`. Set it to False if
            it does not: they are then neither copied nor kept until backward, and reading them raises.
        if_empty: What to tell a user who asked for this measurement when a sample holds none of its values, or "" for
            nothing. By default they are told only while it has never given a value.
        pure: Set it to True to declare that the hooks draw no random numbers and write to no tensor. trackdiag then
            neither saves the generators nor looks for writes, which can cost more than a small hook does.

    Example:
        >>> import trackdiag
        >>> class Peak(trackdiag.Measurement):
        ...     metrics = (trackdiag.Metric("peak", "The largest magnitude in a module's output.", pool="max"),)
        ...
        ...     def on_forward(self, call):
        ...         return {"peak": call.output.abs().amax()}
        >>> Peak().name
        'peak'
    """

    metrics: Sequence[Metric] = ()
    totals: Mapping[str, TotalPool] = {}
    functions: Sequence[str] = ()
    losses: Sequence[str] = ()
    needs_previous: bool | Literal["sample"] = False
    needs_grad = True
    needs_every_parameter = False
    needs_forward_values = True
    if_empty: str | None = None
    pure = False
    _sharding = Sharding()  # not public: only the built-in measurements declare another
    # These, `_applies_to`, `_is_idle` and `_finds_after` save calls of a built-in class's hooks, not of a subclass's.
    _least_dims = 0  # `before_step` and `on_step` find nothing in a parameter with fewer dimensions
    _if_in_signal: Values = None  # if given, what `before_step` returns for all trainable weights `is_in_signal`
    _after_nodes: Container[str] | None = None  # if given, `between_modules` finds nothing after other kinds of node

    @property
    def name(self) -> str:
        """This measurement's key in `report.withheld`: its class's name in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    def on_forward(self, call: ModuleCall) -> Values | Callable[[], Values]:
        """Measure a module's call. The values are kept, as `<metric>/<module>`, if the step trains on that pass.

        To decide once the whole pass is known, return a function that gives the values. It is called at the step.
        """
        return None

    def wants_gradient(self, call: ModuleCall) -> bool:
        """Whether to run `on_backward` for this call. Nothing is kept of a call that no measurement wants."""
        return True

    def on_backward(self, call: ModuleCall, grad: Tensor) -> Values:
        """Measure the loss's gradient for `call.output`, with any loss scale divided out and without padding."""
        return None

    def on_loss(self, call: LossCall) -> Values | Callable[[Tensor], Values]:
        """Measure a call of one of `losses`, for `global/` metrics. They are kept if the step trains on that loss.

        To learn which positions of an unreduced loss count, return a function of the gradient for `call.output`.
        """
        return None

    def on_gradient(self, name: str, grad: Tensor) -> Values:
        """Measure one backward pass's unscaled gradient of a parameter, before it is accumulated or averaged by DDP."""
        return None

    def before_step(self, param: Weights) -> Values | Callable[[], Values]:
        """Measure a parameter that is trainable or in an optimizer, before the step. Gives `<metric>/<parameter>`.

        To measure many parameters together, return a function that gives the values. It is called once this hook has
        seen them all, and before any of their tensors changes.
        """
        return None

    def on_step(self, param: ParameterStep) -> Values | Callable[[], Values]:
        """Measure a parameter that had a gradient, after its optimizer's step. Gives `<metric>/<parameter>`.

        It may return a function, as `before_step` may.
        """
        return None

    def between_modules(self, call: ModuleCall) -> Values:
        """Measure what functions such as `F.relu` have made of a module's output, as it enters the next layer.

        `call` is the module that returned last, with `output` and `grad_fn` replaced by those of the next layer's
        input, and with no arguments.
        """
        return None

    def on_function(self, module: nn.Module, function: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Values:
        """Measure a call of one of `functions` by `module`'s own forward. Gives `<metric>/<module>`.

        The arguments keep their padding. Add a parameter `mask=None` to get the (batch, tokens) mask of the module's
        real positions, which is None if there is no padding.
        """
        return None

    def derive(self, totals: Mapping[str, np.ndarray]) -> Values:
        """Compute metrics from one module's or parameter's `totals`, once they are pooled over the whole step.

        Use it for a number that cannot be pooled itself, such as a ratio of two sums. It runs off the training
        thread, on float64 arrays. A module that is called at several places in a forward pass has separate totals
        at each, and the results are pooled as their metrics say.
        """
        return None

    def combine(self, step: WholeStep) -> Values:
        """Compute metrics from the totals of all modules and parameters together. It runs off the training thread.

        The value of a metric that is not `global/` is a dict of values by the name that follows the key's slash.
        """
        return None

    def _applies_to(self, place: Place) -> bool:
        """False if `on_forward` and `on_backward` can find nothing there until the model's structure changes."""
        return True

    def _is_idle(self, place: Place) -> bool:
        """True if `on_forward` would now do nothing with a call there. It is asked where no other one applies."""
        return False

    def _finds_after(self, node: Any) -> bool:
        """False if `between_modules` would find nothing in the output of this autograd node."""
        return True

    def _step_ended(self) -> None:
        """Forget the passes that were seen. They may have been those of a step that was not sampled."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as values that JSON can hold. It becomes a part of the monitor's state."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue a run. `state` is empty if that run did not have this measurement."""
