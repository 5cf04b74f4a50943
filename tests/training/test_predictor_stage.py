import numpy as np
import pytest
from helpers import BANDIT_TASK, LEARNING_OVERRIDES, RING_WALK_TASK, assert_same_weights, load_weights, train_tiny_run

import retrodream
from retrodream.training.stages import predictor
from retrodream.training.trainer import Trainer

TINY_PREDICTOR = {"predictor.widths": [8], "predictor.round_updates": 6, "dream.batches": 2, "dream.horizon": 4}


@pytest.mark.parametrize("where", ["game", "dream"])
def test_run_interrupted_while_the_predictor_trains_equals_an_uninterrupted_one(tmp_path, monkeypatch, where):
    monkeypatch.setattr(predictor, "BLOCK_UPDATES", 4)
    overrides = TINY_PREDICTOR | {"controller.where": where}
    expected = train_tiny_run(RING_WALK_TASK, tmp_path / "expected", overrides)

    def save_and_interrupt(trainer):
        if trainer.budget.stage_name == "predictor":
            trainer.save_checkpoint()
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "save_checkpoint_if_due", save_and_interrupt)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train_tiny_run(RING_WALK_TASK, tmp_path / "actual", overrides)
    assert_same_weights(train_tiny_run(RING_WALK_TASK, tmp_path / "actual", overrides), expected)


def test_best_agent_has_the_final_predictor(predictor_run):
    best_weights, final_weights = predictor_run.load_best_agent()[1]["model"], load_weights(predictor_run)
    assert best_weights["predictor.is_trained"]
    for name in (name for name in final_weights if name.startswith("predictor.")):
        np.testing.assert_array_equal(best_weights[name], final_weights[name])


def test_time_budget_trains_the_predictor_and_an_extension_trains_it_further(tmp_path):
    run = train_tiny_run(RING_WALK_TASK, tmp_path / "run", TINY_PREDICTOR, minutes=0.02)
    state = run.load_training_state()
    train_tiny_run(RING_WALK_TASK, run, TINY_PREDICTOR, minutes=state.elapsed_seconds / 60 + 0.1)
    assert run.load_training_state().predictor_update_count > state.predictor_update_count > 0


def test_policy_trained_only_on_predicted_frames_solves_the_real_task(tmp_path):
    overrides = LEARNING_OVERRIDES | {"predictor.widths": [16], "predictor.round_updates": 300, "predictor.batch": 16}
    overrides |= {"memory.first_updates": 0, "rounds": 1}  # the MDN-RNN cannot supply the rewards
    world = train_tiny_run(BANDIT_TASK, tmp_path / "world", overrides, stages="collect,vision,memory")
    overrides |= {"controller.where": "dream", "dream.batches": 20}
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run", overrides, world=world, stages="controller")
    assert retrodream.evaluate(run, 20, workers=1, quiet=True)["mean"] >= 9  # random actions score 5
