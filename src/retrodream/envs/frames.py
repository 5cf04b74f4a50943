"""Converts an environment's images to the square RGB frames that the agent observes."""

from collections.abc import Mapping
from math import ceil, floor
from typing import Any

import cv2
import numpy as np

from retrodream.utils.errors import UserError

CHANNEL_COUNTS = (1, 3, 4)
MIN_IMAGE_SIZE = 5
CropBox = tuple[float, ...]  # the top, bottom, left and right edges, as fractions of the frame
FULL_FRAME: CropBox = (0, 1, 0, 1)
OBSERVATION_KEY = "observation"  # the key of an observation that is not a `Dict` or `Tuple`
RENDER_KEY = "render"


def get_by_key(observation: Any, key: str) -> Any:
    """Return the value at the dotted `key` of nested mappings and tuples. An array is returned as it is."""
    if not key or not isinstance(observation, Mapping | tuple | list):
        return observation
    if not isinstance(observation, Mapping) and not key.partition(".")[0].isdigit():  # an image as nested lists
        return observation
    items = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
    children = {str(name): child for name, child in items}
    # A name may contain dots itself, so the longest match wins.
    name = max((name for name in children if f"{key}.".startswith(f"{name}.")), key=len, default=None)
    if name is None:
        raise UserError(f"The observation has no key {key!r}. Its keys are: {', '.join(children)}.")
    return get_by_key(children[name], key[len(name) + 1 :])


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is grayscale, RGB or RGBA, with channels first or last."""
    if len(shape) == 3 and shape[2] in CHANNEL_COUNTS:
        shape = shape[:2]
    elif len(shape) == 3 and shape[0] in CHANNEL_COUNTS:
        shape = shape[1:]
    return len(shape) == 2 and min(shape) >= MIN_IMAGE_SIZE


def convert_to_rgb(frame: np.ndarray, pixel_range: tuple[float, float] = (0, 255)) -> np.ndarray:
    """Convert an image with values in `pixel_range` to uint8 [H, W, 3]."""
    frame = np.asarray(frame)
    if not is_image_shape(frame.shape):
        raise UserError(f"A frame of shape {frame.shape} is not an image. Pass [H, W], [H, W, C] or [C, H, W].")
    if frame.dtype != np.uint8 or pixel_range != (0, 255):
        low, high = pixel_range
        frame = ((frame.astype(np.float32) - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)
    if frame.ndim == 2:
        frame = frame[..., None]
    elif frame.shape[2] not in CHANNEL_COUNTS:
        frame = frame.transpose(1, 2, 0)
    return np.ascontiguousarray(frame.repeat(3, axis=2) if frame.shape[2] == 1 else frame[..., :3])


def resize_frame(frame: np.ndarray, frame_size: int, crop_box: CropBox = FULL_FRAME) -> np.ndarray:
    """Crop uint8 [H, W, 3] to `crop_box` and resize it to [frame_size, frame_size, 3].

    OpenCV's area filter is fast only at a factor of 2, so resize to a power-of-two multiple and halve repeatedly.
    """
    (height, width, _), (top, bottom, left, right) = frame.shape, crop_box
    frame = frame[floor(top * height) : ceil(bottom * height), floor(left * width) : ceil(right * width)]
    if frame.shape[:2] == (frame_size, frame_size):
        return frame
    current_size = 2 * frame_size
    while current_size * 2.5 < max(frame.shape[:2]):
        current_size *= 2
    frame = cv2.resize(frame, (current_size, current_size), interpolation=cv2.INTER_LINEAR)
    while current_size > frame_size:
        current_size //= 2
        frame = cv2.resize(frame, (current_size, current_size), interpolation=cv2.INTER_AREA)
    return frame
