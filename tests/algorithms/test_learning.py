import pytest
from helpers import BANDIT_TASK, LEARNING_OVERRIDES, train_tiny_run

import retrodream


@pytest.mark.parametrize("experience_source", ["game", "dream"])
@pytest.mark.parametrize("algorithm", ["q_learning", "actor_critic", "cma"])
def test_each_algorithm_solves_a_pixel_task(tmp_path, algorithm, experience_source):
    overrides = {"controller.learner": algorithm, "controller.where": experience_source}
    if experience_source == "dream":  # imagined rollouts are so short that two of them rank candidates poorly
        overrides["search.rollouts"] = 16
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run", LEARNING_OVERRIDES | overrides)
    assert retrodream.evaluate(run, 20, quiet=True)["mean"] >= 9  # a random policy scores 5, and the maximum is 10
