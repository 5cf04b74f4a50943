"""Layers and tensor layouts that the frame predictor's modules share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CELL_SIZE = 4  # pixels on each side of a cell of the finest feature grid
HIDDEN_SIZE = 128


class ResidualBlock(nn.Module):
    """Layer normalization, a 3x3 convolution, FiLM conditioning, SiLU and a 1x1 convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.modulation = create_linear(HIDDEN_SIZE, 2 * width, gain=0.3)
        self.projection = create_linear(width, width, gain=0.5)

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        """`features` [B, H, W, C] and `condition` [B, HIDDEN_SIZE] -> [B, H, W, C]."""
        scale, offset = self.modulation(condition)[:, None, None].chunk(2, -1)
        hidden = self.convolution(normalize_channels(features).movedim(-1, 1)).movedim(1, -1)
        return features + self.projection(functional.silu(torch.addcmul(offset, hidden, 1 + scale)))


def create_linear(input_size: int, output_size: int, gain: float = 1, bias: float | Tensor = 0) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    with torch.no_grad():
        layer.weight.mul_(gain)
        layer.bias.zero_().add_(bias)
    return layer


def sample_categories(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """Gumbel-max sampling over the last axis of `logits`."""
    return (logits - temperature * (-uniform.log()).log().reshape(logits.shape)).argmax(-1)


def convert_frames(frames: Tensor) -> Tensor:
    """uint8 [B, S, S, 3] -> float32 [B, 3, S, S] in [0, 1]."""
    return frames.movedim(-1, 1).contiguous() / 255


def normalize_channels(features: Tensor) -> Tensor:
    return functional.layer_norm(features, features.shape[-1:])


def split_cells(planes: Tensor) -> Tensor:
    """[B, C, S, S] -> [B, G, G, 16 * C]."""
    cells = planes.unflatten(3, (-1, CELL_SIZE)).unflatten(2, (-1, CELL_SIZE))
    return cells.permute(0, 2, 4, 1, 3, 5).flatten(3)


def merge_cells(cells: Tensor) -> Tensor:
    """[B, G, G, 16 * C] -> [B, C, S, S]."""
    planes = cells.unflatten(3, (-1, CELL_SIZE, CELL_SIZE)).permute(0, 3, 1, 4, 2, 5)
    return planes.flatten(4).flatten(2, 3)


def halve_resolution(features: Tensor) -> Tensor:
    """[B, H, W, C] -> [B, H / 2, W / 2, 4 * C]."""
    return features.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)


def double_resolution(features: Tensor) -> Tensor:
    """[B, H, W, 4 * C] -> [B, 2 * H, 2 * W, C]."""
    return features.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
