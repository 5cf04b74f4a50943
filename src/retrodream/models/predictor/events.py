"""The stochastic, local part of a frame, such as a spawned enemy.

`features` [B, G * G, C] and `condition` [B, HIDDEN_SIZE] come from the frame predictor's decoder.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from retrodream.models.predictor.layers import (
    CELL_SIZE,
    HIDDEN_SIZE,
    create_linear,
    sample_categories,
)

EVENT_COUNT = 3  # maximum per step
EVENT_CELLS = 5  # cells on each side of an event's patch
EVENT_CODE_COUNT = 64
EVENT_THRESHOLD = 0.15  # windowed squared error from which a residual is an event
MIN_CODE_USAGE_FRACTION = 0.4  # of uniform usage
CODE_BONUS_STEP_SIZE = 0.01


class EventModel(nn.Module):
    """A sparse distribution over the frame's residual: up to E patches, each with a grid location and a code."""

    code_bonuses: Tensor
    patch_indices: Tensor
    window: Tensor

    def __init__(self, frame_size: int, feature_size: int) -> None:
        super().__init__()
        self.grid_size, self.margin = frame_size // CELL_SIZE, EVENT_CELLS // 2 * CELL_SIZE
        padded_size, patch_size = frame_size + 2 * self.margin, EVENT_CELLS * CELL_SIZE
        self.location_head = create_linear(feature_size, 1, gain=0.1, bias=-6)
        self.patch_embedding = create_linear(3 * patch_size**2, 64)
        self.context_layer = create_linear(feature_size + HIDDEN_SIZE + 64, HIDDEN_SIZE)
        self.code_head = create_linear(HIDDEN_SIZE, EVENT_CODE_COUNT, gain=0.1)
        self.code_embedding = nn.Parameter(0.3 * torch.randn(EVENT_CODE_COUNT, HIDDEN_SIZE))
        self.patch_basis = nn.Parameter(0.001 * torch.randn(HIDDEN_SIZE, 3 * patch_size**2))

        indices = torch.arange(3 * padded_size**2).view(3, padded_size, padded_size)
        patches = indices.unfold(1, patch_size, CELL_SIZE).unfold(2, patch_size, CELL_SIZE)
        taper = torch.tensor([0.3, 0.7, 1.0, 0.7, 0.3])
        self.register_buffer("code_bonuses", torch.zeros(EVENT_CODE_COUNT))  # keeps every code in use
        self.register_buffer("patch_indices", patches.movedim(0, 2).reshape(self.grid_size**2, -1), persistent=False)
        self.register_buffer("window", taper.outer(taper)[None, None], persistent=False)

    def sample_images(
        self,
        images: Tensor,
        features: Tensor,
        condition: Tensor,
        temperature: float,
        location_noise: Tensor,
        code_noise: Tensor,
    ) -> Tensor:
        """Add events from the prior to `images` [B, 3, S, S]."""
        logits = self.location_head(features).float()[..., 0]
        scores, locations = self._find_peaks(logits + temperature * location_noise.logit())
        contexts = self._encode_contexts(images, features, condition, locations)
        codes = sample_categories(self.code_head(functional.silu(contexts)).float(), temperature, code_noise)
        return self._add_patches(images, self._decode_patches(contexts, codes), locations, scores > 0)

    def compute_losses(
        self, images: Tensor, residuals: Tensor, features: Tensor, condition: Tensor, is_enabled: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Fit events to `residuals` [B, 3, S, S] where `is_enabled` [B]; return the losses and `images` plus events."""
        cell_errors = functional.avg_pool2d(residuals.square().sum(1, keepdim=True), CELL_SIZE, divisor_override=1)
        with torch.autocast(images.device.type, enabled=False):
            scores, locations = self._find_peaks(functional.conv2d(cell_errors, self.window, padding="same").flatten(1))
        is_event = (scores > EVENT_THRESHOLD) & is_enabled[:, None]
        targets = self._extract_patches(residuals, locations)
        energies = targets.square().sum(-1) + 0.1
        contexts = self._encode_contexts(images, features, condition, locations)
        codes = self._assign_codes(contexts, targets, energies, is_event)
        patches = self._decode_patches(contexts, codes)

        logits = self.location_head(features).float()[..., 0]
        labels = torch.zeros_like(logits).scatter(1, locations, is_event.float())
        location_errors = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(1)
        code_errors = (
            -self.code_head(functional.silu(contexts)).float().log_softmax(-1).gather(2, codes[..., None])[..., 0]
        )
        patch_errors = (patches - targets).square().sum(-1) / energies.sqrt()
        losses = {
            "event_location": (location_errors * is_enabled).mean(),
            "event_code": (code_errors * is_event).sum(1).mean(),
            "event_patch": (patch_errors * is_event).sum(1).mean(),
        }
        return losses, self._add_patches(images, patches.detach(), locations, is_event)

    @torch.no_grad()
    def _assign_codes(self, contexts: Tensor, targets: Tensor, energies: Tensor, is_event: Tensor) -> Tensor:
        """The codes [B, E] whose patches are nearest to `targets`, compared in the hidden space."""
        with torch.autocast(targets.device.type, enabled=False):
            hidden = self._embed_codes(contexts[:, :, None], self.code_embedding)
            gram, projections = self.patch_basis @ self.patch_basis.T, targets @ self.patch_basis.T
            distances = ((hidden @ gram - 2 * projections[:, :, None]) * hidden).sum(-1)
        codes = (distances / energies[..., None] - self.code_bonuses).argmin(-1)
        if self.training:
            is_assigned = codes[..., None] == torch.arange(EVENT_CODE_COUNT, device=codes.device)
            counts = (is_assigned & is_event[..., None]).sum((0, 1)).float()
            deficits = MIN_CODE_USAGE_FRACTION * counts.mean() - counts
            self.code_bonuses.add_(CODE_BONUS_STEP_SIZE * deficits).clamp_(min=0)
        return codes

    def _find_peaks(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """`scores` [B, G * G] -> the values and locations [B, E] of the highest local maxima."""
        grid = scores.view(-1, 1, self.grid_size, self.grid_size)
        maxima = functional.max_pool2d(grid, EVENT_CELLS, stride=1, padding=EVENT_CELLS // 2).flatten(1)
        values, locations = scores.masked_fill(scores < maxima, -math.inf).topk(EVENT_COUNT)
        return values, locations

    def _encode_contexts(self, images: Tensor, features: Tensor, condition: Tensor, locations: Tensor) -> Tensor:
        patches = self._extract_patches(2 * (images - images.mean((2, 3), keepdim=True)), locations)
        features = features.take_along_dim(locations[..., None], 1)
        condition = condition[:, None].expand(-1, EVENT_COUNT, -1)
        return self.context_layer(torch.cat([features, condition, self.patch_embedding(patches)], -1)).float()

    def _embed_codes(self, contexts: Tensor, embeddings: Tensor) -> Tensor:
        return 0.2 * functional.relu(contexts + embeddings)

    def _decode_patches(self, contexts: Tensor, codes: Tensor) -> Tensor:
        return (
            self._embed_codes(contexts, functional.embedding(codes, self.code_embedding)) @ self.patch_basis
        ).float()

    def _extract_patches(self, images: Tensor, locations: Tensor) -> Tensor:
        padded = functional.pad(images, [self.margin] * 4).flatten(1)
        return padded.gather(1, self.patch_indices[locations].flatten(1)).unflatten(1, (EVENT_COUNT, -1))

    def _add_patches(self, images: Tensor, patches: Tensor, locations: Tensor, is_event: Tensor) -> Tensor:
        padded = functional.pad(images, [self.margin] * 4)
        flattened = padded.flatten(1)
        for index in range(EVENT_COUNT):  # one scatter per event, so that overlaps sum in a fixed order on a GPU
            values = patches[:, index] * is_event[:, index, None]
            flattened.scatter_add_(1, self.patch_indices[locations[:, index]], values)
        return functional.pad(flattened.view_as(padded), [-self.margin] * 4).clamp(0, 1)
