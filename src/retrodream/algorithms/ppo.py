"""Proximal policy optimization on world-model features (Schulman et al. 2017)."""

from typing import NamedTuple

import torch
from torch import Tensor

from retrodream.algorithms.base import Algorithm, Metrics, compute_gae, get_learning_rate, iterate_minibatches
from retrodream.algorithms.gradient_updater import GradientUpdater
from retrodream.config.schema import Config
from retrodream.data.transitions import TransitionBatch
from retrodream.models.policy_head import Exploration
from retrodream.models.stochastic_policy import StochasticPolicy, ValueNetwork
from retrodream.utils.device import DeviceContext, export_state_dict, import_state_dict, seed_weight_initialization
from retrodream.utils.seeding import derive_seed
from retrodream.utils.serialization import StateDict


class PPOBatch(NamedTuple):
    """N steps under the policy that collected them. Fields are [N] unless noted."""

    features: Tensor  # [N, F]
    actions: Tensor  # [N, A]
    log_probs: Tensor
    advantages: Tensor  # centered, and divided by `advantage_std`
    value_targets: Tensor | None  # standardized
    entropies: Tensor
    advantage_std: Tensor  # []


class PPO(Algorithm[TransitionBatch]):
    policy_head: StochasticPolicy

    def __init__(self, policy: StochasticPolicy, config: Config, device: DeviceContext, epoch_count: int) -> None:
        self.policy_head, self._config, self._device = policy, config.actor_critic, device
        self._epoch_count = epoch_count
        with seed_weight_initialization(derive_seed(config.seed, "critic")):
            self._value_network = ValueNetwork(policy.feature_size, config.controller.hidden).to(device.device)
        parameters = [*policy.parameters(), *self._value_network.parameters()]
        self._updater = GradientUpdater("controller", parameters, self._compute_losses, device, max_gradient_norm=1)

    def update_parameters(self, batch: TransitionBatch, progress_fraction: float, seed: int) -> Metrics:
        ppo_batch = self._prepare_batch(batch)
        learning_rate = get_learning_rate(self._config, progress_fraction)
        return self._run_epochs(ppo_batch, self._epoch_count, learning_rate, seed) if ppo_batch else {}

    def get_exploration(self) -> Exploration:
        return Exploration(1)

    def state_dict(self) -> StateDict:
        return {"value_network": export_state_dict(self._value_network), "optimizer": self._updater.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        import_state_dict(self._value_network, state["value_network"])
        self._updater.load_state_dict(state["optimizer"])

    @torch.no_grad()
    def _prepare_batch(self, batch: TransitionBatch, advantage_std: Tensor | None = None) -> PPOBatch | None:
        """Return None if `batch` has under two steps. With `advantage_std`, it will not train the value network."""
        assert batch.features is not None
        config, device, value_network = self._config, self._device, self._value_network
        if batch.step_count < 2:
            return None
        with device.autocast():
            mean, std = value_network.get_mean_and_std()
            flat_values = self._predict_values(device.to_tensor(batch.features).flatten(0, 1)) * std + mean
            values = flat_values.view(batch.features.shape[:2]).cpu().numpy()
            gae = compute_gae(batch, values, config.discount, config.trace)
            fields = (batch.features[:-1], batch.actions, gae, gae + values[:-1])
            features, actions, advantages, returns = (device.to_tensor(field[batch.valid_mask]) for field in fields)
            log_probs, entropies = self.policy_head.evaluate_actions(features, actions)
        value_targets = None
        if advantage_std is None:
            value_network.update_statistics(returns, value_network.layers[-1])
            mean, std = value_network.get_mean_and_std()
            value_targets, advantage_std = (returns - mean) / std, advantages.std() + 1e-3 * std
        advantages = (advantages - advantages.mean()) / advantage_std
        return PPOBatch(
            features.to(device.dtype), actions, log_probs, advantages, value_targets, entropies, advantage_std
        )

    def _run_epochs(self, batch: PPOBatch, epoch_count: int, learning_rate: float, seed: int) -> Metrics:
        columns = [column for column in batch[:5] if column is not None]
        for minibatch in iterate_minibatches(columns, self._config.batch, epoch_count, seed):
            losses = self._updater.apply_update(minibatch, learning_rate)
        return losses

    def _predict_values(self, features: Tensor) -> Tensor:
        return self._value_network(self.policy_head.normalize_inputs(features))

    def _compute_ratios(self, features: Tensor, actions: Tensor, old_log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probability ratios [N] and the current entropies [N]."""
        log_probs, entropies = self.policy_head.evaluate_actions(features, actions)
        return (log_probs - old_log_probs).clamp(max=10).exp(), entropies

    def _compute_losses(
        self, features: Tensor, actions: Tensor, log_probs: Tensor, advantages: Tensor, targets: Tensor | None = None
    ) -> Metrics:
        clip, (ratios, entropies) = self._config.clip, self._compute_ratios(features, actions, log_probs)
        surrogate = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()
        losses = {"loss": -surrogate - self._config.entropy * entropies.mean(), "entropy": entropies.mean()}
        if targets is not None:
            losses["critic"] = (self._predict_values(features) - targets).square().mean()
            losses["loss"] = losses["loss"] + 0.5 * losses["critic"]
        return losses
