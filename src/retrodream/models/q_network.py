"""A dueling Q-network with one branch for each independent part of an action."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retrodream.envs.actions import ActionSpace
from retrodream.models.policy_head import Exploration, PolicyHead, PopArtNormalizer

DISCRETE_LEVELS = {"buttons": [0.0, 1.0], "continuous": [-1.0, -0.5, 0.0, 0.5, 1.0]}


def list_action_branches(actions: ActionSpace) -> list[np.ndarray]:
    """Return each branch as [K, A]: what each of its K actions adds to the action vector."""
    axes = np.eye(actions.size)
    if actions.kind == "choices":
        return np.split(axes, np.cumsum(actions.groups[:-1], dtype=int))
    return [np.outer(DISCRETE_LEVELS[actions.kind], axis) for axis in axes]


class DuelingQNetwork(PolicyHead):
    """Q is the state value plus one advantage for each of G branches, which have up to K actions."""

    action_vectors: Tensor  # [G, K, A]
    action_mask: Tensor  # [G, K]: false where a branch has fewer than K actions
    uniform_probabilities: Tensor  # [G, K]

    def __init__(
        self, feature_sizes: list[int], hidden_sizes: list[int], actions: ActionSpace, temperature: float
    ) -> None:
        branches = [torch.tensor(branch, dtype=torch.float32) for branch in list_action_branches(actions)]
        vectors = torch.nn.utils.rnn.pad_sequence(branches, batch_first=True)
        super().__init__(feature_sizes, hidden_sizes, output_size=1 + vectors[..., 0].numel())
        self.temperature = temperature
        self.return_normalizer = PopArtNormalizer()
        mask = torch.arange(vectors.shape[1]) < torch.tensor([len(branch) for branch in branches])[:, None]
        self.register_buffer("action_vectors", vectors, persistent=False)
        self.register_buffer("action_mask", mask, persistent=False)
        self.register_buffer("uniform_probabilities", mask / mask.sum(1, keepdim=True), persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[B, F] -> the value of a uniformly random action [B] and advantages over it [B, G, K], standardized."""
        x = self.normalize_inputs(features)
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:  # without layer normalization, bootstrapped values can diverge
            x = functional.layer_norm(layer(x), layer.get_parameter("bias").shape).relu()
        outputs = output_layer(x).float()
        advantages = outputs[:, 1:].unflatten(1, self.action_mask.shape)
        return outputs[:, 0], advantages - (advantages * self.uniform_probabilities).sum(2, keepdim=True)

    def select_actions(
        self, features: Tensor, uniform_noise: Tensor, exploration: Exploration, weights: Tensor | None = None
    ) -> Tensor:
        probabilities = self._compute_action_probabilities(self(features)[1], exploration.scale)
        probabilities = probabilities.lerp(self.uniform_probabilities, exploration.scale * exploration.epsilon)
        branch_count = len(self.action_mask)
        is_below = probabilities.cumsum(2) <= uniform_noise[:, :branch_count, None]
        indices = is_below.sum(2).minimum(self.action_mask.sum(1) - 1)
        return self.action_vectors[torch.arange(branch_count, device=indices.device), indices].sum(1)

    def compute_expected_advantage(self, advantages: Tensor) -> Tensor:
        """Return the expectation [B] of `advantages` [B, G, K] under the softmax policy with epsilon = 0."""
        return (self._compute_action_probabilities(advantages, exploration_scale=1) * advantages).sum((1, 2))

    def gather_advantages(self, actions: Tensor, advantages: Tensor) -> Tensor:
        """Return the advantage [B] of `actions` [B, A], from `advantages` [B, G, K]."""
        vectors = self.action_vectors
        similarity = 2 * torch.einsum("ba,gka->bgk", actions, vectors) - vectors.square().sum(2)
        indices = similarity.where(self.action_mask, -torch.inf).argmax(2, keepdim=True)
        return advantages.gather(2, indices).sum((1, 2))

    def _compute_action_probabilities(self, advantages: Tensor, exploration_scale: float | Tensor) -> Tensor:
        logits = advantages / (exploration_scale * self.temperature + 1e-9)
        return logits.where(self.action_mask, -torch.inf).softmax(2)
