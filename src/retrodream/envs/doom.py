"""ViZDoom's Take Cover, with the settings of the World Models paper."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from retrodream.config.schema import EnvConfig
from retrodream.envs.actions import NOOP, ActionSpace
from retrodream.envs.base import Env, EnvFamily, EnvSpec, StepResult, build_env_spec
from retrodream.utils.errors import import_extra

MAX_TICS = 2100
FIRST_TIC = 14


class TakeCover(EnvFamily):
    def __init__(self, name: str, config: EnvConfig, stored_spec: EnvSpec | None) -> None:
        import_extra("vizdoom", "takecover")
        self.name = name
        action_spaces = {"combos": ActionSpace.from_combos([NOOP, "LEFT", "RIGHT"], pad=["LEFT", "RIGHT"])}
        self.spec = build_env_spec(config, action_spaces, action_repeat=4, max_frames=MAX_TICS, frames_per_second=35)

    def create_env(self, level: str) -> Env:
        return DoomEnv(self.spec)


class DoomEnv(Env):
    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec)
        vizdoom = import_extra("vizdoom", "takecover")
        self._doom = doom = vizdoom.DoomGame()
        doom.load_config(str(Path(vizdoom.scenarios_path, "take_cover.cfg")))
        doom.set_doom_skill(4)
        doom.set_episode_start_time(FIRST_TIC)
        doom.set_episode_timeout(MAX_TICS)
        doom.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        doom.set_screen_format(vizdoom.ScreenFormat.RGB24)
        doom.set_window_visible(False)
        # ViZDoom writes files to its working directory.
        self._working_directory = tempfile.TemporaryDirectory()
        with contextlib.chdir(self._working_directory.name):
            doom.init()

    def reset(self, level: str, seed: int, start: str | None = None) -> None:
        self._doom.set_seed(seed)
        self._doom.new_episode()
        self._update_screen()

    def repeat_action(self, action: np.ndarray, frame_count: int) -> StepResult:
        reward = self._doom.make_action(action.tolist(), frame_count)
        done = self._doom.is_episode_finished()
        if not done:
            self._update_screen()
        is_dead = self._doom.is_player_dead()
        return StepResult(reward, terminated=is_dead, truncated=done and not is_dead, life_lost=is_dead)

    def get_screen(self) -> np.ndarray:
        return self._screen

    def close(self) -> None:
        self._doom.close()
        self._working_directory.cleanup()

    def _update_screen(self) -> None:
        self._screen: np.ndarray = self._doom.get_state().screen_buffer
