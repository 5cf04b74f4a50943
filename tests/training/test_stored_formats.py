import json
import shutil

import pytest
from helpers import BANDIT_TASK, FIXTURE_DIRECTORY, STORED_RUN, create_task_and_config, run_cli

import retrodream
from retrodream.training.migrations import FORMAT
from retrodream.training.run import Run
from retrodream.training.run_dataset import get_dataset_name


@pytest.mark.parametrize("run_format", [1, 2, 3, 4])
def test_stored_run_of_each_format_evaluates_and_resumes(tmp_path, run_format):
    directory = shutil.copytree(FIXTURE_DIRECTORY / f"format-{run_format}", tmp_path / "run")
    assert json.loads((directory / "run.json").read_text())["format"] == run_format
    assert retrodream.evaluate(directory, 10, quiet=True)["mean"] >= 9
    assert retrodream.dream_env(directory).reset(seed=0)[0].shape == (20,)
    step_count = Run(directory).load_training_state().step_count
    run = retrodream.train(BANDIT_TASK, directory, overrides={"rounds": 3}, workers=1, quiet=True)
    assert run.load_training_state().step_count > step_count > 0
    assert retrodream.evaluate(run, 10, quiet=True)["mean"] >= 9


def test_run_of_a_newer_format_is_rejected(tmp_path):
    directory = shutil.copytree(STORED_RUN, tmp_path / "run")
    (directory / "run.json").write_text(json.dumps({"format": FORMAT + 1, "unknown_key": "value"}))
    for args in (["evaluate", directory], ["train", BANDIT_TASK, "--run", directory, "--workers", 1]):
        result = run_cli(*args)
        assert result.exit_code == 2 and "Upgrade retrodream" in result.stderr


@pytest.mark.parametrize(
    ("task", "expected_name"),
    [
        ("airstriker", "airstriker_464c9a44"),
        ("coinrun", "coinrun_8160f66c"),  # its preset sets game.view, which is part of the hash
        (BANDIT_TASK, "gym_toy_Beacon_v0_c2dfc4ab"),
    ],
)
def test_mongodb_dataset_names_equal_those_of_release_0_4_0(task, expected_name):
    env_family, config = create_task_and_config(task, preset="fast")
    assert get_dataset_name(config, env_family.spec, env_fingerprint=None) == expected_name
