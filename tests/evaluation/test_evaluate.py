import pytest
from helpers import run_cli, train_tiny_run
from toy import RingWalkEnv

import retrodream


def test_evaluation_depends_on_the_seed_and_not_on_the_worker_count(airstriker_run):
    def evaluate_episodes(seed, workers):
        return retrodream.evaluate(airstriker_run, 3, seed=seed, workers=workers, quiet=True)["episodes"]

    assert evaluate_episodes(5, 1) == evaluate_episodes(5, 2) != evaluate_episodes(6, 2)


@pytest.mark.parametrize("algorithm", ["q_learning", "cma"])
def test_adaptation_budget_below_one_episode_reports_a_complete_episode(tmp_path, algorithm):
    run = train_tiny_run(RingWalkEnv, tmp_path / "run", {"controller.learner": algorithm, "rounds": 1})
    result = retrodream.evaluate(run, adapt=7, env=RingWalkEnv, workers=1, quiet=True)
    assert [episode["steps"] for episode in result["episodes"]] == [40]


@pytest.mark.parametrize("flags", [["--split", "test"], ["--level", "default"], ["--adapt", 100]])
def test_imagined_evaluation_rejects_real_environment_options(ring_walk_run, flags):
    result = run_cli("evaluate", ring_walk_run.path, "--dream", *flags)
    assert result.exit_code == 2 and f"{flags[0]} applies only to the game" in result.stderr
