"""The policy that PPO and CMA-ES train, and PPO's value network."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from retrodream.envs.actions import ActionSpace
from retrodream.models.policy_head import Exploration, PolicyHead, PopArtNormalizer, build_mlp

INITIAL_STD = 0.6  # of a continuous action


def apply_mlp(layers: nn.ModuleList, x: Tensor, weights: Tensor | None = None) -> Tensor:
    """[B, F] -> [B, outputs]. With `weights` [B, P], each row has its own flattened parameters."""
    for index, layer in enumerate(layers):
        x = x.relu() if index else x
        if weights is None:
            x = layer(x)
        else:
            output_size, input_size = layer.get_parameter("weight").shape
            matrix, bias, weights = weights.tensor_split([output_size * input_size, output_size * (input_size + 1)], 1)
            x = (matrix.unflatten(1, (output_size, input_size)) * x.unsqueeze(1)).sum(2) + bias
    return x.float()


class StochasticPolicy(PolicyHead):
    def __init__(self, feature_sizes: list[int], hidden_sizes: list[int], actions: ActionSpace) -> None:
        super().__init__(feature_sizes, hidden_sizes, actions.size)
        self.kind, self.groups = actions.kind, actions.groups
        self.log_std = nn.Parameter(torch.full([actions.size * (self.kind == "continuous")], math.log(INITIAL_STD)))

    def select_actions(
        self, features: Tensor, uniform_noise: Tensor, exploration: Exploration, weights: Tensor | None = None
    ) -> Tensor:
        outputs, scale = apply_mlp(self.layers, self.normalize_inputs(features), weights), exploration.scale
        uniform_noise = uniform_noise.clamp(1e-6, 1 - 1e-6)
        if self.kind == "continuous":
            return outputs.tanh() + scale * self.log_std.exp() * math.sqrt(2) * (2 * uniform_noise - 1).erfinv()
        if self.kind == "buttons":
            return (outputs + scale * uniform_noise.logit() > 0).float()
        groups = (outputs - scale * uniform_noise.log().neg().log()).split(self.groups, 1)  # the Gumbel-max trick
        return torch.cat([torch.zeros_like(g).scatter_(1, g.argmax(1, keepdim=True), 1) for g in groups], 1)

    def evaluate_actions(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """[B, F] and [B, A] -> log-probabilities [B] at exploration scale 1, and entropies [B]."""
        outputs = apply_mlp(self.layers, self.normalize_inputs(features))
        if self.kind == "continuous":
            normal = torch.distributions.Normal(outputs.tanh(), self.log_std.exp(), validate_args=False)
            return normal.log_prob(actions).sum(1), normal.entropy().sum(1)
        if self.kind == "buttons":
            log_probs = torch.cat([functional.logsigmoid(outputs), functional.logsigmoid(-outputs)], 1)
            actions = torch.cat([actions, 1 - actions], 1)
        else:
            log_probs = torch.cat([group.log_softmax(1) for group in outputs.split(self.groups, 1)], 1)
        return (log_probs * actions).sum(1), -(log_probs * log_probs.exp()).sum(1)


class ValueNetwork(PopArtNormalizer):
    def __init__(self, feature_size: int, hidden_sizes: list[int]) -> None:
        super().__init__()
        self.layers = build_mlp(feature_size, hidden_sizes or [128], 1)

    def forward(self, features: Tensor) -> Tensor:
        """[B, F] -> standardized values [B]."""
        return apply_mlp(self.layers, features).squeeze(1)
