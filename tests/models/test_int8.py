import numpy as np
import pytest
from helpers import CPU_FLOAT32, train_tiny_run

import retrodream
from retrodream.models.int8 import Int8Encoder
from retrodream.models.policy import PolicyInput
from retrodream.utils.device import DeviceContext

CPU_AUTO = DeviceContext.select("cpu")
pytestmark = pytest.mark.skipif(not CPU_AUTO.use_int8, reason="int8 needs AVX2")


@pytest.fixture(scope="module")
def published_run(tmp_path_factory):
    """A small run with the published VAE architecture."""
    overrides = {"vision.frame_size": 64, "vision.latents": 16, "vision.channels": [16, 32, 32, 64]}
    overrides |= {"vision.deconvolutions": [[32, 5], [16, 5], [8, 6], [3, 6]], "vision.loss": "cross_entropy"}
    overrides |= {"vision.beta": 0.1, "vision.first_updates": 150, "rounds": 1, "game.max_steps": 100}
    return train_tiny_run("airstriker", tmp_path_factory.mktemp("runs") / "published", overrides)


def load_policy(run, device):
    model, _ = run.load_best_agent()
    return model.create_policy(model.evaluation_exploration._replace(scale=1)).copy_for_inference(device)


def has_int8_encoder(policy):
    return isinstance(policy.feature_extractor.encoder, Int8Encoder)


def compute_features(policy, frames):
    """uint8 [T, B, S, S, 3] -> the policy head's inputs [T, B, F], under the same actions for any policy."""
    batch_size, rows = frames.shape[1], []
    states = np.zeros((batch_size, policy.state_size), np.float32)
    uniform_noise = np.tile(np.eye(6, dtype="f")[0], (batch_size, 1))
    for step_frames in frames:
        output = policy.select_actions(PolicyInput(step_frames, states, uniform_noise, *np.zeros((3, batch_size), int)))
        states = output.states
        rows.append(output.features)
    return np.stack(rows)


def test_int8_latents_and_recurrent_states_are_close_to_float32(published_run):
    frames = published_run.load_sample_chunk().frames[:96].reshape(24, 4, 64, 64, 3)
    int8_policy = load_policy(published_run, CPU_AUTO)
    assert has_int8_encoder(int8_policy)
    expected = compute_features(load_policy(published_run, CPU_FLOAT32), frames)
    actual = compute_features(int8_policy, frames)
    for columns in (np.s_[..., :16], np.s_[..., 16:]):
        assert np.abs(expected[columns] - actual[columns]).mean() < 0.1 * expected[columns].std((0, 1)).mean()


def test_int8_batch_rows_are_independent(published_run):
    policy = load_policy(published_run, CPU_AUTO)
    frames = published_run.load_sample_chunk().frames[:40].reshape(10, 4, 64, 64, 3)
    other_rows_white = np.concatenate([frames[:, :1], np.full_like(frames[:, 1:], 255)], 1)
    np.testing.assert_array_equal(
        compute_features(policy, frames)[:, 0], compute_features(policy, other_rows_white)[:, 0]
    )


def test_int8_requires_auto_precision_and_the_published_encoder(published_run, airstriker_run):
    assert has_int8_encoder(retrodream.load(published_run.path, "cpu")._policy)
    assert not has_int8_encoder(load_policy(published_run, CPU_FLOAT32))
    assert not has_int8_encoder(load_policy(airstriker_run, CPU_AUTO))
