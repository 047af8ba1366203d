"""The reducer on the Triton kernel, for CUDA and ROCm: one launch for many tensors of a type, and no wait."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
    __slots__ = ("_host", "_result", "count")

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self._result = count, torch.empty(count, partials.WIDTH + 1, dtype=torch.float64, device=device)

    def result(self) -> Tensor:
        return self._result

    def rows(self, result: np.ndarray) -> np.ndarray:
        self._host = result
        return result[:, : partials.WIDTH]

    def nonfinite_sum(self) -> float:
        return sum(self._host[:, partials.WIDTH].tolist())


def nonfinite_sum(rows: Partial) -> Callable[[], float] | None:
    """If the kernel made `rows` of a lone tensor: what gives the sum of its NaN and inf values, after `to_host`."""
    first: Any = rows[0] if rows else None
    is_ours = type(first) is DeviceRow and type(first.block) is _Rows and first.block.count == len(rows)
    return first.block.nonfinite_sum if is_ours else None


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
    if (run := extent(tensor)) is None or not works(device := tensor.device, tensor.dtype, histograms):
        return None
    return _launch_alone(device, run, histograms)


def _launch(tensors: Sequence[Tensor], histograms: bool) -> list[list[Any]]:
    """The tensors are dense, and of one type and device."""
    device, width, kind = tensors[0].device, tensors[0].element_size(), KINDS[tensors[0].dtype]
    addresses, sizes = list(map(Tensor.data_ptr, tensors)), list(map(Tensor.numel, tensors))
    if len(tensors) == 1:
        return [_launch_alone(device, (addresses[0], sizes[0], kind), histograms)]
    table, ends, length = list[int](), [0], _length_for(sum(sizes))
    for address, size in zip(addresses, sizes, strict=True):
        for start in range(0, size, length):
            table += address + start * width, min(length, size - start)
        ends.append(len(table) // 2)
    places = torch.from_numpy(np.array(table, np.int64).reshape(-1, 2))
    if device.type == "cuda":  # a copy from memory that is not pinned would wait
        places = places.pin_memory().to(device, non_blocking=True)
    rows = _run(device, ends[-1], places, (0, 0, 0), kind, histograms)
    return [rows[start:end] for start, end in itertools.pairwise(ends)]


def _launch_alone(device: torch.device, run: tuple[int, int, int], histograms: bool) -> list[Any]:
    address, size, kind = run
    length = _length_for(size)
    return _run(device, -(-size // length), _no_table(device), (address, size, length), kind, histograms)


def _length_for(size: int) -> int:
    """The values for one program, in a launch for so many."""
    return RUN * -(-size // (RUN * _MOST_RUNS))


def _run(
    device: torch.device, count: int, places: Tensor, lone: tuple[int, int, int], kind: int, histograms: bool
) -> list[Any]:
    block = _Rows(count, device)
    with torch.cuda.device(device) if device.type == "cuda" else _interpreter():
        _kernel()[(count,)](places, block.result(), *lone, histograms, kind, BLOCK, **OPTIONS)
    return [DeviceRow(block, place) for place in range(count)]


@contextlib.contextmanager
def _interpreter() -> Iterator[None]:
    with _interpreting, np.errstate(all="ignore"):
        yield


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
