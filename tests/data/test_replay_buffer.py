import shutil

import numpy as np
import pytest
from helpers import RING_WALK_TASK, assert_same_weights, train_tiny_run
from hypothesis import given
from hypothesis import strategies as st

from retrodream.data.replay_buffer import PersistentReplayBuffer, ReplayBuffer
from retrodream.data.transitions import TransitionBatch
from retrodream.training.migrations import migrate_replay_rows
from retrodream.training.run import CHECKPOINT_FILE, REPLAY_DIRECTORY


def create_numbered_batch(rng, first_number, step_count=5, env_count=3):
    """Each step's feature is one more than the previous step's, and its shaped reward equals that feature."""
    numbers = first_number + np.arange(env_count * (step_count + 1)).reshape(env_count, -1).T
    return TransitionBatch.create(
        np.ones((step_count, env_count, 1)),
        valid_mask=rng.random((step_count, env_count)) < 0.8,
        shaped_rewards=numbers[:-1],
        features=numbers[..., None],
    )


def fill_buffer(buffer, batch_count, seed=0):
    """Return the numbers of the added steps, in order."""
    rng = np.random.default_rng(seed)
    batches = [create_numbered_batch(rng, 100 * index) for index in range(batch_count)]
    for batch in batches:
        buffer.add_batch(batch)
    return np.concatenate([batch.shaped_rewards.T[batch.valid_mask.T] for batch in batches])


@given(st.integers(0, 1000), st.integers(8, 150), st.integers(1, 8))
def test_samples_are_the_latest_steps_with_their_next_features(seed, capacity, batch_count):
    buffer = ReplayBuffer(capacity, 1, 1)
    added = fill_buffer(buffer, batch_count, seed)
    batch = buffer.sample_batch(np.random.default_rng(seed), 1000, 4, newest_count=5)
    features, numbers = batch.features[..., 0], batch.shaped_rewards[batch.valid_mask]
    np.testing.assert_array_equal(features[:-1][batch.valid_mask], numbers)
    np.testing.assert_array_equal(features[1:][batch.valid_mask], numbers + 1)
    sampled = np.unique(numbers)
    np.testing.assert_array_equal(sampled, added[-len(sampled) :])
    assert len(sampled) >= min(len(added), capacity // 2)


def test_persistent_buffer_is_bounded_and_loads_either_of_the_last_two_checkpoints(tmp_path):
    buffer, expected_rows = PersistentReplayBuffer(tmp_path, migrate_replay_rows, 40, 1, 1), {}
    for seed in range(12):
        fill_buffer(buffer, 1 + 3 * (seed == 5), seed)
        row_count = buffer.state_dict()["row_count"]
        expected_rows[row_count] = buffer.read_rows(max(0, row_count - 40))
    assert len(list(tmp_path.iterdir())) <= 4
    for row_count in sorted(expected_rows)[:-3:-1]:
        restored = PersistentReplayBuffer(tmp_path, migrate_replay_rows, 40, 1, 1)
        restored.load_state_dict({"row_count": row_count})
        np.testing.assert_equal(restored.read_rows(row_count - 40), expected_rows[row_count])


@pytest.mark.parametrize("fault", ["deleted", "corrupt"])
def test_run_resumes_without_its_replay_shards(tmp_path, caplog, fault):
    run = train_tiny_run(RING_WALK_TASK, tmp_path / "run")
    step_count = run.load_training_state().step_count
    if fault == "deleted":
        shutil.rmtree(run.path / REPLAY_DIRECTORY)
    else:
        next((run.path / REPLAY_DIRECTORY).iterdir()).write_bytes(b"truncated")
    assert train_tiny_run(RING_WALK_TASK, run, {"rounds": 3}).load_training_state().step_count > step_count
    assert ("will not be replayed" in caplog.text) == (fault == "corrupt")


def test_shards_newer_than_the_checkpoint_are_discarded(tmp_path):
    """Simulates a process that is killed after it writes a shard and before it writes the checkpoint."""
    clean, killed = (train_tiny_run(RING_WALK_TASK, tmp_path / name) for name in ("clean", "killed"))
    later = train_tiny_run(RING_WALK_TASK, shutil.copytree(killed.path, tmp_path / "later"), {"rounds": 4})
    shutil.copytree(later.path / REPLAY_DIRECTORY, killed.path / REPLAY_DIRECTORY, dirs_exist_ok=True)
    assert (later.path / CHECKPOINT_FILE).read_bytes() != (killed.path / CHECKPOINT_FILE).read_bytes()
    assert_same_weights(*(train_tiny_run(RING_WALK_TASK, run, {"rounds": 3}) for run in (clean, killed)))
