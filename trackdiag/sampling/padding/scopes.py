"""Follows the padding masks of one forward pass from module to module.

A module works on the sequences of the mask that it is passed, or else on those of its first input, or else on those
of the module that called it. An output whose mask is not known yet is copied, and measured once it is.
Inside a module that takes a mask and was given none, nothing is followed until some module is given one.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trackdiag.observer import torch_private
from trackdiag.sampling.padding import mask_meanings, masks
from trackdiag.sampling.padding.masks import UNMARKED, Input, Inputs, Mask
from trackdiag.sampling.padding.selections import NO_PADDING, UNMATCHED, Layouts, Selection, Whole
from trackdiag.sampling.padding.sequences import Tag, Tags, claim, only_mask

_MOST_HELD_BYTES = 256 << 20
_ONE_ORDER = (  # all that is inside one of these is batch first, or none of it
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoder,
    nn.TransformerDecoderLayer,
)
Measure = Callable[[Tensor, Selection | Whole], None]


@dataclass(eq=False, slots=True)
class Scope:
    """One running call of a module."""

    padding: Padding
    tag: Tag
    input: Tag | None = None  # of its first tensor
    in_torch: bool = False  # inside one of torch's own attention or recurrent modules
    masks_known: int | None = None  # how many the pass had when the call began
    has_values: bool = False  # its first tensor holds floats, not indices
    is_a_guess: bool = False  # it has indices that a layer deep in the model made, which need not be of positions
    is_quiet: bool = False  # its sequences have no mask, and nor had any others when it began, so it tags nothing


@dataclass(eq=False, slots=True)
class PastCall:
    """What activation checkpointing's rerun of a call is recognised by, and the sequences that it worked on."""

    tag: Tag
    storage: Callable[[], Any]  # of its first tensor
    rerun: bool = False


class Padding:
    """The masks of one forward pass. Use it inside `unobserved`.

    Reading a mask waits for the device. That is done once, for all the masks that the outermost module is passed.
    """

    def __init__(self, expects_masks: bool, batch_first: bool | None) -> None:
        self._active, self._batch_first = expects_masks, batch_first
        self._tags = Tags()
        self._read: dict[Any, tuple[Mask, Tensor]] = {}  # the tensor is kept so that its address stays its own
        self._masks: dict[Mask, Layouts | None] = {}
        self.held: list[tuple[Tag, Tensor, Measure]] = []
        self._held_bytes = 0
        self._has_a_mask = False
        self.chosen: Mask | None = None  # by the user's `mask` function
        self.of_model = False  # the model itself was called
        self.failed = False  # the padding could not be found, so the pass is not reported
        self._quiet_calls: list[tuple[int, Tag]] = []  # that have yet to be put in `_past`
        self._past: dict[int, list[PastCall]] = defaultdict(list)  # by module
        self.differences: list[Tensor] = []  # whether a later mask of the same sequences differed, left on the device
        self.doubts: list[str] = []  # about what the masks mean

    def lets_pass(self, outer: Scope, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Whether a call may share the scope of its caller, so that there is no need to `enter` it."""
        if not self._active:
            return not masks.may_hold_a_mask(args, kwargs)
        return (
            outer.is_quiet
            and (outer.in_torch or not isinstance(module, _ONE_ORDER))
            and self._is_quiet(outer, module, args, kwargs)
        )

    def _is_quiet(self, outer: Scope, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """If it is, the call is noted, so that its rerun is not taken for that of a pass with padding."""
        if self._has_a_mask or self.held or not masks.marks_no_padding(module, args, kwargs):
            return False
        if not torch_private.in_backward():
            self._quiet_calls.append((id(module), outer.tag))
        return True

    def calls_of(self, module: nn.Module) -> Sequence[PastCall]:
        quiet, self._quiet_calls = self._quiet_calls, []
        for key, tag in quiet:
            self._past[key].append(PastCall(tag, lambda: None))
        return self._past.get(id(module), ())

    def enter(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        outer: Scope | None,
        chosen: Tensor | None = None,
    ) -> Scope:
        if outer is not None and not (self._active or masks.may_hold_a_mask(args, kwargs)):
            return outer
        if outer is not None and outer.tag.mask is UNMARKED and self._is_quiet(outer, module, args, kwargs):
            scope = Scope(self, outer.tag, in_torch=outer.in_torch, has_values=True, is_quiet=True)
            if not outer.in_torch and isinstance(module, _ONE_ORDER):
                scope.tag, scope.in_torch = Tag(UNMARKED, _order_of(module, outer.tag.batch_first)), True
            return scope
        inputs = masks.inputs_of(module, args, kwargs, chosen)
        first = inputs.own.data if inputs.own else inputs.arguments[0][1] if inputs.arguments else None
        sources = self._behind(first, outer)
        traced = only_mask(sources)
        is_pending = bool(sources) and all(tag.mask is None for tag in sources)
        assumed = traced or (None if is_pending or outer is None else self._inherited(outer))
        scope = Scope(self, Tag(assumed, outer.tag.batch_first if outer else self._batch_first, sources))
        scope.in_torch = outer is not None and outer.in_torch
        if not scope.in_torch and isinstance(module, _ONE_ORDER):
            scope.tag.batch_first = _order_of(module, scope.tag.batch_first)
        if inputs.own or inputs.others:
            self._take_masks(inputs, scope, traced, outer, chosen)
        scope.in_torch |= isinstance(module, _ONE_ORDER)
        scope.masks_known = len(self._masks)
        if scope.tag.mask is not None:
            scope.tag.sources = []
        if first is not None:
            own = self._tags.on(first)
            scope.input = own if own is not None and own.describes(first) else None
            scope.has_values = first.is_floating_point()
            made_inside = own is None and outer is not None and outer.has_values
            scope.is_a_guess = made_inside and not scope.has_values and scope.tag.mask is not None
        if self._active and not torch_private.in_backward():
            storage = (lambda: None) if first is None else weakref.ref(first.untyped_storage())
            self._past[id(module)].append(PastCall(scope.tag, storage))
        return scope

    def _behind(self, tensor: Tensor | None, outer: Scope | None) -> list[Tag]:
        found = self._tags.behind(tensor)
        return [outer.tag] if not found and tensor is not None and outer is not None and outer.is_quiet else found

    def _inherited(self, outer: Scope) -> Mask | None:
        """The caller's mask, unless the caller has since passed on another that would fit the same outputs."""
        mask = outer.tag.mask
        if mask is None or mask.real is None or outer.masks_known is None:
            return mask
        later = (other.real for other in list(self._masks)[outer.masks_known :] if other is not mask)
        return None if any(real is not None and real.shape == mask.real.shape for real in later) else mask

    def enter_again(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], tag: Tag) -> Scope:
        """Begin checkpointing's rerun of a call that worked on the sequences of `tag`."""
        return self.enter(module, args, kwargs, Scope(self, Tag(tag.mask or UNMARKED, tag.batch_first)))

    def _take_masks(
        self, inputs: Inputs, scope: Scope, traced: Mask | None, outer: Scope | None, chosen: Tensor | None
    ) -> None:
        self._active = True
        own, assumed = inputs.own, scope.tag.mask
        behind = {one: self._behind(one.data, outer) for one in inputs.others} | (
            {own: scope.tag.sources} if own else {}
        )
        found = {one: self._known(one, only_mask(behind[one]), scope) for one in inputs.others}
        is_a_decoder = own is not None and bool(inputs.others)
        if own is not None:
            if is_a_decoder and traced is None and assumed in found.values():
                assumed = None  # the caller's mask is the encoder's
            is_computed = own.data is not None and own.data.is_floating_point()
            trusted = own.mask is None or own.mask.ndim > 2 or is_computed
            found[own] = self._known(own, assumed if trusted else traced, scope, is_a_decoder)
        found |= self._fetch([one for one, mask in found.items() if mask is None and one.mask is not None], chosen)

        for one, mask in found.items():
            if chosen is not None and one.mask is chosen:
                self.chosen = mask
            if mask is None and outer is None and not is_a_decoder:
                continue  # the model may yet make a mask of its own
            mask = mask or UNMARKED
            self._masks.setdefault(mask, None)
            self._has_a_mask |= mask is not UNMARKED
            claim(behind[one], mask)
            if one is own:
                scope.tag.mask = mask
            if one.data is not None:
                self._tag_input(one.data, mask, scope.tag.batch_first)
        if outer is None:  # the model's other inputs, such as images, may have positions of their own
            for name, tensor in inputs.arguments:
                if self._tags.on(tensor) is None and tensor.grad_fn is None:
                    mask = scope.tag.mask if name in masks.ALIGNED and not is_a_decoder else None
                    self._tags.put(tensor, Tag(mask, scope.tag.batch_first))
        self._release()

    def _tag_input(self, data: Tensor, mask: Mask, batch_first: bool | None) -> None:
        tag = self._tags.on(data)
        if tag is None or tag.mask is not mask:
            self._tags.put(data, Tag(mask, batch_first))
        elif tag.describes(data) and tag.batch_first is None:
            tag.batch_first = batch_first

    def _known(self, one: Input, expected: Mask | None, scope: Scope, is_a_target: bool = False) -> Mask | None:
        """The mask of `one`, if that can be told without reading it. `expected` is that of its data."""
        given, chosen = one.mask, self.chosen
        if chosen is not None and not is_a_target and expected in (None, chosen) and _may_describe(given, chosen):
            return chosen
        if given is None or (given.ndim > 2 and expected is not None):
            return expected
        if (key := _identity(one)) in self._read:
            return self._read[key][0]
        if expected is None or expected.on_device is None or not _may_describe(given, expected):
            return None
        # Most often it is the same mask in another form, so reading it again is not worth a wait.
        if not scope.in_torch:
            as_passed = expected.on_device.to(given.device, non_blocking=True) ^ expected.is_flipped
            self.differences.append((one.real() != as_passed).any())
        self._read[key] = expected, given
        return expected

    def _fetch(self, unread: list[Input], chosen: Tensor | None) -> dict[Input, Mask]:
        if not unread:
            return {}
        reals = [one.real() for one in unread]
        wanted = [*reals, *map(mask_meanings.contents, unread, reals)]
        flat = torch.cat([tensor.reshape(-1).to(reals[0].device, torch.long) for tensor in wanted]).cpu()
        parts = [part.numpy() for part in flat.split([tensor.numel() for tensor in wanted])]
        for one, real, part, held in zip(unread, reals, parts, parts[len(reals) :], strict=False):
            assert one.mask is not None
            if (key := _identity(one)) not in self._read:
                mask, doubt = mask_meanings.checked(one, part.reshape(real.shape) != 0, real, held, one.mask is chosen)
                self._read[key] = mask, one.mask
                self.doubts += [doubt] if doubt else []
        return {one: self._read[_identity(one)][0] for one in unread}

    def leave(self, scope: Scope, module: nn.Module, output: Tensor, channel_dim: int) -> Tag | None:
        """Tag what `module` returned. None means that the pass has had no mask."""
        if not self._active or (scope.is_quiet and not self._has_a_mask):
            return None
        if not masks.has_dense_values(output):
            return Tag(None, None, selection=NO_PADDING if output.is_nested else UNMATCHED)
        earlier = self._tags.on(output)
        if earlier is not None and earlier.module is not None and earlier.describes(output):
            # A container has returned its child's output. A module that works in place has changed only the node.
            return self._tags.put(output, earlier)
        tag = self.described(scope, output, channel_dim, module)
        if scope.is_a_guess and output.ndim > 2 and output.shape[0] == output.shape[1] > 1:
            tag.selection = UNMATCHED  # it may be of queries by keys, as a relative position bias is
        return self._tags.put(output, tag)

    def described(self, scope: Scope, tensor: Tensor, channel_dim: int, module: nn.Module | None = None) -> Tag:
        """A tag for a tensor that has the sequences of `scope`."""
        own, shape = scope.tag, tuple(tensor.shape)
        like = scope.input if scope.input is not None and scope.input.shape == shape else None
        sources = [own] if own.mask is None else []
        return Tag(own.mask, own.batch_first, sources, shape, module=module, channel_dim=channel_dim, like=like)

    def when_known(self, tag: Tag, tensor: Tensor, measure: Measure) -> None:
        """Call `measure` with `tensor` and its real positions: now, or later with a copy."""
        if tag.selection is None and tag.mask is None and 0 < tensor.ndim <= 3 and not torch_private.in_backward():
            self._held_bytes += tensor.numel() * tensor.element_size()
            if self._held_bytes <= _MOST_HELD_BYTES:
                self.held.append((tag, tensor.detach().clone(), measure))
                return
        measure(tensor, self._selection(tag))

    def settle(self) -> None:
        """The pass is over, so measure all that still waits."""
        for tag, _, _ in self.held:
            waiting, behind = [tag], {tag}
            for step in waiting:  # it grows on the way
                waiting += {*step.sources} - behind
                behind.update(step.sources)
            only = next(iter(self._masks)) if len(self._masks) == 1 else UNMARKED
            claim([tag], only_mask(behind) or only)
        self._release()

    def _release(self) -> None:
        held, self.held = self.held, [entry for entry in self.held if entry[0].mask is None]
        self._held_bytes = sum(tensor.numel() * tensor.element_size() for _, tensor, _ in self.held)
        for tag, tensor, measure in held:
            if tag.mask is not None:
                measure(tensor, self._selection(tag))

    def _selection(self, tag: Tag) -> Selection | Whole:
        if tag.selection is None:
            tag.selection, tag.like = self._matched(tag), None
        return tag.selection

    def _matched(self, tag: Tag) -> Selection | Whole:
        mask = tag.mask
        if mask is None or mask.real is None:
            return UNMATCHED if tag.shape else NO_PADDING
        layouts = self._masks[mask] = self._masks.get(mask) or Layouts(mask)
        # A module that keeps its input's shape keeps its layout, even where the shape alone is ambiguous.
        before = tag.like.selection if tag.like is not None and tag.like.mask is mask else None
        is_square = tag.shape[-2:] == (mask.real.shape[1],) * 2
        if before is None or isinstance(tag.module, nn.Softmax) or (before is UNMATCHED and not is_square):
            before = layouts.match(tag.shape, tag.module, tag.batch_first, tag.channel_dim)
        return NO_PADDING if before is UNMATCHED and not mask.has_padding else before


def _order_of(module: nn.Module, otherwise: bool | None) -> bool | None:
    orders = (getattr(inner, "batch_first", None) for inner in module.modules())
    return next((order for order in orders if order is not None), otherwise)


def _may_describe(given: Tensor | None, mask: Mask) -> bool:
    return given is None or given.ndim > 2 or (mask.real is not None and (1, *given.shape)[-2:] == mask.real.shape)


def _identity(one: Input) -> tuple[Any, ...]:
    """The same for a detached copy, which is what checkpointing passes."""
    mask = one.mask
    assert mask is not None
    memory = mask.device, mask.data_ptr(), mask.dtype, mask.shape, mask.stride()
    return one.name.endswith("key_padding_mask"), *memory, torch_private.version(mask)
