"""`convert_norms`."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection
from typing import Literal

import torch
from torch import nn

from trackdiag.conversion import existing, kinds, layers, sequences, transformer_layers
from trackdiag.conversion.edits import Edits, all_or_nothing, joined, refusal
from trackdiag.core.notices import InputError

PLACEMENTS = ("none", "pre", "post")
_WHAT_CAN_BE_PLACED = "A norm can be placed only in torch's transformer layers, or at an activation in an nn.Sequential"


def convert_norms(
    model: nn.Module,
    *,
    kind: Literal["layer", "rms", "group", "batch"] | None = None,
    placement: Literal["none", "pre", "post"] | None = None,
    affine: bool | None = None,
    eps: float | None = None,
) -> dict[str, str]:
    """Change the norm layers of a model, in place. Call it before you make the optimizer, wrap the model or watch it.

    An argument that is None leaves that property as it is. If any part of the change is not possible, it raises an
    `InputError` that names the module, and the model stays as it was.

    Args:
        model: Any module.
        kind: The kind that every norm becomes. Its gain, bias and eps carry over where the new kind has them.
        placement: "none" removes every norm. "pre" and "post" set `norm_first` in torch's transformer layers. In a
            model without those, they put a norm before or after each hidden activation in an `nn.Sequential`.
        affine: Whether the norms have a learned gain and bias.
        eps: The number that the norms add to the variance.

    Returns:
        What was done, in words, by the name of each module that changed. It is empty if there was nothing to change.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
        >>> convert_norms(model, placement="pre")
        {'0_norm': 'LayerNorm inserted before the ReLU'}
        >>> convert_norms(model, kind="rms")
        {'0_norm': 'LayerNorm became RMSNorm, gain kept, bias dropped'}
    """
    _check(model, kind, placement, affine, eps)
    with all_or_nothing(model) as edits:
        if placement == "none":
            _remove_all(edits)
        elif (kind, affine, eps) != (None, None, None):
            kinds.swap(edits, kind, affine, eps)
        if placement in ("pre", "post"):
            _place(edits, placement, _maker(edits, kind, affine, eps))
        if edits.changes:
            transformer_layers.leave_the_fast_path(edits)
    return edits.changes


def _check(model: object, kind: object, placement: object, affine: object, eps: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert_norms takes a torch.nn.Module, not {type(model).__name__}")
    for name, value, choices in (("kind", kind, layers.KINDS), ("placement", placement, PLACEMENTS)):
        if value is not None and value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if not isinstance(affine, bool | None):
        raise InputError(f"affine must be True or False, not {affine!r}")
    if eps is not None and (isinstance(eps, bool) or not isinstance(eps, int | float) or not 0 < eps < math.inf):
        raise InputError(f"eps must be a number above 0, not {eps!r}")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule | nn.parallel.DistributedDataParallel):
            raise refusal(name, module, "convert its norms before you script or wrap it")


def _remove_all(edits: Edits) -> None:
    for name, norm in [(name, m) for name, m in edits.model.named_modules() if existing.is_a_norm(m)]:
        if not name or existing.read(norm) is None:
            raise refusal(name, norm, "it is not a plain norm inside the model, so removing it would lose what it does")
        edits.replace(norm, nn.Identity())
        edits.note(name, f"{type(norm).__name__} removed")


def _maker(edits: Edits, kind: str | None, affine: bool | None, eps: float | None) -> transformer_layers.NewNorm:
    """A new norm is like the model's first one, in whatever the caller leaves open."""
    known = (existing.read(module) for module in edits.model.modules() if existing.is_a_norm(module))
    like = next((norm for norm in known if norm is not None and norm.kind in layers.KINDS), None)
    chosen = kind or (like.kind if like else "layer")
    has_a_gain = (like is None or like.gain is not None) if affine is None else affine

    def make(name: str, layer: nn.Module, layout: layers.Layout) -> nn.Module:
        kinds.check_fit(edits.model, name, layer, chosen, layout)
        own_eps = eps or (like.eps if like else layers.DEFAULT_EPS)
        return layers.new_norm(chosen, layout, affine=has_a_gain, eps=own_eps, **edits.factory(layer)).train(
            layer.training
        )

    return make


def _place(edits: Edits, placement: str, new_norm: transformer_layers.NewNorm) -> None:
    model = edits.model
    blocks = {name: module for name, module in model.named_modules() if isinstance(module, transformer_layers.LAYERS)}
    _refuse_blocks_written_by_hand(model, blocks)
    for name, block in blocks.items():
        transformer_layers.place(edits, name, block, placement, new_norm)
    if not blocks:
        if not (sites := sequences.sites(model)):
            raise refusal("", model, f"it has no place for a norm. {_WHAT_CAN_BE_PLACED}")
        sequences.refuse_layers_called_by_hand(model)
        for site in sites:
            sequences.place(edits, site, placement, new_norm)


def _refuse_blocks_written_by_hand(model: nn.Module, blocks: Collection[str]) -> None:
    """Their forward decides where their norms apply. Around torch's layers, a lone input or final norm may stay."""
    called_by_hand = collections.defaultdict(list)
    for name, holder in model.named_modules():
        is_around_blocks = any(not name or block == name or block.startswith(f"{name}.") for block in blocks)
        if not isinstance(holder, nn.Sequential) and not is_around_blocks:
            for key, child in holder.named_children():
                if existing.is_a_norm(child):
                    called_by_hand[holder].append((joined(name, key), child))
    for holder, norms in called_by_hand.items():
        if len(norms) > 1 or not blocks:
            why = f"the code of {type(holder).__name__} decides where it applies. {_WHAT_CAN_BE_PLACED}"
            raise refusal(*norms[0], why)
