"""Inserts or moves the norm at each hidden activation of an `nn.Sequential`."""

from __future__ import annotations

import contextlib
import inspect
import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules.conv import _ConvNd

from trackdiag.conversion.edits import Edits, joined, refusal
from trackdiag.conversion.existing import is_a_norm
from trackdiag.conversion.layers import Layout
from trackdiag.conversion.transformer_layers import NewNorm
from trackdiag.measurements.nonlinearities import kind_of

_WEIGHTED = (nn.Linear, _ConvNd)
_NOT_ELEMENTWISE = (nn.MultiheadAttention, nn.GLU, nn.Softmax, nn.Softmax2d, nn.Softmin, nn.LogSoftmax)
_OFTEN_AN_OUTPUT = (nn.Sigmoid, nn.Hardsigmoid, nn.LogSigmoid, nn.Tanh, nn.Hardtanh, nn.Softplus)


@dataclass(frozen=True)
class Site:
    """A hidden activation, by the keys of the modules around it in `sequence`.

    Attributes:
        layer: The Linear or convolution that feeds it, if the sequence holds one.
        before, after: The norm that it has on each side, if any.
    """

    name: str
    sequence: nn.Sequential
    activation: str
    layer: str | None
    before: str | None
    after: str | None


def _is_an_activation(module: Any) -> bool:
    is_torchs = any(kind.__module__ == nn.ReLU.__module__ for kind in type(module).__mro__)
    return (is_torchs and not isinstance(module, _NOT_ELEMENTWISE)) or kind_of(module) is not None


def _keeps_the_channels(module: Any) -> bool:
    return isinstance(module, nn.Identity) or type(module).__module__ in (
        nn.Dropout.__module__,
        nn.MaxPool2d.__module__,
    )


def sites(model: nn.Module) -> list[Site]:
    found = []
    for name, sequence in ((name, m) for name, m in model.named_modules() if isinstance(m, nn.Sequential)):
        keys: list[Any] = [key for key, child in sequence._modules.items() if not _keeps_the_channels(child)]
        keys = [None, None, *keys, None]
        children = [sequence._modules.get(key) for key in keys]
        for i in (i for i, child in enumerate(children) if child is not None and _is_an_activation(child)):
            before, after = (
                keys[j] if (m := children[j]) is not None and is_a_norm(m) else None for j in (i - 1, i + 1)
            )
            at = i - 1 - (before is not None)
            layer = keys[at] if isinstance(children[at], _WEIGHTED) else None
            site = Site(name, sequence, keys[i], layer, before, after)
            if before or after or (layer and _is_hidden(model, children[at], children[i], children[:i], children[i:])):
                found.append(site)
    return found


def _is_hidden(model: nn.Module, layer: Any, activation: Any, earlier: list[Any], later: list[Any]) -> bool:
    """Whether another layer reads the activation. The model's output must not be normalised, nor a gate."""
    if any(isinstance(part, _WEIGHTED) for child in later if child is not None for part in child.modules()):
        return True
    weighted: list[Any] = [module for module in model.modules() if isinstance(module, _WEIGHTED)]
    following = weighted[weighted.index(layer) + 1 :]
    if not isinstance(activation, _OFTEN_AN_OUTPUT) or isinstance(activation, nn.ReLU6):
        return bool(following)
    is_like_the_others = all(type(m) is type(activation) for m in earlier if m is not None and _is_an_activation(m))
    widths = {getattr(module, "in_features", None) or getattr(module, "in_channels", None) for module in following}
    return is_like_the_others and _layout(layer).shape[0] in widths


def _layout(layer: Any) -> Layout:
    if isinstance(layer, nn.Linear):
        return Layout((layer.out_features,))
    return Layout((layer.out_channels,), True, len(layer.kernel_size))


def place(edits: Edits, site: Site, placement: str, new_norm: NewNorm) -> None:
    """Every module keeps its key, so the model's weights keep their names."""
    there, other = (site.before, site.after) if placement == "pre" else (site.after, site.before)
    side, modules = "before" if placement == "pre" else "after", site.sequence._modules
    if there:
        if other:
            edits.set(site.sequence, other, nn.Identity())
            edits.note(joined(site.name, other), f"removed, since the activation has a norm {side} it")
        return
    _refuse_if_indexed(edits.model, site)
    norm: Any
    if other:
        key, norm, done = other, modules[other], "moved"
        if len(getattr(norm, "normalized_shape", ())) > 1 and any("Pool" in type(m).__name__ for m in site.sequence):
            raise refusal(joined(site.name, key), norm, "its shape includes the positions, which pooling may change")
    else:
        layer: Any = modules[str(site.layer)]
        norm = new_norm(joined(site.name, str(site.layer)), layer, _layout(layer))
        key, done = f"{site.layer}_norm", "inserted"
    children = [(own, child) for own, child in modules.items() if own != key]
    children.insert([own for own, _ in children].index(site.activation) + (placement == "post"), (key, norm))
    edits.rearrange(site.sequence, children)
    activation = type(modules[site.activation]).__name__
    edits.note(joined(site.name, key), f"{type(norm).__name__} {done} {side} the {activation}")


def _refuse_if_indexed(model: nn.Module, site: Site) -> None:
    """Code that picks a sequence's layers by position would quietly get other layers."""
    parent, _, key = site.name.rpartition(".")
    for owner, spelt in ((model.get_submodule(parent), rf"self\.{re.escape(key)}"), (site.sequence, "self")):
        with contextlib.suppress(OSError, TypeError):  # a class that was typed at a prompt has no source
            if re.search(rf"{spelt}\s*\[|enumerate\({spelt}\b", inspect.getsource(type(owner).forward)):
                why = f"{type(owner).__name__}.forward picks its layers by position, and a norm would shift them"
                raise refusal(site.name, site.sequence, why)
