"""Pools a sample's tensors by block, such as `layers.29`, and by role across the blocks, such as query."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Iterator, Mapping

from trackdiag.core.records import Report

BY_BLOCK = ("block_grad_rms", "block_update_ratio", "block_act_std")
BY_ROLE = ("role_grad_rms", "role_update_ratio")
MODEL = "(model)"  # the layer of parameters that sit on the model itself
NAMED_AS_A_NORM = re.compile(r"(?i)norm|(^|\.)(ln|bn|gn)([\d_.]|$)")


def _projection(letter: str, word: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(^|\.)(w_?|to_|linear_)?({letter}|{word})(_?(proj|lin|linear|layer))?(\.|_weight$)")


# The first that matches a parameter's name inside its block gives its role.
_ROLES = {
    "norm": NAMED_AS_A_NORM,
    "query_key_value": re.compile(r"(?i)in_proj_(weight|bias)|qkv|c_attn|query_key_value"),
    "query": _projection("q", "query"),
    "key": _projection("k", "key"),
    "value": _projection("v", "value"),
    "attention_output": re.compile(
        r"(?i)att(n|ention)\w*\.(.*\.)?(\w*(proj|out)\w*|w?_?o|dense)\.|(^|\.)(w?o|o_proj)\.(?=weight|bias)"
    ),
    "mlp": re.compile(r"(?i)mlp|ffn|feed_?forward|moe|experts|DenseRelu|^(ff|linear\d|fc\d|intermediate|output)\."),
}


def role_of(name_in_block: str) -> str:
    """
    >>> [role_of(name) for name in ("self_attn.q_proj.weight", "linear1.bias", "ln_2.weight", "conv1.weight")]
    ['query', 'mlp', 'norm', 'conv1']
    """
    if re.search(r"(?i)mlp|ffn|DenseRelu|experts", name_in_block) and not NAMED_AS_A_NORM.search(name_in_block):
        return "mlp"  # whose layers may be called wo or proj too
    own = name_in_block.partition(".")[0]
    return next((role for role, pattern in _ROLES.items() if pattern.search(name_in_block)), own)


def _numbered(name: str) -> Iterator[tuple[str, str, str]]:
    """Each way to read `name` as a list, an index and a name inside that item, from the outside in."""
    parts = name.split(".")
    for i in (i for i, part in enumerate(parts[:-1]) if part.isdecimal()):
        yield ".".join(parts[:i]), ".".join(parts[: i + 1]), ".".join(parts[i + 1 :])


@functools.lru_cache(maxsize=16)
def places(parameters: tuple[str, ...]) -> dict[str, tuple[str, str | None]]:
    """Each parameter's block and role. A block is the outermost numbered module that resembles another.

    A layer that is in no block is its own block, and has no role.

    >>> places(("0.weight", "1.h.0.mlp.0.weight", "1.h.1.mlp.0.weight"))
    {'0.weight': ('0', None), '1.h.0.mlp.0.weight': ('1.h.0', 'mlp'), '1.h.1.mlp.0.weight': ('1.h.1', 'mlp')}
    """
    holders: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for name in parameters:
        for container, item, inside in _numbered(name):
            holders[container, inside].add(item)
    repeated = {inside for (_, inside), items in holders.items() if len(items) > 1 and "." in inside}
    # A list may hold just one block, as the last stage of a ResNet may.
    blocks = set().union(*(items for (_, inside), items in holders.items() if len(items) > 1 or inside in repeated))

    def place(name: str) -> tuple[str, str | None]:
        for _, item, inside in _numbered(name):
            if item in blocks:
                return item, role_of(inside) if "." in inside else None
        return name.rpartition(".")[0] or MODEL, None

    return {name: place(name) for name in parameters}


def parameters_of(report: Report) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for s in ("param", "grad", "update") for name in report.tensors.get(s, ())))


def grouped_series(report: Report) -> dict[str, float]:
    """The values of `BY_BLOCK` and `BY_ROLE`, by key. One is NaN if any of its tensors holds NaN or inf."""
    where = places(parameters_of(report))
    weights, grads, updates = (_squares(report, signal) for signal in ("param", "grad", "update"))
    values = {}
    for index, kind in enumerate(("block", "role")):
        members: dict[str, list[str]] = collections.defaultdict(list)
        for name, place in where.items():
            if (group := place[index]) is not None:
                members[group].append(name)
        for group, names in members.items():
            if count := sum(grads[name][0] for name in names if name in grads):
                total = sum(math.prod(grads[name]) for name in names if name in grads)
                values[f"{kind}_grad_rms/{group}"] = math.sqrt(total / count)
            # An update may be estimated from a part of its values, so it takes its count from the weights.
            stepped = [name for name in names if name in updates and name in weights]
            if size := sum(math.prod(weights[name]) for name in stepped):
                change = sum(weights[name][0] * updates[name][1] for name in stepped)
                values[f"{kind}_update_ratio/{group}"] = math.sqrt(change / size)
    if (outputs := report.tensors.get("act")) is not None:
        stds, bad = outputs.by_name("std"), outputs.by_name("nonfinite")
        for block in dict.fromkeys(block for block, _ in where.values() if block in stds):
            values[f"block_act_std/{block}"] = math.nan if bad[block] else stds[block]
    return values


def _squares(report: Report, signal: str) -> Mapping[str, tuple[float, float]]:
    """Each tensor's count and mean square."""
    if (table := report.tensors.get(signal)) is None:
        return {}
    columns = (table.column(statistic).tolist() for statistic in ("count", "rms", "nonfinite"))
    return {
        name: (count + bad, math.nan if bad else rms * rms)
        for name, count, rms, bad in zip(table.names, *columns, strict=True)
        if count or bad
    }
