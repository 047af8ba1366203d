"""How long a large model's first sample takes to reach a loopback stand-in for W&B, and how large its summary is.

Run it with `python -m benchmarks.first_sample`. W&B's service uploads every 15 s, or at once when a run is pre-empted,
which is how this asks for it. The last row defines "*" first, as Lightning and Hugging Face do.
"""

from __future__ import annotations

import os
import tempfile
import time

import torch
from torch import nn

import trackdiag
from tests.support.stand_in import StandIn


def first_sample(server: StandIn, folder: str, detail: str, has_a_star: bool) -> str:
    import wandb

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 30, enable_nested_tensor=False)
    optimizer = torch.optim.Adam(model.parameters())
    with wandb.init(dir=folder, settings=wandb.Settings(silent=True, console="off")) as run:
        if has_a_star:
            run.define_metric("*", step_metric="trainer/global_step")
        with trackdiag.watch(model, dir=f"{folder}/{run.id}", commit=True, rules=False, detail=detail) as monitor:
            model(torch.randn(4, 8, 16)).pow(3).mean().backward()
            start = time.perf_counter()
            optimizer.step()
            monitor.flush()
            while not server.rows(run.id):
                run.mark_preempting()
                time.sleep(0.1)
            seconds, summary = time.perf_counter() - start, len(server.summaries.get(run.id, ""))
    keys, definitions = len(server.rows(run.id)[0]), len(server.config()["_wandb"]["m"])
    return f"{keys} keys, {definitions} definitions, {seconds:.1f} s, a summary of {summary / 1e3:.0f} kB"


def main() -> None:
    server = StandIn()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(server.variables, WANDB_MODE="online", WANDB_ERROR_REPORTING="false")
        os.environ.update({f"WANDB_{kind}_DIR": folder for kind in ("DATA", "CACHE", "CONFIG")})
        for detail, has_a_star in (("auto", False), ("summary", False), ("summary", True), ("auto", True)):
            print(f"detail={detail}{' beside *' * has_a_star}: {first_sample(server, folder, detail, has_a_star)}")


if __name__ == "__main__":
    main()
