"""The state of `retrodream play`, independent of the window: who acts, in which environment, and what is recorded."""

import itertools
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from retrodream.envs.base import EnvFamily

if TYPE_CHECKING:
    from retrodream.models.interactive_rollout import InteractiveRollout

TEMPERATURE_RANGE = (0.05, 3.0)


class PlaySession:
    def __init__(
        self, env_family: EnvFamily, level: str, rollout: "InteractiveRollout | None", recording_directory: Path | None
    ) -> None:
        self.env_family, self.level, self.rollout = env_family, level, rollout
        self.env, self._recording_directory = env_family.create_env(level), recording_directory
        self.is_agent_acting = self.is_imagining = False
        self.recorded_paths: list[Path] = []
        self.restart_episode()

    @property
    def frames_per_second(self) -> float:
        """Calls of `advance_frame` per second at the environment's own speed."""
        return self.env_family.spec.steps_per_second if self.is_imagining else self.env_family.spec.rate

    def restart_episode(self) -> None:
        """Reset the environment or, in imagination, return to the state of the paused environment."""
        if self.is_imagining:
            assert self.rollout
            self.rollout.state, self.imagined_score = self._observed_state, 0.0
            self.frame = self.rollout.decode_frame()
            return
        self.env.reset(self.level, secrets.randbits(30))
        self.score, self._frame_count, self.frame = 0.0, 0, self.env.get_screen()
        self._unobserved_action: np.ndarray | None = None  # taken since the world model's last observation
        if self.rollout:
            self.rollout.reset_state()

    def toggle_imagination(self) -> None:
        """Pause the environment and imagine from its current frame, or resume it."""
        assert self.rollout
        self.is_imagining = not self.is_imagining
        if self.is_imagining:
            self._observe_frame()
            self._observed_state = self.rollout.state
            self.restart_episode()
        else:
            self.rollout.state, self.frame = self._observed_state, self.env.get_screen()

    def adjust_temperature(self, change: float) -> None:
        assert self.rollout
        imagination = self.rollout.imagination
        imagination.temperature = float(np.clip(imagination.temperature + change, *TEMPERATURE_RANGE))

    def advance_frame(self, pressed_buttons: Collection[str]) -> None:
        if self.is_imagining:
            self._advance_imagination(pressed_buttons)
        else:
            self._advance_env(pressed_buttons)

    def _advance_imagination(self, pressed_buttons: Collection[str]) -> None:
        assert self.rollout
        reward, terminated = self.rollout.imagine_step(self._select_action(pressed_buttons))
        self.imagined_score += reward
        self.frame = self.rollout.decode_frame()
        if terminated:
            self.restart_episode()

    def _advance_env(self, pressed_buttons: Collection[str]) -> None:
        spec = self.env_family.spec
        if self._frame_count == 0 and self._recording_directory:
            self._start_recording(self._recording_directory)
        if self.rollout and self._frame_count % spec.repeat == 0:  # the world model observes a human's steps too
            self._observe_frame()
            self._action = self._unobserved_action = self._select_action(pressed_buttons)
        if self.is_agent_acting:
            result = self.env.repeat_action(spec.actions.to_env_action(self._action), 1)
        else:
            result = self.env.repeat_action(self.env.convert_buttons(pressed_buttons), 1)
        self.score += result.reward
        self._frame_count += 1
        if result.done or self._frame_count >= spec.max_steps * spec.repeat:
            self.restart_episode()
        else:
            self.frame = self.env.get_screen()

    def _select_action(self, pressed_buttons: Collection[str]) -> np.ndarray:
        if self.is_agent_acting and self.rollout:
            return self.rollout.select_action()
        return self.env_family.find_keyboard_action(pressed_buttons)

    def _observe_frame(self) -> None:
        assert self.rollout
        frame = self.env.get_observation(self.rollout.model.config.vision.frame_size)
        self.rollout.observe_frame(frame, self._unobserved_action)
        self._unobserved_action = None

    def _start_recording(self, directory: Path) -> None:
        prefix = f"{self.env_family.get_worker_key(self.level)}-{self.level}"
        paths = (directory / f"{prefix}-{index:04}.bk2" for index in itertools.count())
        self.recorded_paths.append(next(path for path in paths if not path.exists()))
        self.env.start_recording(self.recorded_paths[-1])
