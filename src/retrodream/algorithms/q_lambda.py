"""Peng's Q(λ) on world-model features (Peng and Williams 1996). It is off-policy, so it can replay each step."""

import numpy as np
import torch
from torch import Tensor

from retrodream.algorithms.base import Algorithm, Metrics, compute_gae, get_learning_rate, iterate_minibatches
from retrodream.algorithms.gradient_updater import GradientUpdater
from retrodream.config.schema import QLambdaConfig
from retrodream.data.replay_buffer import ReplayBuffer
from retrodream.data.transitions import TransitionBatch
from retrodream.models.policy_head import Exploration
from retrodream.models.q_network import DuelingQNetwork
from retrodream.utils.device import DeviceContext
from retrodream.utils.serialization import StateDict

MINIBATCHES_PER_TARGET = 16  # their targets are computed together, which replaces a target network
SEGMENT_STEPS = 32
NO_REPLAY_EPSILON = 0.5  # without replay, each batch must try every action itself


class QLambda(Algorithm[TransitionBatch]):
    policy_head: DuelingQNetwork

    def __init__(
        self, network: DuelingQNetwork, config: QLambdaConfig, device: DeviceContext, replay_buffer: ReplayBuffer | None
    ) -> None:
        """Without a `replay_buffer`, each batch is used once."""
        self.policy_head, self._config, self._device, self._replay_buffer = network, config, device, replay_buffer
        self._updater = GradientUpdater("controller", network.parameters(), self._compute_losses, device)
        self._update_count = 0

    def update_parameters(self, batch: TransitionBatch, progress_fraction: float, seed: int) -> Metrics:
        if self._replay_buffer is None:
            return self._train_on_batch(batch, progress_fraction, seed)
        self._replay_buffer.add_batch(batch)
        rng, step_count = np.random.default_rng(seed), batch.step_count
        metrics: Metrics = {}
        max_count = max(1, self._config.batch * MINIBATCHES_PER_TARGET // SEGMENT_STEPS)
        for remaining_count in range(-(-step_count * self._config.epochs // SEGMENT_STEPS), 0, -max_count):
            sample = self._replay_buffer.sample_batch(rng, min(remaining_count, max_count), SEGMENT_STEPS, step_count)
            metrics = self._train_on_batch(sample, progress_fraction, int(rng.integers(2**62))) or metrics
        return metrics

    def get_exploration(self) -> Exploration:
        """Epsilon starts at 1: while the values rise from zero, whichever action was tried looks best."""
        min_epsilon = self._config.wander if self._replay_buffer else NO_REPLAY_EPSILON
        return Exploration(1, max(min_epsilon, 1 - self._update_count / self._config.wander_updates))

    def get_validation_exploration(self) -> Exploration:
        return self.get_exploration() if self._replay_buffer else Exploration(0)

    def state_dict(self) -> StateDict:
        return {"optimizer": self._updater.state_dict(), "update_count": self._update_count}

    def load_state_dict(self, state: StateDict) -> None:
        self._updater.load_state_dict(state["optimizer"])
        self._update_count = state["update_count"]

    def _train_on_batch(self, batch: TransitionBatch, progress_fraction: float, seed: int) -> Metrics:
        if batch.step_count < 2:
            return {}
        for minibatch in iterate_minibatches(
            self._compute_targets(batch, progress_fraction), self._config.batch, 1, seed
        ):
            losses = self._updater.apply_update(minibatch, get_learning_rate(self._config, progress_fraction))
            self._update_count += 1
        return losses | {"return": self.policy_head.return_normalizer.get_mean_and_std()[0]}

    @torch.no_grad()
    def _compute_targets(self, batch: TransitionBatch, progress_fraction: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features [N, F], actions [N, A] and standardized λ-returns [N] of the valid steps."""
        assert batch.features is not None
        config, network, to_tensor, valid_mask = (
            self._config,
            self.policy_head,
            self._device.to_tensor,
            batch.valid_mask,
        )
        features = to_tensor(batch.features).float().flatten(0, 1)
        with self._device.autocast():
            state_values, advantages = network(features)
        expected_advantages = network.compute_expected_advantage(advantages)
        mean, std = network.return_normalizer.get_mean_and_std()
        values = ((state_values + expected_advantages) * std + mean).view(batch.features.shape[:2]).cpu().numpy()
        initial_discount = min(config.first_discount, config.discount)
        discount = float(np.interp(progress_fraction, [0, 1], [initial_discount, config.discount]))
        life_loss_discount = config.after_death * min(2 * progress_fraction, 1)
        returns = compute_gae(batch, values, discount, config.trace, life_loss_discount) + values[:-1]
        targets, actions = to_tensor(returns[valid_mask]), to_tensor(batch.actions[valid_mask]).float()
        rows = to_tensor(np.flatnonzero(valid_mask))
        # Advantage learning (Bellemare et al. 2016) increases the action gap above the estimation noise.
        action_gaps = network.gather_advantages(actions, advantages[rows]) - expected_advantages[rows]
        targets += config.sharpen * std * action_gaps
        network.return_normalizer.update_statistics(targets, network.layers[-1])
        mean, std = network.return_normalizer.get_mean_and_std()
        return features[rows], actions, (targets - mean) / std

    def _compute_losses(self, features: Tensor, actions: Tensor, targets: Tensor) -> Metrics:
        state_values, advantages = self.policy_head(features)
        q_values = state_values + self.policy_head.gather_advantages(actions, advantages)
        return {"loss": (q_values - targets).square().mean()}
