"""PPO with Dyna updates on short imagined rollouts, for as long as real experience shows that they help."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

import numpy as np
import torch

from retrodream.algorithms.base import Metrics, get_learning_rate
from retrodream.algorithms.ppo import PPO, PPOBatch
from retrodream.data.transitions import TransitionBatch
from retrodream.models.agent import AgentModel
from retrodream.models.imagination import ImaginationEnv
from retrodream.models.stochastic_policy import StochasticPolicy
from retrodream.utils.device import DeviceContext
from retrodream.utils.serialization import StateDict

HORIZON, TEMPERATURE = 8, 0.1  # the model is accurate only for a few steps, and only near its mode
LEARNING_RATE_FRACTION = 0.3  # model errors are biased, whereas real noise averages out
MAX_BATCH_COUNT = 4  # after each real batch
TIME_FRACTION = 0.25  # of the time spent collecting the real batch
MAX_RATIO = 3  # so that one rare action does not dominate the measured improvement
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 6, 16  # improvements on which a decision is based


@dataclass
class DynaSchedule:
    """Dyna updates continue while their mean improvement exceeds its standard error; else they back off."""

    improvements: list[float] = field(default_factory=list)
    next_iteration: int = 0
    backoff_iterations: int = 0

    def record_improvement(self, improvement: float, iteration_index: int) -> float:
        """Return the mean of the recent improvements."""
        recent = self.improvements = [*self.improvements, improvement][-MAX_SAMPLE_COUNT:]
        if len(recent) >= MIN_SAMPLE_COUNT and np.mean(recent) <= np.std(recent) / math.sqrt(len(recent)):
            self.backoff_iterations = max(1, 2 * self.backoff_iterations)
            self.next_iteration, self.improvements = iteration_index + self.backoff_iterations, []
        elif len(recent) == MAX_SAMPLE_COUNT:
            self.backoff_iterations = 0
        return float(np.mean(recent))


class DynaPPO(PPO):
    needs_auxiliary_states = True

    def __init__(self, model: AgentModel, device: DeviceContext, log_improvement: Callable[[float], None]) -> None:
        assert isinstance(model.policy_head, StochasticPolicy)
        super().__init__(model.policy_head, model.config, device, model.config.actor_critic.epochs)
        self._model, self._log_improvement, self._schedule = model, log_improvement, DynaSchedule()

    def start_iteration(self, iteration_index: int) -> None:
        self._iteration_index, self._last_update_time = iteration_index, time.monotonic()
        self._latent_model = self._device.copy_for_inference(self._model.world_model)  # far faster than pixels
        self._imagination = ImaginationEnv(self._model, self._device, TEMPERATURE, self._latent_model)

    def update_parameters(self, batch: TransitionBatch, progress_fraction: float, seed: int) -> Metrics:
        real_batch, learning_rate = self._prepare_batch(batch), get_learning_rate(self._config, progress_fraction)
        if not real_batch:
            return {}
        if self._iteration_index >= self._schedule.next_iteration:
            # Before the real update, so that the real batch is still held-out data for measuring the improvement.
            self._train_in_imagination(batch, real_batch.advantage_std, LEARNING_RATE_FRACTION * learning_rate, seed)
            improvement = self._measure_improvement(real_batch)
            self._log_improvement(self._schedule.record_improvement(improvement, self._iteration_index))
        metrics = self._run_epochs(real_batch, self._epoch_count, learning_rate, seed)
        self._last_update_time = time.monotonic()
        return metrics

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"dyna": asdict(self._schedule)}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._schedule = DynaSchedule(**state.get("dyna", {}))

    def _train_in_imagination(
        self, batch: TransitionBatch, advantage_std: torch.Tensor, learning_rate: float, seed: int
    ) -> None:
        """Divided by their own standard deviation, small imagined advantages would outweigh the entropy bonus."""
        assert batch.features is not None and batch.auxiliary_states is not None
        config, imagination, start_time = self._model.config, self._imagination, time.monotonic()
        columns = batch.features[:-1][batch.valid_mask], batch.auxiliary_states[batch.valid_mask]
        rng, generator = np.random.default_rng(seed), self._device.create_generator(seed)
        # A budget in rounds or steps ignores the time, so that such runs are reproducible.
        max_seconds = TIME_FRACTION * (start_time - self._last_update_time) if config.minutes else math.inf
        for index in range(MAX_BATCH_COUNT):
            rows = rng.choice(batch.step_count, 2 * config.dream.batch)
            state = self._latent_model.restore_state(*(self._device.to_tensor(column[rows]) for column in columns))
            rollout = imagination.generate_rollout(state, HORIZON, self.get_exploration(), generator)
            if imagined_batch := self._prepare_batch(rollout, advantage_std):
                self._run_epochs(imagined_batch, 1, learning_rate, seed + index)
            if time.monotonic() - start_time > max_seconds:
                break

    @torch.no_grad()
    def _measure_improvement(self, batch: PPOBatch) -> float:
        """Return the gain in the surrogate objective on `batch`, in standard deviations of an advantage."""
        with self._device.autocast():
            ratios, entropies = self._compute_ratios(batch.features, batch.actions, batch.log_probs)
        entropy_bonus = self._config.entropy * (entropies - batch.entropies)
        return float(((ratios.clamp(max=MAX_RATIO) - 1) * batch.advantages + entropy_bonus).mean())
