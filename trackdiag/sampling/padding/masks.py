"""Finds the padding masks among a module's arguments, by the names that torch and Hugging Face give them."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trackdiag.observer import nested, torch_private
from trackdiag.observer.wrapped_modules import unwrap

# Each mask, and the arguments whose positions it describes.
_SOURCE = {
    "src_key_padding_mask": ("src",),
    "key_padding_mask": ("key",),
    "attention_mask": ("key_value_states", "input_ids", "inputs_embeds", "hidden_states"),
}
_TARGET = {"decoder_attention_mask": ("decoder_input_ids", "decoder_inputs_embeds"), "tgt_key_padding_mask": ("tgt",)}
_MEMORY = {"encoder_attention_mask": ("encoder_hidden_states",), "memory_key_padding_mask": ("memory",)}
NAMES = frozenset({*_SOURCE, *_TARGET, *_MEMORY})
ALIGNED = ("position_ids", "token_type_ids")  # further arguments with the positions of `input_ids`
_HIDDEN = -1e3  # added to a logit, this or less hides its position. -1e4 rounds up in bfloat16


@dataclass(eq=False)
class Mask:
    """The positions of one batch of sequences."""

    real: np.ndarray | None  # (examples, positions), and False for padding. None if the sequences came with no mask
    on_device: Tensor | None = None
    is_flipped: bool = False  # it was passed with the opposite meaning to its name's

    @functools.cached_property
    def has_padding(self) -> bool:
        return self.real is not None and not self.real.all()


UNMARKED = Mask(None)


@dataclass(eq=False)
class Input:
    """A batch of sequences that a module was called with. The call may have left out the data or the mask."""

    name: str  # of the mask's argument
    mask: Tensor | None
    data: Tensor | None

    def real(self) -> Tensor:
        """The mask as (examples, positions), and False for padding. It does not wait for the device."""
        assert self.mask is not None
        mask = self.mask.detach()
        mask = mask[:, 0] if mask.ndim == 4 else mask[None] if mask.ndim == 1 else mask
        if mask.ndim == 3:  # of queries by keys: a real position may attend to itself
            mask = mask[:, 0] if mask.shape[1] == 1 else mask.diagonal(mask.shape[2] - mask.shape[1], 1, 2)
        if self.name.endswith("key_padding_mask"):
            return mask > _HIDDEN if mask.is_floating_point() else mask == 0
        if not mask.is_floating_point():
            return mask != 0
        is_ones_and_zeros = (mask >= 0).all() & (mask > 0).any()  # or else it is added to the logits
        return torch.where(is_ones_and_zeros, mask != 0, mask > _HIDDEN)


@dataclass(eq=False)
class Inputs:
    """All the sequences of one call."""

    own: Input | None  # the one whose positions the module's output has
    others: list[Input]
    arguments: list[tuple[Any, Tensor]]  # every tensor, with its name


def has_dense_values(tensor: Tensor) -> bool:
    """Whether it has a shape, strides and values of its own."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_meta or torch_private.is_transformed(tensor))


@functools.lru_cache(4096)
def _parameters(kind: type) -> tuple[tuple[str, ...], frozenset[str]]:
    """The names that `forward` takes by position, and all of them."""
    forward = inspect.getattr_static(kind, "forward")
    found = list(inspect.signature(forward).parameters.values())[1:] if inspect.isfunction(forward) else []
    return tuple(p.name for p in found if p.kind <= p.POSITIONAL_OR_KEYWORD), frozenset(p.name for p in found)


def takes_a_mask(kind: type) -> bool:
    return not NAMES.isdisjoint(_parameters(kind)[1])


def may_hold_a_mask(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if not kwargs and nested.PLAIN.issuperset(map(type, args)):
        return False
    return not NAMES.isdisjoint(kwargs) or any(isinstance(value, Mapping) for value in (*args, *kwargs.values()))


def marks_no_padding(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is plain that no argument marks padding.

    A mask of queries by keys is taken to have been made from those that came before it, as in `Padding`.
    """
    kind: type = type(module)
    if len(args) > len(positional := _parameters(kind)[0]):  # a wrapper passes them on, under names not known here
        return False
    if len(args) == 1 and not kwargs and type(args[0]) is Tensor and positional[0] not in NAMES:  # as most are
        return True
    for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
        if type(value) not in nested.PLAIN:
            is_plain = type(value) is tuple and nested.PLAIN.issuperset(map(type, value))
            if not is_plain and next(nested.tensors(value), None) is not None:
                return False
        elif name in NAMES and type(value) is Tensor and value.ndim <= 2:
            return False
    return True


def inputs_of(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], chosen: Tensor | None) -> Inputs:
    """`chosen` is what the user's `mask` function returned, which takes the place of the call's own mask."""
    kind: type = type(unwrap(module))
    positional, declared = _parameters(kind)
    named = {positional[i] if i < len(positional) else i: value for i, value in enumerate(args)} | dict(kwargs)
    groups: dict[nested.Path, dict[Any, Tensor]] = defaultdict(dict, {(): {}})  # the arguments, and each dict in them
    for path, tensor in nested.tensors(named):
        if has_dense_values(tensor):
            groups[path[:-1]][path[-1]] = tensor
    arguments = [item for group in groups.values() for item in group.items() if item[0] not in NAMES]
    if chosen is not None:
        groups = {path: {k: t for k, t in group.items() if k not in _SOURCE} for path, group in groups.items()}
        groups[()]["attention_mask"] = chosen
    elif NAMES.isdisjoint(declared) and all(map(NAMES.isdisjoint, groups.values())):
        return Inputs(None, [], arguments)

    sources, targets, memories = [], [], []
    for path, group in groups.items():
        expected = {*group, *(() if path else declared)}
        name = next((n for n in _SOURCE if n in group), None) or next((n for n in _SOURCE if n in expected), None)
        if name is not None:
            sources.append(_source(name, group))
        targets += [_input(n, data, group) for n, data in _TARGET.items() if not expected.isdisjoint((n, *data))]
        memories += [_input(n, data, group) for n, data in _MEMORY.items() if not group.keys().isdisjoint(data)]
    sources = [source for source in sources if source.mask is not None] or sources
    top = groups[()]
    queries = top.get("hidden_states") if "key_value_states" in top else top.get("query") if "key" in top else None
    if queries is not None and sources and queries is not sources[0].data:  # cross-attention's mask is of the keys
        targets = [Input("", None, queries)]
    own = targets or sources
    if len(own) != 1:
        return Inputs(None, [*sources, *targets, *memories], arguments)
    return Inputs(own[0], [one for one in (*sources, *memories) if one is not own[0]], arguments)


def _input(name: str, data: Sequence[str], group: Mapping[Any, Tensor]) -> Input:
    mask = group.get(name)
    usable = mask is not None and 1 <= mask.ndim <= 4 and mask.numel() > 0
    return Input(name, mask if usable else None, next((group[key] for key in data if key in group), None))


def _source(name: str, group: Mapping[Any, Tensor]) -> Input:
    found = _input(name, _SOURCE[name], group)
    mask = found.mask if found.mask is not None and found.mask.ndim == 2 else None

    def fits(data: Tensor) -> bool:
        return mask is None or sorted(data.shape[:2]) == sorted(mask.shape)

    rest = [tensor for key, tensor in group.items() if key not in NAMES]
    if found.data is None:
        found.data = next(filter(fits, rest), None)
    if mask is not None and name == "attention_mask" and len(mask) == mask.shape[1] and rest:
        is_causal = not any(map(fits, rest)) and any(len(mask) in tensor.shape[:2] for tensor in rest)
        found.mask = None if is_causal else mask  # (queries, keys) says nothing of padding
    return found
