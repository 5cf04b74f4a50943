"""Stages `vision` and `memory`: gradient updates of the world model on stored experience."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from torch import Tensor

from retrodream.algorithms.gradient_updater import GradientUpdater
from retrodream.config.schema import Config, ModelTrainingConfig
from retrodream.models.latent_world_model import LatentCache, LatentWorldModel
from retrodream.training.budget import Budget
from retrodream.training.experience import TrainingData
from retrodream.training.metrics_logger import MetricsLogger
from retrodream.training.stages.base import Stage
from retrodream.training.state import TrainingState
from retrodream.utils.device import DeviceContext

LEARNING_RATE_DECAY = 0.87  # for each iteration; it keeps the features in the replay buffer close to current ones
MIN_UPDATE_COUNT = 600  # a single iteration that is short of time uses smaller batches to fit this many
CALIBRATION_FRAME_COUNT, QUANTIZATION_FRAME_COUNT = 512, 256
BatchSampler = Callable[[np.random.Generator, int], list[Tensor]]  # takes a batch size


class WorldModelStage(Stage):
    """Trains the world model's component of the same name, with the settings section of that name."""

    max_gradient_norm = math.inf
    min_batch_size = 1
    steps_per_item = 1

    def __init__(
        self,
        config: Config,
        state: TrainingState,
        budget: Budget,
        world_model: LatentWorldModel,
        data: TrainingData,
        device: DeviceContext,
        logger: MetricsLogger,
    ) -> None:
        super().__init__(config, state, budget)
        self._world_model, self._data, self._device, self._logger = world_model, data, device, logger
        self._training_config: ModelTrainingConfig = getattr(config, self.name)
        self.time_fraction = self._training_config.time_share
        parameters = world_model.get_components()[self.name].parameters()
        compute_losses = partial(world_model.compute_losses, self.name)
        self.updater = GradientUpdater(self.name, parameters, compute_losses, device, self.max_gradient_norm)

    @abstractmethod
    def _create_batch_sampler(self) -> BatchSampler:
        """Called at the start, and whenever the cached chunks rotate."""

    def _iterate_steps(self) -> Iterator[float]:
        config, iteration_index = self._training_config, self._state.iteration.index
        update_count = config.round_updates if iteration_index else config.first_updates
        learning_rate = config.learning_rate * max(LEARNING_RATE_DECAY**iteration_index, config.final_rate)
        rotation_index, sample_batch = self._data.rotation_index, self._create_batch_sampler()
        self._state.mark_trained(self.name)
        self._budget.record_elapsed_time()
        max_seconds, seconds_per_update = self._budget.total_seconds * config.time_share, 0.0
        adapts_batch_size = self._config.is_single_iteration and math.isfinite(max_seconds)
        batch_size = min(self.min_batch_size, config.batch) if adapts_batch_size else config.batch
        while self._completed_count < update_count:
            if self._data.rotation_index != rotation_index:
                rotation_index, sample_batch = self._data.rotation_index, self._create_batch_sampler()
                self._budget.record_elapsed_time()
            batch = sample_batch(np.random.default_rng(self._derive_step_seed()), batch_size)
            losses = self.updater.apply_update(batch, learning_rate * math.sqrt(batch_size / config.batch))
            fraction = self._record_progress(1, update_count)
            if not losses:  # the update was skipped
                continue
            self._data.record_trained_steps(batch_size * self.steps_per_item)
            self._logger.log_metrics(self.name, losses, is_forced=self._completed_count == update_count)
            seconds_per_update += 0.1 * (self._budget.record_elapsed_time() - seconds_per_update)
            can_double = 2 * seconds_per_update * min(MIN_UPDATE_COUNT, update_count) < max_seconds
            if adapts_batch_size and self._completed_count % 30 == 0 and can_double:
                batch_size = min(2 * batch_size, config.batch)
            yield fraction
            if self._remaining_seconds <= 0:
                break
        self._data.save_sample_chunk()


class VisionStage(WorldModelStage):
    name = "vision"
    min_batch_size = 8

    def _iterate_steps(self) -> Iterator[float]:
        encoder = self._world_model.vae.encoder
        encoder.activation_maxima.zero_()
        yield from super()._iterate_steps()
        if encoder.supports_int8:
            frames = self._data.load_chunks()[0].get_evenly_spaced_frames(QUANTIZATION_FRAME_COUNT)
            encoder.measure_activation_maxima(self._device.to_tensor(frames))

    def _create_batch_sampler(self) -> BatchSampler:
        vae, config, to_tensor = self._world_model.vae, self._config.vision, self._device.to_tensor
        sampler, _ = self._data.load_chunks()
        if self.name not in self._state.trained_stages:
            vae.calibrate_inputs(to_tensor(sampler.get_evenly_spaced_frames(CALIBRATION_FRAME_COUNT)))

        def sample_batch(rng: np.random.Generator, batch_size: int) -> list[Tensor]:
            indices = rng.integers(len(sampler), size=batch_size)
            frames = to_tensor(sampler.get_frames(indices))
            next_indices = sampler.get_next_indices(indices[: vae.get_decoded_count(batch_size)])
            next_frames = to_tensor(sampler.get_frames(next_indices)) if config.motion else frames
            return [frames, next_frames, to_tensor(rng.standard_normal((batch_size, config.latents), "f"))]

        return sample_batch


class MemoryStage(WorldModelStage):
    name = "memory"
    max_gradient_norm = 1

    def _iterate_steps(self) -> Iterator[float]:
        self.steps_per_item = self._config.memory.sequence
        self._latent_cache = LatentCache(self._world_model.vae.encoder, self._device)
        yield from super()._iterate_steps()

    def _create_batch_sampler(self) -> BatchSampler:
        config, to_tensor = self._config.memory, self._device.to_tensor
        sampler, chunks = self._data.load_chunks()
        means, stds = self._latent_cache.encode_chunks(chunks)
        if not self._completed_count:
            self._world_model.dynamics.calibrate_rewards(to_tensor(sampler.rewards))

        def sample_batch(rng: np.random.Generator, batch_size: int) -> list[Tensor]:
            indices, valid_mask = sampler.sample_sequences(rng, batch_size, config.sequence)
            latents = means[indices]
            if config.draw_latents:
                latents += stds[indices] * rng.standard_normal(latents.shape, "f")
            columns = (column[indices[:-1]] for column in (sampler.actions, sampler.rewards, sampler.is_terminal))
            return [to_tensor(array).float() for array in (latents, *columns, valid_mask)]

        return sample_batch
