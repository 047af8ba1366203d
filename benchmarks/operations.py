"""python -m benchmarks.operations [--device cuda]: the operations, launches and waits that a watch adds to a step.

The model has the 148 tensors of GPT-2 small, and is narrower unless it is on a GPU. On the CPU, the Triton kernel is
counted and not run, and a wait is a transfer or a read that would be one on a device.
"""

import argparse
import collections
import contextlib
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trackdiag
from benchmarks.scratch import scratch
from trackdiag.observer import torch_private
from trackdiag.reduce import fused, partials, triton_reducer

OURS = str(Path(trackdiag.__file__).parent)
NO_KERNEL = ("empty", "new_empty", "promote_types", "lift_fresh", "_local_scalar_dense", "_pin_memory", "is_pinned")


class Count(TorchDispatchMode):
    """Counts what trackdiag's own code dispatches."""

    def __init__(self):
        super().__init__()
        self.of = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(OURS):
            frame = frame.f_back
        if frame and not frame.f_code.co_filename.endswith(("patches.py", "modules.py")):  # these call yours
            self.of["operations"] += 1
            self.of["launches"] += not (function.is_view or function.__name__.startswith(NO_KERNEL))
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def counted(device):
    count, kernel, cpu = Count(), triton_reducer._kernel, torch.Tensor.cpu

    class Kernel:
        def __getitem__(self, grid):
            def launch(table, rows, start, total, *more, **options):
                count.of["launches"] += 1
                if device != "cpu":
                    return kernel()[grid](table, rows, start, total, *more, **options)
                count.of["launches"] += not total  # the copy of the table, which a GPU shows itself
                np.copyto(rows.numpy()[:, :-1], partials.constant(1.0, 1))

            return launch

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch_private, "_disable_dispatch_modes", contextlib.nullcontext))
        stack.enter_context(mock.patch.object(triton_reducer, "_kernel", Kernel))
        told = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        if device == "cpu":
            stack.enter_context(mock.patch.object(triton_reducer, "works", lambda *_: True))
            stack.enter_context(mock.patch.object(torch.Tensor, "cpu", lambda t: count.of.update(["waits"]) or cpu(t)))
        else:
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        with count:
            yield count.of
        count.of["waits"] += sum("synchroniz" in str(own.message) and own.filename.startswith(OURS) for own in told)


def gpt2(width):
    from transformers import GPT2Config, GPT2LMHeadModel

    narrow = {"n_embd": width, "vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0} if width else {}
    return GPT2LMHeadModel(GPT2Config(use_cache=False, **narrow))


def triton_on_the_host():
    """Lets the Triton path run at speed on the CPU, where the fused kernel stands in for each launch."""

    def launch(table, rows, start, total, length, histograms, kind, *_, **__):
        width = 4 if kind == partials.FLOAT32 else 2
        runs = [(start + at * width, min(length, total - at)) for at in range(0, total, length or 1)] or table.tolist()
        found = np.zeros((len(runs), partials.WIDTH))
        fused.reduce_table(np.array([(*run, kind) for run in runs]), found, histograms)
        (rows := rows.numpy())[:, :-1], rows[:, -1] = found, 0

    fused.ready(waits=True)
    os.environ["TRITON_INTERPRET"] = "1"
    kernel = collections.defaultdict(lambda: launch)
    return mock.patch.multiple(triton_reducer, _kernel=lambda: kernel, works=lambda *_: True, is_installed=lambda: True)


def of_a_step(device, reducer, micro_batches=1, **options):
    """The counts in a sample, and in the step after it."""
    model = gpt2(96 if device == "cpu" else None).to(device)
    optimizer, found = torch.optim.AdamW(model.parameters()), []
    os.environ["TRACKDIAG_REDUCER"] = reducer
    with trackdiag.watch(
        model, every=10, run=False, rules=False, dir=f"run{len(os.listdir())}", strict=True, **options
    ):
        for _ in range(11):
            tokens = torch.randint(1000, (8, 64), device=device)
            optimizer.zero_grad()
            with counted(device) as counts:
                for _ in range(micro_batches):
                    model(tokens, labels=tokens).loss.backward()
                optimizer.step()
            found.append(counts)
    return found[-2:]


def device_argument(name):
    """The CPU, or a GPU on which the Triton kernel works, since the figures would otherwise be the torch path's."""
    device = torch.device(name)
    if device.type == "cpu":
        return name
    if device.type != "cuda" or not torch.cuda.is_available():
        raise argparse.ArgumentTypeError(f"it must be cpu, or a CUDA device that this torch can use, not {name}")
    torch.cuda.set_device(device := torch.device("cuda", device.index or 0))
    if not (triton_reducer.is_installed() and triton_reducer.works(device, torch.float32, True)):
        raise argparse.ArgumentTypeError("Triton is not installed, or its kernel does not work on this device")
    print(f"on {torch.cuda.get_device_name()}")
    return name


def report(device):
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    cases = {"the defaults": {}, "4 micro-batches": {"micro_batches": 4}, "measure=False": {"measure": False}}
    print("\nadded to a sample of GPT-2's 148 tensors, and to the step after it")
    for reducer in ("batched", "triton")[: 1 + triton_reducer.is_installed()]:
        for name, options in cases.items():
            sample, other = of_a_step(device, reducer, **options)
            counts = (f"{what} {sample[what]:6,}, {other[what]}" for what in ("operations", "launches", "waits"))
            print(f"  {reducer:8} {name:16} {'   '.join(counts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=device_argument)
    with scratch():
        report(parser.parse_args().device)
