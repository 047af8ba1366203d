"""python -m benchmarks.checks [MODEL ...]: what the checks add to a run, and to a later step that is not sampled.

Each figure is the difference between `watch` with its defaults and with `checks=False`, which take turns.
Each of those is the fastest of several rounds, since other work on the machine can only add to it.
"""

import argparse
import contextlib
import io
import tempfile
import time

import numpy as np
import torch

import trackdiag
from benchmarks.models import MODELS

_FIRST_STEPS = 33  # these hold the first traced steps and two later ones


def first_steps(name: str, options: dict[str, bool] | None) -> float:
    """Seconds for the first steps of a run. With no options it is not watched."""
    torch.manual_seed(0)
    build, batch = MODELS[name]
    model, loss = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        began = time.perf_counter()
        if options is not None:
            stack.enter_context(trackdiag.watch(model, dir=folder, run=False, strict=True, **options))
        for _ in range(_FIRST_STEPS):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
        stack.close()
        return time.perf_counter() - began


def later_step() -> tuple[float, float]:
    """Microseconds for a step of a tiny model with no checks, and what the checks add. Two such models take turns."""
    models, x, times = [torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(2)], torch.randn(2, 4), []
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.0) for model in models]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for checks, model in zip((False, True), models, strict=True):
            stack.enter_context(trackdiag.watch(model, dir=f"{folder}/{checks}", run=False, every=10**6, checks=checks))
        for _ in range(8000):
            for model, optimizer in zip(models, optimizers, strict=True):
                began = time.perf_counter()
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
                times.append(time.perf_counter() - began)
    return _added(times, 1100)


def agents_step() -> tuple[float, float]:
    """The same for an actor and two critics of width 256, which act, make targets and train at each step, as in SAC."""

    def agent() -> torch.nn.ModuleDict:
        def network(inputs: int, outputs: int) -> torch.nn.Module:
            sizes = zip((inputs, 256, 256), (256, 256, outputs), strict=True)
            return torch.nn.Sequential(*(one for n in sizes for one in (torch.nn.Linear(*n), torch.nn.ReLU())))[:-1]

        return torch.nn.ModuleDict({"actor": network(3, 2), "first": network(4, 1), "second": network(4, 1)})

    def values(own: torch.nn.ModuleDict, states: torch.Tensor) -> torch.Tensor:
        mean, log_std = own.actor(states).chunk(2, 1)
        actions = (mean + log_std.exp() * torch.randn_like(mean)).tanh()
        both = torch.cat([states, actions], 1)
        return torch.min(own.first(both), own.second(both)) + 0.2 * (log_std + (1.001 - actions.square()).log())

    agents, times = [agent(), agent()], []
    optimizers = [[torch.optim.Adam(part.parameters(), 1e-5) for part in own.values()] for own in agents]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for checks, own in zip((False, True), agents, strict=True):
            stack.enter_context(trackdiag.watch(own, dir=f"{folder}/{checks}", run=False, every=10**6, checks=checks))
        for _ in range(600):
            for own, (of_actor, *of_critics) in zip(agents, optimizers, strict=True):
                states, seen, began = torch.randn(256, 3), torch.randn(256, 4), time.perf_counter()
                with torch.no_grad():
                    own.actor(states[:1])
                    targets = 0.9 * values(own, states)
                own.zero_grad()
                sum(torch.nn.functional.mse_loss(own[name](seen), targets) for name in ("first", "second")).backward()
                for optimizer in of_critics:
                    optimizer.step()
                (-values(own, states).mean()).backward()
                of_actor.step()
                times.append(time.perf_counter() - began)
    return _added(times, 100)


def _added(times: list[float], warm_up: int) -> tuple[float, float]:
    unchecked, checked = 1e6 * np.reshape(times, (-1, 2))[warm_up:].T
    return float(np.median(unchecked)), float(np.median(checked - unchecked))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS)[:3])
    with contextlib.redirect_stderr(io.StringIO()):
        for name in parser.parse_args().models:
            rounds = [[first_steps(name, options) for options in (None, {"checks": False}, {})] for _ in range(4)]
            plain, watched, checked = np.min(rounds[1:], axis=0)
            step, added = plain / _FIRST_STEPS, checked - watched
            print(f"{name}: the checks add {added:.2f} s, or {added / step:.1f} plain steps of {1e3 * step:.0f} ms")
        for name, (step, added) in {"A later step": later_step(), "An agent's later step": agents_step()}.items():
            print(f"{name} of {step:.0f} µs: the checks add {added:.1f} µs")


if __name__ == "__main__":
    main()
