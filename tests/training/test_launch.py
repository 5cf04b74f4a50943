import pytest
from helpers import (
    BANDIT_TASK,
    RING_WALK_TASK,
    TINY_OVERRIDES,
    format_set_flags,
    load_weights,
    read_directory_files,
    run_cli,
    train_tiny_run,
)
from toy import ContextualBanditEnv

TRAIN_BANDIT_ARGS = ["train", BANDIT_TASK, "--preset", "debug", "--workers", 1, *format_set_flags(TINY_OVERRIDES)]
TRAIN_RING_WALK_ARGS = ["train", RING_WALK_TASK, "--workers", 1]


def test_conflicting_setting_is_rejected_by_name_and_changes_no_file(ring_walk_run):
    expected_files = read_directory_files(ring_walk_run.path)
    for flags, name in [
        (["--set", "vision.latents=9"], "vision.latents"),
        (["--seed", 3], "seed"),
        (["--preset", "fast"], "preset"),
    ]:
        result = run_cli(*TRAIN_RING_WALK_ARGS, "--run", ring_walk_run.path, *flags)
        assert result.exit_code == 2 and f"has {name} =" in result.stderr
    assert "has task =" in run_cli("train", BANDIT_TASK, "--run", ring_walk_run.path, "--workers", 1).stderr
    assert read_directory_files(ring_walk_run.path) == expected_files


@pytest.mark.parametrize("experience_source", ["game", "dream"])
def test_world_model_option_copies_weights(tmp_path, ring_walk_run, experience_source):
    flags = ["--world", ring_walk_run.path, "--stages", "controller", "--set", f"controller.where={experience_source}"]
    assert run_cli(*TRAIN_RING_WALK_ARGS, "--run", tmp_path / "new", *flags).exit_code == 0
    actual, expected = load_weights(tmp_path / "new"), ring_walk_run.load_best_agent()[1]["model"]
    assert all((actual[name] == expected[name]).all() for name in actual if not name.startswith("policy_head"))
    rejected = run_cli(*TRAIN_RING_WALK_ARGS, "--run", tmp_path / "other", *flags, "--set", "memory.hidden=99")
    assert rejected.exit_code == 2 and "memory.hidden" in rejected.stderr


def test_frozen_world_model_stays_frozen_when_resumed_without_flags(tmp_path, ring_walk_run):
    run = train_tiny_run(RING_WALK_TASK, tmp_path / "run", world=ring_walk_run, stages="controller")
    before = load_weights(run)
    assert run_cli(*TRAIN_RING_WALK_ARGS, "--run", run.path, "--set", "rounds=3").exit_code == 0
    changed = {name.partition(".")[0] for name, array in load_weights(run).items() if (array != before[name]).any()}
    assert changed == {"policy_head"}


@pytest.mark.parametrize("algorithm", ["q_learning", "actor_critic"])
def test_agent_of_another_run_collects_data(tmp_path, algorithm):
    world_run = train_tiny_run(RING_WALK_TASK, tmp_path / "world", {"controller.learner": algorithm})
    overrides = {"data.policies": ["agent", "random"], "data.first_steps": 700}
    run = train_tiny_run(RING_WALK_TASK, tmp_path / "new", overrides, world=world_run, stages="collect")
    assert len(list((run.path / "data").glob("*.chunk"))) == 2


def test_existing_config_file_outside_a_run_is_not_overwritten(tmp_path):
    (tmp_path / "config.toml").write_text("user data")
    assert run_cli(*TRAIN_BANDIT_ARGS, "--run", tmp_path).exit_code == 2
    assert (tmp_path / "config.toml").read_text() == "user data"


@pytest.mark.parametrize("content", ['{"name": "user data"}', "not JSON", '{"format": 1}'])
def test_foreign_manifest_is_not_overwritten(tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    result = run_cli(*TRAIN_BANDIT_ARGS, "--run", tmp_path)
    assert result.exit_code == 2 and "run.json" in result.stderr
    assert (tmp_path / "run.json").read_text() == content


def test_functions_with_the_same_name_get_separate_default_directories():
    def create_env_function(reward):
        return lambda: ContextualBanditEnv(reward=reward)

    first, second, repeated = (train_tiny_run(create_env_function(reward), None) for reward in (1, 100, 1))
    assert first.path == repeated.path != second.path
    assert first.evaluation["mean"] <= 10 < second.evaluation["mean"]


@pytest.mark.parametrize(
    ("overrides", "setting_name"),
    [
        ({"vision.frame_size": 256, "rollout.slots": 4096, "data.clip": 2500}, "rollout.slots"),
        ({"vision.batch": 10**9}, "vision.batch"),
    ],
)
def test_settings_that_exceed_memory_are_rejected_by_name(tmp_path, overrides, setting_name):
    result = run_cli(*TRAIN_BANDIT_ARGS, *format_set_flags(overrides))
    assert result.exit_code == 2 and "GB of memory" in result.stderr and setting_name in result.stderr
    assert not (tmp_path / "runs").exists()


def test_failed_first_command_does_not_block_the_corrected_one():
    assert run_cli("train", "gym:toy:Crashing-v0", "--preset", "debug", "--run", "run", "--workers", 1).exit_code == 1
    assert run_cli(*TRAIN_BANDIT_ARGS, "--run", "run").exit_code == 0
