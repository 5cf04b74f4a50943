"""Airstriker, the Genesis shooter that ships with stable-retro."""

from dataclasses import dataclass
from typing import Any

from retrodream.config.schema import EnvConfig
from retrodream.envs.actions import NOOP
from retrodream.envs.base import EnvSpec, StepResult
from retrodream.envs.retro import AIRSTRIKER_GAME
from retrodream.envs.retro.family import RetroFamily, RewardFunction
from retrodream.envs.retro.roms import require_rom

COMBOS = [NOOP, "B", "LEFT", "LEFT+B", "RIGHT", "RIGHT+B"]
LEVEL_VARIABLE = {"address": 0xFF0258, "type": ">u2"}  # 1 to 3; missing from stable-retro's data.json


@dataclass
class AirstrikerReward:
    """The reward of stable-retro's scenario, without copying all of RAM per frame, plus win detection."""

    score: int
    lives: int
    level: int

    def evaluate_frame(self, data: Any) -> StepResult:
        score, lives, level = data.lookup_value("score"), data.lookup_value("lives"), data.lookup_value("level")
        # `lives` counts spare ships, so it does not fall at the last loss. `gameover` is the explosion's loop index.
        is_game_over = lives == 0 and data.lookup_value("gameover") == 1
        won = level < self.level  # only the ending resets the level counter; a life loss keeps it
        result = StepResult(
            score - self.score, terminated=is_game_over or won, life_lost=is_game_over or lives < self.lives, won=won
        )
        self.score, self.lives, self.level = score, lives, level
        return result


class Airstriker(RetroFamily):
    splits = {"train": ["Level1"]}
    defines_win = True

    def __init__(self, name: str, config: EnvConfig, stored_spec: EnvSpec | None) -> None:
        super().__init__(name, config, [require_rom(AIRSTRIKER_GAME)], COMBOS)

    def create_reward_function(self, level: str, data: Any, saved_fields: dict[str, Any] | None) -> RewardFunction:
        data.set_variable("level", LEVEL_VARIABLE)
        return AirstrikerReward(*map(data.lookup_value, ("score", "lives", "level")))
