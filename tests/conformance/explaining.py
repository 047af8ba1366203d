"""One small model to which every measurement applies, and their values in float64, from the docs' definitions alone.

Run by torchrun from `test_explaining.py`, it trains that model under DDP and FSDP2.
"""

import contextlib
import copy
import math
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import trackdiag

STEPS, EPS, TOP_K = 3, 1e-3, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.top_k = nn.LayerNorm(9, 0.05), nn.Linear(9, 4), TOP_K
        self.experts = nn.ModuleList(nn.Linear(9, 9) for _ in range(4))

    def forward(self, x):
        h = self.norm(x)
        weights = self.gate(h).softmax(-1)
        weights = weights * (weights >= weights.topk(TOP_K).values[..., -1:])
        return x + sum(weights[..., i, None] * expert(h).tanh() for i, expert in enumerate(self.experts))


def network():
    """With 9 rows, two ranks' shards are uneven."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 9), Block(), nn.RMSNorm(9, 0.01), nn.Linear(9, 3))


def adam(model, **options):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (True, False))
    return torch.optim.Adam([{"params": matrices}, {"params": vectors, "lr": 0.03}], 0.01, eps=EPS, **options)


def batch(step):
    x = torch.randn(16, 2, 5, generator=torch.Generator().manual_seed(step))
    return x + 1, x[..., :3].argmax(-1).masked_fill(torch.arange(2) > 0, 1)


def loss_of(model, x, y):
    return functional.cross_entropy(model(x).movedim(-1, 1), y)


def train(model, folder, parts=1, scaler=None, share=slice(None), **adam_options):
    optimizer, scaler = adam(model, **adam_options), scaler or torch.amp.GradScaler("cpu", enabled=False)
    with trackdiag.watch(model, every=1, dir=folder, run=False, strict=True, measure="all", scaler=scaler, rules=False):
        for step in range(STEPS):
            optimizer.zero_grad()
            for x, y in zip(*(whole[share].chunk(parts) for whole in batch(step)), strict=True):
                scaler.scale(loss_of(model, x, y) / parts).backward()
            scaler.step(optimizer)
            scaler.update()


def _of_the_pass(model, x, y):
    seen = {}
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():

            def record(_module, args, output, name=name):
                seen[name] = args[0].detach().numpy(), output.detach().numpy()

            hooks.enter_context(module.register_forward_hook(record))
        loss_of(model, x, y).backward()
    wanted = {}
    for name, v, eps in (("1.norm", seen["1.norm"][0].var(-1), 0.05), ("2", (seen["2"][0] ** 2).mean(-1), 0.01)):
        wanted |= {f"norm_scale/{name}": np.sqrt(v + eps).mean(), f"norm_eps_share/{name}": (eps / (v + eps)).mean()}
    given, output = seen["1"]
    channels = np.sqrt((output**2).mean((0, 1)))
    wanted["branch_ratio/1"] = np.linalg.norm(output - given) / np.linalg.norm(given)
    wanted["outlier_ratio/1"] = channels.max() / np.median(channels)
    singular = np.linalg.svd(seen["3"][0].reshape(-1, 9), compute_uv=False)
    wanted["feature_rank/3"] = next(k for k in range(1, 10) if singular[:k].sum() >= 0.99 * singular.sum())
    wanted["feature_rank_limit/3"] = 9
    wanted["global/log_z"], wanted["global/logit_mean"] = (
        np.log(np.exp(seen["3"][1]).sum(-1)).mean(),
        seen["3"][1].mean(),
    )
    logits = seen["1.gate"][1].reshape(-1, 4)
    load = np.bincount(np.argsort(logits)[:, -TOP_K:].ravel(), minlength=4) / (TOP_K * len(logits))
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    wanted |= {f"expert_load/1.gate[{i}]": own for i, own in enumerate(load)}
    wanted["expert_imbalance/1.gate"] = 4 * load.max()
    wanted["router_entropy/1.gate"] = -(shares * np.log(shares)).sum(1).mean()
    return wanted


def expected():
    """By step, with the whole batch in one pass."""
    model = network().double()
    optimizer, first, by_step = adam(model), copy.deepcopy(dict(model.named_parameters())), []
    for step in range(STEPS):
        optimizer.zero_grad()
        x, y = batch(step)
        wanted, before = _of_the_pass(model, x.double(), y), copy.deepcopy(dict(model.named_parameters()))
        optimizer.step()
        with torch.no_grad():
            wanted["global/param_norm"] = math.hypot(*(w.norm() for w in before.values()))
            for number, group in enumerate(optimizer.param_groups):
                wanted[f"group_lr/{number}"] = group["lr"]
                wanted[f"group_grad_norm/{number}"] = math.hypot(*(p.grad.norm() for p in group["params"]))
            for name, after in model.named_parameters():
                w, v = before[name], optimizer.state[after]["exp_avg_sq"] / (1 - 0.999 ** (step + 1))
                wanted[f"adam_eps_share/{name}"] = (v.sqrt() < EPS).double().mean()
                wanted[f"adam_rms/{name}"] = (after.grad**2 / v.clamp(min=EPS**2)).mean().sqrt()
                if first[name].any():
                    wanted[f"drift/{name}"] = (w - first[name]).norm() / first[name].norm()
                if w.ndim > 1:
                    largest = torch.linalg.matrix_norm(w, 2)
                    wanted[f"angular_update/{name}"] = torch.acos((w * after).sum() / w.norm() / after.norm())
                    wanted[f"spectral_norm/{name}"], wanted[f"stable_rank/{name}"] = largest, (w.norm() / largest) ** 2
        by_step.append({key: float(value) for key, value in wanted.items()})
    return by_step


def noise_scale(passes):
    """At the first step, from the gradients of so many equal parts of the batch."""
    model, grads = network().double(), []
    for x, y in zip(*(whole.chunk(passes) for whole in batch(0)), strict=True):
        own = torch.autograd.grad(loss_of(model, x.double(), y), list(model.parameters()))
        grads.append(torch.cat([grad.flatten() for grad in own]))
    small, large, b = torch.stack(grads).square().sum(1).mean(), torch.stack(grads).mean(0).square().sum(), 16 / passes
    return float((small - large) / (1 / b - 1 / 16) / ((16 * large - b * small) / (16 - b)))


def assert_right(folder, withheld=()):
    reports = list(trackdiag.load(folder).reports)
    for report, wanted in zip(reports, expected(), strict=True):
        metrics = {key if key.startswith("global/") else key.partition("/")[0] for key in wanted}
        found = {k: x for k, x in report.scalars.items() if k in metrics or k.partition("/")[0] in metrics}
        wanted = {key: value for key, value in wanted.items() if key.partition("/")[0] not in withheld}
        assert found == pytest.approx(wanted, rel=2e-4, abs=1e-7)
        assert set(report.withheld) - {"global/noise_scale"} == set(withheld)
    return reports


def main():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    warnings.simplefilter("error", trackdiag.TrackdiagWarning)
    share = slice(8 * dist.get_rank(), 8 * dist.get_rank() + 8)
    train(nn.parallel.DistributedDataParallel(network()), "ddp", share=share)
    fully_shard((model := network())[1])
    train(fully_shard(model), "fsdp", parts=2, share=share)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
