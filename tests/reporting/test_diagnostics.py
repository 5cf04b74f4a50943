from functools import partial

import torch
from helpers import (
    BANDIT_TASK,
    LEARNING_OVERRIDES,
    RING_WALK_TASK,
    TINY_OVERRIDES,
    format_set_flags,
    run_cli,
    train_tiny_run,
)
from toy import ContextualBanditEnv, RandomTransitionEnv

from retrodream.reporting.report import analyze_run
from retrodream.utils.device import export_state_dict


def list_failed_checks(run, env_function=None):
    return [result.name for result in analyze_run(run, env_function=env_function).diagnostics if not result.is_healthy]


def test_accurate_world_model_passes_every_check(predictor_run):
    assert list_failed_checks(predictor_run) == []


def test_latent_collapse_is_printed_when_training_ends():
    overrides = TINY_OVERRIDES | {"vision.beta": 1e6, "vision.first_updates": 300, "evaluation.report": True}
    stderr = run_cli("train", RING_WALK_TASK, "--preset", "debug", *format_set_flags(overrides)).stderr
    assert "The latent has collapsed" in stderr and "Lower vision.beta" in stderr


def test_diagnostics_detect_an_untrained_dynamics_model(tmp_path):
    overrides = {"vision.first_updates": 300, "vision.beta": 1, "memory.first_updates": 0, "rounds": 1}
    assert list_failed_checks(train_tiny_run(RING_WALK_TASK, tmp_path / "run", overrides)) == ["prediction", "detail"]


def test_diagnostics_detect_a_blurry_dream(ring_walk_run):
    assert list_failed_checks(ring_walk_run) == ["detail"]


def test_diagnostics_detect_overfitting(tmp_path):
    overrides = {
        "data.first_steps": 1,
        "data.clip": 12,
        "rollout.slots": 4,
        "vision.first_updates": 300,
        "vision.beta": 1,
        "vision.spots": 0,  # adjacent positions must not have similar latents
    }
    overrides |= {"memory.hidden": 64, "memory.first_updates": 500, "memory.learning_rate": 0.01, "rounds": 1}
    run = train_tiny_run(RandomTransitionEnv, tmp_path / "run", overrides)
    assert "overfitting" in list_failed_checks(run, RandomTransitionEnv)


def test_diagnostics_detect_model_exploitation(tmp_path):
    overrides = LEARNING_OVERRIDES | {"controller.where": "dream", "controller.learner": "cma"}
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run", overrides)
    assert "dream" not in list_failed_checks(run)
    model, agent_state = run.load_best_agent()
    with torch.no_grad():
        model.world_model.dynamics.outcome.bias[0] += 3  # the predicted reward
    run.save_best_agent(agent_state | {"model": export_state_dict(model)})
    assert "dream" in list_failed_checks(run)


def test_diagnostics_detect_an_env_without_rewards(tmp_path):
    create_env = partial(ContextualBanditEnv, reward=0)
    assert "reward" in list_failed_checks(train_tiny_run(create_env, tmp_path / "run"), create_env)
