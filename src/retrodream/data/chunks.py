"""The storage format of experience, and sampling from several chunks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import zstandard

from retrodream.data.transitions import TransitionBatch
from retrodream.utils.errors import CorruptDataError
from retrodream.utils.serialization import StateDict, deserialize_state, serialize_state

CHUNK_STEPS = 2500
Migration = Callable[[StateDict], StateDict]  # from the columns of any released format to the current ones


class Chunk(NamedTuple):
    """The valid steps of a `TransitionBatch`, as consecutive segments. Fields are [N] unless noted."""

    frames: np.ndarray  # uint8 [N, S, S, 3]
    actions: np.ndarray  # [N, A]
    rewards: np.ndarray
    terminated: np.ndarray
    life_lost: np.ndarray
    is_first: np.ndarray
    is_segment_start: np.ndarray  # the previous step is unrelated to this one

    def to_bytes(self) -> bytes:
        return zstandard.compress(serialize_state(self._asdict()), level=1)

    @classmethod
    def from_bytes(cls, content: bytes, name: object, migrate: Migration) -> "Chunk":
        try:
            return cls(**migrate(deserialize_state(zstandard.decompress(content), name)))
        except zstandard.ZstdError as error:
            raise CorruptDataError(f"{name} is corrupt ({error})") from error


def split_into_chunks(batch: TransitionBatch) -> list[Chunk]:
    assert batch.observations is not None
    env_indices, step_indices = np.nonzero(batch.valid_mask.T)
    is_segment_start = batch.is_first[step_indices, env_indices] | (np.diff(env_indices, prepend=-1) != 0)
    is_segment_start[::CHUNK_STEPS] = True
    fields = (batch.observations, batch.actions, batch.rewards, batch.terminated, batch.life_lost, batch.is_first)
    return [
        Chunk._make([*(field[step_indices[rows], env_indices[rows]] for field in fields), is_segment_start[rows]])
        for rows in (slice(start, start + CHUNK_STEPS) for start in range(0, len(env_indices), CHUNK_STEPS))
    ]


class SequenceSampler:
    """Indexes the steps of several chunks as one array, without copying their frames."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        columns = map(np.concatenate, list(zip(*chunks))[1:])
        self.actions, self.rewards, terminated, life_lost, self.is_first, is_segment_start = columns
        self.is_terminal = terminated | life_lost  # either ends an imagined rollout
        self._chunk_starts = np.cumsum([0, *(len(chunk.rewards) for chunk in chunks)])
        bounds = np.append(np.flatnonzero(is_segment_start), len(is_segment_start))
        segment_numbers = is_segment_start.cumsum()
        self.segment_start, self.segment_end = bounds[segment_numbers - 1], bounds[segment_numbers]  # for each index

    def __len__(self) -> int:
        return len(self.rewards)

    def get_frames(self, indices: np.ndarray) -> np.ndarray:
        """[B] -> uint8 [B, S, S, 3]."""
        chunk_indices = np.searchsorted(self._chunk_starts, indices, side="right") - 1
        offsets = indices - self._chunk_starts[chunk_indices]
        return np.stack([self.chunks[index].frames[offset] for index, offset in zip(chunk_indices, offsets)])

    def get_evenly_spaced_indices(self, count: int) -> np.ndarray:
        return np.linspace(0, len(self) - 1, count).astype(int)

    def get_evenly_spaced_frames(self, count: int) -> np.ndarray:
        return self.get_frames(self.get_evenly_spaced_indices(count))

    def get_next_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the next index in the same segment, or the same index at a segment's end."""
        return np.minimum(indices + 1, self.segment_end[indices] - 1)

    def sample_sequences(self, rng: np.random.Generator, batch_size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return indices [T + 1, B] that each stay within one segment, and a mask that is false for padding."""
        anchors = rng.integers(len(self), size=batch_size)
        first, end = self.segment_start[anchors], self.segment_end[anchors]
        starts = (anchors - rng.integers(length, size=batch_size)).clip(first, np.maximum(first, end - length))
        indices = starts + np.arange(min(length, (end - starts).max()) + 1)[:, None]
        return np.minimum(indices, end - 1), indices < end

    def sample_start_indices(self, rng: np.random.Generator, count: int, mode: str) -> np.ndarray:
        """Return indices [count] to imagine from. `mode` is "anywhere" or "episode"."""
        episode_starts = np.flatnonzero(self.is_first)
        return rng.choice(episode_starts if mode == "episode" and len(episode_starts) else len(self), count)
