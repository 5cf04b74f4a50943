"""Measures how far the whole image scrolls between two frames."""

import torch
from torch import Tensor
from torch.nn import functional

SCROLL_THRESHOLD = 0.02  # change, summed over channels, from which a pixel counts toward MIN_SCROLL_FRACTION
MIN_SCROLL_FRACTION = 0.2  # with fewer changed pixels, the camera shift is 0


@torch.no_grad()
def estimate_shifts(sources: Tensor, targets: Tensor, max_shift: int) -> Tensor:
    """The subpixel (down, right) shifts [B, 2] from `sources` to `targets` [B, 3, S, S] with least squared error."""
    size, shift_count = sources.shape[-1], 2 * max_shift + 1
    padded = functional.pad(sources.mean(1, keepdim=True), [max_shift] * 4, mode="replicate")[:, 0] - 0.5
    spectra = torch.fft.rfft2(padded) * torch.fft.rfft2(targets.mean(1) - 0.5, padded.shape[1:]).conj()
    correlations = torch.fft.irfft2(spectra, padded.shape[1:])[:, :shift_count, :shift_count]
    energies = padded.square().unfold(1, size, 1).sum(-1).unfold(2, size, 1).sum(-1)
    errors = energies - 2 * correlations  # [B, N, N]; index i is the shift max_shift - i
    penalties = 0.003 * torch.arange(-max_shift, max_shift + 1, device=errors.device).abs()  # ties go to 0
    best = (errors + penalties + penalties[:, None]).flatten(1).argmin(1)
    rows, columns = best // shift_count, best % shift_count

    # Fit a parabola on each axis through the minimum and its two neighbors.
    stride = shift_count + 2
    errors = functional.pad(errors[:, None], [1] * 4, mode="reflect").flatten(1)
    centers = ((rows + 1) * stride + columns + 1)[:, None]
    lower = errors.gather(1, torch.cat([centers - stride, centers - 1], 1))
    upper = errors.gather(1, torch.cat([centers + stride, centers + 1], 1))
    curvatures = (lower + upper - 2 * errors.gather(1, centers)).clamp_min(0)
    offsets = ((lower - upper) / (2 * curvatures + 0.01)).clamp(-0.49, 0.49)
    return max_shift - torch.stack([rows, columns], 1) - offsets


def detect_scrolling(sources: Tensor, targets: Tensor) -> Tensor:
    """Whether enough pixels differ between real images [B, 3, S, S] for a camera shift: bool [B, 1]."""
    has_changed = (sources - targets).abs().sum(1) > SCROLL_THRESHOLD
    return has_changed.float().mean((1, 2))[:, None] > MIN_SCROLL_FRACTION
