import gzip
import json
import shutil
import tempfile
from pathlib import Path

import ale_py.roms
import numpy as np
import pytest
import stable_retro
import synthetic_rom
from helpers import create_task_and_config, run_cli

from retrodream.envs.retro import roms
from retrodream.envs.retro.emulator import Emulator, RomData
from retrodream.utils.errors import UserError

WAVE_ADDRESS, SHIP_Y_ADDRESS = 0xFF0254, 0xFF026A
LAST_WAVES = {1: 0x28, 2: 0x24, 3: 0x44}  # the wave index at which each Airstriker level ends


@pytest.fixture
def create_env(in_process_emulator):
    """Create and reset a task's first level in this process."""
    envs = []

    def create_env(task_name, overrides=None):
        family, _ = create_task_and_config(task_name, overrides)
        envs.append(family.create_env(family.list_levels()[0]))
        envs[-1].reset(family.list_levels()[0], seed=0)
        return envs[-1]

    yield create_env
    for env in envs:
        env.family.release_emulator()
        del env.emulator


@pytest.fixture
def custom_integration(tmp_path):
    """A copy of Airstriker's integration directory, registered as Custom-Genesis-v0."""
    source = Path(stable_retro.data.get_romfile_path("Airstriker-Genesis-v0")).parent
    directory = shutil.copytree(source, tmp_path / "integrations" / "Custom-Genesis-v0")
    stable_retro.data.Integrations.add_custom_path(str(directory.parent))
    yield directory
    stable_retro.data.Integrations.clear_custom_paths()


def store_synthetic_rom(game_id):
    (roms.get_library_directory() / game_id).mkdir(parents=True)
    (roms.get_library_directory() / game_id / "rom.md").write_bytes(synthetic_rom.build_rom("sonic1"))


def get_action(env, buttons):
    return env.spec.actions.to_env_action(env.spec.actions.parse_action(buttons))


def run_episode(env, buttons="NONE", before_step=lambda: None, max_steps=2000):
    results = []
    while len(results) < max_steps and not (results and results[-1].done):
        before_step()
        results.append(env.step(get_action(env, buttons)))
    return results


def test_airstriker_is_won_after_level_3_and_extra_lives_are_not_life_losses(create_env):
    env = create_env("airstriker")
    data, levels = env.emulator.data, []

    def move_ship_off_screen():
        data.memory.assign(SHIP_Y_ADDRESS, ">u2", 600)
        levels.append(data["level"])

    results = run_episode(env, before_step=move_ship_off_screen)
    assert env.family.defines_win and set(levels) == {1, 2, 3} and levels[-1] == 3
    assert (results[-1].won, results[-1].terminated, results[-1].truncated) == (True, True, False)
    assert data["lives"] == 5 and not any(result.life_lost for result in results)


@pytest.mark.parametrize(("level", "expected_count"), [(1, 4), (3, 6)])
def test_airstriker_counts_each_life_loss_once_and_game_over_is_not_a_win(create_env, level, expected_count):
    env = create_env("airstriker")
    data = env.emulator.data

    def skip_to_level():
        if data["level"] < level:
            data.memory.assign(WAVE_ADDRESS, ">u2", LAST_WAVES[data["level"]])

    results = run_episode(env, before_step=skip_to_level)
    assert sum(result.life_lost for result in results) == expected_count
    assert results[-1].terminated and results[-1].life_lost and data["level"] == level
    assert not any(result.won for result in results)


def test_atari_matches_stable_retro_counts_life_losses_and_leaves_no_rom_file(create_env, tmp_path, monkeypatch):
    assert roms.add_roms([ale_py.roms.get_rom_path("breakout")])[0].game == "Breakout-Atari2600-v0"
    stable_retro.data.Integrations.add_custom_path(str(roms.get_library_directory()))
    reference_env = stable_retro.make(
        "Breakout-Atari2600-v0", inttype=stable_retro.data.Integrations.ALL, render_mode=None
    )
    stable_retro.data.Integrations.clear_custom_paths()
    reference_env.reset()
    actions = [
        np.isin(reference_env.buttons, buttons).astype(np.int8) for buttons in [["BUTTON"]] * 4 + [["RIGHT"]] * 4
    ] * 250
    expected_steps = []
    while not (expected_steps and expected_steps[-1][2]):
        expected_steps.append(reference_env.step(actions[len(expected_steps)]))
    reference_env.close()

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    env = create_env("retro:Breakout-Atari2600")
    for seed in range(2):
        env.reset("Start", seed)
        life_loss_count = 0
        for action, (frame, reward, terminated, *_) in zip(actions, expected_steps):
            result = env.repeat_action(action, 1)
            life_loss_count += result.life_lost
            assert (result.reward, result.terminated, result.won) == (reward, terminated, False)
            assert np.array_equal(env.get_screen(), frame)
        assert life_loss_count == 5
    assert list((tmp_path / "temporary").iterdir()) == []


def test_atari_runs_in_worker_processes():
    roms.add_roms([ale_py.roms.get_rom_path("pong")])
    cli_result = run_cli("baseline", "retro:pong-atari2600", "--episodes", 2, "--set", "game.max_steps=150", "--json")
    episodes = json.loads(cli_result.stdout)["episodes"]
    assert [(episode["steps"], episode["score"] < 0) for episode in episodes] == [(150, True)] * 2


@pytest.mark.parametrize(
    ("suffix", "image", "frame_shape"),
    [
        (
            ".nes",
            b"NES\x1a\x02\x01".ljust(16, b"\0") + b"\x4c\x00\x80".ljust(0x7FFA, b"\0") + b"\x00\x80" * 3 + bytes(8192),
            (224, 240, 3),
        ),
        (".gb", bytes(1 << 15), (144, 160, 3)),
        (".sms", b"\x18\xfe".ljust(1 << 15, b"\0"), (192, 256, 3)),
        (".sfc", b"\x80\xfe".ljust(0x7FFC, b"\0") + b"\x00\x80".ljust(4 + (7 << 15), b"\0"), (224, 256, 3)),
    ],
    ids=["nes", "game_boy", "master_system", "snes"],
)
def test_other_cores_load_states_without_the_rom_file(in_process_emulator, suffix, image, frame_shape):
    """Each image is an idle loop. stable-retro's wheel has no test ROMs."""
    emulator = Emulator(RomData("Airstriker-Genesis-v0", suffix, image), scenario=None, skip_drawing=False)
    emulator.start_episode(emulator, emulator.core.get_state())
    assert emulator.get_screen().shape == frame_shape


@pytest.mark.parametrize(
    ("values", "expected"), [([4, 4, 3], [False, False, True]), ([0, 255, 3], [True, True, False])]
)
def test_scenario_life_loss_is_a_decrease_or_underflow_of_lives(create_env, values, expected):
    env = create_env("retro:Airstriker-Genesis")
    life_losses = []
    for lives in values:
        env.emulator.data["lives"] = lives
        life_losses.append(env.step(get_action(env, "NONE")).life_lost)
    assert life_losses == expected


def test_game_without_a_lives_variable_has_no_life_loss(create_env, custom_integration):
    data = json.loads((custom_integration / "data.json").read_text())
    data["info"]["ships"] = data["info"].pop("lives")
    (custom_integration / "data.json").write_text(json.dumps(data))
    (custom_integration / "scenario.json").write_text('{"done": {"variables": {"ships": {"op": "zero"}}}}')
    results = run_episode(create_env("retro:Custom-Genesis"))
    assert results[-1].terminated and not any(result.life_lost for result in results)


@pytest.mark.parametrize(
    ("crop", "rows", "columns"),
    [([8, 16, 100, 50], slice(16, 66), slice(8, 108)), ([8, 16, 0, 999], slice(16, None), slice(8, None))],
)
def test_scenario_crop_is_applied(create_env, custom_integration, crop, rows, columns):
    scenario = custom_integration / "scenario.json"
    scenario.write_text(json.dumps(json.loads(scenario.read_text()) | {"crop": crop}))
    env = create_env("retro:Custom-Genesis")
    np.testing.assert_array_equal(env.get_screen(), env.emulator.core.get_screen()[rows, columns])


@pytest.mark.parametrize(
    ("game_id", "expected_state"),
    [
        ("SamuraiShodown-Genesis-v0", "Level1.HaohmaruVsWanFu"),
        ("NHL94-Genesis-v0", "PenguinsVsSenators.start"),  # its default_player_state does not exist
    ],
)
def test_default_player_state_takes_precedence(game_id, expected_state):
    store_synthetic_rom(game_id)
    assert create_task_and_config(f"retro:{game_id}")[0].list_levels() == [expected_state]


@pytest.mark.parametrize("game_id", ["BonanzaBros-Genesis", "SonicTheHedgehogCustomKevin-Genesis"])
def test_experimental_and_contrib_games_run(game_id):
    store_synthetic_rom(game_id)
    cli_result = run_cli("baseline", f"retro:{game_id}", "--episodes", 1, "--set", "game.max_steps=1", "--json")
    assert cli_result.exit_code == 0, cli_result.stderr
    assert json.loads(cli_result.stdout)["episodes"][0]["steps"] == 1


def test_raw_state_loads_and_invalid_states_are_rejected(create_env, custom_integration):
    env, path = create_env("retro:Custom-Genesis"), custom_integration / "Level1.state"
    compressed_state, expected_frame = path.read_bytes(), env.get_screen()
    run_episode(env, "LEFT", max_steps=20)
    path.write_bytes(gzip.decompress(compressed_state))
    env.reset("Level1", seed=0)
    np.testing.assert_array_equal(env.get_screen(), expected_frame)
    for content, message in [(compressed_state[:99], "is corrupt"), (b"", "is empty"), (b"text", "rejects")]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            env.reset("Level1", seed=0)
