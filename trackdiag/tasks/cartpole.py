"""CartPole's environments and a small policy."""

from __future__ import annotations

from typing import Any

from torch import nn

from trackdiag.training import require


def envs(count: int) -> Any:
    gym = require("gymnasium", "rl")
    return gym.make_vec("CartPole-v1", count, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})


def policy(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))
