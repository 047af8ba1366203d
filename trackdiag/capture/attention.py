"""The largest attention logit and the attention entropy, recomputed beside the real call, which stays as it is.

Forcing `need_weights` would change the output, and a TorchFunctionMode would turn off the fused kernels.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_LOGITS = 1 << 24  # computed at once
_listeners: list[Callable[[nn.Module, Callable[[], dict[str, Tensor]]], None]] = []
_original = functional.scaled_dot_product_attention


def listen(listener: Callable[[nn.Module, Callable[[], dict[str, Tensor]]], None]) -> Callable[[], None]:
    """Have `listener(module, measure)` called at each `F.scaled_dot_product_attention`. Returns what undoes that."""
    global _original
    if functional.scaled_dot_product_attention is not _observed:
        _original, functional.scaled_dot_product_attention = functional.scaled_dot_product_attention, _observed
    _listeners.append(listener)

    def stop() -> None:
        _listeners.remove(listener)
        if not _listeners and functional.scaled_dot_product_attention is _observed:
            functional.scaled_dot_product_attention = _original

    return stop


def _observed(*args: Any, **kwargs: Any) -> Tensor:
    output = _original(*args, **kwargs)
    if not torch.compiler.is_compiling():
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not isinstance(frame.f_locals.get("self"), nn.Module):
            frame = frame.f_back
        for listener in _listeners if frame is not None else ():
            listener(frame.f_locals["self"], lambda: of_logits(*args, **kwargs))  # type: ignore[union-attr]
    return output


def of_logits(
    query: Tensor,
    key: Tensor,
    value: Any = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> dict[str, Tensor]:
    """Takes the arguments of `scaled_dot_product_attention`. Masked logits do not count."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    key = key.float().transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    queries, keys = query.shape[-2], key.shape[-1]
    largest, entropies = [], []
    rows = max(1, _MOST_LOGITS // (math.prod(query.shape[:-2]) * keys))
    for start in range(0, queries, rows):
        logits = query[..., start : start + rows, :].float() @ key
        bias = torch.zeros_like(logits)
        if is_causal:
            bias += torch.full(logits.shape[-2:], -math.inf, device=logits.device).triu(start + 1)
        if attn_mask is not None:
            mask = attn_mask.expand(*attn_mask.shape[:-2], queries, keys)[..., start : start + rows, :]
            bias += torch.where(mask, 0, -math.inf) if mask.dtype is torch.bool else mask
        largest.append(logits.abs().masked_fill(bias <= -1e4, 0).max())
        entropies.append(torch.special.entr((logits + bias).softmax(-1)).sum(-1).flatten())
    return {"attention_logit": torch.stack(largest).max(), "attention_entropy": torch.cat(entropies).nanmean()}


def of_multihead(module: nn.MultiheadAttention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """From its weights, since with `need_weights=True` it never calls `scaled_dot_product_attention`."""
    given = inspect.signature(nn.MultiheadAttention.forward).bind(module, *args, **kwargs).arguments
    packed, heads = module.in_proj_weight is not None, module.num_heads
    weights = module.in_proj_weight.chunk(3) if packed else (module.q_proj_weight, module.k_proj_weight)
    biases = (None, None) if module.in_proj_bias is None else module.in_proj_bias.float().chunk(3)

    def projected(x: Tensor, which: int) -> Tensor:
        x = x[None] if x.ndim == 2 else x if module.batch_first else x.transpose(0, 1)
        return (
            functional.linear(x.float(), weights[which].float(), biases[which])
            .unflatten(-1, (heads, -1))
            .transpose(1, 2)
        )

    def additive(mask: Tensor) -> Tensor:
        return torch.where(mask, -math.inf, 0) if mask.dtype is torch.bool else mask

    query, key = projected(given["query"], 0), projected(given["key"], 1)
    bias = query.new_zeros(1, 1, 1, key.shape[2])
    if (padding := given.get("key_padding_mask")) is not None:
        bias = bias + additive(padding).view(len(query), 1, 1, -1)
    if (mask := given.get("attn_mask")) is not None:
        bias = bias + (additive(mask) if mask.ndim == 2 else additive(mask).unflatten(0, (-1, heads)))
    return of_logits(query, key, attn_mask=bias)
