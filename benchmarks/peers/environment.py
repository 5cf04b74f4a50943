"""A retrodream task as a Gymnasium environment, so that a peer has the same actions, protocol and step cost."""

import functools
import json
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil

from retrodream import envs
from retrodream.config.schema import EnvConfig

FRAME_SIZE = 64


def get_elapsed_minutes():
    return (time.time() - psutil.Process().create_time()) / 60


class BenchmarkTimeout(BaseException):
    """Not an `Exception`, which a peer may treat as a crashed environment and restart."""


@functools.cache
def get_env_family(task):
    return envs.create_env_family(task, EnvConfig())


class BenchmarkEnv(gymnasium.Env):
    """Logs episodes to episodes.jsonl in `output_directory`, and raises `BenchmarkTimeout` after `minutes`."""

    total_step_count = 0  # of all instances

    def __init__(self, task, minutes, output_directory):
        env_family = get_env_family(task)
        self._minutes, self._log_path = minutes, Path(output_directory, "episodes.jsonl")
        self._level, self._env_spec = env_family.list_levels()[0], env_family.spec
        self._env = env_family.create_env(self._level)
        self.action_space = gymnasium.spaces.Discrete(self._env_spec.actions.size)
        self.observation_space = gymnasium.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
        self._log_path.parent.mkdir(parents=True, exist_ok=True)
        self._log_path.write_text("")

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._env.reset(self._level, int(self.np_random.integers(2**31)))
        self._score, self._step_count = 0.0, 0
        return self._env.get_observation(FRAME_SIZE), {}

    def step(self, action):
        if (minutes := get_elapsed_minutes()) > self._minutes:
            raise BenchmarkTimeout
        actions = self._env_spec.actions
        result = self._env.step(actions.to_env_action(np.eye(actions.size)[action]))
        self._score += result.reward
        self._step_count += 1
        BenchmarkEnv.total_step_count += 1
        done = result.done or self._step_count == self._env_spec.max_steps
        if done:
            with self._log_path.open("a") as file:
                print(json.dumps({"minutes": minutes, "steps": self.total_step_count, "score": self._score}), file=file)
        observation, truncated = self._env.get_observation(FRAME_SIZE), done and not result.terminated
        return observation, result.reward, result.terminated, truncated, {"life_lost": result.life_lost}
