import gzip
from pathlib import Path

import numpy as np
import pytest
import stable_retro
import synthetic_rom
from synthetic_rom import GATE, PERIOD, PITS, WALLS

from retrodream.envs.retro import SONIC_GAMES

BUTTONS = stable_retro.get_system_info("Genesis")["buttons"]


class EmulatorHarness:
    """The emulator with a synthetic ROM and the contest's scenario."""

    def __init__(self, path, game):
        self.game = SONIC_GAMES[game]
        self.levels = stable_retro.data.list_states(self.game)
        self.emulator = stable_retro.RetroEmulator(str(path))
        self.data = stable_retro.data.GameData()
        self.emulator.configure_data(self.data)
        self.emulator.step()
        assert self.data.load(self.get_file_path("data.json"), self.get_file_path("contest.json"))

    def get_file_path(self, name):
        return stable_retro.data.get_file_path(self.game, name)

    def reset(self, level="GreenHillZone.Act1", x=None):
        assert self.emulator.set_state(gzip.decompress(Path(self.get_file_path(f"{level}.state")).read_bytes()))
        self.emulator.set_button_mask(np.zeros(len(BUTTONS), np.uint8), 0)
        self.emulator.step()
        self.data.reset()
        self.data.update_ram()
        self.score, self.frame_count, self.done = 0.0, 0, False
        if x is not None:
            self.data["x"] = x
            self.run_frames("", 1)

    def run_frames(self, buttons, frame_count):
        self.emulator.set_button_mask(np.isin(BUTTONS, buttons.split("+")).astype(np.uint8), 0)
        for _ in range(frame_count):
            if self.done:
                break
            self.emulator.step()
            self.data.update_ram()
            self.score += self.data.current_reward()
            self.frame_count, self.done = self.frame_count + 1, self.data.is_done()

    @property
    def x(self):
        return self.data["x"]

    def find_pixels(self, color):
        """Return the rows and columns of the pixels with a 0x0BGR `color`."""
        rgb = np.array([color & 15, color >> 4 & 15, color >> 8]) * 17
        return np.nonzero((np.abs(self.emulator.get_screen() - rgb) < 16).all(axis=2))


@pytest.fixture
def create_harness(tmp_path):
    harnesses = []

    def create_harness(game="sonic1", has_obstacles=True):
        (tmp_path / "rom.md").write_bytes(synthetic_rom.build_rom(game, has_obstacles))
        harnesses.append(EmulatorHarness(tmp_path / "rom.md", game))
        return harnesses[-1]

    yield create_harness
    for harness in harnesses:  # a failure's traceback would keep the process's one emulator alive
        del harness.emulator


def run_scripted_policy(harness):
    """Act every 4 frames until the episode ends."""
    while not harness.done and harness.frame_count < 18000:
        before = harness.x
        should_jump = any(0 < edge - before % PERIOD <= 64 for edge in WALLS + PITS)
        harness.run_frames("RIGHT+B" if should_jump and harness.frame_count % 8 else "RIGHT", 4)
        if harness.x == before and 0 < GATE - before % PERIOD <= 32:
            harness.run_frames("LEFT", 12)


def test_holding_right_finishes_the_rom_without_obstacles(create_harness):
    harness = create_harness(has_obstacles=False)
    harness.reset()
    harness.run_frames("RIGHT", 3000)
    assert (harness.frame_count, round(harness.score, 1)) == (2372, 9868.2)


@pytest.mark.parametrize(("game", "level_count"), [("sonic1", 17), ("sonic2", 18), ("sonic3k", 23)])
def test_every_level_starts_before_a_wall_and_only_x_changes(create_harness, game, level_count):
    harness = create_harness(game)
    assert len(harness.levels) == level_count
    for level in harness.levels:
        harness.reset(level)
        before = harness.data.lookup_all()
        ahead = (synthetic_rom.get_terrain((x & ~7) % PERIOD) for x in range(harness.x, harness.x + PERIOD, 8))
        assert next(ahead) == synthetic_rom.FLAT, level
        assert next(kind for kind in ahead if kind != synthetic_rom.FLAT) == synthetic_rom.WALL, level
        assert len(harness.find_pixels(synthetic_rom.PALETTE[synthetic_rom.PLAYER])[0]) == 32 * 32, level
        harness.run_frames("RIGHT", 3)
        harness.run_frames("LEFT", 1)
        assert harness.data.lookup_all() == before | {"x": before["x"] + 8}, level
        assert harness.score > 0 and not harness.done, level


@pytest.mark.parametrize("button", "ABC")
def test_wall_blocks_until_a_new_press_jumps(create_harness, button):
    harness = create_harness()
    harness.reset()
    harness.run_frames(f"RIGHT+{button}", 150)
    assert harness.x == WALLS[0] - 20
    harness.run_frames("RIGHT", 4)
    harness.run_frames(f"RIGHT+{button}", 44)
    assert harness.x > WALLS[0] + 64


@pytest.mark.parametrize(("distance", "buttons", "lives"), [(48, "", 2), (8, "+B", 3), (96, "+B", 3)])
def test_pit_costs_a_life_unless_jumped(create_harness, distance, buttons, lives):
    harness = create_harness()
    harness.reset(x=PITS[0] - distance)
    harness.run_frames(f"RIGHT{buttons}", 60)
    assert (harness.data["lives"], harness.done) == (lives, lives == 2)


def test_gate_opens_only_after_backtracking_and_changes_color(create_harness):
    def list_gate_colors():
        gate_colors = (synthetic_rom.RED, synthetic_rom.MAGENTA, synthetic_rom.GREEN)
        return [color for color in gate_colors if len(harness.find_pixels(color)[0])]

    harness = create_harness()
    harness.reset(x=GATE - 120)
    assert list_gate_colors() == [synthetic_rom.RED]
    for buttons, frame_count in [("RIGHT", 30), ("RIGHT+B", 45), ("LEFT", 8), ("RIGHT", 20)]:
        harness.run_frames(buttons, frame_count)
    assert (harness.x, list_gate_colors()) == (GATE - 20, [synthetic_rom.MAGENTA])
    harness.run_frames("LEFT", 12)
    assert list_gate_colors() == [synthetic_rom.GREEN]
    harness.run_frames("RIGHT", 90)
    assert harness.x > GATE + 256
    harness.data["x"] = PERIOD + GATE - 120
    harness.run_frames("", 1)
    assert list_gate_colors() == [synthetic_rom.RED]


def test_scripted_policy_finishes_the_obstacle_course(create_harness):
    harness = create_harness()
    harness.reset()
    run_scripted_policy(harness)
    assert harness.score > 9800


def test_screen_follows_x_and_the_jump_height(create_harness):
    harness = create_harness()
    harness.reset(x=WALLS[0] - 100)
    for _ in range(3):
        wall_columns = harness.find_pixels(synthetic_rom.PALETTE[synthetic_rom.STONE])[1]
        assert wall_columns.min() == synthetic_rom.PLAYER_SCREEN_X + WALLS[0] - harness.x
        harness.run_frames("RIGHT", 1)
    harness.run_frames("B", 20)
    assert harness.find_pixels(synthetic_rom.PALETTE[synthetic_rom.PLAYER])[0].max() == synthetic_rom.GROUND_Y - 1 - 105


def test_save_state_restores_the_jump_and_the_gate(create_harness):
    def run_continuation():
        harness.run_frames("LEFT+B", 14)
        return harness.x, harness.emulator.get_screen().tobytes()

    harness = create_harness()
    harness.reset(x=GATE - 40)
    harness.run_frames("RIGHT+B", 10)
    state, expected = harness.emulator.get_state(), run_continuation()
    harness.reset("MarbleZone.Act1")
    assert harness.emulator.set_state(state)
    assert run_continuation() == expected
