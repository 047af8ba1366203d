"""An agent in a square arena dodges bullets, after the Bullet example of Unity's ML-Agents."""

from __future__ import annotations

from typing import Any

import numpy as np

from trackdiag.training import require

require("gymnasium", "rl")
import gymnasium as gym  # noqa: E402

SEEN = 20  # the nearest bullets
MAX_STEPS = 300
AGENT_SPEED, BULLET_SPEED = 0.04, 0.05
HIT_RADIUS = 0.05
FIRE_CHANCE = 0.3
FIRE_DISTANCE, AIM_ERROR = 0.4, 0.01


class DodgeEnv(gym.Env):
    """The action is a velocity. Each step alive earns 0.1, and a hit ends the episode.

    The observation is the agent's position, and each bullet's position relative to it and heading, zero-padded.
    """

    def __init__(self) -> None:
        self.action_space = gym.spaces.Box(-1, 1, (2,))
        self.observation_space = gym.spaces.Dict(
            own=gym.spaces.Box(-1, 1, (2,)),
            entities=gym.spaces.Box(-4, 4, (SEEN, 4)),
            real=gym.spaces.MultiBinary(SEEN),
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.bullets, self.age = self.np_random.uniform(-0.5, 0.5, 2), np.zeros((0, 4)), 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.age += 1
        self.position = (self.position + AGENT_SPEED * action.clip(-1, 1)).clip(-1, 1)
        self.bullets[:, :2] += BULLET_SPEED * self.bullets[:, 2:]
        self.bullets = self.bullets[np.hypot(*self.bullets[:, :2].T) < 1.8]
        if self.np_random.random() < FIRE_CHANCE:
            angle = self.np_random.uniform(0, 2 * np.pi)
            muzzle = self.position + FIRE_DISTANCE * np.array([np.cos(angle), np.sin(angle)])
            heading = self.position + self.np_random.normal(0, AIM_ERROR, 2) - muzzle
            self.bullets = np.vstack([self.bullets, [*muzzle, *heading / np.hypot(*heading)]])
        hit = bool((np.hypot(*(self.bullets[:, :2] - self.position).T) < HIT_RADIUS).any())
        return self.observe(), 0.0 if hit else 0.1, hit, self.age >= MAX_STEPS, {}

    def observe(self) -> dict[str, np.ndarray]:
        bullets = self.bullets - [*self.position, 0, 0]
        nearest = bullets[np.argsort(np.hypot(*bullets[:, :2].T))[:SEEN]]
        entities = np.zeros((SEEN, 4), np.float32)
        entities[: len(nearest)] = nearest
        real = (np.arange(SEEN) < len(nearest)).astype(np.int8)
        return {"own": self.position.astype(np.float32), "entities": entities, "real": real}


def envs(count: int) -> gym.vector.VectorEnv:
    return gym.vector.SyncVectorEnv([DodgeEnv] * count, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


def random_survival(episodes: int = 200) -> float:
    """The mean length of an episode under uniformly random actions."""
    env, steps, generator = DodgeEnv(), 0, np.random.default_rng(0)
    for episode in range(episodes):
        env.reset(seed=episode)
        while not any(env.step(generator.uniform(-1, 1, 2))[2:4]):
            pass
        steps += env.age
    return steps / episodes
