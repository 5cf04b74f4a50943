"""An action-conditioned predictor of the next frame, reward and terminal flag.

A U-Net splits the last frame into motion layers, shifts each layer by a predicted separable kernel, and adds a gated
residual. At temperature 0 the result is the expected frame. Above 0 the model samples three discrete latents: the
camera shift, the terminal flag, and a few events (local patches, such as a spawned enemy). Training infers each
latent from the target frame, so an unrolled prediction stays aligned with the recorded episode.

Shapes: B batch, S frame size, G = S / 4 grid size, A action size, N shift count, E event count.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from retrodream.models.predictor.camera import detect_scrolling, estimate_shifts
from retrodream.models.predictor.events import EVENT_CODE_COUNT, EVENT_COUNT, EventModel
from retrodream.models.predictor.layers import (
    CELL_SIZE,
    HIDDEN_SIZE,
    ResidualBlock,
    convert_frames,
    create_linear,
    double_resolution,
    halve_resolution,
    merge_cells,
    normalize_channels,
    sample_categories,
    split_cells,
)

STATE_STEPS = 3  # frames, actions and camera shifts in a state
CONTEXT_STEPS = 16  # real frames from which training infers a state
MOTION_HISTORY_STEPS = 24  # steps in which a pixel's motion history decays from 1 to 0
MOTION_THRESHOLD = 0.1  # intensity change that sets a pixel's motion history to 1
SPRITE_LAYER_COUNT = 6  # motion layers in addition to the static layer and the camera layer
MIN_MASK_WEIGHT, MIN_RESIDUAL = 0.03, 0.004  # smaller values become 0, or they would accumulate over a rollout
STRUCTURE_EPSILON = 0.001  # cell variance below which the structure loss acts like squared error
LOSS_WEIGHTS = {
    "frame": 1.0,
    "camera": 0.05,
    "structure": 3.0,
    "sprite_area": 1.0,
    "terminal": 0.3,
    "reward_sign": 1.0,
    "reward_magnitude": 0.1,
    "event_location": 0.01,
    "event_code": 0.01,
    "event_patch": 0.03,
}


class PredictorState(NamedTuple):
    """The last steps of B episodes, oldest first, in float32."""

    frames: Tensor  # [B, 3 steps, 3 channels, S, S] in [0, 1]
    actions: Tensor  # [B, 3, A]: the action that led to each frame
    camera_shifts: Tensor  # [B, 3, 2]: the (down, right) pixel shift that led to each frame
    motion_history: Tensor  # [B, 1, S, S]: 1 where a pixel just changed, then decaying linearly

    def get_last_frames(self) -> Tensor:
        """Return uint8 [B, S, S, 3]."""
        return (255 * self.frames[:, -1]).round().byte().movedim(1, -1).contiguous()


class Prediction(NamedTuple):
    """One predicted step."""

    state: PredictorState
    rewards: Tensor  # [B]: sampled, or of the most probable sign at temperature 0
    expected_rewards: Tensor  # [B]
    is_terminal: Tensor  # bool [B]: sampled; above temperature 0, the frame is conditioned on it
    terminal_probabilities: Tensor  # [B]: of a life loss or the end of the episode


class TrainingBatch(NamedTuple):
    """One recorded transition for each row of a state."""

    frames: Tensor  # uint8 [B, S, S, 3]: the real frame, of which the state may hold a prediction
    actions: Tensor  # [B, A]
    rewards: Tensor  # [B]
    is_terminal: Tensor  # bool [B]: a life loss or the end of the episode
    next_frames: Tensor  # uint8 [B, S, S, 3]
    has_next_frame: Tensor  # bool [B]: where false, only the reward and the terminal flag are learned
    use_latents: Tensor  # bool [B]: true trains sampling, false trains the expected frame of temperature 0


class _Encoding(NamedTuple):
    skips: list[Tensor]  # finest first, channels last
    bottleneck: Tensor
    condition: Tensor  # [B, HIDDEN_SIZE]
    camera_logits: Tensor  # [B, 2, N]
    terminal_logits: Tensor  # [B]


class _Decoding(NamedTuple):
    features: Tensor  # [B, G * G, C]
    condition: Tensor  # [B, HIDDEN_SIZE]
    foreground: Tensor  # [B, 3, S, S]: the last frame minus its background color
    camera_mask: Tensor  # [B, 1, S, S]
    other_layers: Tensor  # [B, 3, S, S]: the rest of the predicted frame
    sprite_fractions: Tensor  # [B]: of the pixels, in neither the static layer nor the camera layer
    sign_logits: Tensor  # [B, 3]: of a negative, zero and positive reward
    log_magnitudes: Tensor  # [B, 3]: the reward's, given each sign


class FramePredictor(nn.Module):
    """`frame_size` must be a multiple of 4 * 2 ** (len(widths) - 1); `widths` has one entry for each U-Net level."""

    shift_values: Tensor
    shift_basis: Tensor
    mask_bias: Tensor
    is_trained: Tensor

    def __init__(self, frame_size: int, action_size: int, widths: Sequence[int] = (48, 64, 96)) -> None:
        super().__init__()
        grid_size, self.max_shift = frame_size // CELL_SIZE, frame_size * 3 // 16
        shift_count = 2 * self.max_shift + 1
        self.noise_sizes = [2 * shift_count, 1, 3, grid_size**2, EVENT_COUNT * EVENT_CODE_COUNT]
        self.noise_size = sum(self.noise_sizes)

        self.patch_embedding = create_linear((3 * STATE_STEPS + 1) * CELL_SIZE**2, widths[0])
        self.position_embedding = nn.Parameter(0.1 * torch.randn(grid_size, grid_size, widths[0]))
        input_size = (STATE_STEPS + 1) * action_size + STATE_STEPS * 2 * (shift_count + 1) + 1
        self.condition_embedding = create_linear(input_size, HIDDEN_SIZE, gain=3)
        self.condition_layer = create_linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.encoder_blocks = nn.ModuleList(ResidualBlock(width) for width in widths)
        self.decoder_blocks = nn.ModuleList(ResidualBlock(width) for width in widths)
        self.downsamplers = nn.ModuleList(create_linear(4 * fine, coarse) for fine, coarse in pairwise(widths))
        self.upsamplers = nn.ModuleList(create_linear(coarse, 4 * fine, 0.5) for fine, coarse in pairwise(widths))
        self.pooling_layer = create_linear(2 * widths[-1] + HIDDEN_SIZE, HIDDEN_SIZE)
        self.latent_embedding = create_linear(2 * (shift_count + 1) + 1, HIDDEN_SIZE, gain=2)
        self.events = EventModel(frame_size, widths[0])

        shifts = torch.arange(-self.max_shift, self.max_shift + 1.0)
        angles = torch.arange(SPRITE_LAYER_COUNT) * (2 * math.pi / SPRITE_LAYER_COUNT)
        initial_shifts = frame_size / 16 * torch.stack([angles.cos(), angles.sin()], 1)  # one direction per layer
        kernel_bias = -(shifts - initial_shifts[..., None]).abs().flatten() / 4
        self.camera_head = create_linear(HIDDEN_SIZE, 2 * shift_count, gain=0.1)
        self.terminal_head = create_linear(HIDDEN_SIZE, 1, gain=0.1, bias=-5)
        self.kernel_head = create_linear(HIDDEN_SIZE, len(kernel_bias), gain=0.1, bias=kernel_bias)
        self.sharpening_head = create_linear(HIDDEN_SIZE, 2 * SPRITE_LAYER_COUNT, gain=0)
        self.background_head = create_linear(HIDDEN_SIZE, 3, gain=0)
        self.pixel_projection = create_linear(widths[0], (7 + SPRITE_LAYER_COUNT) * CELL_SIZE**2, gain=0.05)
        self.sign_head = create_linear(HIDDEN_SIZE, 3, gain=0.1, bias=torch.tensor([-5.0, 0.0, -3.0]))
        self.cell_sign_head = create_linear(widths[0], 3)
        self.magnitude_head = create_linear(HIDDEN_SIZE, 3, gain=0.1)

        pixels = torch.arange(frame_size)
        sources = (pixels - shifts[:, None]).clamp(0, frame_size - 1)  # clamping replicates the border
        mask_bias = torch.tensor([1.0, 1.0, 2.0] + [0.0] * SPRITE_LAYER_COUNT)
        self.register_buffer("is_trained", torch.tensor(False))
        self.register_buffer("shift_values", shifts, persistent=False)
        self.register_buffer("shift_basis", (sources[..., None] == pixels).flatten(1).float(), persistent=False)
        self.register_buffer("mask_bias", mask_bias[:, None, None], persistent=False)

    def get_hidden_weights(self) -> list[nn.Parameter]:
        """The matrices and convolution kernels for Muon. Output heads, embeddings and biases are left to Adam."""
        return [p for name, p in self.named_parameters() if name.endswith(".weight") and "_head" not in name]

    @torch.no_grad()
    def infer_state(self, frames: Tensor, actions: Tensor) -> PredictorState:
        """Real frames, uint8 [B, K, S, S, 3] with K >= 1, and the actions between them, [B, K - 1, A] -> the state."""
        padding = max(0, STATE_STEPS + 1 - frames.shape[1])
        frames = torch.cat([frames[:, :1]] * padding + [frames[:, -CONTEXT_STEPS:]], 1).movedim(-1, -3).contiguous()
        older, newer = frames[:, :-1], frames[:, 1:]
        has_changed = (torch.maximum(older, newer) - torch.minimum(older, newer)).amax(2) > int(255 * MOTION_THRESHOLD)
        ages = torch.arange(newer.shape[1] - 1, -1, -1, device=frames.device)
        history = (has_changed * (1 - ages / MOTION_HISTORY_STEPS)[:, None, None]).amax(1, keepdim=True)
        images = frames[:, -STATE_STEPS - 1 :] / 255
        sources, targets = images[:, :-1].flatten(0, 1), images[:, 1:].flatten(0, 1)
        shifts = estimate_shifts(sources, targets, self.max_shift) * detect_scrolling(sources, targets)
        actions = functional.pad(actions.float(), (0, 0, padding, 0))[:, -STATE_STEPS:]
        return PredictorState(images[:, 1:], actions, shifts.view(-1, STATE_STEPS, 2), history)

    @torch.no_grad()
    def observe_step(self, state: PredictorState, actions: Tensor, frames: Tensor) -> PredictorState:
        """Append real `frames`, uint8 [B, S, S, 3], which `actions` [B, A] led to."""
        sources, images = state.frames[:, -1], convert_frames(frames)
        shifts = estimate_shifts(sources, images, self.max_shift) * detect_scrolling(sources, images)
        return self._advance_state(state, actions, self._encode_shifts(shifts), images)

    @torch.no_grad()
    def predict_step(self, state: PredictorState, actions: Tensor, temperature: float, noise: Tensor) -> Prediction:
        """Apply `actions` [B, A]. `noise` [B, noise_size] is uniform in [0, 1) and has no effect at temperature 0."""
        use_latents = torch.full((len(actions),), temperature > 0, device=actions.device)
        uniform = noise.float().clamp(1e-7, 1 - 1e-7)
        camera_noise, terminal_noise, sign_noise, location_noise, code_noise = uniform.split(self.noise_sizes, 1)
        encoding = self._encode(state, actions, use_latents)
        terminal_probabilities = encoding.terminal_logits.sigmoid()
        is_terminal = encoding.terminal_logits + temperature * terminal_noise[:, 0].logit() > 0
        if temperature > 0:
            shifts = sample_categories(encoding.camera_logits, temperature, camera_noise) - self.max_shift
            kernels, terminals = self._encode_shifts(shifts), is_terminal.float()
        else:
            kernels, terminals = encoding.camera_logits.softmax(-1), terminal_probabilities
        decoding = self._decode(state, encoding, kernels, terminals)
        images = self._compose_images(decoding, kernels).clamp(0, 1)
        if temperature > 0:
            images = self.events.sample_images(
                images, decoding.features, decoding.condition, temperature, location_noise, code_noise
            )
        rewards_by_sign = decoding.log_magnitudes.exp() * torch.arange(-1, 2, device=actions.device)
        sign_indices = sample_categories(decoding.sign_logits, temperature, sign_noise)
        return Prediction(
            state=self._advance_state(state, actions, kernels, images),
            rewards=rewards_by_sign.gather(1, sign_indices[:, None])[:, 0],
            expected_rewards=(rewards_by_sign * decoding.sign_logits.softmax(1)).sum(1),
            is_terminal=is_terminal,
            terminal_probabilities=terminal_probabilities,
        )

    def compute_losses(self, state: PredictorState, batch: TrainingBatch) -> tuple[dict[str, Tensor], PredictorState]:
        """Scalar losses, of which "loss" is minimized, and the detached state after the predicted step.

        Deterministic. In training mode it updates the buffer `events.code_bonuses` in place.
        """
        targets, is_valid, use_latents = convert_frames(batch.next_frames), batch.has_next_frame, batch.use_latents
        is_scrolling = detect_scrolling(convert_frames(batch.frames), targets)
        shifts = estimate_shifts(state.frames[:, -1], targets, self.max_shift) * is_scrolling
        encoding = self._encode(state, batch.actions, use_latents)
        expected_kernels, measured_kernels = encoding.camera_logits.softmax(-1), self._encode_shifts(shifts)
        # The loss uses the subpixel shift, so that blur has no advantage; the next state uses the rounded shift.
        loss_kernels = torch.where(use_latents[:, None, None], measured_kernels, expected_kernels)
        kernels = torch.where(
            use_latents[:, None, None], self._encode_shifts(shifts.round()), expected_kernels.detach()
        )
        terminals = torch.where(use_latents, batch.is_terminal.float(), encoding.terminal_logits.detach().sigmoid())
        decoding = self._decode(state, encoding, kernels, terminals)
        loss_images = self._compose_images(decoding, loss_kernels)
        with torch.no_grad():
            images = self._compose_images(decoding, kernels).clamp(0, 1)
            residuals = targets - loss_images.clamp(0, 1)
        event_losses, images = self.events.compute_losses(
            images, residuals, decoding.features, decoding.condition, use_latents & is_valid
        )

        sign_indices, has_reward = batch.rewards.sign().long() + 1, batch.rewards != 0
        log_magnitudes = decoding.log_magnitudes.gather(1, sign_indices[:, None])[:, 0]
        target_magnitudes = batch.rewards.float().abs().clamp_min(1e-6).log()
        magnitude_errors = functional.smooth_l1_loss(log_magnitudes, target_magnitudes, reduction="none", beta=0.5)
        camera_errors = -(measured_kernels * encoding.camera_logits.log_softmax(-1)).sum((1, 2))
        squared_errors = (loss_images - targets).square().mean((1, 2, 3)) * is_valid
        dissimilarities = _compute_dissimilarities(loss_images, targets) * is_valid
        losses = event_losses | {
            "frame": _normalize_errors(squared_errors).mean(),
            "structure": (_normalize_errors(dissimilarities) * use_latents).mean(),
            # Only the camera layer moves by whole pixels, so scenery in any other layer blurs with each step.
            "sprite_area": (decoding.sprite_fractions * use_latents * is_scrolling[:, 0]).mean(),
            "camera": (camera_errors * is_valid).mean(),
            "terminal": functional.binary_cross_entropy_with_logits(
                encoding.terminal_logits, batch.is_terminal.float()
            ),
            "reward_sign": functional.cross_entropy(decoding.sign_logits, sign_indices),
            "reward_magnitude": (magnitude_errors * has_reward).mean(),
        }
        losses["loss"] = torch.stack([weight * losses[name] for name, weight in LOSS_WEIGHTS.items()]).sum()
        losses["squared_error"] = squared_errors.detach().mean()  # "frame" is always about 1
        return losses, self._advance_state(state, batch.actions, kernels, images)

    def _encode(self, state: PredictorState, actions: Tensor, use_latents: Tensor) -> _Encoding:
        actions = torch.cat([state.actions, actions[:, None].float()], 1)
        shifts = state.camera_shifts
        inputs = [actions, self._encode_shifts(shifts), shifts * (3 / self.max_shift), use_latents[:, None].float()]
        condition = functional.silu(self.condition_embedding(torch.cat([tensor.flatten(1) for tensor in inputs], 1)))
        condition = condition + functional.silu(self.condition_layer(condition))
        oldest, previous, last = (state.frames + 0.01).sqrt().unbind(1)  # the square root amplifies dim sprites
        planes = torch.cat(
            [2 * last - 0.6, 4 * (last - previous), 4 * (previous - oldest), 2 * state.motion_history], 1
        )
        features = self.patch_embedding(split_cells(planes)) + self.position_embedding
        skips = []
        for block, downsampler in zip(self.encoder_blocks, self.downsamplers):
            skips.append(block(features, condition))
            features = downsampler(halve_resolution(skips[-1]))
        features = self.encoder_blocks[-1](features, condition)
        cells = normalize_channels(features).flatten(1, 2)
        condition = condition + functional.silu(
            self.pooling_layer(torch.cat([cells.mean(1), cells.amax(1), condition], 1))
        )
        camera_logits = self.camera_head(condition).float().unflatten(1, (2, -1))
        return _Encoding(skips, features, condition, camera_logits, self.terminal_head(condition).float()[:, 0])

    def _decode(self, state: PredictorState, encoding: _Encoding, kernels: Tensor, terminals: Tensor) -> _Decoding:
        """Decode given the camera's `kernels` [B, 2, N] and `terminals` [B] in [0, 1]."""
        shifts = (kernels * self.shift_values).sum(-1) * (3 / self.max_shift)
        latents = torch.cat([kernels.flatten(1), shifts, 4 * terminals[:, None]], 1)
        condition = encoding.condition + self.latent_embedding(latents)
        features = self.decoder_blocks[-1](encoding.bottleneck, condition)
        for level in reversed(range(len(self.upsamplers))):
            features = encoding.skips[level] + double_resolution(self.upsamplers[level](features))
            features = self.decoder_blocks[level](features, condition)
        features = normalize_channels(features)

        residuals, gates, mask_logits = merge_cells(self.pixel_projection(features).float()).split(
            [3, 1, 3 + SPRITE_LAYER_COUNT], 1
        )
        images = state.frames[:, -1]
        background = images.mean((2, 3), keepdim=True) + 0.1 * self.background_head(condition).float()[..., None, None]
        masks = _sparsify_weights((2 * mask_logits + self.mask_bias).softmax(1))
        # The first mask erases pixels. Without it, a sprite layer learns a diffuse kernel for that purpose.
        _, static_mask, camera_mask, sprite_masks = masks.split([1, 1, 1, SPRITE_LAYER_COUNT], 1)
        foreground = images - background
        sprites = self._shift_layers(foreground, sprite_masks, self._predict_kernels(condition))
        gated_residuals = residuals * (2 * gates - 2).sigmoid()
        gated_residuals = (
            gated_residuals + (functional.hardshrink(gated_residuals, MIN_RESIDUAL) - gated_residuals).detach()
        )
        other_layers = background + static_mask * foreground + sprites + gated_residuals

        features = features.flatten(1, 2)
        cell_logits = 2 * self.cell_sign_head(features).float()  # one cell can decide the reward
        sign_logits = self.sign_head(condition).float() + cell_logits.logsumexp(1)
        log_magnitudes = self.magnitude_head(condition).float()
        sprite_fractions = 1 - (static_mask + camera_mask).mean((1, 2, 3))
        layers = foreground, camera_mask, other_layers
        return _Decoding(features, condition, *layers, sprite_fractions, sign_logits, log_magnitudes)

    def _predict_kernels(self, condition: Tensor) -> Tensor:
        """The sprite layers' kernels [B, L, 2, N]. Unsharp masking offsets the blur of subpixel shifts."""
        shape = (SPRITE_LAYER_COUNT, 2, -1)
        kernels = (2 * self.kernel_head(condition).float()).unflatten(1, shape).softmax(-1)
        padded = functional.pad(kernels, (1, 1))
        amounts = self.sharpening_head(condition).float().unflatten(1, shape)
        return kernels + amounts * (2 * kernels - padded[..., 2:] - padded[..., :-2])

    def _shift_layers(self, images: Tensor, masks: Tensor, kernels: Tensor) -> Tensor:
        """Split `images` [B, 3, S, S] by `masks` [B, L, S, S], convolve with `kernels` [B, L, 2, N], and sum."""
        size = images.shape[-1]
        with torch.autocast(images.device.type, enabled=False):
            vertical, horizontal = (kernels @ self.shift_basis).unflatten(-1, (size, size)).unbind(2)
            # In the layout [B, L, row, channel, column], each axis takes one matrix product and no copy.
            layers = masks[:, :, :, None] * images.transpose(1, 2).contiguous()[:, None]
            layers = (layers.flatten(2, 3) @ horizontal.mT).view(len(images), -1, 3 * size)
            return (vertical.transpose(1, 2).flatten(2) @ layers).unflatten(2, (3, size)).transpose(1, 2)

    def _compose_images(self, decoding: _Decoding, kernels: Tensor) -> Tensor:
        return decoding.other_layers + self._shift_layers(decoding.foreground, decoding.camera_mask, kernels[:, None])

    def _encode_shifts(self, shifts: Tensor) -> Tensor:
        """Shifts [...] -> linear interpolation kernels [..., N]."""
        return (1 - (shifts[..., None] - self.shift_values).abs()).clamp_min(0)

    def _advance_state(self, state: PredictorState, actions: Tensor, kernels: Tensor, images: Tensor) -> PredictorState:
        has_changed = (images - state.frames[:, -1]).abs().amax(1, keepdim=True) > MOTION_THRESHOLD
        shifts = (kernels * self.shift_values).sum(-1)
        return PredictorState(
            frames=torch.cat([state.frames[:, 1:], images[:, None]], 1),
            actions=torch.cat([state.actions[:, 1:], actions[:, None].float()], 1),
            camera_shifts=torch.cat([state.camera_shifts[:, 1:], shifts[:, None]], 1),
            motion_history=torch.maximum(state.motion_history - 1 / MOTION_HISTORY_STEPS, has_changed.float()),
        )


def _compute_dissimilarities(images: Tensor, targets: Tensor) -> Tensor:
    """One minus SSIM's contrast-structure term, averaged over the cells of [B, 3, S, S] -> [B].

    Unlike squared error, it penalizes a faded bullet nearly as much as a missing ship, and does not favor blur.
    """
    predicted, real = (split_cells(planes).unflatten(3, (3, -1)) for planes in (images, targets))
    predicted, real = predicted - predicted.mean(4, keepdim=True), real - real.mean(4, keepdim=True)
    variances = (predicted.square() + real.square()).mean((3, 4))
    return ((predicted - real).square().mean((3, 4)) / (variances + STRUCTURE_EPSILON)).mean((1, 2))


def _sparsify_weights(weights: Tensor) -> Tensor:
    """Zero the small entries of distributions along axis 1, with a straight-through gradient.

    A softmax never reaches 1, so static objects would fade a little at each step of a long rollout.
    """
    with torch.no_grad():
        sparse = functional.threshold(weights, MIN_MASK_WEIGHT, 0)
        correction = sparse.div_(sparse.sum(1, keepdim=True)).sub_(weights)
    return weights + correction


def _normalize_errors(errors: Tensor) -> Tensor:
    """Divide `errors` [B] by their detached mean, which gives every game the same gradient scale."""
    return errors / (errors.detach().mean() + 1e-6)
