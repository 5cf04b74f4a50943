from helpers import BANDIT_TASK, LEARNING_OVERRIDES, train_tiny_run
from toy import RandomTransitionEnv

from retrodream.algorithms.dyna import MAX_SAMPLE_COUNT, MIN_SAMPLE_COUNT, DynaSchedule


def test_dyna_updates_continue_only_while_they_improve_the_policy(tmp_path):
    def measure_improvements(run_name, task):
        overrides = {
            "controller.learner": "actor_critic",
            "controller.hidden": [16],
            "actor_critic.learning_rate": 2e-4,
            "actor_critic.segment": 16,
            "rounds": 1,
        }
        run = train_tiny_run(task, tmp_path / run_name, LEARNING_OVERRIDES | overrides)
        return [row["gain"] for row in run.read_log("metrics.jsonl") if row["stage"] == "dream"]

    predictable = measure_improvements("predictable", BANDIT_TASK)
    unpredictable = measure_improvements("unpredictable", RandomTransitionEnv)
    assert len(predictable) > len(unpredictable) >= MIN_SAMPLE_COUNT
    assert min(predictable) > 0


def test_dyna_backoff_doubles_and_resets():
    schedule, update_iterations = DynaSchedule(), []
    for iteration_index in range(20):
        while iteration_index >= schedule.next_iteration:
            update_iterations.append(iteration_index)
            schedule.record_improvement(-0.01, iteration_index)
    assert update_iterations == [index for index in (0, 1, 3, 7, 15) for _ in range(MIN_SAMPLE_COUNT)]
    for _ in range(MAX_SAMPLE_COUNT):
        schedule.record_improvement(0.01, iteration_index)
    assert schedule.backoff_iterations == 0
