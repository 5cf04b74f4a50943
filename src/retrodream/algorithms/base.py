"""The interface of a policy-training algorithm, and what Q(λ) and PPO share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from retrodream.config.schema import RLAlgorithmConfig
from retrodream.data.transitions import TransitionBatch
from retrodream.models.policy_head import Exploration, PolicyHead
from retrodream.utils.serialization import StateDict

FINAL_LEARNING_RATE_FRACTION = 0.1
Batch = TypeVar("Batch")
Metrics = dict[str, Tensor]


class Algorithm(ABC, Generic[Batch]):
    """Trains a policy head, and owns the optimizer for it."""

    policy_head: PolicyHead
    needs_auxiliary_states = False

    def initialize_from_features(self, features: np.ndarray, has_trained_weights: bool) -> None:
        """Called once, before the first update, with typical policy inputs [N, F]."""
        if not has_trained_weights:
            self.policy_head.calibrate_inputs(torch.from_numpy(features).to(self.policy_head.input_mean.device))

    def start_iteration(self, iteration_index: int) -> None:  # noqa: B027
        """Called whenever the world model may have changed."""

    @abstractmethod
    def update_parameters(self, batch: Batch, progress_fraction: float, seed: int) -> Metrics:
        """`progress_fraction` is the part of the budget that is spent; `seed` determines all sampling."""

    @abstractmethod
    def get_exploration(self) -> Exploration:
        """Return the exploration with which to generate the next batch."""

    def get_validation_exploration(self) -> Exploration:
        """Return the exploration for the real episodes by which agents are compared."""
        return self.get_exploration()

    @abstractmethod
    def state_dict(self) -> StateDict: ...

    @abstractmethod
    def load_state_dict(self, state: StateDict) -> None: ...


def compute_gae(
    batch: TransitionBatch, values: np.ndarray, discount: float, gae_lambda: float, life_loss_discount: float = 0
) -> np.ndarray:
    """Return advantages [T, N] for `values` [T + 1, N].

    The bootstrap value is multiplied by 0 at termination and by `life_loss_discount` at a life loss.
    A truncated step bootstraps from `values[t]`, because the final observation is not stored.
    """
    # Where costs lie ahead, dropping them would reward the life loss.
    is_discounted = batch.life_lost & (batch.done | (values[1:] >= batch.shaped_rewards.clip(max=0)))
    continuation = np.where(batch.terminated, 0, np.where(is_discounted, life_loss_discount * ~batch.done, 1))
    next_values = np.where(batch.done, values[:-1], values[1:]) * continuation
    advantages = (batch.shaped_rewards + discount * next_values - values[:-1]) * batch.valid_mask
    decay = discount * gae_lambda * continuation * (batch.valid_mask & ~batch.done)
    for step_index in range(len(advantages) - 2, -1, -1):
        advantages[step_index] += decay[step_index] * advantages[step_index + 1]
    return advantages.astype(np.float32)


def iterate_minibatches(
    columns: Sequence[Tensor], batch_size: int, epoch_count: int, seed: int
) -> Iterator[list[Tensor]]:
    """Shuffle the rows of `columns`, each [N, ...], into minibatches of about `batch_size` in each epoch."""
    rng, row_count = np.random.default_rng(seed), len(columns[0])
    for _ in range(epoch_count):
        order = torch.from_numpy(rng.permutation(row_count)).to(columns[0].device)
        for rows in order.tensor_split(max(1, round(row_count / batch_size))):
            yield [column[rows] for column in columns]


def get_learning_rate(config: RLAlgorithmConfig, progress_fraction: float) -> float:
    return config.learning_rate * (1 - (1 - FINAL_LEARNING_RATE_FRACTION) * min(progress_fraction, 1))
