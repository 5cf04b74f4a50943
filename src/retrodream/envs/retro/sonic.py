"""The Retro Contest's levels and reward."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import stable_retro

from retrodream.config.schema import EnvConfig
from retrodream.envs.actions import NOOP
from retrodream.envs.base import EnvSpec, StepResult
from retrodream.envs.retro import SONIC_GAMES
from retrodream.envs.retro.emulator import Emulator, require_integration_file
from retrodream.envs.retro.family import MAX_FRAMES, RetroFamily, RewardFunction
from retrodream.envs.retro.roms import find_rom
from retrodream.utils.errors import UserError

TEST_LEVELS = (
    *("SpringYardZone.Act1", "GreenHillZone.Act2", "StarLightZone.Act3", "ScrapBrainZone.Act1"),
    *("MetropolisZone.Act3", "HillTopZone.Act2", "CasinoNightZone.Act2"),
    *("LavaReefZone.Act1", "FlyingBatteryZone.Act2", "HydrocityZone.Act1", "AngelIslandZone.Act2"),
)
# Run, jump, roll (a direction with DOWN), and spin dash (DOWN with B).
COMBOS = [NOOP, "RIGHT+B", "LEFT+B", "RIGHT", "LEFT", "B", "DOWN", "RIGHT+DOWN", "DOWN+B"]
PROGRESS_REWARD = 9000
MAX_TIME_BONUS = 1000
SONIC2_SPECIAL_STAGE = 16
# RAM shows the second act from the middle of this level on, and the contest's level continues to its finish line.
MID_LEVEL_ACT_CHANGE = ("AngelIslandZone.Act1", "AngelIslandZone.Act2")


@dataclass
class ContestReward:
    """The reward of stable-retro's `contest` scenario.

    The scenario's Lua keeps its state in globals and assumes three lives. This keeps it per episode,
    so episodes can share an emulator and can start in the middle of a demonstration.
    """

    game: str
    offset: int
    length: int
    lives: int
    act: int
    screen_x: int
    progress: float = 0
    frame: int = 0

    def evaluate_frame(self, data: Any) -> StepResult:
        read_variable = data.lookup_value
        has_left_level = self.game == "sonic2" and read_variable("game_mode") == SONIC2_SPECIAL_STAGE
        if self.game == "sonic3k":
            has_left_level = read_variable("special_stage") != 0
            act, screen_x = read_variable("act"), read_variable("screen_x")
            if act != self.act:  # a change of act within a level moves the origin of x
                self.offset -= screen_x - self.screen_x
            self.act, self.screen_x = act, screen_x
        lives = read_variable("lives")
        progress = min(max(read_variable("x") + self.offset, 0), self.length) / self.length
        self.frame += 1
        reward = (progress - self.progress) * PROGRESS_REWARD
        if progress >= 1:
            reward += (1 - min(self.frame / MAX_FRAMES, 1)) * MAX_TIME_BONUS
        life_lost, won = lives < self.lives, progress >= 1
        self.progress, self.lives = progress, lives
        return StepResult(reward, terminated=has_left_level or life_lost or won, life_lost=life_lost, won=won)


class Sonic(RetroFamily):
    defines_win = True
    baseline_buttons = "RIGHT"
    button_aliases = {"A": "B", "C": "B"}

    def __init__(self, name: str, config: EnvConfig, stored_spec: EnvSpec | None) -> None:
        roms = [rom for game in SONIC_GAMES.values() if (rom := find_rom(game))]
        if not roms:
            raise UserError("No Sonic ROM has been added. Add your copies with: retrodream rom add PATH")
        super().__init__(name, config, roms, COMBOS)
        self._game_names = {
            level: short_name
            for short_name, game in SONIC_GAMES.items()
            for level in stable_retro.data.list_states(game)
        }
        available_levels = [level for level in self._game_names if self.get_worker_key(level) in self.roms]
        self.splits = {
            "train": [level for level in available_levels if level not in TEST_LEVELS],
            "test": [level for level in available_levels if level in TEST_LEVELS],
        }
        self._levels_by_act: dict[tuple[int, int], str] = {}

    def get_worker_key(self, level: str) -> str:
        return SONIC_GAMES[self._game_names[level]]

    def create_reward_function(self, level: str, data: Any, saved_fields: dict[str, Any] | None) -> RewardFunction:
        if saved_fields:
            return ContestReward(**saved_fields)
        ram = data.lookup_all()
        length = _read_finish_lines(self.get_worker_key(level))[ram["zone"], ram["act"]] - ram["x"]
        return ContestReward(
            self._game_names[level], -ram["x"], max(length, 1), ram["lives"], ram["act"], ram["screen_x"]
        )

    def read_current_level(self, emulator: Emulator) -> str | None:
        def read_zone_and_act() -> tuple[int, int]:
            return emulator.data.lookup_value("zone"), emulator.data.lookup_value("act")

        if not self._levels_by_act:
            current_state = emulator.core.get_state()
            for level in stable_retro.data.list_states(emulator.rom.game):
                emulator.set_state(emulator.rom.read_level_state(level))
                self._levels_by_act[read_zone_and_act()] = level
            emulator.set_state(current_state)
        return self._levels_by_act.get(read_zone_and_act())

    def has_entered_test_level(self, emulator: Emulator, level: str) -> bool:
        current_level = self.read_current_level(emulator)
        return current_level in TEST_LEVELS and (level, current_level) != MID_LEVEL_ACT_CHANGE

    def release_emulator(self) -> None:
        super().release_emulator()
        self._levels_by_act = {}  # the next emulator may run another of the games

    def _list_all_levels(self) -> list[str]:
        return list(self._game_names)

    def _resolve_level(self, name: str) -> str:
        level = super()._resolve_level(name)
        if self.get_worker_key(level) not in self.roms:
            raise UserError(
                f"{level} is in {self._game_names[level]}, whose ROM is missing. Add it with: retrodream rom add PATH"
            )
        return level


@cache
def _read_finish_lines(game: str) -> dict[tuple[int, int], int]:
    """Return the x at which each (zone, act) is won, from the table in the scenario's script."""
    script = Path(require_integration_file(game, "script.lua")).read_text(encoding="utf-8")
    rows = re.findall(r'^\s*\["zone=(\d+),act=(\d+)"\] = ([^,]+),', script, re.MULTILINE)
    return {(int(zone), int(act)): sum(int(term, 16) for term in x.split("+")) for zone, act, x in rows}
