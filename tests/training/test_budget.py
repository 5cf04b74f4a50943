import time

from helpers import BANDIT_TASK, read_directory_files, run_cli, train_tiny_run
from toy import ContextualBanditEnv

import retrodream


class SlowStartEnv(ContextualBanditEnv):
    def reset(self, **options):
        if not hasattr(self, "step_count"):
            time.sleep(0.25)
        return super().reset(**options)


def test_finished_run_is_unchanged_until_its_budget_increases(tmp_path):
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run")
    expected_files, args = read_directory_files(run.path), ["train", BANDIT_TASK, "--run", run.path, "--workers", 1]
    assert "used its budget" in run_cli(*args).stderr
    assert read_directory_files(run.path) == expected_files
    assert run_cli(*args, "--set", "rounds=3").exit_code == 0
    assert run.load_training_state().iteration.index == 2


def test_any_time_budget_produces_an_agent_and_a_larger_one_resumes(tmp_path):
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run", minutes=0.001)
    state = run.load_training_state()
    assert run.config.rounds is None
    assert retrodream.evaluate(run, 2, quiet=True)["steps"] == 20
    resumed = train_tiny_run(BANDIT_TASK, run, minutes=state.elapsed_seconds / 60 + 0.15)
    assert resumed.load_training_state().step_count > state.step_count


def test_article_preset_produces_an_agent_under_a_small_budget(tmp_path):
    overrides = {"evaluation.report": False, "game.max_steps": 30, "rollout.slots": 4}
    run = retrodream.train(
        "airstriker", tmp_path / "run", preset="article", minutes=0.3, overrides=overrides, workers=1, quiet=True
    )
    assert run.load_best_agent()[1]["training_state"]["trained_stages"] == ["vision", "memory", "controller"]
    assert retrodream.evaluate(run, 1, quiet=True)["steps"] == 30


def test_startup_time_is_not_charged_to_the_collect_stage(tmp_path):
    run = train_tiny_run(SlowStartEnv, tmp_path / "run", minutes=0.3, stages="collect")
    assert run.load_training_state().step_count >= 300
