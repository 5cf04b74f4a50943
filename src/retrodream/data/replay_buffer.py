"""Recent experience as policy features instead of frames, which makes replaying it cheap."""

import logging
from pathlib import Path

import numpy as np

from retrodream.data.chunks import Migration
from retrodream.data.transitions import TransitionBatch
from retrodream.utils.errors import CorruptDataError
from retrodream.utils.files import write_atomically
from retrodream.utils.serialization import StateDict, deserialize_state, serialize_state

STEP_COLUMNS = ("actions", "shaped_rewards", "terminated", "truncated", "life_lost")
logger = logging.getLogger(__name__)


class ReplayBuffer:
    """A ring buffer. One environment's steps are consecutive; an invalid row holds the features after the last."""

    def __init__(self, capacity: int, feature_size: int, action_size: int) -> None:
        self.capacity = capacity
        self.row_count = 0  # added over the whole run
        flag_names = ("valid_mask", "terminated", "truncated", "life_lost")
        self._columns = {name: np.zeros(capacity, bool) for name in flag_names}
        self._columns["shaped_rewards"] = np.zeros(capacity, np.float32)
        self._columns["actions"] = np.zeros((capacity, action_size), np.float16)
        self._columns["features"] = np.zeros((capacity, feature_size), np.float16)

    def add_batch(self, batch: TransitionBatch) -> None:
        assert batch.features is not None
        valid_mask = np.pad(batch.valid_mask, [(0, 1), (0, 0)])
        env_indices, step_indices = np.nonzero((valid_mask | np.roll(valid_mask, 1, 0)).T)
        clipped = np.minimum(step_indices, len(batch.valid_mask) - 1), env_indices
        rows = {name: getattr(batch, name)[clipped] for name in STEP_COLUMNS}
        rows["valid_mask"] = valid_mask[step_indices, env_indices]
        rows["features"] = batch.features[step_indices, env_indices]
        self.write_rows(self.row_count, rows)
        self.row_count += len(step_indices)

    def write_rows(self, start: int, rows: StateDict) -> None:
        indices = np.arange(start, start + len(rows["valid_mask"]))[-self.capacity :] % self.capacity
        for name, column in self._columns.items():
            column[indices] = rows[name][-self.capacity :]

    def read_rows(self, start: int) -> StateDict:
        """Return the rows from `start` on, which must not have been overwritten."""
        indices = np.arange(start, self.row_count) % self.capacity
        return {name: column[indices] for name, column in self._columns.items()}

    def sample_batch(self, rng: np.random.Generator, count: int, length: int, newest_count: int) -> TransitionBatch:
        """Sample `count` segments of `length` rows. An eighth of them start among the `newest_count` rows."""
        max_age = np.where(np.arange(count) % 8, self.row_count, newest_count)
        max_age = max_age.clip(max=min(self.row_count, self.capacity))
        # Starting up to `length` rows early gives the oldest rows the same probability as the others.
        indices = self.row_count - 1 - rng.integers(max_age + length - 1) + np.arange(length + 1)[:, None]
        is_stored = (indices >= max(self.row_count - self.capacity, 0)) & (indices < self.row_count)
        indices %= self.capacity
        return TransitionBatch.create(
            **{name: self._columns[name][indices[:-1]] for name in STEP_COLUMNS},
            valid_mask=self._columns["valid_mask"][indices[:-1]] & is_stored[:-1],
            features=self._columns["features"][indices],
        )


class PersistentReplayBuffer(ReplayBuffer):
    """Each checkpoint writes only the new rows, as one shard named after the row that follows them."""

    def __init__(self, directory: Path, migrate: Migration, capacity: int, feature_size: int, action_size: int) -> None:
        super().__init__(capacity, feature_size, action_size)
        self._directory, self._migrate, self._saved_count = directory, migrate, 0

    def state_dict(self) -> StateDict:
        if self.row_count > self._saved_count:
            rows = self.read_rows(max(self._saved_count, self.row_count - self.capacity))
            write_atomically(self._directory / f"{self.row_count:012}.safetensors", serialize_state(rows))
            for end, path in self._list_shards():
                if end <= self._saved_count - self.capacity:  # the previous checkpoint does not need it either
                    path.unlink()
            self._saved_count = self.row_count
        return {"row_count": self.row_count}

    def load_state_dict(self, state: StateDict) -> None:
        """Load the shards up to `row_count` and delete later ones. An empty `state` loads all of them."""
        shards = self._list_shards()
        self._saved_count = self.row_count = state.get("row_count", shards[-1][0] if shards else 0)
        for end, path in shards:
            if end > self.row_count:  # its checkpoint was never written
                path.unlink()
                continue
            try:
                rows = self._migrate(deserialize_state(path.read_bytes(), path))
                self.write_rows(end - len(rows["valid_mask"]), rows)
            except CorruptDataError as error:
                logger.warning("%s. Its steps will not be replayed.", error)

    def _list_shards(self) -> list[tuple[int, Path]]:
        return sorted((int(path.stem), path) for path in self._directory.glob("[0-9]" * 12 + ".safetensors"))
