import gymnasium
import numpy as np
import pytest
from helpers import STORED_RUN, create_task_and_config
from toy import ContextualBanditEnv, RingWalkEnv

import retrodream
from retrodream import UserError


@pytest.fixture(scope="module")
def model(predictor_run):
    return retrodream.load_world_model(predictor_run)


def play_ring_walk(model, episode_count=8, step_count=12):
    """Return frames [B, T + 1, S, S, 3], actions [B, T] and rewards [B, T]."""
    actions, frames, rewards = np.random.default_rng(0).integers(2, size=(episode_count, step_count)), [], []
    for seed, row in enumerate(actions):
        env = RingWalkEnv()
        observations, step_rewards, *_ = zip((env.reset(seed=seed)[0], 0), *map(env.step, row))
        frames.append([model.preprocess_frame(observation) for observation in observations])
        rewards.append(step_rewards[1:])
    return np.array(frames), actions, np.array(rewards)


def test_prediction_follows_the_users_actions(model):
    frames, actions, rewards = play_ring_walk(model)
    prediction = model.predict_steps(model.infer_state(frames[:, :5], actions[:, :4]), actions[:, 4:], temperature=0)
    assert prediction.frames.dtype == np.uint8
    np.testing.assert_array_equal(prediction.frames.mean((2, 4)).argmax(2) // 2, frames[:, 5:, 0, :, 0].argmax(2) // 2)
    np.testing.assert_allclose(prediction.rewards, rewards[:, 4:], atol=0.2)
    assert prediction.terminal_probabilities.shape == (8, 8) and prediction.terminal_probabilities.max() < 0.1


def test_continuing_from_a_state_equals_one_prediction(model):
    frames, actions, _ = play_ring_walk(model)
    state = model.infer_state(frames[:, :1], actions[:, :0])
    first = model.predict_steps(state, actions[:, :5], temperature=0, seed=1)
    second = model.predict_steps(first.state, actions[:, 5:], temperature=0, seed=2)
    expected = model.predict_steps(state, actions, temperature=0, seed=3).frames
    np.testing.assert_array_equal(np.concatenate([first.frames, second.frames], 1), expected)


def test_seed_determines_the_sample_of_a_run_without_a_frame_predictor():
    model = retrodream.load_world_model(STORED_RUN)
    state = model.infer_state(model.preprocess_frame(ContextualBanditEnv().reset(seed=0)[0])[None, None], [[]])

    def predict_frames(temperature, seed):
        return model.predict_steps(state, [[0] * 8], temperature, seed).frames.tobytes()

    assert predict_frames(1, 0) == predict_frames(1, 0) != predict_frames(1, 1)
    assert predict_frames(0, 0) == predict_frames(0, 1)


def test_decoding_inverts_encoding(ring_walk_run):
    model = retrodream.load_world_model(ring_walk_run)
    frames, _, _ = play_ring_walk(model)
    latents = model.encode_frames(frames)
    assert latents.shape == (8, 13, model.latent_size)
    assert np.abs(model.decode_latents(latents).astype(int) - frames).mean() < 20


def test_dream_env_starts_from_an_inferred_state(predictor_run, model):
    frames, actions, _ = play_ring_walk(model)
    env = retrodream.dream_env(predictor_run, temperature=0, observation="pixels")
    state = model.infer_state(frames[:1, :5], actions[:1, :4])
    np.testing.assert_array_equal(env.reset(options={"state": state})[0], frames[0, 4])
    np.testing.assert_array_equal(env.step(1)[0], model.predict_steps(state, [[1]], temperature=0).frames[0, 0])
    with pytest.raises(UserError, match="batch size of 1"):
        env.reset(options={"state": model.infer_state(frames[:, :5], actions[:, :4])})


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda model, frames: model.encode_frames(frames / 255), "must be uint8"),
        (lambda model, frames: model.encode_frames(frames[..., :8, :]), "preprocess_frame"),
        (lambda model, frames: model.decode_latents(np.zeros(99)), "of shape"),
        (lambda model, frames: model.infer_state(frames[0], [[0]]), r"\[B, K, S, S, 3\]"),
        (lambda model, frames: model.infer_state(frames, [[0, 0]]), "need 1 actions"),
        (lambda model, frames: model.infer_state(frames, [[7]]), "not one of this run's actions"),
        (lambda model, frames: model.predict_steps(model.infer_state(frames, [[0]]), [0]), "future_actions"),
        (lambda model, frames: model.predict_steps(model.infer_state(frames, [[0]]), [[0]], -1), "temperature"),
    ],
)
def test_invalid_input_is_rejected(model, call, expected_message):
    with pytest.raises(UserError, match=expected_message):
        call(model, np.zeros((1, 2, 16, 16, 3), np.uint8))


@pytest.mark.parametrize(
    ("task", "action_set"),
    [
        ("airstriker", "combos"),
        ("airstriker", "pad"),
        ("carracing", "combos"),
        (lambda: ContextualBanditEnv(gymnasium.spaces.MultiDiscrete([2, 3], start=[1, -1])), "combos"),
        (lambda: ContextualBanditEnv(gymnasium.spaces.Box(-2, 5, (2,))), "combos"),
    ],
)
def test_env_actions_convert_back_to_their_vectors(task, action_set):
    space = create_task_and_config(task, {"game.actions": action_set})[0].spec.actions
    vectors = space.sample_actions(np.random.default_rng(0).random((50, space.size)))
    actions = np.array([space.to_env_action(vector) for vector in vectors])
    np.testing.assert_allclose(space.from_env_actions(actions), vectors, atol=1e-5)
