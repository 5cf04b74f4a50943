"""What the policy networks share. The paper calls a policy head the "controller"."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

INPUT_STD, MIN_INPUT_STD = 0.6, 0.1


class Exploration(NamedTuple):
    scale: float | Tensor  # 0: greedy; 1: as in training
    epsilon: float | Tensor = 0  # of ε-greedy exploration, multiplied by `scale`; only Q-networks use it


def build_mlp(input_size: int, hidden_sizes: list[int], output_size: int) -> nn.ModuleList:
    layers = nn.ModuleList()
    for index, sizes in enumerate(zip([input_size, *hidden_sizes], [*hidden_sizes, output_size])):
        layer = nn.Linear(*sizes)
        nn.init.orthogonal_(layer.weight, 0.01 if index == len(hidden_sizes) else math.sqrt(2))
        nn.init.zeros_(layer.bias)
        layers.append(layer)
    return layers


class PolicyHead(nn.Module, ABC):
    input_mean: Tensor
    input_scale: Tensor

    def __init__(self, feature_sizes: list[int], hidden_sizes: list[int], output_size: int) -> None:
        super().__init__()
        self.feature_sizes, self.feature_size = feature_sizes, sum(feature_sizes)
        self.layers = build_mlp(self.feature_size, hidden_sizes, output_size)
        self.register_buffer("input_mean", torch.zeros(self.feature_size))
        self.register_buffer("input_scale", torch.ones(self.feature_size))

    def calibrate_inputs(self, features: Tensor) -> None:
        """Center `features` [N, F] and give each group the same scale. Unscaled, z dominates h."""
        # Each variance is averaged with its group's, so that an input with only noise stays small.
        std = torch.cat([(group + group.mean()) / 2 for group in features.var(0).split(self.feature_sizes)]).sqrt()
        self.input_mean.copy_(features.mean(0))
        self.input_scale.copy_(INPUT_STD / std.clamp(min=MIN_INPUT_STD))

    def normalize_inputs(self, features: Tensor) -> Tensor:
        return (features - self.input_mean) * self.input_scale

    def flatten_parameters(self) -> Tensor:
        """Return the layers' parameters [P]."""
        return nn.utils.parameters_to_vector(self.layers.parameters()).detach()

    @torch.no_grad()
    def load_flat_parameters(self, vector: Tensor) -> None:
        parameters = list(self.layers.parameters())
        for parameter, values in zip(parameters, vector.split([p.numel() for p in parameters])):
            parameter.copy_(values.view_as(parameter))

    @abstractmethod
    def select_actions(
        self, features: Tensor, uniform_noise: Tensor, exploration: Exploration, weights: Tensor | None = None
    ) -> Tensor:
        """[B, F] and [B, A] -> action vectors [B, A]. With `weights` [B, P], each row has its own parameters."""


class PopArtNormalizer(nn.Module):
    """Standardizes returns with running statistics, so that the reward scale does not matter."""

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3))  # exponential moving averages of 1, return and return²

    def get_mean_and_std(self) -> tuple[Tensor, Tensor]:
        mean, square = self.moments[1:] / self.moments[0].clamp(min=1e-12)
        return mean, (square - mean.square()).maximum(1e-4 * square).sqrt().clamp(min=1e-12)

    @torch.no_grad()
    def update_statistics(self, returns: Tensor, layer: nn.Module) -> None:
        """Track `returns` [N] while preserving the predictions of `layer` (van Hasselt et al. 2016).

        The layer's first output is a return, and any others are advantages.
        """
        old_mean, old_std = self.get_mean_and_std()
        self.moments.lerp_(torch.stack([returns.new_ones(()), returns.mean(), returns.square().mean()]), 0.02)
        mean, std = self.get_mean_and_std()
        weight, bias = layer.parameters()
        weight.mul_(old_std / std)
        bias.mul_(old_std)[0] += old_mean - mean
        bias.div_(std)
