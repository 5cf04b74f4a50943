"""Muon (Jordan et al. 2024) in float32. `torch.optim.Muon` computes in bfloat16, which is slow with only AVX2."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM, WEIGHT_DECAY = 0.9, 0.02
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


class Muon:
    """Nesterov momentum, orthogonalized for each weight matrix."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        self.momentum_buffers = [torch.zeros_like(parameter) for parameter in self._parameters]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for parameter, momentum in zip(self._parameters, self.momentum_buffers):
            assert parameter.grad is not None
            momentum.lerp_(parameter.grad, 1 - MOMENTUM)
            update = orthogonalize_matrix(parameter.grad.lerp(momentum, MOMENTUM).flatten(1))
            step_size = learning_rate * 0.2 * max(update.shape) ** 0.5  # matches the RMS of an Adam update
            parameter.mul_(1 - learning_rate * WEIGHT_DECAY).sub_(update.reshape(parameter.shape), alpha=step_size)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` [M, N] close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    (linear, cubic, quintic), matrix = NEWTON_SCHULZ_COEFFICIENTS, matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
