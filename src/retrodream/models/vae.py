"""The β-VAE that compresses a frame to a latent z: the paper's "vision"."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from retrodream.config.schema import VAEConfig
from retrodream.models.saliency import SaliencyHead

SHUFFLE_FACTOR = 4  # the pixel-shuffle decoder's convolutions stop at a quarter of the frame size
HE_INIT_SCALE = 6**0.5  # from PyTorch's default initialization to He's, which preserves variance through ReLUs
INITIAL_LOG_VARIANCE = -4  # so that sampling noise does not mask the initial signal
MIN_PIXEL_STD = 4  # gray levels; keeps an almost static image from being amplified into noise


class Encoder(nn.Module):
    input_mean: Tensor
    input_scale: Tensor
    activation_maxima: Tensor  # of each convolution, for int8 quantization; zero until measured

    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        use_pixel_shuffle, grid_size = not config.deconvolutions, config.frame_size
        layers: list[nn.Module] = []
        for in_channels, out_channels in zip([3, *config.channels], config.channels):
            stride = SHUFFLE_FACTOR if use_pixel_shuffle and config.patches and not layers else 2
            layers += [nn.Conv2d(in_channels, out_channels, 4, stride, padding=int(use_pixel_shuffle and stride == 2))]
            layers += [nn.SiLU() if use_pixel_shuffle else nn.ReLU(inplace=True)]
            grid_size = grid_size // stride - (not use_pixel_shuffle)
        self.convolutions = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.grid_size, self.feature_size = grid_size, config.channels[-1] * grid_size**2
        self.mean = nn.Linear(self.feature_size, config.latents)
        self.log_variance = nn.Linear(self.feature_size, config.latents)
        self.register_buffer("input_mean", torch.zeros(config.frame_size, config.frame_size, 3))
        self.register_buffer("input_scale", torch.tensor(1 / 255))
        self.supports_int8 = not use_pixel_shuffle and config.loss != "standardized"  # all inputs are non-negative
        self.register_buffer("activation_maxima", torch.zeros(len(config.channels)), persistent=self.supports_int8)

    @property
    def conv_layers(self) -> list[nn.Conv2d]:
        return [layer for layer in self.convolutions if isinstance(layer, nn.Conv2d)]

    def normalize_frames(self, frames: Tensor) -> Tensor:
        """uint8 [B, S, S, 3] -> normalized pixels of the same shape."""
        return frames.to(self.input_mean.dtype).sub_(self.input_mean).mul_(self.input_scale)

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 [B, S, S, 3] -> the mean of z [B, Z]."""
        return self.mean(self._compute_features(self.normalize_frames(frames))).float()

    def compute_posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """[B, S, S, 3] -> the mean and log-variance of z, each [B, Z]."""
        features = self._compute_features(pixels)
        return self.mean(features).float(), self.log_variance(features).float().clamp(-20, 10)

    @torch.no_grad()
    def measure_activation_maxima(self, frames: Tensor) -> None:
        """Measure on uint8 [N, S, S, 3]."""
        x = self.normalize_frames(frames).permute(0, 3, 1, 2)
        for index in range(len(self.activation_maxima)):
            x = self.convolutions[2 * index : 2 * index + 2](x)
            self.activation_maxima[index] = x.max()

    def _compute_features(self, pixels: Tensor) -> Tensor:
        # The memory format is channels-last, so neither permute copies.
        return self.convolutions(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)


class PixelShuffleDecoder(nn.Module):
    """Ends in a pixel shuffle, because full-size transposed convolutions are slow on a CPU."""

    def __init__(self, config: VAEConfig, encoder: Encoder) -> None:
        super().__init__()
        channels = config.channels[0 if config.patches else 1 :][::-1]
        self.grid_shape = (encoder.grid_size, encoder.grid_size, channels[0])
        self.expand = nn.Linear(config.latents, encoder.feature_size)
        layers: list[nn.Module] = [nn.SiLU()]
        for in_channels, out_channels in zip(channels, channels[1:]):
            layers += [nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1), nn.SiLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(channels[-1], 3 * SHUFFLE_FACTOR**2, 3, padding=1))

    def forward(self, latents: Tensor) -> Tensor:
        """[B, Z] -> [B, S, S, 3]."""
        grid = self.layers(self.expand(latents).unflatten(1, self.grid_shape).permute(0, 3, 1, 2))
        patches = grid.permute(0, 2, 3, 1).unflatten(3, (SHUFFLE_FACTOR, 3 * SHUFFLE_FACTOR))
        return patches.transpose(2, 3).reshape(len(latents), grid.shape[2] * SHUFFLE_FACTOR, -1, 3)


class TransposedConvDecoder(nn.Module):
    """The published architecture. Its first layer has a 1×1 input, which makes it a matrix product."""

    def __init__(self, config: VAEConfig, encoder: Encoder) -> None:
        super().__init__()
        channels, kernel_size = config.deconvolutions[0]
        self.grid_shape = (kernel_size, kernel_size, channels)
        self.expand = nn.Linear(config.latents, encoder.feature_size)
        self.first = nn.Linear(encoder.feature_size, kernel_size**2 * channels, bias=False)
        self.first_bias = nn.Parameter(torch.zeros(channels))
        layers: list[nn.Module] = []
        for (in_channels, _), (out_channels, kernel_size) in zip(config.deconvolutions, config.deconvolutions[1:]):
            layers += [nn.ReLU(), nn.ConvTranspose2d(in_channels, out_channels, kernel_size, 2)]
        self.layers = nn.Sequential(*layers)

    def forward(self, latents: Tensor) -> Tensor:
        """[B, Z] -> [B, S, S, 3]."""
        grid = self.first(self.expand(latents)).unflatten(1, self.grid_shape) + self.first_bias
        return self.layers(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class VAE(nn.Module):
    row_weights: Tensor

    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        decoder = (TransposedConvDecoder if config.deconvolutions else PixelShuffleDecoder)(config, self.encoder)
        self.decoder = decoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        weights = torch.ones(config.frame_size, 1, 1)
        for top, bottom, weight in config.bands:
            weights[round(top * config.frame_size) : round(bottom * config.frame_size)] = weight
        self.register_buffer("row_weights", weights, persistent=False)
        self.saliency = SaliencyHead(config) if config.spots and config.loss == "standardized" else None

    def calibrate_inputs(self, frames: Tensor) -> None:
        """Set the mean frame and the scale from uint8 [N, S, S, 3], so that one β suits every game."""
        if self.config.loss == "standardized":
            self.encoder.input_mean.copy_(frames.float().mean(0).round())
            std = (frames - self.encoder.input_mean).square().mean().sqrt()
            self.encoder.input_scale.copy_(1 / std.clamp(min=MIN_PIXEL_STD))
            if self.saliency:
                self.saliency.calibrate_targets(self.encoder.normalize_frames(frames))
                self._scale_initial_weights()
        else:
            self._initialize_to_mean_color(frames.float().mean((0, 1, 2)) / 255)

    def decode_latents(self, latents: Tensor) -> Tensor:
        """[B, Z] -> uint8 [B, S, S, 3]."""
        pixels = self._activate_output(self.decoder(latents.to(self.encoder.input_mean.dtype))).float()
        return (pixels / self.encoder.input_scale + self.encoder.input_mean).round().clamp(0, 255).byte()

    def get_decoded_count(self, batch_size: int) -> int:
        """Return how many frames of a batch are decoded. Only these need their next frame."""
        return math.ceil(batch_size * self.config.decoded) if self.saliency else batch_size

    def compute_losses(self, frames: Tensor, next_frames: Tensor, gaussian_noise: Tensor) -> dict[str, Tensor]:
        """Two uint8 [B, S, S, 3] and [B, Z] -> scalars, summed over a frame."""
        config, pixels = self.config, self.encoder.normalize_frames(frames)
        mean, log_variance = self.encoder.compute_posterior(pixels)
        latents = mean + gaussian_noise * (0.5 * log_variance).exp()
        count = self.get_decoded_count(len(latents))
        reconstruction = self._compute_reconstruction_loss(latents[:count], pixels[:count], next_frames[:count])
        kl = 0.5 * (mean.square() + log_variance.exp() - log_variance - 1).sum(1)
        clamped_kl = kl.clamp(min=config.kl_floor * config.latents).mean()
        loss = reconstruction * (count / len(latents)) + config.beta * clamped_kl
        losses = {"reconstruction": reconstruction, "kl": kl.mean()}
        if self.saliency:
            losses["spots"] = self.saliency.compute_loss(latents, pixels)
            loss = loss + config.spots * pixels[0].numel() * losses["spots"]
        return {"loss": loss} | losses

    def _compute_reconstruction_loss(self, latents: Tensor, pixels: Tensor, next_frames: Tensor) -> Tensor:
        config, output = self.config, self.decoder(latents).float()
        if config.loss == "cross_entropy":
            error = functional.binary_cross_entropy_with_logits(output, pixels, reduction="none")
        else:
            error = functional.mse_loss(self._activate_output(output), pixels, reduction="none")
        weights = self.row_weights
        if config.motion:
            motion = self.encoder.normalize_frames(next_frames).sub_(pixels).abs_().clamp_(max=1)
            weights = motion.mul_(config.motion).add_(1).mul_(weights)
        return (error * weights).sum() / len(latents)

    @torch.no_grad()
    def _scale_initial_weights(self) -> None:
        """With PyTorch's default initialization, a small object's signal vanishes before it reaches z."""
        for layer in [*self.encoder.conv_layers, *self.decoder.modules()][:-1]:
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                for name, parameter in layer.named_parameters():
                    parameter.mul_(2 if name == "weight" else 0)
        self.encoder.log_variance.weight *= 0.1
        self.encoder.log_variance.bias.fill_(INITIAL_LOG_VARIANCE)

    @torch.no_grad()
    def _initialize_to_mean_color(self, color: Tensor) -> None:
        """Otherwise the first hundreds of updates only learn `color` [3], and z stays uninformative."""
        first, *others = self.encoder.conv_layers
        for layer in (first, *others):
            layer.weight *= HE_INIT_SCALE
            layer.get_parameter("bias").zero_()
        first.get_parameter("bias").sub_(first.weight.sum((2, 3)) @ color)
        self.encoder.log_variance.bias.fill_(INITIAL_LOG_VARIANCE)
        last_bias = list(self.decoder.parameters())[-1]
        last_bias.copy_(color.logit(eps=0.01).repeat(len(last_bias) // 3))

    def _activate_output(self, output: Tensor) -> Tensor:
        return output if self.config.loss == "standardized" else output.sigmoid()
