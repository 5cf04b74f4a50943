"""Gymnasium's CarRacing-v3, with identical frames and rewards and faster rendering."""

from typing import Any, cast

import gymnasium

from retrodream.config.schema import EnvConfig
from retrodream.envs.actions import NOOP, ActionSpace
from retrodream.envs.base import EnvFamily, EnvSpec, StepResult, build_env_spec
from retrodream.envs.gym import GymEnv
from retrodream.utils.errors import import_extra

COMBOS = {  # steering, gas, brake
    NOOP: (0, 0, 0),
    "LEFT": (-1, 0, 0),
    "RIGHT": (1, 0, 0),
    "UP": (0, 0.6, 0),
    "DOWN": (0, 0, 0.5),
    "LEFT+UP": (-0.4, 0.15, 0),
    "RIGHT+UP": (0.4, 0.15, 0),
}
# The lower half of the brake's range is "off", or an untrained policy could never move.
CONTINUOUS_ACTIONS = ActionSpace(
    kind="continuous",
    names=["RIGHT", "UP", "DOWN"],
    matrix=[[1, 0, 0], [0, 0.5, 0], [0, 0, 1]],
    offset=[0, 0.5, 0],
    low=[-1, 0, 0],
    high=[1, 1, 1],
    shape=[3],
    dtype="float32",
)


class CarRacing(EnvFamily):
    defines_win = True

    def __init__(self, name: str, config: EnvConfig, stored_spec: EnvSpec | None) -> None:
        import_extra("Box2D", "carracing")
        self.name, self._skip_drawing = name, config.skip_drawing
        action_spaces = {"combos": ActionSpace.from_table(COMBOS, "float32"), "continuous": CONTINUOUS_ACTIONS}
        self.spec = build_env_spec(config, action_spaces, action_repeat=4, max_frames=1000, frames_per_second=50)

    def create_env(self, level: str) -> GymEnv:
        return CarRacingEnv(self.spec, self._skip_drawing)


class CarRacingEnv(GymEnv):
    def __init__(self, spec: EnvSpec, skip_drawing: bool) -> None:
        super().__init__(spec, gymnasium.make("CarRacing-v3"))
        self._car_racing = cast(Any, self.gym_env.unwrapped)
        self._skipped_frame_count = 0  # the upcoming frames that need no rendering
        if skip_drawing:
            from retrodream.envs.carracing_renderer import CarRacingRenderer  # imports Box2D

            self._renderer, self._car_racing._render = CarRacingRenderer(self._car_racing), self._render_or_skip

    def reset(self, level: str, seed: int, start: str | None = None) -> None:
        super().reset(level, seed, start)
        self._passed_tile_count = 0

    def repeat_action(self, action: Any, frame_count: int) -> StepResult:
        self._skipped_frame_count = frame_count - 1
        result = super().repeat_action(action, frame_count)
        self._skipped_frame_count = 0
        life_lost = self._has_skipped_tile()
        if self.info.get("lap_finished"):  # the track is a loop, so the value bootstraps as at a time limit
            return StepResult(result.reward, truncated=True, life_lost=life_lost, won=True)
        return result._replace(life_lost=life_lost or result.terminated)

    def _has_skipped_tile(self) -> bool:
        """A lap needs every tile, so a skipped tile forfeits the win long after the shortcut was rewarded."""
        tile_index = min((tile.idx for wheel in self._car_racing.car.wheels for tile in wheel.tiles), default=0)
        passed_tiles = self._car_racing.road[self._passed_tile_count : tile_index]
        self._passed_tile_count = max(self._passed_tile_count, tile_index)
        return not all(tile.road_visited for tile in passed_tiles)

    def _render_or_skip(self, mode: str) -> Any:
        if self._skipped_frame_count:
            self._skipped_frame_count -= 1
            return self._car_racing.state.copy()
        return self._renderer.render_frame()
