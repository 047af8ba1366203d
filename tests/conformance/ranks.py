"""Run by torchrun from `test_ranks.py`: every case in one pair of processes, since starting them is slow."""

import contextlib
import pickle
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import trackdiag
from tests.conformance import definitions, guarded, loops, oracle
from tests.conformance.models import linear
from trackdiag.reduce import OneByOne
from trackdiag.sampling import reducing
from trackdiag.sampling.distributed import pooling as ranks


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def network(depth=1):
    """With 7 rows the shards are uneven, and with 1 row rank 1's is empty."""
    blocks = [nn.Sequential(linear(7), nn.Tanh(), nn.Linear(7, 8)) for _ in range(depth)]
    return nn.Sequential(*blocks, linear(1))


def micro_batches(rank, step):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return [torch.randn(3 + rank, 8, generator=generator) for _ in range(2)]


def expected():
    """One process does both ranks' work."""

    def loop(t):
        model = t.watch(network())
        optimizer = loops.sgd(model)
        for step in range(oracle.STEPS):
            optimizer.zero_grad()
            for x in micro_batches(0, step) + micro_batches(1, step):
                with t.counted():
                    loops.loss_of(model(x)).backward()
            for parameter in model.parameters():
                parameter.grad /= 2
            t.backward_done()
            t.clipped(nn.utils.clip_grad_norm_(model.parameters(), 0.1), 0.1)
            with t.stepping():
                optimizer.step()

    return oracle.run_trial(loop, "oracle", None)


def train(kind, folder=None, depth=1, early=False, **options):
    torch.manual_seed(0)
    inner = model = network(depth)

    def watch():
        return folder and trackdiag.watch(model, every=oracle.EVERY, dir=folder, run=False, **options)

    monitor = watch() if early else None
    if kind == "fsdp":
        for block in list(model)[:-1]:
            fully_shard(block)
        fully_shard(model)
    elif kind != "by hand":
        model = DistributedDataParallel(inner, gradient_as_bucket_view=kind == "buckets", static_graph=kind == "static")
    optimizer = loops.sgd(model)
    with (monitor or watch()) or contextlib.nullcontext():
        for step in range(oracle.STEPS):
            optimizer.zero_grad(set_to_none=kind != "buckets")
            for last, x in enumerate(micro_batches(dist.get_rank(), step)):
                if kind == "fsdp":
                    model.set_requires_gradient_sync(bool(last))
                with model.no_sync() if kind in ("ddp", "buckets") and not last else contextlib.nullcontext():
                    loops.loss_of(model(x)).backward()
            if kind == "by hand":
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad.div_(2))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    return {"rng": torch.get_rng_state(), **{name: whole(p.detach()) for name, p in inner.named_parameters()}}


@contextlib.contextmanager
def broken_on_rank_one(module):
    working = module.reduce
    module.reduce = working if dist.get_rank() == 0 else None
    yield
    module.reduce = working


def collectives(folder, depth):
    with torch.profiler.profile() as profile:
        train("ddp", folder, depth)
    return sum(event.name.startswith("c10d::") for event in profile.events())


def main():
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    ranks.WAIT_FOR_UNKNOWN_RANK = 2.0
    warnings.simplefilter("ignore", trackdiag.TrackdiagWarning)
    for kind in ("ddp", "buckets", "static", "fsdp"):
        untouched = train(kind)
        results[kind] = untouched, train(kind, f"{kind}-{rank}", strict=True, saliency=True)
        results[f"{kind} early"] = untouched, train(kind, f"{kind} early-{rank}", early=True, strict=True)
    for kind in ("ddp", "fsdp"):
        train(kind, f"{kind} measured-{rank}", strict=True, measure=definitions.EveryPool())
    train("by hand", f"by hand-{rank}")
    with broken_on_rank_one(OneByOne):
        train("ddp", f"activations fail-{rank}")
    with broken_on_rank_one(reducing):
        train("fsdp", f"shards fail-{rank}")
    results["collectives"] = [collectives(f"count{depth}", depth) - collectives(None, depth) for depth in (2, 20)]
    results["guard"] = guarded.cases(rank)
    train("ddp", "alone-0" if rank == 0 else None)
    Path(f"results-{rank}").write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
