"""The published encoder and LSTM in 8-bit integers, for inference on an x86 processor.

No scale depends on the batch, so an episode's actions do not depend on the other episodes in its batch.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from retrodream.models.mdn_rnn import RecurrentCore, compute_next_state, split_state
from retrodream.models.vae import Encoder

HEADROOM = 1.25  # above the training data's maxima, for unseen levels
MAX_WEIGHT = 63  # without VNNI, pairs of products are summed in 16 bits, which 127 would overflow
onednn = torch.ops.onednn


class QuantizedWeights(NamedTuple):
    """A layer's weights, in the order that oneDNN's operators take them."""

    integers: Tensor
    scales: Tensor  # [outputs]
    zero_points: Tensor

    @classmethod
    def from_float(cls, weight: Tensor) -> "QuantizedWeights":
        rows = weight.detach().flatten(1)
        scales = rows.abs().amax(1).clamp(min=1e-12) / MAX_WEIGHT
        integers = (rows / scales[:, None]).round_().to(torch.int8).view(weight.shape)
        return cls(integers, scales, torch.zeros(len(scales), dtype=torch.long))


class QuantizedLinear:
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        weights = QuantizedWeights.from_float(weight)
        self._weights = weights._replace(integers=onednn.qlinear_prepack(weights.integers, None))
        self._bias = bias.detach().clone()

    def apply_to_integers(self, x: Tensor, zero_point: int, scale: float | Tensor) -> Tensor:
        """uint8 [B, inputs], which stands for (x - zero_point) * scale -> [B, outputs]."""
        product = onednn.qlinear_pointwise(
            x, 1.0, zero_point, *self._weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product.mul_(scale).add_(self._bias)

    def __call__(self, x: Tensor) -> Tensor:
        """[B, inputs] -> [B, outputs]."""
        scale = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        return self.apply_to_integers((x / scale + 128.5).to(torch.uint8), 128, scale)


class QuantizedConvReLU:
    def __init__(self, layer: nn.Conv2d, input_scale: float, output_scale: float) -> None:
        weights, shape = QuantizedWeights.from_float(layer.weight), (layer.stride, layer.padding, layer.dilation, 1)
        packed = onednn.qconv_prepack(weights.integers, weights.scales, input_scale, 0, *shape)
        bias = layer.get_parameter("bias").detach().clone()
        self._arguments = (input_scale, 0, *weights._replace(integers=packed), bias, *shape, output_scale, 0)

    def __call__(self, x: Tensor) -> Tensor:
        """uint8 [B, C, H, W] -> uint8 [B, C', H', W']."""
        return onednn.qconv_pointwise(x, *self._arguments, None, "relu", [], "")


class Int8Encoder:
    def __init__(self, encoder: Encoder) -> None:
        scales = [float(encoder.input_scale), *(encoder.activation_maxima.clamp(min=1e-6) * HEADROOM / 255).tolist()]
        self._layers = [
            QuantizedConvReLU(layer, scales[n], scales[n + 1]) for n, layer in enumerate(encoder.conv_layers)
        ]
        self._mean, self._scale = QuantizedLinear(encoder.mean.weight, encoder.mean.bias), scales[-1]

    def __call__(self, frames: Tensor) -> Tensor:
        """uint8 [B, S, S, 3] -> the mean of z [B, Z]."""
        x = frames.permute(0, 3, 1, 2)
        for layer in self._layers:
            x = layer(x)
        return self._mean.apply_to_integers(x.permute(0, 2, 3, 1).flatten(1), 0, self._scale)


class Int8RecurrentCore:
    def __init__(self, core: RecurrentCore) -> None:
        input_weight, hidden_weight, input_bias, hidden_bias = core.lstm.parameters()
        self._from_input = QuantizedLinear(input_weight, input_bias)
        self._from_hidden = QuantizedLinear(hidden_weight, hidden_bias)
        self._embed, self.state_size = copy.deepcopy(core.embed), core.state_size
        self._hidden_size = core.lstm.hidden_size

    def step(self, latents: Tensor, actions: Tensor, state: Tensor) -> Tensor:
        """[B, Z], [B, A] and a state -> the next state."""
        time_features, h, c = split_state(state, self._hidden_size)
        gates = self._from_input(self._embed(torch.cat([latents, actions], 1))) + self._from_hidden(h)
        return compute_next_state(gates, time_features, c)
