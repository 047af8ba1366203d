"""The CPU reducer on the numba kernel (extra `fast`): one call for many tensors, on as many threads as torch has.

The threads are plain Python ones. numba's own pool would be a second OpenMP runtime, which is not safe across a fork.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackdiag.core.notices import require, say
from trackdiag.reduce import partials, plain
from trackdiag.reduce.layout import KINDS, extent, extents, has_own_memory, in_memory_order, runs

_LEAST_FOR_A_THREAD = 1 << 21  # values; for fewer, torch's own threads are still spinning on the other cores
_STRETCHES = 6
_COMPILE = "from trackdiag.reduce import fused; fused.ready(waits=True)"
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_HALVES_AT = _HALVES.ctypes.data
_ROWS_AT_ONCE = 32

_kernel: Any = None
_compiler: subprocess.Popen[bytes] | None = None
_given_up = False
_spare_rows: list[tuple[np.ndarray, int]] = []  # zeroed, and with their addresses, which are slow to ask for


class _NotCached(Exception):
    pass


def ready(waits: bool = False) -> bool:
    """Whether the kernel can be used now. Unless it `waits`, a machine's first use compiles it elsewhere."""
    global _kernel, _compiler, _given_up
    if _kernel is not None:
        return True
    if waits:
        require("numba", "fast")
        _kernel = _load(may_compile=True)
    elif not _given_up and (_compiler is None or _compiler.poll() is not None):
        try:
            _given_up = importlib.util.find_spec("numba") is None
            _kernel = None if _given_up else _load(may_compile=False)
        except Exception as error:
            _given_up = _compiler is not None or not isinstance(error, _NotCached)
            if _given_up:
                say(f"numba could not compile or cache the fast reducer, so the plain one is used ({error!r})")
            else:
                command, quiet = [sys.executable, "-c", _COMPILE], subprocess.DEVNULL
                variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
                _compiler = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, env=variables)
    return _kernel is not None


def is_loaded() -> bool:
    return _kernel is not None


def _load(may_compile: bool) -> Any:
    from numba.core import event

    from trackdiag.reduce import fused_kernel, spectrum_kernel

    class Refuse(event.Listener):
        def on_start(self, started: Any) -> None:  # numba announces only what it did not find in its cache
            if not may_compile and started.data["dispatcher"] in (
                fused_kernel.reduce_runs,
                spectrum_kernel.tridiagonal,
            ):
                raise _NotCached

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", Refuse()):
        spectrum_kernel.tridiagonal.compile(spectrum_kernel.SIGNATURE)
        return fused_kernel.reduce_runs.compile(fused_kernel.SIGNATURE)


@functools.cache
def _helpers(_pid: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "trackdiag-reduce")


def reduce_table(table: np.ndarray, rows: np.ndarray, histograms: bool) -> None:
    """Fill a zeroed row for each (address, size, kind) of `table`, which is of int64. Both are contiguous."""
    _kernel(table.ctypes.data, len(table), 0, 0, 0, rows.ctypes.data, histograms, _HALVES_AT)


def reduce_ordinary(tensors: Sequence[Tensor], histograms: bool) -> list[list[Any]] | None:
    """As `reduce`, with far less Python. None unless all are contiguous on the CPU, and too small to share out."""
    if (table := extents(tensors)) is None or table[:, 1].sum() >= 2 * _LEAST_FOR_A_THREAD:
        return None
    reduce_table(table, rows := np.zeros((len(tensors), partials.WIDTH)), histograms)
    return [[row] for row in rows]


def reduce_one(tensor: Tensor, histograms: bool) -> list[Any] | None:
    """As `reduce`, for one tensor on the CPU. None unless it is contiguous, and too small to share out."""
    if (run := extent(tensor)) is None or run[1] >= 2 * _LEAST_FOR_A_THREAD:
        return None
    try:
        row, address = _spare_rows.pop()  # in one call, so that no two threads get the same
    except IndexError:
        rows = np.zeros((_ROWS_AT_ONCE, partials.WIDTH))
        (row, address), *spare = zip(rows, itertools.count(rows.ctypes.data, rows.strides[0]))
        _spare_rows.extend(spare)
    _kernel(0, 1, *run, address, histograms, _HALVES_AT)
    return [row]


def reduce(tensors: Sequence[Tensor], histograms: bool) -> list[list[Any]]:
    results: list[list[Any]] = [[] for _ in tensors]
    dense: list[tuple[int, Tensor]] = []
    for owner, tensor in enumerate(tensors):
        if tensor.dtype not in KINDS or not has_own_memory(tensor):
            results[owner] = plain.reduce([tensor], histograms)[0]
        elif tensor.is_contiguous() or in_memory_order(tensor).is_contiguous():
            dense.append((owner, tensor))
        else:
            for run in runs(tensor, plain.RUN):
                _reduce_dense([(owner, run.contiguous())], histograms, results)
    if dense:
        _reduce_dense(dense, histograms, results)
    return results


def _reduce_dense(tensors: list[tuple[int, Tensor]], histograms: bool, results: list[list[Any]]) -> None:
    total = sum(tensor.numel() for _, tensor in tensors)
    threads = max(1, min(torch.get_num_threads(), total // _LEAST_FOR_A_THREAD))
    # Equal stretches of all the values, so that few tensors are cut, and several for each thread, so that one which
    # shares its core with a spinning thread of torch's simply takes fewer.
    share = room = -(-total // (1 if threads == 1 else _STRETCHES * threads))
    owners, table, ends = [], [], [0]
    for owner, tensor in tensors:
        address, left, kind = tensor.data_ptr(), tensor.numel(), KINDS[tensor.dtype]
        while left:
            size = min(left, room)
            owners.append(owner)
            table.append((address, size, kind))
            address, left, room = address + size * tensor.element_size(), left - size, room - size
            if not room:
                ends.append(len(table))
                room = share
    work, rows = np.array(table, dtype=np.int64), np.zeros((len(table), partials.WIDTH))
    stretches = iter(
        [slice(start, end) for start, end in zip(ends, [*ends[1:], len(table)], strict=True) if start < end]
    )

    def take_stretches() -> None:
        for stretch in stretches:
            reduce_table(work[stretch], rows[stretch], histograms)

    waiting = [_helpers(os.getpid()).submit(take_stretches) for _ in range(threads - 1)]
    try:
        take_stretches()
    finally:  # the tensors must outlive every thread that reads them
        for helper in waiting:
            helper.result()
    for owner, row in zip(owners, rows, strict=True):
        results[owner].append(row)
