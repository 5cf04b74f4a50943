"""Training batches for the frame predictor, which continue its own predictions.

An update advances a batch of unrolls by one step, without backpropagation through time. The pool keeps their states
between updates, so each update is one forward pass over independent rows at all depths.
"""

from collections import deque

import numpy as np
import torch

from retrodream.data.chunks import SequenceSampler
from retrodream.models.pixel_world_model import infer_predictor_states
from retrodream.models.predictor.model import STATE_STEPS, FramePredictor, PredictorState, TrainingBatch

POOL_BATCH_COUNT = 8  # an unroll advances once in this many updates, which decorrelates consecutive batches
# At each step, cycled over the rows. Even rows train sampling, whose long unrolls teach recovery from drift.
RESET_PROBABILITIES = (0.15, 0.25, 0.04, 0.25)
INITIAL_RESET_PROBABILITY = 0.6  # added to each, and decayed quadratically, so that early unrolls are short
# Rare events are oversampled: (the probability of starting shortly before one, at most this many steps before).
REWARD_PRIORITY, TERMINAL_PRIORITY = (0.15, 4), (0.1, 32)


class UnrollPool:
    def __init__(self, predictor: FramePredictor, sampler: SequenceSampler, batch_size: int) -> None:
        self._predictor, self._sampler, self._batch_size = predictor, sampler, batch_size
        indices = np.arange(len(sampler))
        self._has_next_frame = indices + 1 < sampler.segment_end
        has_velocities = (indices - sampler.segment_start >= STATE_STEPS) | sampler.is_first[sampler.segment_start]
        self._start_indices = indices[has_velocities] if has_velocities.any() else indices
        self._priorities = [
            (np.flatnonzero(sampler.rewards), *REWARD_PRIORITY),
            (np.flatnonzero(sampler.is_terminal), *TERMINAL_PRIORITY),
        ]
        self._use_latents = np.arange(batch_size) % 2 == 0
        self._queue: deque[tuple[np.ndarray, PredictorState]] = deque()  # transitions, and the states after them

    def sample_batch(self, rng: np.random.Generator, progress_fraction: float) -> tuple[PredictorState, TrainingBatch]:
        """Continue the oldest unrolls, and restart some of them from real frames."""
        sampler, indices = self._sampler, self._sample_start_indices(rng)
        if len(self._queue) < POOL_BATCH_COUNT:
            state = infer_predictor_states(self._predictor, sampler, indices)
        else:
            previous_indices, state = self._queue.popleft()
            probabilities = np.resize(RESET_PROBABILITIES, self._batch_size)
            probabilities += INITIAL_RESET_PROBABILITY * (1 - progress_fraction) ** 2
            is_reset = (rng.random(self._batch_size) < probabilities) | ~self._has_next_frame[previous_indices]
            indices = np.where(is_reset, indices, previous_indices + 1)
            if is_reset.any():
                for tensor, rows in zip(state, infer_predictor_states(self._predictor, sampler, indices[is_reset])):
                    tensor[np.flatnonzero(is_reset)] = rows
        self._last_indices, has_next_frame = indices, self._has_next_frame[indices]
        columns = (column[indices] for column in (sampler.actions, sampler.rewards, sampler.is_terminal))
        next_frames = sampler.get_frames(indices + has_next_frame)
        arrays = sampler.get_frames(indices), *columns, next_frames, has_next_frame, self._use_latents
        return state, TrainingBatch(*(torch.from_numpy(array).to(state.frames.device) for array in arrays))

    def store_states(self, next_state: PredictorState) -> None:
        """Queue the states that follow the last sampled batch."""
        self._queue.append((self._last_indices, next_state))

    def _sample_start_indices(self, rng: np.random.Generator) -> np.ndarray:
        starts, count = self._start_indices, self._batch_size
        indices = rng.choice(starts, count)
        for targets, probability, max_steps in self._priorities:
            if len(targets):
                candidates = rng.choice(targets, count) - rng.integers(max_steps, size=count)
                candidates = starts[np.searchsorted(starts, candidates).clip(max=len(starts) - 1)]
                indices = np.where(rng.random(count) < probability, candidates, indices)
        return indices
