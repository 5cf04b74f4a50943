"""The base family for stable-retro games, with the Retro Contest's frame skip and sticky actions."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import stable_retro
import zstandard

from retrodream.config.schema import EnvConfig
from retrodream.envs.actions import ActionSpace
from retrodream.envs.base import Env, EnvFamily, StepResult, build_env_spec
from retrodream.envs.demonstrations import DemonstrationChunk, DemonstrationInfo
from retrodream.envs.retro.bk2 import read_input_log
from retrodream.envs.retro.emulator import Emulator, RomData
from retrodream.envs.retro.roms import Rom
from retrodream.utils.errors import UserError

FRAMES_PER_STEP = 4
MAX_FRAMES = 4500 * FRAMES_PER_STEP
STICKY_PROBABILITY = 0.25
ARTICLE_BUTTONS = ("B", "DOWN", "LEFT", "RIGHT")
DIRECTIONS = ("UP", "DOWN", "LEFT", "RIGHT")
MAX_CHUNK_STEPS = 2500
START_STATE_INTERVAL_STEPS = 150


class RewardFunction(Protocol):
    """Computes one episode's rewards from RAM. A dataclass whose fields are stored with start states."""

    def evaluate_frame(self, data: Any) -> StepResult: ...


class RetroFamily(EnvFamily):
    supports_demonstrations = True
    scenario: str | None = None

    def __init__(self, name: str, config: EnvConfig, roms: list[Rom], combos: list[str]) -> None:
        self.name = name
        self.roms = {rom.game: RomData(rom.game, rom.path.suffix, rom.path.read_bytes()) for rom in roms}
        self._verified_games = [rom.game for rom in roms if rom.is_verified]
        self._skip_drawing = config.skip_drawing and not self.requires_isolation
        pad = self.roms[roms[0].game].pad
        action_spaces = {
            "combos": ActionSpace.from_combos(combos, pad),
            "buttons": ActionSpace.from_buttons([button for button in ARTICLE_BUTTONS if button in pad], pad),
            "pad": ActionSpace.from_buttons([button for button in pad if button], pad),
        }
        self.spec = build_env_spec(config, action_spaces, FRAMES_PER_STEP, MAX_FRAMES, frames_per_second=60)
        self.spec.verified_rom = all(rom.is_verified for rom in roms)
        self._emulator: Emulator | None = None

    @abstractmethod
    def create_reward_function(self, level: str, data: Any, saved_fields: dict[str, Any] | None) -> RewardFunction:
        """Create the reward function of the episode that starts in `data`, or restore it from `saved_fields`."""

    def create_env(self, level: str) -> "RetroEnv":
        if self._emulator is None:
            self._emulator = Emulator(self.roms[self.get_worker_key(level)], self.scenario, self._skip_drawing)
        return RetroEnv(self, self._emulator)

    def release_emulator(self) -> None:
        """Drop the reference to this process's emulator, so that another can be created."""
        self._emulator = None

    def get_worker_key(self, level: str) -> str:
        return next(iter(self.roms))

    def is_verified(self, level: str) -> bool:
        return self.get_worker_key(level) in self._verified_games

    def read_current_level(self, emulator: Emulator) -> str | None:
        """Return the level in the emulator's RAM, or None if it is not one of this family's."""
        return self.splits["train"][0]

    def has_entered_test_level(self, emulator: Emulator, level: str) -> bool:
        """Return whether an episode that started in the training level `level` has continued into a test level."""
        return False

    @property
    def keyboard_help(self) -> str:
        return f"{super().keyboard_help}    Z X C: buttons A B C    Enter: start"

    def can_replay(self, info: DemonstrationInfo) -> bool:
        return info.game in self.roms

    def replay_demonstration(
        self, info: DemonstrationInfo, frame_size: int, for_training: bool = True
    ) -> Iterator[DemonstrationChunk]:
        input_log = read_input_log(info.path)
        frame_count, action_repeat = len(input_log.is_pressed), self.spec.repeat
        if frame_count < 2:
            raise UserError("it has no frame after the reset")
        env = self.create_env(next(level for level in self.list_levels() if self.get_worker_key(level) == info.game))
        emulator, pad = env.emulator, env.emulator.rom.pad
        emulator.start_episode(env, input_log.state)
        level = self.read_current_level(emulator)
        if level is None:
            raise UserError("it is not in a known level")
        if for_training and level in self.splits.get("test", []):
            raise UserError(f"{level} is a test level, which is held out from training")
        env.reset_to_state(level, input_log.state)
        button_masks = np.zeros((frame_count, len(pad)), np.uint8)
        for column, name in enumerate(input_log.button_names):
            if name in pad:
                button_masks[:, pad.index(name)] = input_log.is_pressed[:, column]
        rows: list[tuple] = []
        start_states: dict[str, dict[str, Any]] = {}
        # Frame 0 is the idle frame of the reset.
        for step_index, frame_index in enumerate(range(1, frame_count, action_repeat)):
            if for_training and step_index and step_index % START_STATE_INTERVAL_STEPS == 0:
                start_states[f"{info.digest}:{step_index}"] = env.export_start_state()
            step_masks, frame = button_masks[frame_index : frame_index + action_repeat], env.get_observation(frame_size)
            result = env.run_frames(list(step_masks))
            action = self._infer_action(pad, step_masks)
            rows.append((frame, action, np.float32(result.reward), result.terminated, result.life_lost, not step_index))
            is_test_level = for_training and self.has_entered_test_level(emulator, level)
            done = result.done or frame_index + action_repeat >= frame_count or is_test_level
            if done or len(rows) == MAX_CHUNK_STEPS:
                yield DemonstrationChunk._make([*map(np.array, zip(*rows)), start_states])
                rows, start_states = [], {}
            if done:
                return

    def _infer_action(self, pad: list[str | None], button_masks: np.ndarray) -> np.ndarray:
        """Convert one step's masks [frames, pad] to [A]. A direction needs half of the frames, other buttons one."""
        fractions = {name: fraction for name, fraction in zip(pad, button_masks.mean(0).tolist()) if name and fraction}
        return self.find_keyboard_action(
            [name for name in fractions if fractions[name] >= 0.5 or name not in DIRECTIONS]
        )


class RetroEnv(Env):
    def __init__(self, family: RetroFamily, emulator: Emulator) -> None:
        super().__init__(family.spec)
        self.family, self.emulator = family, emulator
        self._movie: Any = None

    def reset(self, level: str, seed: int, start: str | None = None) -> None:
        if start is None:
            self.reset_to_state(level, self.emulator.rom.read_level_state(level))
        else:
            start_state = self.family.start_states[start]
            self.reset_to_state(level, zstandard.decompress(start_state["state"].tobytes()), start_state["scorer"])
        self._rng = np.random.default_rng(seed)
        self._last_mask: np.ndarray | None = None

    def reset_to_state(self, level: str, state: bytes, reward_fields: dict[str, Any] | None = None) -> None:
        self.close()  # a .bk2 file contains one episode
        self.emulator.start_episode(self, state)
        self.reward_function = self.family.create_reward_function(level, self.emulator.data, reward_fields)
        self._level, self._initial_state = level, state

    def export_start_state(self) -> dict[str, Any]:
        """Return an entry for `EnvFamily.start_states`. Its keys are stored in a run's starts/ directory."""
        state = np.frombuffer(zstandard.compress(self.emulator.export_state()), np.uint8)
        reward_fields = asdict(self.reward_function)  # type: ignore[call-overload]
        return {"level": self._level, "state": state, "scorer": reward_fields}

    def step(self, action: np.ndarray) -> StepResult:
        is_sticky = self._last_mask is not None and self._rng.random() < STICKY_PROBABILITY
        mask = self.emulator.filter_buttons(action)
        first_mask = self._last_mask if is_sticky else mask
        self._last_mask = mask
        return self.run_frames([first_mask] + [mask] * (self.spec.repeat - 1))

    def repeat_action(self, action: np.ndarray, frame_count: int) -> StepResult:
        return self.run_frames([self.emulator.filter_buttons(action)] * frame_count)

    def run_frames(self, button_masks: list[Any]) -> StepResult:
        """Run one frame per unfiltered mask in `button_masks`. Only the last frame is rendered."""
        emulator, total_reward, life_lost = self.emulator, 0.0, False
        emulator.resume_episode(self, self._level)
        for frame_number, mask in enumerate(button_masks, 1):
            emulator.set_buttons(mask)
            if self._movie:
                self._record_frame(mask)
            if frame_number < len(button_masks):
                emulator.skip_frame()
            else:
                emulator.core.step()
            result = self.reward_function.evaluate_frame(emulator.data)
            total_reward, life_lost = total_reward + result.reward, life_lost or result.life_lost
            if result.done:
                break
        return result._replace(reward=total_reward, life_lost=life_lost)

    def get_screen(self) -> np.ndarray:
        return self.emulator.get_screen()

    def convert_buttons(self, pressed_buttons: Collection[str]) -> np.ndarray:
        """A human can use every button of the pad, whatever the agent's action space."""
        return np.array([button in pressed_buttons for button in self.emulator.rom.pad], np.int8)

    def start_recording(self, path: Path) -> None:
        self._movie = stable_retro.Movie(str(path), True, 1)
        self._movie.configure(self.emulator.rom.game, self.emulator.core)
        self._movie.set_state(self._initial_state)
        self._movie.step()  # the idle frame of the reset

    def close(self) -> None:
        if self._movie:
            self._movie.close()
            self._movie = None

    def _record_frame(self, mask: np.ndarray) -> None:
        for index, is_pressed in enumerate(mask):
            self._movie.set_key(index, is_pressed, 0)
        self._movie.step()
