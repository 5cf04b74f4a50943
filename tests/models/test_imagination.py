import contextlib

import numpy as np
import pytest
import torch
from helpers import CPU_FLOAT32, create_task_and_config

from retrodream.data.chunks import Chunk, SequenceSampler
from retrodream.models.agent import AgentModel
from retrodream.models.imagination import ImaginationEnv
from retrodream.models.mdn_rnn import advance_time_features, split_state
from retrodream.models.pixel_world_model import PixelWorldModel
from retrodream.utils.device import DeviceContext


@pytest.mark.parametrize("warmup_steps", [0, 10])
def test_start_state_has_the_time_features_of_its_episode_step(warmup_steps):
    env_family, config = create_task_and_config("airstriker", {"dream.warm_up": warmup_steps})
    is_first, zeros, all_false = np.arange(60) % 30 == 0, np.zeros(60, "f"), np.zeros(60, bool)
    actions, latents = np.zeros((60, env_family.spec.actions.size), "f"), np.zeros((60, config.vision.latents), "f")
    sampler = SequenceSampler([Chunk(zeros, actions, zeros, all_false, all_false, is_first, is_first)])
    world_model = ImaginationEnv(AgentModel(config, env_family.spec), CPU_FLOAT32).world_model
    _, recurrent_states = world_model.infer_start_states(sampler, latents, np.array([0, 25, 30, 33]))
    expected = advance_time_features(torch.zeros(4, config.memory.clock), torch.tensor([[0], [25], [0], [3]]))
    torch.testing.assert_close(split_state(recurrent_states, config.memory.hidden)[0], expected)


@pytest.mark.parametrize("task", ["airstriker", "carracing"])
@pytest.mark.parametrize("algorithm", ["q_learning", "cma"])
def test_imagined_rollout_stays_on_its_device_and_reads_no_value_on_the_host(task, algorithm):
    """A CUDA graph requires both. On the meta device, reading a value or mixing devices raises."""
    overrides = {"game.actions": "continuous", "controller.learner": algorithm, "predictor.widths": []}
    env_family, config = create_task_and_config(task, overrides)
    model, device = AgentModel(config, env_family.spec).to("meta"), DeviceContext(torch.device("meta"), torch.bfloat16)
    with torch.device("meta"):
        state = torch.zeros(5, 16), torch.zeros(5, model.world_model.dynamics.core.state_size)
        noise, exploration = (
            (torch.zeros(3, 5, 17 + env_family.spec.actions.size), torch.zeros(3, 5, 16)),
            torch.ones(2),
        )
        weights = torch.zeros(5, len(model.policy_head.flatten_parameters())) if algorithm == "cma" else torch.empty(0)
    outputs = ImaginationEnv(model, device).unroll_policy(*noise, exploration, weights, *state)
    assert {output.device.type for output in outputs} == {"meta"}
    assert outputs[0].shape == (4, 5, model.policy_head.feature_size)


def test_predicted_rollout_stays_on_its_device_and_reads_no_value_on_the_host(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())  # unsupported on meta
    env_family, config = create_task_and_config("airstriker")
    model, device = AgentModel(config, env_family.spec).to("meta"), DeviceContext(torch.device("meta"), torch.float32)
    world_model = PixelWorldModel(model.world_model, model.predictor, device)
    state = world_model.create_initial_state(5)
    with torch.device("meta"):
        noise = torch.zeros(2, 5, world_model.uniform_noise_size + env_family.spec.actions.size), torch.zeros(2, 5, 0)
        exploration, no_weights = torch.ones(2), torch.empty(0)
    outputs = ImaginationEnv(model, device, 1, world_model).unroll_policy(*noise, exploration, no_weights, *state)
    assert {output.device.type for output in outputs} == {"meta"}
    assert [output.shape for output in outputs[4:]] == [tensor.shape for tensor in state]
