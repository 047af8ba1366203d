"""Names each layer by its block and its role, so that one name means one layer in every run of a sweep."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from trackdiag.core.groups import NAMED_AS_A_NORM
from trackdiag.core.metrics import place_of
from trackdiag.core.records import Report

_IN_A_BLOCK = re.compile(r"((?:.*?\.)??)(\d+)\.(.+)", re.DOTALL)
_NORM_METRICS = ("norm_scale/", "batch_norm_gap/")

_Slot = tuple[str, int]  # a sequence, and a place among its weighted layers


class Place(NamedTuple):
    """A layer's block, such as `blocks.2`, and its role in every such block, such as `blocks.*.attn`.

    A layer that is in no block is its own block and role.
    """

    block: str
    role: str
    is_a_norm: bool


class Depth:
    """The places of the layers of several runs, each given by one of its samples.

    Adding norms to an `nn.Sequential` renumbers its layers, so those are matched by their order.
    """

    def __init__(self, samples: Sequence[Report]) -> None:
        self._runs = [_Layers(sample) for sample in samples]
        names: dict[_Slot, set[str]] = collections.defaultdict(set)
        for run in self._runs:
            for name, slot in run.slots.items():
                names[slot].add(name)
        self._renumbered = {parent for (parent, _), own in names.items() if len(own) > 1}
        self._labels = {
            (parent, rank): min(own) if len(own) == 1 else f"{parent} (layer {rank + 1})".strip()
            for (parent, rank), own in names.items()
        }
        self._renumbered |= {
            name.rpartition(".")[0]
            for name in set().union(*(run.norms for run in self._runs))
            if any(name in run.modules and name not in run.norms for run in self._runs)
        }

    def place(self, run: int, name: str) -> Place:
        """The place of a module or a parameter of the run at that index."""
        layers, tail = self._runs[run], ""
        if name in layers.parameters and "." in name:
            name, _, tail = name.rpartition(".")
        is_a_norm, label = name in layers.norms or bool(NAMED_AS_A_NORM.search(name.rpartition(".")[2])), name
        if name.rpartition(".")[0] in self._renumbered and (anchor := layers.anchor(name)) is not None:
            label = self._labels[layers.slots[anchor]]
            tail = f".{tail}" * bool(tail) if anchor == name else "'s norm" if is_a_norm else "'s activation"
        else:
            tail = f".{tail}" * bool(tail)
        if found := _IN_A_BLOCK.fullmatch(label):
            return Place(found[1] + found[2], f"{found[1]}*.{found[3]}{tail}", is_a_norm)
        is_a_block = name in layers.containers and name.rpartition(".")[2].isdecimal()
        return Place(label, re.sub(r"\d+$", "*", label) if is_a_block else label + tail, is_a_norm)


class _Layers:
    """What one sample shows of a model's structure."""

    def __init__(self, sample: Report) -> None:
        self.parameters = {name for signal in ("param", "grad", "update") for name in sample.tensors.get(signal, ())}
        weighted = {name.rpartition(".")[0] for name in self.parameters}
        self.modules = {*weighted, *sample.tensors.get("act", ())}
        names = [name.split(".") for name in self.modules]
        self.containers = {".".join(parts[:end]) for parts in names for end in range(1, len(parts))}
        self.norms = {place_of(key.partition("/")[2]) for key in sample.scalars if key.startswith(_NORM_METRICS)}
        self.norms |= _with_gains(sample)
        self._numbered: dict[str, list[int]] = collections.defaultdict(list)
        for parent, _, key in (name.rpartition(".") for name in weighted - self.norms - self.containers):
            if key.isdecimal():
                self._numbered[parent].append(int(key))
        self.slots = {
            f"{parent}.{number}".removeprefix("."): (parent, rank)
            for parent, numbers in self._numbered.items()
            for rank, number in enumerate(sorted(numbers))
        }

    def anchor(self, name: str) -> str | None:
        """For a layer of a sequence, the weighted layer that it is, or follows."""
        parent, _, key = name.rpartition(".")
        if name in self.containers or not (number := re.match(r"\d+", key)):
            return None
        before = [own for own in self._numbered.get(parent, ()) if own <= int(number[0])]
        anchor = f"{parent}.{max(before, default=0)}".removeprefix(".")
        return anchor if before and anchor in self.slots else None


def _with_gains(sample: Report) -> set[str]:
    """A record may have no norm metrics. Only a norm's weights are all near 1 at the start."""
    if (table := sample.tensors.get("param")) is None:
        return set()
    means, stds = table.by_name("mean"), table.by_name("std")
    return {name.rpartition(".")[0] for name in table.names if abs(means[name] - 1) < 0.1 and stds[name] < 0.1}
