"""Fast seeded resets and the step rate for ale-py's environments."""

import sys
from typing import Any

import gymnasium
import numpy as np

FRAMES_PER_SECOND = 60
RATE_SAMPLE_STEPS = 32  # the frame skip may be random


class SnapshotAle:
    """An `ALEInterface` proxy that loads its ROM once and then restores a snapshot.

    ale-py reloads the ROM at each seeded reset, because ALE seeds its sticky actions only then. The proxy
    disables ALE's sticky actions and applies the same per-frame rule with a generator that it can seed.
    """

    def __init__(self, ale: Any) -> None:
        self._ale, self._snapshot = ale, None
        self._sticky_probability = ale.getFloat("repeat_action_probability")
        self._rng = np.random.default_rng(0)
        self._last_action: tuple[Any, ...] = (0,)  # NOOP

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ale, name)

    def loadROM(self, path: Any) -> None:
        self._rng = np.random.default_rng(self._ale.getInt("random_seed") % 2**32)
        if self._snapshot is None:
            self._ale.setFloat("repeat_action_probability", 0)
            self._ale.loadROM(path)
            self._snapshot = self._ale.cloneState(include_rng=True)
        self._ale.restoreState(self._snapshot)

    def reset_game(self) -> None:
        self._last_action = (0,)
        self._ale.reset_game()

    def act(self, *action: Any) -> int:
        # Until the first `loadROM`, ALE's own sticky actions are in effect.
        if self._snapshot is None or self._rng.random() >= self._sticky_probability:
            self._last_action = action
        return self._ale.act(*self._last_action)


def is_ale_env(env: gymnasium.Env) -> bool:
    return "ale_py" in sys.modules and isinstance(env.unwrapped, sys.modules["ale_py"].AtariEnv)


def enable_fast_reset(env: gymnasium.Env) -> None:
    atari_env: Any = env.unwrapped
    if not isinstance(atari_env.ale, SnapshotAle):
        atari_env.ale = SnapshotAle(atari_env.ale)


def measure_step_rate(env: gymnasium.Env, action: Any) -> float:
    """Return steps per second. Measured, because wrappers skip frames too and `render_fps` is always 30."""
    atari_env: Any = env.unwrapped
    env.reset(seed=0)
    start_frame, step_count, done = atari_env.ale.getEpisodeFrameNumber(), 0, False
    while step_count < RATE_SAMPLE_STEPS and not done:
        done = any(env.step(action)[2:4])
        step_count += 1
    return FRAMES_PER_SECOND / max(1, round((atari_env.ale.getEpisodeFrameNumber() - start_frame) / step_count))
