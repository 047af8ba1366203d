"""The reducer on the Triton kernel, for CUDA and ROCm: one launch for many tensors of a type, and no wait."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.notices import warn
from trackdiag.reduce import batched, partials
from trackdiag.reduce.device_rows import DeviceRow, Partial, to_host
from trackdiag.reduce.layout import KINDS, extent, has_own_memory, in_memory_order, runs

BLOCK = 1024
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}  # so that a GPU rounds as the interpreter does
RUN = 1 << 16  # values for one program, at the least
_MOST_RUNS = 2048  # in a launch, and one for each tensor. So many fill a GPU, and each is a row to fetch and to merge
_interpreting = threading.Lock()  # Triton's interpreter keeps its state in globals


class _Rows:
    def __init__(self, result: Tensor) -> None:
        self._result = result

    def result(self) -> Tensor:
        return self._result

    def rows(self, result: np.ndarray) -> np.ndarray:
        return result[:, : partials.WIDTH]


def nonfinite_sums(rows: Partial) -> Tensor | None:
    """If the kernel made `rows` of a lone tensor: for each, the sum of its NaN and inf values. It takes no launch."""
    first: Any = rows[0] if rows else None
    if not (isinstance(first, DeviceRow) and isinstance(first.block, _Rows) and len(first.block.result()) == len(rows)):
        return None
    return first.block.result().select(1, partials.WIDTH)


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def reduce(tensors: Sequence[Tensor], histograms: bool) -> list[list[Any]]:
    results: list[list[Any]] = [[] for _ in tensors]
    dense: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
    others: dict[int, Tensor] = {}
    for owner, tensor in enumerate(tensors):
        if not (tensor.dtype in KINDS and has_own_memory(tensor) and works(tensor.device, tensor.dtype, histograms)):
            others[owner] = tensor
        elif tensor.is_contiguous() or in_memory_order(tensor).is_contiguous():
            dense[tensor.dtype][owner] = tensor
        else:
            for run in runs(tensor, batched.BATCH):
                results[owner] += _launch([run.contiguous()], histograms)[0]
    for group, reduce_group in (*((own, _launch) for own in dense.values()), (others, batched.reduce)):
        for owner, rows in zip(group, reduce_group(list(group.values()), histograms), strict=True):
            results[owner] = rows
    return results


def reduce_one(tensor: Tensor, histograms: bool) -> list[Any] | None:
    """As `reduce` for one contiguous tensor, with far less Python. None for any other."""
    if extent(tensor) is None or not works(tensor.device, tensor.dtype, histograms):
        return None
    return _launch([tensor], histograms)[0]


def _launch(tensors: Sequence[Tensor], histograms: bool) -> list[list[Any]]:
    """The tensors are dense, and of one type and device."""
    device, width = tensors[0].device, tensors[0].element_size()
    table, ends = [], [0]
    length = RUN * math.ceil(sum(map(Tensor.numel, tensors)) / (RUN * _MOST_RUNS))
    for tensor in tensors:
        address, size = tensor.data_ptr(), tensor.numel()
        table += [(address + start * width, min(length, size - start)) for start in range(0, size, length)]
        ends.append(len(table))
    if len(tensors) == 1:  # as each activation is
        places, lone = _no_table(device), (tensors[0].data_ptr(), tensors[0].numel(), length)
    else:
        places, lone = torch.from_numpy(np.array(table, np.int64)), (0, 0, 0)
        if device.type == "cuda":  # a copy from memory that is not pinned would wait
            places = places.pin_memory().to(device, non_blocking=True)
    block = _Rows(torch.empty(len(table), partials.WIDTH + 1, dtype=torch.float64, device=device))
    with torch.cuda.device(device) if device.type == "cuda" else _interpreting, np.errstate(all="ignore"):
        launch = _kernel()[(len(table),)]
        launch(places, block.result(), *lone, histograms, KINDS[tensors[0].dtype], BLOCK, **OPTIONS)
    return [[DeviceRow(block, place) for place in range(start, end)] for start, end in itertools.pairwise(ends)]


@functools.cache
def _no_table(device: torch.device) -> Tensor:
    return torch.empty(2, dtype=torch.int64, device=device)


@functools.cache
def _kernel() -> Any:
    from trackdiag.reduce.triton_kernel import reduce_runs

    return reduce_runs


_broken: set[torch.device] = set()


@functools.cache
def works(device: torch.device, dtype: torch.dtype, histograms: bool) -> bool:
    """Whether this build of the kernel agrees with the torch path on a small tensor. It waits for the device once."""
    if device in _broken:
        return False
    values = torch.linspace(-2, 5, 2 * BLOCK + 3, device="cpu", dtype=torch.float32).pow(3)
    values[:3] = torch.tensor([math.nan, -math.inf, 0.0], device="cpu")
    values = values.to(device, dtype)
    try:
        found = [*batched.reduce([values], histograms), *_launch([values], histograms)]
        found += _launch([values, torch.cat([values[:1], values])[1:]], histograms)  # with a table, and not aligned
        to_host(found)
        theirs, *ours = (partials.merge(rows) for rows in found)
        moments = [partials.MEAN, partials.STD]
        if all(
            np.allclose(own[moments], theirs[moments], rtol=1e-5) and not np.delete(own - theirs, moments).any()
            for own in ours
        ):
            return True
        why = "its results differ from those of torch's operations"
    except Exception as error:
        why = f"it could not be compiled or run ({type(error).__name__}: {str(error).strip()[-300:]})"
    _broken.add(device)
    warn(f"the Triton reducer is not used on {device}, because {why}. Samples are right, but slower")
    return False
