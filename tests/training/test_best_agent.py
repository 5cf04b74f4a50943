"""Reported scores come from complete episodes, and a life loss never raises the objective."""

import time

import numpy as np
import pytest
from helpers import BANDIT_TASK, train_tiny_run
from toy import ContextualBanditEnv, LivesEnv, RingWalkEnv


class StepCostEnv(RingWalkEnv):
    """Every complete episode scores -400."""

    def step(self, action):
        time.sleep(0.001)
        observation, *_ = super().step(action)
        return observation, -1.0, self.step_count == 400, False, {}


class LongEpisodeEnv(ContextualBanditEnv):
    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, self.step_count == 300, False, {}


def test_best_agent_has_the_highest_validation_score(tmp_path):
    overrides = {"rounds": 1, "controller.learner": "cma", "search.generations": 6, "search.step_size": 5.0}
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run", overrides)
    scores = [row["score"] for row in run.read_log("metrics.jsonl") if row["stage"] == "game"]
    assert len(scores) == 6
    assert np.mean(run.load_best_agent()[1]["training_state"]["recent_scores"][-2:]) == max(scores)


def test_short_budget_reports_only_complete_episodes_and_a_baseline(tmp_path):
    overrides = {"evaluation.episodes": 16, "evaluation.baseline_episodes": 8}
    run = train_tiny_run(StepCostEnv, tmp_path / "run", overrides, minutes=0.02)
    assert {episode["score"] for episode in run.evaluation["episodes"]} == {-400}
    assert len(run.evaluation["episodes"]) < 16
    assert run.load_training_state().baseline_scores == {"random": -400}


def test_extension_shorter_than_an_episode_replaces_the_agent(tmp_path):
    run = train_tiny_run(LongEpisodeEnv, tmp_path / "run", {"rounds": 1})
    train_tiny_run(LongEpisodeEnv, run, {"rounds": 2})
    assert run.load_best_agent()[1]["training_state"]["step_count"] == run.load_training_state().step_count


def test_extension_shorter_than_an_episode_is_compared_with_the_best_agent(tmp_path):
    run = train_tiny_run(LongEpisodeEnv, tmp_path / "run", {"rounds": 12})
    episodes = run.read_log("episodes.jsonl")
    train_tiny_run(LongEpisodeEnv, run, {"rounds": 13})
    assert run.read_log("episodes.jsonl") == episodes != []
    last_comparison = [row for row in run.read_log("metrics.jsonl") if row["stage"] == "game"][-1]
    assert last_comparison["steps"] == run.load_training_state().step_count


@pytest.mark.parametrize("algorithm", ["q_learning", "cma"])
def test_rewards_after_a_life_loss_do_not_select_the_agent(tmp_path, algorithm):
    run = train_tiny_run(LivesEnv, tmp_path / "run", {"controller.learner": algorithm})
    assert max(run.load_training_state().recent_scores) <= 4  # the first life lasts four steps
    assert all(row["best_fitness"] <= 4 for row in run.read_log("metrics.jsonl") if "best_fitness" in row)
    assert max(row["score"] for row in run.read_log("episodes.jsonl")) > 4
    assert [episode["life_loss_count"] for episode in run.evaluation["episodes"]] == [2, 2]
    assert "win_rate" not in run.evaluation and "won" not in run.evaluation["episodes"][0]


def test_airstriker_results_have_win_rate_and_life_loss_count(airstriker_run):
    assert airstriker_run.config.q_learning.after_death == 0
    assert airstriker_run.evaluation["win_rate"] == 0
    assert {(row["won"], row["life_loss_count"]) for row in airstriker_run.evaluation["episodes"]} == {(False, 4)}
