"""Stable-Baselines3's PPO, with RL Zoo's settings for Atari (on Airstriker) and for CarRacing.

python benchmarks/peers/ppo.py TASK MINUTES OUTPUT_DIRECTORY
"""

import contextlib
import sys

import gymnasium
from environment import FRAME_SIZE, BenchmarkEnv, BenchmarkTimeout, get_elapsed_minutes
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, WarpFrame
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize
from torch import nn

ENV_COUNT = 8


class EpisodicLife(gymnasium.Wrapper):
    """Reports a life loss as a termination, like the Zoo's wrapper, which works only with ALE."""

    _is_running = False

    def reset(self, **options):
        return (self._frame, {}) if self._is_running else self.env.reset(**options)

    def step(self, action):
        self._frame, reward, terminated, truncated, info = self.env.step(action)
        self._is_running = not (terminated or truncated)
        return self._frame, reward, terminated or info["life_lost"], truncated, info


def main(task, minutes, output_directory):
    def create_linear_schedule(initial_value):
        return lambda _: initial_value * max(1 - get_elapsed_minutes() / minutes, 0)

    def create_grayscale_env():
        return WarpFrame(BenchmarkEnv(task, minutes, output_directory), FRAME_SIZE, FRAME_SIZE)

    env: VecEnv
    if task == "carracing":
        env = VecNormalize(VecFrameStack(DummyVecEnv([create_grayscale_env] * ENV_COUNT), 2), norm_obs=False)
        hyperparameters = {
            "n_steps": 512,
            "batch_size": 128,
            "n_epochs": 10,
            "learning_rate": create_linear_schedule(1e-4),
            "policy_kwargs": {"ortho_init": False, "activation_fn": nn.GELU, "net_arch": {"pi": [256], "vf": [256]}},
        }
    else:
        env = VecFrameStack(DummyVecEnv([lambda: ClipRewardEnv(EpisodicLife(create_grayscale_env()))] * ENV_COUNT), 4)
        hyperparameters = {
            "n_steps": 128,
            "batch_size": 256,
            "n_epochs": 4,
            "ent_coef": 0.01,
            "learning_rate": create_linear_schedule(2.5e-4),
            "clip_range": create_linear_schedule(0.1),
        }
    with contextlib.suppress(BenchmarkTimeout):
        PPO("CnnPolicy", env, seed=0, device="cpu", **hyperparameters).learn(10**9)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), sys.argv[3])
