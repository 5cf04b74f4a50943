import json

import numpy as np
import pytest
import stable_retro
import synthetic_rom
from helpers import (
    TINY_OVERRIDES,
    create_collector,
    create_task_and_config,
    format_set_flags,
    read_directory_files,
    run_cli,
    train_tiny_run,
)

import retrodream
from retrodream.envs.retro import roms
from retrodream.envs.retro.sonic import TEST_LEVELS
from retrodream.evaluation import adaptation
from retrodream.evaluation.strategies import JerkStrategy
from retrodream.models.policy import PolicyInput
from retrodream.rollout.episodes import EpisodeSpec, EpisodeStats
from retrodream.rollout.scripted_policies import ConstantPolicy
from retrodream.training.trainer import Trainer

SHORT_EPISODES = {"game.max_steps": 40}


def test_levels_and_spec_match_the_contest(add_sonic_roms):
    add_sonic_roms()
    family, _ = create_task_and_config("sonic")
    assert (len(family.list_levels("train")), sorted(family.list_levels("test"))) == (47, sorted(TEST_LEVELS))
    assert (family.spec.repeat, family.spec.max_steps) == (4, 4500)
    assert create_task_and_config("sonic", preset="article")[0].spec.actions.names == ["B", "DOWN", "LEFT", "RIGHT"]


def test_keyboard_action_maps_a_and_c_to_b(add_sonic_roms):
    add_sonic_roms("sonic1")
    family, _ = create_task_and_config("sonic")
    assert family.spec.actions.names[family.find_keyboard_action({"RIGHT", "C"}).argmax()] == "RIGHT+B"


def test_all_58_levels_score_in_one_mixed_batch(add_sonic_roms):
    add_sonic_roms()
    levels = [level for names in create_task_and_config("sonic")[0].splits.values() for level in names]
    result = retrodream.baseline("sonic", "hold:RIGHT", 1, levels=levels, overrides={"game.max_steps": 5}, quiet=True)
    assert len(result["levels"]) == 58
    assert all(level["mean"] > 0 for level in result["levels"].values())
    assert result["verified_rom"] is False


def test_holding_right_scores_the_reference_value(add_sonic_roms):
    add_sonic_roms("sonic1")
    cli_result = run_cli(
        "baseline", "sonic", "--policy", "hold:right", "--level", "greenhillzone.act1", "--episodes", 1, "--json"
    )
    [episode] = json.loads(cli_result.stdout)["episodes"]
    assert (episode["level"], episode["steps"]) == ("GreenHillZone.Act1", 593)
    assert episode["score"] == pytest.approx(9868.2, abs=0.05)


@pytest.mark.parametrize("short_name", roms.SONIC_GAMES)
def test_reward_matches_the_contest_script(add_sonic_roms, in_process_emulator, short_name):
    """On every level, with RAM changed as the real games change it: acts, lives, special stages, the finish."""
    add_sonic_roms(short_name)
    family, game_id = create_task_and_config("sonic")[0], roms.SONIC_GAMES[short_name]
    levels, rng = stable_retro.data.list_states(game_id), np.random.default_rng(0)
    env = family.create_env(levels[0])
    script = stable_retro.data.GameData()
    env.emulator.core.configure_data(script)
    assert script.load(*(env.emulator.rom.get_file_path(name) for name in ("data.json", "contest.json")))
    endings = [
        {"lives": 2},
        {"x": 0x7000},
        *({"sonic2": [{"game_mode": 16}], "sonic3k": [{"special_stage": 1}]}.get(short_name, [])),
    ]
    for index, level in enumerate(levels * len(endings)):
        env.reset(level, 0)
        script.reset()
        script.update_ram()
        x, act, screen_x = (script[name] for name in ("x", "act", "screen_x"))
        changes = [{"x": x + rng.integers(400)}, {"x": x - 9}, {"lives": 4}, {"x": x + 700}, {"lives": 4}]
        changes += [{"act": 1 - act, "x": x + 200, "screen_x": max(screen_x - 300, 0)}, {"x": x + 300}] * (
            short_name == "sonic3k"
        )
        for change in [*changes, endings[index // len(levels)]]:
            for name, value in change.items():
                script[name] = int(value)
            script.update_ram()
            result = env.reward_function.evaluate_frame(script)
            expected = (pytest.approx(script.current_reward(), abs=0.01), script.is_done())
            assert (result.reward, result.done) == expected, (level, change)
            assert (result.life_lost, result.won) == (change == {"lives": 2}, change == {"x": 0x7000}), (level, change)
        assert result.terminated and not result.truncated
    family.release_emulator()


def test_first_frame_is_sticky_with_probability_one_quarter(add_sonic_roms, in_process_emulator):
    add_sonic_roms("sonic1")
    family, _ = create_task_and_config("sonic")
    env, (right, noop) = (
        family.create_env("GreenHillZone.Act1"),
        (family.spec.actions.to_env_action(family.spec.actions.parse_action(name)) for name in ("RIGHT", "NONE")),
    )
    env.reset("GreenHillZone.Act1", seed=1)
    has_moved = [(env.step(right), env.step(noop).reward > 0)[1] for _ in range(300)]
    assert np.mean(has_moved) == pytest.approx(0.25, abs=0.07)
    family.release_emulator()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["baseline", "sonic", "--level", "GreenHilZone.Act1"], "Did you mean 'GreenHillZone.Act1'?"),
        (["baseline", "sonic", "--level", "HillTopZone.Act2"], "sonic2, whose ROM is missing"),
        (["train", "sonic", "--set", "game.levels=GreenHillZone.Act2"], "is a test level"),
        (["train", "sonic", "--set", "rollout.curriculum=GreenHillZone.Act2"], "is a test level"),
    ],
)
def test_invalid_level_is_rejected(add_sonic_roms, arguments, message):
    add_sonic_roms("sonic1")
    cli_result = run_cli(*arguments)
    assert cli_result.exit_code == 2 and message in cli_result.stderr


def test_cli_adds_a_rom_trains_and_evaluates_on_test_levels(tmp_path):
    (tmp_path / "SONIC.BIN").write_bytes(synthetic_rom.build_rom("sonic1", has_obstacles=True))
    assert run_cli("rom", "add", "SONIC.BIN").exit_code == 2
    assert "unverified" in run_cli("rom", "add", "SONIC.BIN", "--as", "sonic1").stdout
    assert run_cli("rom", "list").stdout.split()[:2] == ["sonic1", "unverified"]
    flags = format_set_flags(TINY_OVERRIDES | SHORT_EPISODES | {"data.first_steps": 800})
    assert run_cli("train", "sonic", "--preset", "debug", *flags).exit_code == 0
    result = json.loads(run_cli("evaluate", "runs/sonic", "--split", "test", "--episodes", 2, "--json").stdout)
    assert result["levels"].keys() == set(TEST_LEVELS[:4]) and len(result["episodes"]) == 8
    assert result["verified_rom"] is False
    collected_levels = {
        json.loads(line)["level"] for line in (tmp_path / "runs/sonic/episodes.jsonl").read_text().splitlines()
    }
    assert len(collected_levels) > 1 and collected_levels.isdisjoint(TEST_LEVELS)


@pytest.mark.parametrize(("score", "is_unlocked"), [(1e9, False), (-1, True)])
def test_curriculum_unlocks_all_levels_at_its_score_threshold(tmp_path, add_sonic_roms, score, is_unlocked):
    add_sonic_roms("sonic1")
    overrides = {"rollout.curriculum": ["MarbleZone.Act1"], "rollout.curriculum_score": score, "game.max_steps": 10}
    run = train_tiny_run("sonic", tmp_path / "run", overrides | {"rounds": 3})
    levels = [row["level"] for row in run.read_log("episodes.jsonl")]
    assert set(levels[:16]) == {"MarbleZone.Act1"}
    assert (len(set(levels)) > 1) == is_unlocked


def test_shaped_return_is_max_progress_and_the_score_is_unshaped(add_sonic_roms):
    add_sonic_roms("sonic1")
    actions = create_task_and_config("sonic")[0].spec.actions
    with create_collector("sonic") as collector:
        collector.submit_episodes([EpisodeSpec("GreenHillZone.Act1", 0, max_steps=30)])
        for buttons, step_count in (("RIGHT", 21), ("LEFT", 10)):
            collector.set_policy(ConstantPolicy(actions.parse_action(buttons)))
            episodes = collector.collect_rollout(step_count).finished
    assert episodes[0].score == pytest.approx(episodes[0].shaped_return / 2, rel=0.06)


def test_jerk_passes_walls(add_sonic_roms):
    add_sonic_roms("sonic1", has_obstacles=True)
    options = {"levels": "GreenHillZone.Act1", "overrides": {"game.max_steps": 150}, "quiet": True}
    scores = [episode["score"] for episode in retrodream.baseline("sonic", "jerk", 10, **options)["episodes"]]
    assert np.mean(scores) > 2 * retrodream.baseline("sonic", "hold:RIGHT", 1, **options)["mean"]


def test_jerk_backtracks_without_progress_and_replays_its_best_sequence(add_sonic_roms):
    add_sonic_roms("sonic1")
    actions = create_task_and_config("sonic")[0].spec.actions

    def list_action_names(step_count):
        policy = strategy.create_policy({0: strategy.select_parameters(strategy_state, 1, 0)})
        state, names = np.zeros((1, policy.state_size)), []
        for step in np.arange(step_count)[:, None]:
            inputs = PolicyInput(None, state, np.ones((1, actions.size)), step, np.zeros(1), [0])
            action, state, *_ = policy.select_actions(inputs)
            names.append(actions.names[action.argmax()])
        return names

    strategy, strategy_state = JerkStrategy(actions), {}
    assert list_action_names(171) == ["RIGHT"] * 100 + ["LEFT"] * 70 + ["RIGHT"]
    for name, max_score in (("B", 5), ("DOWN", 9)):
        strategy.record_episode(
            strategy_state,
            None,
            EpisodeStats(None, max_score=max_score, actions=np.array([actions.parse_action(name)] * 2)),
        )
    assert list_action_names(3) == ["DOWN", "DOWN", "NONE"]
    strategy.record_episode(
        strategy_state, strategy.select_parameters(strategy_state, 1, 0), EpisodeStats(None, score=0)
    )
    assert list_action_names(1) == ["B"]
    assert np.mean(
        [strategy.select_parameters(strategy_state, 0, seed) is not None for seed in range(400)]
    ) == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(
    ("learner", "method"), [("q_learning", None), ("actor_critic", None), ("cma", None), ("cma", "train")]
)
def test_adaptation_respects_its_budget_resumes_and_leaves_the_run_unchanged(
    tmp_path, add_sonic_roms, monkeypatch, learner, method
):
    add_sonic_roms("sonic1")
    overrides = SHORT_EPISODES | {"controller.learner": learner, "controller.hidden": [], "rounds": 1}
    run = train_tiny_run("sonic", tmp_path / "run", overrides)
    before = read_directory_files(run.path)
    options = {"levels": TEST_LEVELS[:2], "adapt": 610, "adapt_method": method, "workers": 1}
    expected = retrodream.evaluate(run, quiet=True, **options)
    for level in TEST_LEVELS[:2]:
        assert 400 <= sum(episode["steps"] for episode in expected["episodes"] if episode["level"] == level) <= 610

    def interrupt_after(save):
        def save_and_interrupt(*arguments):
            save(*arguments)
            raise KeyboardInterrupt

        return save_and_interrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "save_checkpoint_if_due", interrupt_after(Trainer.save_checkpoint))
        patch.setattr(adaptation, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(adaptation, "write_atomically", interrupt_after(adaptation.write_atomically))
        retrodream.evaluate(run, quiet=True, **options)
    flags = [f"--level={level}" for level in TEST_LEVELS[:2]] + [f"--adapt-method={method}"] * bool(method)
    resumed = run_cli("evaluate", run.path, "--adapt", 610, "--workers", 1, "--json", *flags)
    assert "resuming" in resumed.stderr.lower()
    assert json.loads(resumed.stdout)["episodes"] == expected["episodes"]
    assert read_directory_files(run.path) == before
    assert not list((tmp_path / "home" / "adapting").iterdir())


def test_scenario_family_matches_the_airstriker_family(tmp_path):
    options = {"policy": "hold:B+LEFT", "episodes": 2, "quiet": True}
    actual, expected = (
        retrodream.baseline(name, **options)["episodes"] for name in ("retro:Airstriker-Genesis", "airstriker")
    )
    for key in ("score", "steps"):
        assert [episode[key] for episode in actual] == [episode[key] for episode in expected]
    run = train_tiny_run("retro:Airstriker-Genesis-v0", tmp_path / "run", SHORT_EPISODES | {"rollout.slots": 2})
    assert run.evaluation["steps"] == 80
