"""How many optimizer steps a call of `learn` will take."""

from __future__ import annotations

import math
from typing import Any

from stable_baselines3 import A2C, PPO
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def steps_to_come(agent: Any, total_timesteps: int) -> int:
    """Zero where they cannot be counted ahead. PPO's `target_kl` may make them fewer."""
    left = total_timesteps - agent.num_timesteps
    if isinstance(agent, A2C | PPO):
        rollout = agent.n_steps * agent.n_envs
        each = agent.n_epochs * math.ceil(rollout / agent.batch_size) if isinstance(agent, PPO) else 1
        return math.ceil(left / rollout) * each
    frequency: Any = getattr(agent, "train_freq", None)
    if isinstance(agent, OffPolicyAlgorithm) and frequency.unit.value == "step":
        rollout = frequency.frequency * agent.n_envs
        idle = max(0, agent.learning_starts - agent.num_timesteps) // rollout
        each = agent.gradient_steps if agent.gradient_steps >= 0 else rollout
        return max(0, math.ceil(left / rollout) - idle) * each
    return 0
