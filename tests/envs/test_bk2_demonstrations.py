import json
import shutil
import zipfile
from pathlib import Path

import ale_py.roms
import numpy as np
import pytest
import stable_retro
import zstandard
from helpers import create_task_and_config, run_cli, train_tiny_run

from retrodream import UserError
from retrodream.data.chunks import Chunk
from retrodream.envs.frames import resize_frame
from retrodream.envs.retro import bk2, roms
from retrodream.envs.retro import family as retro_family
from retrodream.training.migrations import migrate_chunk

PUBLIC_DEMONSTRATIONS = Path(__file__).parents[3] / "shared" / "recordings"
DEMONSTRATIONS_ONLY = {"data.first_steps": 0}


def record_bk2(path, game_id, level, steps):
    """Record with stable-retro alone. `steps` holds each step's buttons. Returns the frames and the score."""
    stable_retro.data.Integrations.add_custom_path(str(roms.get_library_directory()))
    options = {"inttype": stable_retro.data.Integrations.ALL, "use_restricted_actions": stable_retro.Actions.ALL}
    env = stable_retro.make(game_id, level, render_mode=None, **options)
    stable_retro.data.Integrations.clear_custom_paths()
    env.record_movie(str(path))
    (frame, _), frames, score = env.reset(), [], 0
    for buttons in steps:
        frames.append(frame)
        for _ in range(4):
            frame, reward, *_ = env.step(np.isin(env.buttons, buttons.split("+")))
            score += reward
    env.stop_record()
    env.close()
    return frames, score


def load_demonstration_chunks(run):
    paths = sorted((run.path / "data").glob("recording*"))
    return [Chunk.from_bytes(path.read_bytes(), path, migrate_chunk) for path in paths]


@pytest.fixture
def short_demonstration(tmp_path, in_process_emulator):
    record_bk2(tmp_path / "good.bk2", "Airstriker-Genesis-v0", "Level1", ["B", "LEFT"] * 10)
    return tmp_path / "good.bk2"


def test_replay_reproduces_frames_and_score(tmp_path, in_process_emulator):
    steps = list(np.random.default_rng(0).choice(["B", "LEFT", "RIGHT+B", "NONE"], 200))
    frames, score = record_bk2(tmp_path / "a.bk2", "Airstriker-Genesis-v0", "Level1", steps)
    run = train_tiny_run(
        "airstriker",
        tmp_path / "run",
        DEMONSTRATIONS_ONLY | {"vision.frame_size": 128},
        recordings="a.bk2",
        stages="collect",
    )
    [chunk] = load_demonstration_chunks(run)
    np.testing.assert_array_equal(chunk.frames, [resize_frame(frame, 128) for frame in frames])
    assert chunk.rewards.sum() == score > 0
    assert [run.manifest.spec.actions.names[index] for index in chunk.actions.argmax(1)] == steps


def replay_with_cli(*paths):
    cli_result = run_cli("recordings", *paths, "--replay", "--json")
    assert cli_result.exit_code == 0, cli_result.stderr
    return [(row["score"], row["steps"]) for row in json.loads(cli_result.stdout)]


def test_replay_does_not_filter_buttons(tmp_path, in_process_emulator):
    steps = ["B+Z", "NONE", "B+Z+LEFT+RIGHT", "UP+DOWN"] * 50
    frames, score = record_bk2(tmp_path / "a.bk2", "Airstriker-Genesis-v0", "Level1", steps)
    overrides = DEMONSTRATIONS_ONLY | {"vision.frame_size": 128}
    [chunk] = load_demonstration_chunks(
        train_tiny_run("airstriker", tmp_path / "run", overrides, recordings="a.bk2", stages="collect")
    )
    np.testing.assert_array_equal(chunk.frames, [resize_frame(frame, 128) for frame in frames])
    assert score > 0 and replay_with_cli("a.bk2") == [(score, 200)]
    assert f"score {score:,.1f} in 200 steps" in " ".join(run_cli("recordings", "a.bk2", "--replay").stdout.split())


def test_replay_scores_several_games_and_test_levels_and_names_missing_roms(
    tmp_path, add_sonic_roms, in_process_emulator
):
    add_sonic_roms("sonic1", "sonic2")
    roms.add_roms([ale_py.roms.get_rom_path("breakout")])
    record_bk2(tmp_path / "a.bk2", roms.SONIC_GAMES["sonic1"], "GreenHillZone.Act2", ["RIGHT"] * 10)
    _, breakout_score = record_bk2(
        tmp_path / "b.bk2", "Breakout-Atari2600-v0", "Start", ["BUTTON", "RIGHT", "LEFT"] * 40
    )
    record_bk2(tmp_path / "c.bk2", roms.SONIC_GAMES["sonic2"], "EmeraldHillZone.Act1", ["RIGHT"])
    shutil.rmtree(roms.get_library_directory() / roms.SONIC_GAMES["sonic2"])
    cli_result = run_cli("recordings", tmp_path, "--replay", "--json")
    sonic, breakout = json.loads(cli_result.stdout)
    assert sonic["score"] > 0 and sonic["steps"] == 10
    assert (breakout["score"], breakout["steps"]) == (breakout_score, 120)
    assert "c.bk2 cannot be replayed: The ROM of sonic2 is missing" in cli_result.stderr
    assert run_cli("recordings", "c.bk2", "--replay").exit_code == 2


@pytest.mark.parametrize("task_name", ["airstriker", "retro:Breakout-Atari2600"])
def test_start_recording_replays_to_the_same_frames_and_rewards(tmp_path, in_process_emulator, task_name):
    roms.add_roms([ale_py.roms.get_rom_path("breakout")])
    family, _ = create_task_and_config(task_name, {"game.actions": "pad"})
    env, level, rng = family.create_env(family.list_levels()[0]), family.list_levels()[0], np.random.default_rng(0)
    env.reset(level, seed=0)
    env.start_recording(tmp_path / "a.bk2")
    frames, results = [], []
    # Includes forbidden combinations and sticky actions, and passes the first saved start state.
    while len(results) < 160 and not (results and results[-1].done):
        frames.append(env.get_observation(64))
        results.append(env.step(rng.random(len(env.emulator.rom.pad)) < 0.3))
    env.reset(level, seed=1)  # completes the file
    [info], _ = bk2.find_demonstrations([tmp_path / "a.bk2"])
    [chunk] = family.replay_demonstration(info, 64)
    del env
    family.release_emulator()
    np.testing.assert_array_equal(chunk.frames, frames)
    assert chunk.rewards.tolist() == [result.reward for result in results]
    assert chunk.life_lost.tolist() == [result.life_lost for result in results]
    assert len(chunk.start_states) == 1 and chunk.life_lost.any()


@pytest.mark.parametrize(
    ("level", "expected_step_count"), [("AngelIslandZone.Act1", 160), ("FlyingBatteryZone.Act1", 151)]
)
def test_only_angel_island_continues_past_an_act_change_to_a_test_level(
    tmp_path, add_sonic_roms, in_process_emulator, monkeypatch, level, expected_step_count
):
    add_sonic_roms("sonic3k")
    record_bk2(tmp_path / "a.bk2", roms.SONIC_GAMES["sonic3k"], level, ["RIGHT"] * 160)
    family, _ = create_task_and_config("sonic")
    [info], _ = bk2.find_demonstrations([tmp_path / "a.bk2"])
    monkeypatch.setattr(retro_family, "MAX_CHUNK_STEPS", 150)
    chunk_iterator = family.replay_demonstration(info, 16)
    step_count = len(next(chunk_iterator).rewards)
    family.create_env(level).emulator.data["act"] = 1
    step_count += sum(len(chunk.rewards) for chunk in chunk_iterator)
    family.release_emulator()
    assert step_count == expected_step_count


def test_game_id_without_a_version_suffix_is_kept(short_demonstration):
    for name, expected in [("BonanzaBros-Genesis",) * 2, ("Airstriker-Genesis", "Airstriker-Genesis-v0")]:
        path = rewrite_member(
            short_demonstration,
            "Header.txt",
            lambda text, name=name: text.replace(b"Airstriker-Genesis-v0", name.encode()),
        )
        assert bk2.read_input_log(path).game == expected


def test_duplicate_demonstration_is_imported_once(tmp_path, short_demonstration):
    shutil.copy(short_demonstration, tmp_path / "COPY.BK2")
    for _ in range(2):
        run = train_tiny_run(
            "airstriker", tmp_path / "run", DEMONSTRATIONS_ONLY, recordings=["good.bk2", "COPY.BK2"], stages="vision"
        )
        assert [len(chunk.rewards) for chunk in load_demonstration_chunks(run)] == [20]


def test_invalid_file_does_not_abort_the_import(tmp_path, short_demonstration, caplog):
    (tmp_path / "cut.bk2").write_bytes(short_demonstration.read_bytes()[:500])
    run = train_tiny_run("airstriker", tmp_path / "run", DEMONSTRATIONS_ONLY, recordings=tmp_path, stages="collect")
    assert len(load_demonstration_chunks(run)) == 1 and "cut.bk2 is truncated" in caplog.text
    listing = run_cli("recordings", tmp_path, "--json")
    assert json.loads(listing.stdout) == [
        {"path": str(short_demonstration), "game": "Airstriker-Genesis-v0", "frames": 81}
    ]
    assert "cut.bk2" in listing.stderr


def rewrite_member(path, member, transform):
    with (
        zipfile.ZipFile(path) as source,
        zipfile.ZipFile(path.with_name("bad.bk2"), "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, transform(source.read(name)) if name == member else source.read(name))
    return path.with_name("bad.bk2")


@pytest.mark.parametrize(
    ("member", "transform", "message"),
    [
        ("Input Log.txt", lambda log: log[:-30], "truncated"),
        ("Input Log.txt", lambda log: b"\n".join([*log.splitlines()[:3], b"[/Input]"]), "no frame after the reset"),
        ("Input Log.txt", lambda log: log.replace(b"P1 B|", b"P1 B|P2 B|"), "two-player"),
        ("Header.txt", lambda header: header.replace(b"Retro", b"BizHawk v2.0"), "not recorded by stable-retro"),
        ("Header.txt", lambda header: header.replace(b"Airstriker", b"Columns"), "Columns-Genesis-v0"),
        ("Core.bin", lambda state: bytes(len(state)), "rejects this save state"),
        ("Core.bin", lambda state: bytes(bk2.MAX_BYTES + 1), "over the limit"),
    ],
)
def test_invalid_demonstration_is_rejected_with_its_path(short_demonstration, member, transform, message):
    path = rewrite_member(short_demonstration, member, transform)
    cli_result = run_cli("train", "airstriker", "--preset", "debug", "--recordings", path)
    assert cli_result.exit_code == 2 and "bad.bk2" in cli_result.stderr and message in cli_result.stderr


def test_a_and_c_map_to_b_and_test_levels_are_excluded(tmp_path, add_sonic_roms, in_process_emulator, caplog):
    add_sonic_roms("sonic1")
    record_bk2(tmp_path / "train.bk2", roms.SONIC_GAMES["sonic1"], "GreenHillZone.Act1", ["A", "RIGHT+C", "B", "DOWN"])
    # The level is read from the save state, not from the file name.
    record_bk2(tmp_path / "GreenHillZone.Act1.bk2", roms.SONIC_GAMES["sonic1"], "GreenHillZone.Act2", ["RIGHT"] * 9)
    run = train_tiny_run(
        "sonic",
        tmp_path / "run",
        DEMONSTRATIONS_ONLY | {"game.actions": "buttons"},
        recordings=tmp_path,
        stages="collect",
    )
    assert [chunk.actions.tolist() for chunk in load_demonstration_chunks(run)] == [
        [[1, 0, 0, 0], [1, 0, 0, 1], [1, 0, 0, 0], [0, 1, 0, 0]]
    ]
    assert "GreenHillZone.Act2 is a test level" in caplog.text


def test_episodes_start_from_demonstration_states(tmp_path, add_sonic_roms, in_process_emulator):
    add_sonic_roms("sonic1")
    record_bk2(tmp_path / "a.bk2", roms.SONIC_GAMES["sonic1"], "GreenHillZone.Act1", ["RIGHT"] * 160)
    overrides = {"rollout.recording_starts": 1, "game.max_steps": 10, "rounds": 1}
    with pytest.raises(UserError, match="needs recordings"):
        train_tiny_run("sonic", tmp_path / "run", overrides)
    run = train_tiny_run("sonic", tmp_path / "run", overrides, recordings="a.bk2")
    assert run.read_log("episodes.jsonl") == []  # episodes from a start state are not scored
    family, _ = create_task_and_config("sonic")
    family.start_states = run.load_start_states()
    [start] = family.start_states.values()
    assert not any(zstandard.decompress(start["state"].tobytes())[200_000:])  # no uninitialized memory after the state
    env = family.create_env("GreenHillZone.Act1")
    env.reset("GreenHillZone.Act1", 0, *family.start_states)
    assert env.emulator.data["x"] == 80 + 150 * 16
    assert env.step(env.convert_buttons(["RIGHT"])).reward == pytest.approx(16 * 9000 / (0x2560 - 80))
    family.release_emulator()


@pytest.mark.skipif(not PUBLIC_DEMONSTRATIONS.exists(), reason="the public demonstrations are not available")
def test_public_demonstrations_are_imported(tmp_path, add_sonic_roms):
    listing = json.loads(run_cli("recordings", PUBLIC_DEMONSTRATIONS, "--json").stdout)
    assert [row["game"] for row in listing] == ["sonic3k", "sonic1"] and listing[1]["frames"] == 3192
    add_sonic_roms("sonic1", "sonic3k")
    run = train_tiny_run(
        "sonic", tmp_path / "run", DEMONSTRATIONS_ONLY, recordings=PUBLIC_DEMONSTRATIONS, stages="collect"
    )
    assert [chunk.rewards.sum() > 1000 for chunk in load_demonstration_chunks(run)] == [True, True]
