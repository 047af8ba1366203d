"""What is kept of each module call and each forward pass, until it is known whether the step trains on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trackdiag.measurements.arguments import ModuleCall
from trackdiag.measurements.catalog import ChosenMeasurement
from trackdiag.measurements.values import Result
from trackdiag.reduce import Partial
from trackdiag.sampling.hooks.origins import CallSums, Total
from trackdiag.sampling.hooks.reading import ReductionCache
from trackdiag.sampling.layers import Site
from trackdiag.sampling.padding.scopes import Measure, Padding
from trackdiag.sampling.padding.selections import NO_PADDING, UNMATCHED, Selection, Whole
from trackdiag.sampling.padding.sequences import Tag
from trackdiag.sampling.sample import Split

_MOST_CALLS = 200_000  # bounds memory when submodules are called for ever and no backward comes


@dataclass(eq=False, slots=True)
class MeasuredGradient:
    """The statistics of a call's output gradient, and what the measurements made of it."""

    number: int  # of the backward pass
    partial: Partial
    results: Sequence[Result] = ()


class Call:
    """One call of one module. Most fields keep the class's default, and so cost a call nothing."""

    results: tuple[Result, ...] = ()
    for_backward: ModuleCall | None = None  # what `on_backward` will be given
    waiting: Sequence[ChosenMeasurement] = ()  # the measurements that want it
    producer: str | None = None  # the module whose output was its first input
    sharers: tuple[Call, ...] = ()  # later calls that returned the same tensor, and share the hook on it
    made_nonfinite: int = 0
    sums: CallSums | None = None  # on a device, where that is not known yet
    padding: Padding | None = None
    tag: Tag | None = None  # of its output
    selection: Selection | Whole = UNMATCHED
    may_hold_padding: bool = False
    split: Split | None = None  # under tensor parallelism, of its output and then of that one's gradient
    gradient_split: Split | None = None
    channel_dim: int = -1  # with which those were read
    unreadable: frozenset[str] = frozenset()  # the signals of which no rank holds usable values
    gradient: MeasuredGradient | None = None
    unsummed: tuple[tuple[int, Tensor], ...] = ()  # by backward pass, gradients that another's may yet be added to
    passes: tuple[int, ...] = ()  # by number: a reference would make a cycle that holds tensors

    def __init__(self, site: Site, module: nn.Module) -> None:
        self.site, self.name, self.module = site, site.name, module
        self.output: Partial = []  # calls that returned the same tensor may share it

    def when_known(self, tag: Tag | None, tensor: Tensor, measure: Measure) -> None:
        """Call `measure` with `tensor` and its real positions, once the mask of `tag` is known."""
        if self.padding is None or tag is None:
            measure(tensor, UNMATCHED if tensor.ndim else NO_PADDING)
        else:
            self.padding.when_known(tag, tensor, measure)


@dataclass(eq=False)
class Forward:
    """The calls of one forward pass on one thread, in the order in which they returned."""

    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=_MOST_CALLS))
    whole: bool = False  # the model itself was called, which marks where the pass began and ended
    reached: bool = False  # by a backward, after which later calls belong to another pass
    ran: dict[int, nn.Module] = field(default_factory=dict)  # every module that returned, measured or not
    bad_input: bool = False
    meshes: dict[int, Any] = field(default_factory=dict)  # of the DTensors that its modules have returned
    padding: Padding | None = None
    channel_dim: int = -1  # an activation function has the layout of the layer before it
    reductions: ReductionCache = field(default_factory=ReductionCache)
    inputs: list[list[Total]] = field(default_factory=list)  # on a device: of its first call, and then of the model
    hooks: Callable[[], Any] = lambda: None  # a weak reference to its `GradientHooks`, which hold it
    last_hooked: tuple[object, int, Call] | None = None  # the latest output to get a hook: its node, place and call
    last_call: Call | None = None  # of the module that returned last; None if `include` or `exclude` left that out
    in_functions: dict[str, list[Result]] = field(default_factory=dict)  # by the module, which has yet to return
