"""The interfaces that every environment family implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from retrodream.config.schema import EnvConfig
from retrodream.envs.actions import ActionSpace
from retrodream.envs.demonstrations import DemonstrationChunk, DemonstrationInfo
from retrodream.envs.frames import FULL_FRAME, RENDER_KEY, CropBox, convert_to_rgb, get_by_key, resize_frame
from retrodream.utils.errors import UserError, make_unknown_name_error

SPLITS = ("train", "test")


class StepResult(NamedTuple):
    reward: float
    terminated: bool = False  # the episode ends and no reward can follow
    truncated: bool = False  # the episode ends although rewards could follow, as at a time limit
    life_lost: bool = False  # the episode may continue
    won: bool = False  # the episode also ends

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class EnvSpec(BaseModel):
    """What a stored agent needs in order to act without its environment. The field names are keys of run.json."""

    actions: ActionSpace
    repeat: int  # frames per agent step
    max_steps: int
    rate: float  # frames per second
    pixel_range: tuple[float, float] = (0, 255)
    view: CropBox = FULL_FRAME
    verified_rom: bool = True
    # Set for Gymnasium environments only, and not in runs before format 5.
    observation_key: str | None = None
    image_shape: tuple[int, ...] | None = None
    stack_axis: int | None = None  # the axis of stacked frames, of which the last is used

    @property
    def steps_per_second(self) -> float:
        return self.rate / self.repeat

    def extract_frame(self, observation: Any) -> np.ndarray:
        """Convert an observation, or the image in it, to uint8 [H, W, 3]."""
        if self.observation_key not in (None, RENDER_KEY):
            observation = get_by_key(observation, self.observation_key)
        if isinstance(observation, Mapping):
            source = "env.render()" if self.observation_key == RENDER_KEY else "the image itself"
            raise UserError(f"The frame is a mapping with keys {list(observation)}. Pass {source}.")
        image = np.asarray(observation)
        if self.stack_axis is not None:
            if image.shape != self.image_shape:
                raise UserError(f"Expected stacked frames of shape {self.image_shape}, not {image.shape}.")
            image = image.take(-1, self.stack_axis)
        return convert_to_rgb(image, self.pixel_range)

    def preprocess_frame(self, observation: Any, frame_size: int) -> np.ndarray:
        """Convert a caller's `observation` to uint8 [frame_size, frame_size, 3], exactly as training did."""
        if self.observation_key == RENDER_KEY and getattr(observation, "shape", None) != self.image_shape:
            raise UserError(f"This agent was trained on env.render(). Pass that array, of shape {self.image_shape}.")
        return resize_frame(self.extract_frame(observation), frame_size, self.view)


class Env(ABC):
    """Runs one episode at a time. The same seed and actions must produce the same episode."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec

    @abstractmethod
    def reset(self, level: str, seed: int, start: str | None = None) -> None:
        """Start an episode. `start` is a key of the family's `start_states`."""

    @abstractmethod
    def repeat_action(self, action: Any, frame_count: int) -> StepResult:
        """Apply the environment's own `action` for `frame_count` frames, or until the episode ends."""

    @abstractmethod
    def get_screen(self) -> np.ndarray:
        """Return the frame after the last reset or step: uint8 [H, W, 3]."""

    def get_observation(self, frame_size: int) -> np.ndarray:
        """Return the cropped and resized screen: uint8 [frame_size, frame_size, 3]."""
        return resize_frame(self.get_screen(), frame_size, self.spec.view)

    def step(self, action: Any) -> StepResult:
        """Run one agent step of `spec.repeat` frames."""
        return self.repeat_action(action, self.spec.repeat)

    def convert_buttons(self, pressed_buttons: Collection[str]) -> Any:
        """Return the environment's own action for a human's `pressed_buttons`."""
        return self.spec.actions.to_env_action(self.spec.actions.find_nearest_action(pressed_buttons))

    def start_recording(self, path: Path) -> None:
        """Record the episode that was just reset, until the next `reset` or `close`. Needs demonstration support."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release the resources that process exit would not."""


class EnvFamily(ABC):
    """A task's levels, spec and environment factory. It is pickled for workers, so it holds no emulator."""

    name: str
    spec: EnvSpec
    splits: dict[str, list[str]] = {"train": ["default"]}
    start_states: dict[str, dict[str, Any]] = {}  # saved from demonstrations, each with its "level"
    defines_win = False  # whether `StepResult.won` can be true
    observation_description = "the screen"  # names the image for the opening summary
    baseline_buttons: str | None = None  # the action of the constant baseline policy
    requires_isolation = False  # whether a process can run only one episode at a time
    supports_demonstrations = False  # whether `replay_demonstration` and `Env.start_recording` are implemented
    button_aliases: dict[str, str] = {}  # a human's buttons that are equivalent to another button

    @abstractmethod
    def create_env(self, level: str) -> Env:
        """Create an environment for `level` and for every level with the same worker key."""

    def get_worker_key(self, level: str) -> str:
        """Levels with different keys cannot share a process."""
        return self.name

    def is_verified(self, level: str) -> bool:
        """Return whether `level` runs on a ROM whose hash is known."""
        return True

    def list_levels(self, split: str = "train", names: Sequence[str] = ()) -> list[str]:
        """Return the levels in `names` or, if it is empty, those of `split`."""
        if split not in SPLITS:
            raise make_unknown_name_error("split", split, SPLITS)
        if names:
            return list(dict.fromkeys(map(self._resolve_level, names)))
        if split not in self.splits:
            raise UserError(f"{self.name} has no {split} levels. Drop --split: new seeds make new episodes.")
        return self.splits[split]

    @property
    def keyboard_help(self) -> str:
        return "Digits: the actions by number" if self.spec.actions.names[0].isdigit() else "Arrows: move"

    def find_keyboard_action(self, pressed_buttons: Collection[str]) -> np.ndarray:
        """Return the action vector [A] that is nearest to a human's `pressed_buttons`."""
        return self.spec.actions.find_nearest_action({self.button_aliases.get(name, name) for name in pressed_buttons})

    def can_replay(self, info: DemonstrationInfo) -> bool:
        return False

    def replay_demonstration(
        self, info: DemonstrationInfo, frame_size: int, for_training: bool = True
    ) -> Iterator[DemonstrationChunk]:
        """Replay the demonstration's first episode at this family's action repeat. Call it in a worker.

        With `for_training`, test levels are rejected and start states are saved.
        """
        raise NotImplementedError

    def _list_all_levels(self) -> list[str]:
        return [level for levels in self.splits.values() for level in levels]

    def _resolve_level(self, name: str) -> str:
        for level in self._list_all_levels():
            if level.lower() == name.strip().lower():
                return level
        raise make_unknown_name_error("level", name, self._list_all_levels())


def build_env_spec(
    config: EnvConfig,
    action_spaces: Mapping[str, ActionSpace],
    action_repeat: int,
    max_frames: int,
    frames_per_second: float,
) -> EnvSpec:
    """Apply the overrides in `config` to a family's defaults. The first of `action_spaces` is the default."""
    action_repeat = config.repeat or action_repeat
    return EnvSpec(
        actions=action_spaces.get(config.actions) or next(iter(action_spaces.values())),
        repeat=action_repeat,
        max_steps=config.max_steps or -(-max_frames // action_repeat),
        rate=frames_per_second,
        view=tuple(config.view),
    )
