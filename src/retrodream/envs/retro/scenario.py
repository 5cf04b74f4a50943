"""Any stable-retro game, with the reward and termination of its scenario.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stable_retro

from retrodream.config.schema import EnvConfig
from retrodream.envs.actions import NOOP
from retrodream.envs.base import EnvSpec, StepResult
from retrodream.envs.retro.emulator import INTEGRATIONS, require_integration_file
from retrodream.envs.retro.family import RetroFamily, RewardFunction
from retrodream.envs.retro.roms import require_rom
from retrodream.utils.errors import UserError, make_unknown_name_error


@dataclass
class ScenarioReward:
    """The scenario's reward and termination. A decrease of the `lives` variable is a life loss."""

    lives: int | None  # None if the game's data has no such variable

    def evaluate_frame(self, data: Any) -> StepResult:
        data.update_ram()
        life_lost = False
        if self.lives is not None:
            lives = _read_lives(data)
            life_lost, self.lives = lives < self.lives, lives
        return StepResult(data.current_reward(), terminated=data.is_done(), life_lost=life_lost)


class ScenarioRetroFamily(RetroFamily):
    scenario = "scenario.json"
    requires_isolation = True  # a scenario's Lua script has state that a save state does not contain

    def __init__(self, name: str, config: EnvConfig, stored_spec: EnvSpec | None) -> None:
        requested, games = name.partition(":")[2], stable_retro.data.list_games(INTEGRATIONS)
        game = next((game for game in games if game.lower() in (requested.lower(), f"{requested.lower()}-v0")), None)
        if game is None:
            raise make_unknown_name_error("stable-retro game", requested, games)
        rom = require_rom(game)
        pad = stable_retro.get_system_info(stable_retro.get_romfile_system(str(rom.path)))["buttons"]
        moves = [[], *([move] for move in ("LEFT", "RIGHT", "UP", "DOWN") if move in pad)]
        buttons = [[], *([button] for button in ("B", "A", "BUTTON", "I", "II") if button in pad)]
        super().__init__(name, config, [rom], ["+".join(move + button) or NOOP for move in moves for button in buttons])
        self._states = stable_retro.data.list_states(game, INTEGRATIONS)
        if not self._states:
            raise UserError(f"stable-retro has no save state to start {game} from. Choose another game.")
        metadata = json.loads(Path(require_integration_file(game, "metadata.json")).read_bytes())
        # In stable-retro's order of precedence. Some games' metadata names a state that does not exist.
        candidates = [*metadata.get("default_player_state", [])[:1], metadata.get("default_state"), *self._states]
        self.splits = {"train": [next(state for state in candidates if state in self._states)]}

    def create_reward_function(self, level: str, data: Any, saved_fields: dict[str, Any] | None) -> RewardFunction:
        data.reset()
        data.update_ram()
        return ScenarioReward(_read_lives(data) if "lives" in data.list_variables() else None)

    def _list_all_levels(self) -> list[str]:
        return self._states


def _read_lives(data: Any) -> int:
    lives = data.lookup_value("lives")
    return -1 if lives == 0xFF else lives  # an unsigned counter underflows at the last life loss
