"""An auxiliary VAE target that keeps small objects in the latent.

Squared error has no gradient toward a one-pixel ball: a near miss costs as much as a far one. On a coarse map of each
neighborhood's extreme colors the ball is wide, so the error falls as the prediction approaches it.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from retrodream.config.schema import VAEConfig

CELL_SIZE = 4  # pixels
HIDDEN_SIZE = 256
MAX_INTENSITY = 4  # in standard deviations of a pixel; above it, a dim object counts as much as a bright one
RGB_TO_OPPONENT = [[1 / 3, 1, -0.5], [1 / 3, -1, -0.5], [1 / 3, 0, 1]]  # to luminance, red-green, blue-yellow


class SaliencyHead(nn.Module):
    rgb_to_opponent: Tensor
    target_mean: Tensor
    target_scale: Tensor

    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        map_size = config.frame_size // CELL_SIZE // 2
        self.register_buffer("rgb_to_opponent", torch.tensor(RGB_TO_OPPONENT), persistent=False)
        self.register_buffer("target_mean", torch.zeros(6, map_size, map_size))
        self.register_buffer("target_scale", torch.ones(6, 1, 1))
        self.decoder = nn.Sequential(
            nn.Linear(config.latents, HIDDEN_SIZE), nn.SiLU(), nn.Linear(HIDDEN_SIZE, 6 * map_size**2)
        )

    def compute_map(self, pixels: Tensor) -> Tensor:
        """[B, S, S, 3] -> the local maximum and minimum of each opponent color, [B, 6, S / 8, S / 8]."""
        rows = (pixels @ self.rgb_to_opponent).float().unflatten(1, (-1, CELL_SIZE))
        extremes = torch.cat([rows.amax(2), -rows.amin(2)], 3).unflatten(2, (-1, CELL_SIZE)).amax(3)
        max_pooled = functional.max_pool2d(extremes.clamp(0, MAX_INTENSITY).permute(0, 3, 1, 2), 3, 1, 1)
        return functional.avg_pool2d(max_pooled, 2)

    def calibrate_targets(self, pixels: Tensor) -> None:
        """Give each color channel about the same weight, from `pixels` [N, S, S, 3]."""
        maps = self.compute_map(pixels)
        self.target_mean.copy_(maps.mean(0))
        std = (maps - self.target_mean).square().mean((0, 2, 3)).sqrt()
        self.target_scale.copy_(1 / std.maximum(0.2 * std.max()).clamp(min=0.05)[:, None, None])

    def compute_loss(self, latents: Tensor, pixels: Tensor) -> Tensor:
        """[B, Z] and [B, S, S, 3] -> the fraction of the map's variance that the latents do not explain."""
        target = (self.compute_map(pixels) - self.target_mean) * self.target_scale
        return functional.mse_loss(self.decoder(latents).float(), target.flatten(1))
