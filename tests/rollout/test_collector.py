import numpy as np
import psutil
import pytest
import stable_retro
import torch
from helpers import BANDIT_TASK, RING_WALK_TASK, create_collector, create_task_and_config
from toy import LivesEnv, RingWalkEnv

from retrodream.envs.frames import resize_frame
from retrodream.models.agent import AgentModel
from retrodream.models.policy_head import Exploration
from retrodream.rollout.episodes import EpisodeSpec
from retrodream.rollout.scoring import run_episodes
from retrodream.rollout.scripted_policies import ConstantPolicy, RandomPolicy


def run_reference_episode(model, env, seed):
    """Return the actions of one episode with batch size 1, in float32, through `torch.nn.LSTM`."""
    frame, _ = env.reset(seed=seed)
    core, actions = model.world_model.dynamics.core, []
    state = (torch.zeros(1, 1, core.lstm.hidden_size),) * 2
    truncated = False
    while not truncated:
        latents = model.world_model.vae.encoder(torch.from_numpy(resize_frame(frame, 64))[None])
        time_features = torch.tensor([[1 - (1 - 1 / steps) ** len(actions) for steps in (64, 256, 1024, 4096)]])
        features = torch.cat([latents, time_features, state[0][0], state[1][0]], 1)
        actions.append(int(model.policy_head.layers[0](features).argmax()))
        _, state = core.lstm(core.embed(torch.cat([latents, torch.eye(2)[actions[-1:]]], 1))[None], state)
        frame, _, _, truncated, _ = env.step(actions[-1])
    return actions


@torch.no_grad()
def test_batched_population_matches_the_single_episode_reference():
    """Five candidates share three environments, so later episodes reuse one and must not inherit its state."""
    overrides = {"controller.learner": "cma", "controller.hidden": [], "controller.inputs": "zhc", "rollout.slots": 3}
    env_family, config = create_task_and_config(RING_WALK_TASK, overrides)
    model = AgentModel(config, env_family.spec)
    frames = np.stack([resize_frame(RingWalkEnv().reset(seed=seed)[0], 64) for seed in range(20)])
    model.world_model.vae.calibrate_inputs(torch.from_numpy(frames))
    encoder = model.world_model.vae.encoder
    encoder.mean.weight *= 100  # so that the actions depend on the frame
    encoder.mean.bias -= encoder(encoder.input_mean[None].byte())[0]
    population = np.random.default_rng(0).normal(size=(5, len(model.policy_head.flatten_parameters())))
    with create_collector(RING_WALK_TASK, overrides, workers=2) as collector:
        collector.set_policy(model.create_policy(Exploration(0), population))
        collector.submit_episodes(EpisodeSpec("default", seed=n, index=n, candidate=n % 5) for n in range(10))
        actions_by_episode = {}
        while collector.list_pending_episodes():
            env_indices = {episode.spec.index: env_index for env_index, episode in collector._running.items()}
            batch = collector.collect_rollout(1).batch
            for index, env_index in env_indices.items():
                actions_by_episode.setdefault(index, []).append(batch.actions[0, env_index].argmax())
    assert len({tuple(actions) for actions in actions_by_episode.values()}) > 3
    for index in range(10):
        model.policy_head.load_flat_parameters(torch.from_numpy(population[index % 5]))
        assert actions_by_episode[index] == run_reference_episode(model, RingWalkEnv(), seed=index)


@pytest.mark.parametrize("algorithm", ["q_learning", "actor_critic"])
def test_publish_weights_gives_the_same_actions_as_set_policy(algorithm):
    overrides = {"controller.learner": algorithm}
    env_family, config = create_task_and_config(RING_WALK_TASK, overrides)
    model, generator = AgentModel(config, env_family.spec), torch.Generator().manual_seed(0)
    policy_head, exploration = model.policy_head, Exploration(1, epsilon=0.3)
    with create_collector(RING_WALK_TASK, overrides) as collector:

        def collect_actions():
            collector.submit_episodes(EpisodeSpec("default", seed) for seed in range(4))
            finished, batch = collector.collect_rollout(50)
            assert len(finished) == 4
            return batch.actions[batch.valid_mask]

        collector.set_policy(model.create_policy(Exploration(0)))
        policy_head.load_flat_parameters(0.2 * torch.randn(len(policy_head.flatten_parameters()), generator=generator))
        policy_head.calibrate_inputs(torch.randn(8, policy_head.feature_size, generator=generator))
        stale_actions = collect_actions()
        collector.publish_weights(model.export_policy_weights(exploration))
        published_actions = collect_actions()
        collector.set_policy(model.create_policy(exploration))
        expected_actions = collect_actions()
    np.testing.assert_array_equal(published_actions, expected_actions)
    assert not np.array_equal(stale_actions, expected_actions)


def test_shared_emulator_reproduces_the_frames_and_score_of_stable_retro(in_process_emulator):
    """The collector runs several episodes on one emulator, without audio and without rendering skipped frames."""
    with create_collector("airstriker", {"rollout.slots": 4}) as collector:
        actions = collector.spec.actions
        collector.set_policy(RandomPolicy(actions, repeat_probability=0.5))
        collector.submit_episodes(EpisodeSpec("Level1", seed) for seed in range(4))
        finished, batch = collector.collect_rollout(1500, with_frames=True)
    assert len(finished) == 4
    env_index, seed = 0, 0
    env, sticky_action_rng = stable_retro.make("Airstriker-Genesis-v0", render_mode=None), np.random.default_rng(seed)
    (frame, _), previous_action, score = env.reset(), None, 0
    for step_index in np.flatnonzero(batch.valid_mask[:, env_index]):
        np.testing.assert_array_equal(batch.observations[step_index, env_index], resize_frame(frame, 64))
        action = actions.to_env_action(batch.actions[step_index, env_index])
        is_sticky = previous_action is not None and sticky_action_rng.random() < 0.25
        for buttons in [previous_action if is_sticky else action, action, action, action]:
            frame, reward, done, _, _ = env.step(buttons)
            score += reward
            if done:
                break
        previous_action = action
        assert done == batch.done[step_index, env_index]
    env.close()
    assert score == next(episode.score for episode in finished if episode.spec.seed == seed) > 0
    assert batch.life_lost[:, env_index].sum() == 4


def test_restored_episodes_equal_uninterrupted_ones():
    specs = [EpisodeSpec("Level1", seed, index=seed, max_steps=120) for seed in range(10)]
    with create_collector("airstriker") as original, create_collector("airstriker", workers=2) as restored:
        policy = RandomPolicy(original.spec.actions, repeat_probability=0.5)
        original.set_policy(policy)
        original.submit_episodes(specs)
        original.collect_rollout(70)
        restored.load_state_dict(original.state_dict())
        restored.set_policy(policy)
        expected, actual = (collector.collect_rollout(400, with_frames=True) for collector in (original, restored))
    assert len(expected.finished) == 10
    assert actual.finished == expected.finished
    np.testing.assert_array_equal(actual.batch.observations, expected.batch.observations)


@pytest.mark.parametrize(("no_progress_steps", "expected_steps"), [(4, 4), (0, 10)])
def test_no_progress_truncation_applies_only_if_the_episode_spec_sets_it(no_progress_steps, expected_steps):
    spec = EpisodeSpec("default", 0, no_progress_steps=no_progress_steps)
    with create_collector(BANDIT_TASK, {"rollout.stall_steps": 4}) as collector:
        [episode] = run_episodes(collector, ConstantPolicy(np.array([1, 0])), [spec])
    assert episode.step_count == expected_steps


def test_workers_do_not_import_torch():
    with create_collector("airstriker") as collector:
        run_episodes(collector, RandomPolicy(collector.spec.actions), [EpisodeSpec("Level1", 0, max_steps=2)])
        [worker] = collector.pool.workers.values()
        libraries = [mapping.path for mapping in psutil.Process(worker.process.pid).memory_maps()]
    assert any("genesis_plus_gx" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


def test_life_loss_penalty_changes_the_shaped_reward_but_not_the_score():
    with create_collector(LivesEnv, {"rollout.life_loss_penalty": 5, "rollout.slots": 1}) as collector:
        collector.set_policy(RandomPolicy(collector.spec.actions))
        collector.submit_episodes([EpisodeSpec("default", 0)])
        [episode], batch = collector.collect_rollout(20)
    assert episode.life_loss_count == 2 and episode.score == batch.rewards.sum()
    np.testing.assert_array_equal(batch.rewards - batch.shaped_rewards, 5 * batch.life_lost)
