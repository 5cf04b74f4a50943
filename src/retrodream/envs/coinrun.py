"""Procgen's CoinRun in easy mode, through EnvPool."""

import ctypes.util
import sys
from importlib.util import find_spec

import numpy as np

from retrodream.config.schema import EnvConfig
from retrodream.envs.actions import NOOP, ActionSpace
from retrodream.envs.base import Env, EnvFamily, EnvSpec, StepResult, build_env_spec
from retrodream.utils.errors import UserError, import_extra

TRAINING_LEVEL_COUNT = 200
COMBOS = {NOOP: 4, "RIGHT+UP": 8, "LEFT+UP": 2, "RIGHT": 7, "LEFT": 1, "UP": 5, "DOWN": 3}  # UP jumps


class CoinRun(EnvFamily):
    splits = {"train": ["seen"], "test": ["unseen"]}
    defines_win = True
    baseline_buttons = "RIGHT+UP"

    def __init__(self, name: str, config: EnvConfig, stored_spec: EnvSpec | None) -> None:
        if not find_spec("envpool"):  # importing it takes half a gigabyte, which only the workers need
            import_extra("envpool", "coinrun")
        if sys.platform == "linux" and not ctypes.util.find_library("Qt5Gui"):
            raise UserError("CoinRun renders with Qt 5, which is missing. Run: sudo apt-get install libqt5gui5")
        self.name = name
        action_spaces = {"combos": ActionSpace.from_table(COMBOS, "int32")}
        self.spec = build_env_spec(config, action_spaces, action_repeat=1, max_frames=1000, frames_per_second=15)

    def create_env(self, level: str) -> Env:
        return CoinRunEnv(self.spec)


class CoinRunEnv(Env):
    def reset(self, level: str, seed: int, start: str | None = None) -> None:
        level_index = seed % TRAINING_LEVEL_COUNT if level == "seen" else TRAINING_LEVEL_COUNT + seed % 2**30
        # EnvPool accepts a level only at construction, which costs as much as a few steps.
        self._env = import_extra("envpool", "coinrun").make_gymnasium(
            "CoinrunEasy-v0", num_envs=1, num_threads=1, num_levels=1, start_level=level_index, channel_first=False
        )
        self._frames, _ = self._env.reset()

    def repeat_action(self, action: np.int32, frame_count: int) -> StepResult:
        total_reward = 0.0
        for _ in range(frame_count):
            self._frames, reward, terminated, truncated, _ = self._env.step(np.array([action]))
            total_reward += float(reward[0])
            if terminated[0] or truncated[0]:
                won = total_reward > 0
                is_terminal = won or bool(terminated[0])  # EnvPool reports Procgen's 1,000-step timeout as truncated
                return StepResult(
                    total_reward, is_terminal, not is_terminal, life_lost=is_terminal and not won, won=won
                )
        return StepResult(total_reward)

    def get_screen(self) -> np.ndarray:
        return self._frames[0]
