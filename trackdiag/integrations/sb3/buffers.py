"""Reads a bounded batch of an agent's recent experience.

The buffers' own `sample` and `get` are not used: they draw from numpy's global generator, and may write to the buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

BATCH = 256
LARGE_OBSERVATION, BATCH_IF_LARGE = 4096, 32  # an observation of more numbers is an image, whose passes cost far more
RECENT = 10_000  # transitions. The last 256 alone would often be one stretch of one episode


def recent_observations(agent: Any) -> PyTorchObs:
    """Observations as the policy gets them in training, from the latest rollout or from the replay buffer."""
    if not isinstance(agent, OnPolicyAlgorithm):
        return recent_transitions(agent)[0]
    buffer = agent.rollout_buffer
    rows = _chosen(buffer.size() * buffer.n_envs, agent.observation_space)
    # The first update merges the axes of time and environment. VecNormalize has already acted on what is stored.
    read = _each(buffer.observations, lambda stored: (stored if buffer.generator_ready else _merged(stored))[rows])
    return obs_as_tensor(read, agent.device)


def recent_transitions(agent: Any) -> tuple[PyTorchObs, Tensor]:
    """Observations from the replay buffer as the policy gets them in training, and the actions taken in them."""
    buffer = agent.replay_buffer
    # With `optimize_memory_usage`, the oldest slot holds the newest next observation beside an unrelated action.
    slots = buffer.size() - (buffer.full and buffer.optimize_memory_usage)
    ages, envs = np.divmod(_chosen(min(slots * buffer.n_envs, RECENT), agent.observation_space), buffer.n_envs)
    index = (buffer.pos - 1 - ages) % buffer.buffer_size, envs
    read = _each(buffer.observations, lambda stored: stored[index])
    if (normalizer := agent.get_vec_normalize_env()) is not None:  # a replay buffer holds the raw observations
        read = normalizer.normalize_obs(read)
    return obs_as_tensor(read, agent.device), torch.as_tensor(buffer.actions[index], device=agent.device)


def _chosen(available: int, space: spaces.Space[Any]) -> np.ndarray:
    """Random positions, since a regular stride could meet only one environment, or one phase of the episodes."""
    most = BATCH_IF_LARGE if spaces.flatdim(space) > LARGE_OBSERVATION else BATCH
    return np.random.default_rng(0).choice(available, min(available, most), replace=False)


def _each(observations: Any, read: Callable[[np.ndarray], np.ndarray]) -> Any:
    if isinstance(observations, dict):
        return {key: read(part) for key, part in observations.items()}
    return read(observations)


def _merged(stored: np.ndarray) -> np.ndarray:
    return stored.reshape(-1, *stored.shape[2:])
