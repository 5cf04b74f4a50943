import pytest
import stable_retro
import torch
from helpers import create_task_and_config
from toy import RingWalkEnv

import retrodream
from retrodream.models.agent import AgentModel
from retrodream.rollout.scoring import create_evaluation_specs


@pytest.mark.parametrize(
    ("task", "preset", "feature_size", "parameter_count", "encoder_feature_size"),
    [
        ("airstriker", "article", 2248, 8996, 9216),
        ("carracing", "paper", 288, 867, 1024),
        ("takecover", "paper", 1088, 3267, 1024),
    ],
)
def test_published_presets_have_the_published_sizes(task, preset, feature_size, parameter_count, encoder_feature_size):
    env_family, config = create_task_and_config(task, preset=preset)
    model = AgentModel(config, env_family.spec)
    policy_head, vae, frame_size = model.policy_head, model.world_model.vae, config.vision.frame_size
    assert (policy_head.feature_size, len(policy_head.flatten_parameters())) == (feature_size, parameter_count)
    assert vae.encoder.feature_size == encoder_feature_size
    assert vae.decode_latents(torch.zeros(1, config.vision.latents)).shape == (1, frame_size, frame_size, 3)


def test_loaded_agent_reproduces_the_evaluation_scores(ring_walk_run):
    agent, env, scores = retrodream.load(ring_walk_run), RingWalkEnv(), []
    for spec in create_evaluation_specs(["default"], 6, seed=0):
        agent.reset(spec.seed)
        (frame, _), score, truncated = env.reset(seed=spec.seed), 0, False
        while not truncated:
            frame, reward, _, truncated, _ = env.step(agent.act(frame))
            score += reward
        scores.append(score)
    assert agent.action_repeat == 1
    assert scores == [episode["score"] for episode in retrodream.evaluate(ring_walk_run, 6, quiet=True)["episodes"]]


def test_loaded_agent_acts_in_the_native_action_space(airstriker_run, in_process_emulator):
    agent, env = retrodream.load(airstriker_run), stable_retro.make("Airstriker-Genesis-v0", render_mode=None)
    action = agent.act(env.reset()[0])
    env.close()
    assert env.action_space.contains(action)
    assert agent.action_repeat == 4
