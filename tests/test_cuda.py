"""Tests that need an NVIDIA GPU."""

import numpy as np
import pytest
import torch
from helpers import BANDIT_TASK, assert_same_weights, create_task_and_config, load_weights, train_tiny_run

from retrodream.algorithms.gradient_updater import GradientUpdater
from retrodream.models.agent import AgentModel
from retrodream.models.imagination import ImaginationEnv
from retrodream.training.run import Run
from retrodream.utils import cuda_graph
from retrodream.utils.device import DeviceContext

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CALL_COUNT = cuda_graph.WARMUP_CALL_COUNT + 3


def test_captured_imagined_rollout_equals_the_eager_one():
    env_family, config = create_task_and_config("airstriker")
    device = DeviceContext.select("cuda", "float32")
    model = AgentModel(config, env_family.spec).cuda()
    imagination, (_, recurrent_states) = ImaginationEnv(model, device), model.world_model.create_initial_state(8)
    captured_unroll = device.capture_cuda_graph(imagination.unroll_policy)
    exploration, no_weights = torch.tensor([1, config.q_learning.play_wander]).float().cuda(), torch.empty(0).cuda()
    for seed in range(CALL_COUNT):
        noise = imagination.sample_noise(4, 8, device.create_generator(seed))
        inputs = (*noise, exploration, no_weights, torch.randn(8, 16).cuda(), recurrent_states)
        for actual, expected in zip(captured_unroll(*inputs), imagination.unroll_policy(*inputs)):
            np.testing.assert_allclose(actual.cpu(), expected.cpu(), atol=1e-4)


@pytest.mark.parametrize("algorithm", ["q_learning", "actor_critic", "cma"])
@pytest.mark.parametrize("experience_source", ["auto", "dream"])
def test_cuda_graphs_do_not_change_the_trained_weights(algorithm, experience_source, monkeypatch):
    overrides = {"controller.learner": algorithm, "controller.where": experience_source}
    train_tiny_run(BANDIT_TASK, "captured", overrides, device="cuda")
    monkeypatch.setattr(cuda_graph, "MAX_GRAPH_COUNT", 0)
    train_tiny_run(BANDIT_TASK, "eager", overrides, device="cuda")
    assert_same_weights("captured", "eager")


def test_captured_update_is_skipped_if_its_gradient_is_not_finite():
    layer, device = torch.nn.Linear(2, 1).cuda(), DeviceContext.select("cuda")
    updater = GradientUpdater("layer", layer.parameters(), lambda x: {"loss": layer(x).sum()}, device)
    assert all(updater.apply_update([torch.ones(3, 2).cuda()], 0.1) for _ in range(CALL_COUNT))
    expected_weight = layer.weight.clone()
    assert not updater.apply_update([torch.full((3, 2), torch.nan).cuda()], 0.1)
    assert torch.equal(layer.weight, expected_weight)


def test_run_resumes_on_another_device():
    step_counts = []
    for iteration_count, device in enumerate(["cuda", "cpu", "cuda"], 1):
        train_tiny_run(BANDIT_TASK, "run", {"rounds": iteration_count}, device=device)
        step_counts.append(Run("run").load_training_state().step_count)
    assert step_counts[0] < step_counts[1] < step_counts[2]
    assert all(np.isfinite(array).all() for array in load_weights("run").values())


def test_policy_trains_on_predicted_frames():
    run = train_tiny_run(BANDIT_TASK, "run", {"predictor.widths": [8, 8], "controller.where": "dream"}, device="cuda")
    weights = load_weights(run)
    assert weights["predictor.is_trained"] and all(np.isfinite(array).all() for array in weights.values())
