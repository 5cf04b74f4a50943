"""Trains the frame predictor. `--stages memory` includes it."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from retrodream.algorithms.gradient_updater import GradientUpdater, Losses
from retrodream.algorithms.unroll_pool import UnrollPool
from retrodream.config.schema import Config
from retrodream.data.chunk_cache import ChunkCache
from retrodream.data.dataset import Dataset
from retrodream.models.predictor.model import FramePredictor, PredictorState, TrainingBatch
from retrodream.training.budget import Budget
from retrodream.training.metrics_logger import MetricsLogger
from retrodream.training.stages.base import Stage
from retrodream.training.state import TrainingState
from retrodream.utils.device import DeviceContext
from retrodream.utils.seeding import derive_seed

BLOCK_UPDATES = 512  # between two rotations of the data, at which all unrolls restart
WARMUP_UPDATES = 60
DECAY_FRACTION = 0.6  # the final part of its budget, in which the learning rate falls linearly to 0
EARLY_FRACTION = 0.5  # of its budget, spent before a policy first trains in imagination
DATA_OVERRIDES = {"recent": 0.5, "swap_share": 0.25}


class PredictorStage(Stage):
    """Its budget is `predictor.time_share` of the minutes, or else `predictor.round_updates` for each iteration.

    A policy that trains in the real environment does not need it. It then runs once, after the last iteration, when
    the data is the best agent's.
    """

    name = "predictor"
    is_extendable = True

    def __init__(
        self,
        config: Config,
        state: TrainingState,
        budget: Budget,
        predictor: FramePredictor,
        dataset: Dataset,
        device: DeviceContext,
        logger: MetricsLogger,
    ) -> None:
        super().__init__(config, state, budget)
        self._predictor, self._dataset, self._logger = predictor, dataset, logger
        self._data_config = config.data.model_copy(
            update=DATA_OVERRIDES | {"buffer_steps": config.predictor.buffer_steps}
        )
        self.updater = GradientUpdater(
            self.name,
            predictor.parameters(),
            self._compute_losses,
            device,
            max_gradient_norm=1,
            muon_parameters=predictor.get_hidden_weights(),
            has_side_effects=True,
        )
        self.is_final = False  # whether it may use the rest of its budget

    def _iterate_steps(self) -> Iterator[float]:
        config, predictor = self._config.predictor, self._predictor
        if not self._dataset.list_names():  # a world model from another run needs no data
            return
        max_fraction = 1.0
        if self._config.minutes and not self.is_final:
            max_fraction = EARLY_FRACTION + (1 - EARLY_FRACTION) * self._budget.get_progress_fraction(0)
        cache, pool = ChunkCache(self._dataset, self._data_config), None
        while (fraction := self._get_budget_fraction()) < max_fraction:
            update_index = self._state.predictor_update_count
            if pool is None or update_index % BLOCK_UPDATES == 0:
                pool = UnrollPool(predictor, cache.load_sampler(update_index // BLOCK_UPDATES), config.batch)
            rng = np.random.default_rng(derive_seed(self._config.seed, self.name, update_index))
            state, batch = pool.sample_batch(rng, fraction)
            scale = min(1, (update_index + 1) / WARMUP_UPDATES, (1 - fraction) / DECAY_FRACTION)
            losses = self.updater.apply_update([*state, *batch], scale * config.learning_rate)
            self._state.predictor_update_count += 1
            predictor.is_trained.fill_(True)
            if losses:
                pool.store_states(PredictorState(*(losses.pop(name) for name in PredictorState._fields)))
                self._logger.log_metrics(self.name, losses)
            # Checkpoints omit the pool, so a reproducible run writes them only where the pool is empty.
            self.allows_checkpoint = bool(self._config.minutes) or (update_index + 1) % BLOCK_UPDATES == 0
            yield fraction / max_fraction

    def _get_budget_fraction(self) -> float:
        if self._config.minutes:
            used, total = self._state.seconds_by_activity.get(self.name, 0), self._budget.predictor_seconds
        else:
            used = self._state.predictor_update_count
            total = self._config.predictor.round_updates * (self._state.iteration.index + 1)
        return used / total if total else math.inf

    def _compute_losses(self, *tensors: Tensor) -> Losses:
        count = len(PredictorState._fields)
        losses, state = self._predictor.compute_losses(
            PredictorState(*tensors[:count]), TrainingBatch(*tensors[count:])
        )
        return losses | state._asdict()
