"""Selects the image to learn from in a Gymnasium observation, with its layout and value range."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from retrodream.envs.frames import MIN_IMAGE_SIZE, OBSERVATION_KEY, RENDER_KEY, get_by_key, is_image_shape
from retrodream.utils.errors import UserError

MIN_PLAUSIBLE_SIZE = 16  # an array with a shorter side is more likely a table than an image
MAX_GRID_SIZE, MAX_CELL_CODE = 32, 15
MAX_PIXEL_SPAN = 2**16  # wider bounds stand for "unbounded"
COMMON_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
PRIMARY_WORDS = {"image", "img", "pixels", "rgb", "screen", "frame", "obs", "observation", "view", "pov", "camera"}
GOAL_WORDS = {"goal", "target", "desired"}
AUXILIARY_WORDS = GOAL_WORDS | {"depth", "mask", "seg", "segmentation", "map", "minimap", "prev", "previous"}


@dataclass
class ImageSource:
    key: str
    shape: tuple[int, ...]
    stack_axis: int | None
    pixel_range: tuple[float, float] | None  # None: the values fit no known range
    is_plausible: bool = True  # False: `render()` is preferred

    def describe(self) -> str:
        name = {RENDER_KEY: "render()", OBSERVATION_KEY: "the observation"}.get(self.key, f"observation {self.key!r}")
        parts = [name, "×".join(map(str, self.shape))]
        if self.stack_axis is not None:
            parts.append(f"the newest of {self.shape[self.stack_axis]} stacked frames")
        if self.pixel_range and self.pixel_range != (0, 255):
            parts.append("values from {:g} to {:g}".format(*self.pixel_range))
        return ", ".join(parts)


def iterate_leaves(space: spaces.Space, prefix: str = "") -> Iterator[tuple[str, spaces.Space]]:
    """Yield the dotted key and the space of each leaf of nested `Dict` and `Tuple` spaces."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from iterate_leaves(child, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix(".") or OBSERVATION_KEY, space


def find_image_spaces(space: spaces.Space) -> dict[str, spaces.Box]:
    """Return the leaves that have the shape of an image or of a frame stack."""
    return {
        key: leaf
        for key, leaf in iterate_leaves(space)
        if isinstance(leaf, spaces.Box) and (is_image_shape(leaf.shape) or _find_stack_axes(leaf.shape))
    }


def find_legacy_key(space: spaces.Space) -> str:
    """Return the key that runs without `EnvSpec.observation_key` were trained on: the largest top-level image."""
    leaves = space.spaces if isinstance(space, spaces.Dict) else {OBSERVATION_KEY: space}
    sizes = {
        str(key): math.prod(leaf.shape)
        for key, leaf in leaves.items()
        if isinstance(leaf, spaces.Box) and is_image_shape(leaf.shape)
    }
    return max(sizes, key=sizes.__getitem__, default=RENDER_KEY)


def extract_images(observation: Any, image_spaces: Mapping[str, spaces.Box]) -> dict[str, np.ndarray]:
    # Copied, because an environment may reuse its buffer.
    return {key: np.array(get_by_key(observation, key)) for key in image_spaces}


def is_informative(frames: Sequence[np.ndarray]) -> bool:
    """Return whether `frames` determine a value range. Blank frames and the start of a fade-in do not."""
    low, high = min(frame.min() for frame in frames), max(frame.max() for frame in frames)
    return bool(low != high and high > 1)


def analyze_frames(key: str, frames: Sequence[np.ndarray], space: spaces.Box) -> ImageSource | None:
    """Infer the layout and range from consecutive `frames`, the first from `reset`. None: they are not images."""
    samples = np.stack(frames)
    shape = samples.shape[1:]
    stack_axis = next((axis for axis in _find_stack_axes(shape) if _is_stack(samples, axis)), None)
    if stack_axis is not None:
        samples = samples.take(-1, stack_axis + 1)
    if not is_image_shape(samples.shape[1:]):
        return None
    bounds = (float(space.low.min()), float(space.high.max()))
    pixel_range = _infer_pixel_range(bounds, float(samples.min()), float(samples.max()))
    *_, min_size, max_size = sorted(samples.shape[1:])
    is_code_grid = max_size <= MAX_GRID_SIZE and pixel_range == (0, 255) and 0 < samples.max() <= MAX_CELL_CODE
    is_plausible = (
        pixel_range is not None
        and _is_bounded(bounds)
        and min_size >= MIN_PLAUSIBLE_SIZE
        and not is_code_grid
        and not _split_words(key) & GOAL_WORDS
    )
    return ImageSource(key, shape, stack_axis, pixel_range, is_plausible)


def infer_render_range(frames: Sequence[np.ndarray]) -> tuple[float, float]:
    is_unit_scaled = frames[0].dtype.kind in "fb" and 0 < max(frame.max() for frame in frames) <= 1
    return (0, 1) if is_unit_scaled else (0, 255)


def select_image(sources: Sequence[ImageSource], can_render: bool) -> ImageSource | None:
    """Return the best of `sources`, or None if rendering is better or none is usable."""
    usable = [source for source in sources if source.is_plausible or (source.pixel_range and not can_render)]
    if not usable:
        return None
    best_rank = max(map(_rank_source, usable))
    best = [source for source in usable if _rank_source(source) == best_rank]
    if len(best) > 1:
        raise UserError(
            f"The observation has {len(best)} equally plausible images: {', '.join(source.key for source in best)}. "
            f"Select one with the setting game.observation_key, as in --set game.observation_key={best[0].key}."
        )
    return best[0]


def _rank_source(source: ImageSource) -> tuple[bool, bool, int, bool]:
    words = _split_words(source.key)
    return source.is_plausible, not words & AUXILIARY_WORDS, math.prod(source.shape), bool(words & PRIMARY_WORDS)


def _split_words(key: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)}


def _find_stack_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes along which `shape` could hold stacked frames. Three planes are always read as RGB."""
    if len(shape) == 4:
        return [0] if is_image_shape(shape[1:]) else []
    if len(shape) != 3 or sorted(shape)[1] < MIN_IMAGE_SIZE:
        return []
    return [axis for axis in (0, 2) if shape[axis] not in (1, 3) and shape[axis] < sorted(shape)[1]]


def _is_stack(samples: np.ndarray, axis: int) -> bool:
    """Distinguish stacked frames from RGBA and from feature planes."""
    if samples.ndim == 5:
        return True
    planes = np.moveaxis(samples, axis + 1, 1)
    older, newest = planes[:, :-1], planes[:, -1]
    is_shifted = np.array_equal(older[1], planes[0, 1:]) and not np.array_equal(planes[1], planes[0])
    is_padded = not older[0].any() or (older[0] == newest[0]).all()
    return bool(is_shifted or (is_padded and newest.min() != newest.max()))


def _is_bounded(bounds: tuple[float, float]) -> bool:
    return 0 < bounds[1] - bounds[0] <= MAX_PIXEL_SPAN


def _infer_pixel_range(bounds: tuple[float, float], low: float, high: float) -> tuple[float, float] | None:
    """Return `bounds`, unless the observed values from `low` to `high` contradict them."""
    span = bounds[1] - bounds[0]
    magnitude = max(abs(low), abs(high))
    is_unit_scaled = span >= 255 and 0 < magnitude <= 1
    if _is_bounded(bounds) and not is_unit_scaled and bounds[0] - span / 2 <= low and high <= bounds[1] + span / 2:
        return bounds
    return next((common for common in COMMON_RANGES if magnitude and common[0] <= low and high <= common[1]), None)
