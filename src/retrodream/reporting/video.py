"""Encodes a stream of frames as MP4 or GIF, and composes captioned panels."""

import io
import itertools
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

from retrodream.utils.errors import UserError
from retrodream.utils.files import write_atomically

# format: (codec, pixel format, options, maximum frames per second). Browsers slow a faster GIF down.
CODECS = {"mp4": ("libx264", "yuv420p", {"preset": "veryfast", "crf": "23"}, 120), "gif": ("gif", "pal8", {}, 50)}
PANEL_HEIGHT, CAPTION_HEIGHT, GAP_WIDTH = 224, 24, 4
FILE_SCALE = 2  # of a video file, relative to one embedded in the report
BACKGROUND_COLOR, TEXT_COLOR = (16, 17, 28), (226, 228, 240)


def get_video_format(path: Path) -> str:
    video_format = path.suffix.lower().removeprefix(".")
    if video_format not in CODECS or path.is_dir():
        raise UserError(f"Cannot write a video to {path}. Give --out a file name that ends in .mp4 or .gif.")
    return video_format


def encode_video(frames: Iterable[np.ndarray], frames_per_second: float, video_format: str = "mp4") -> bytes:
    """`frames` are uint8 [H, W, 3], all with the same even H and W."""
    file, frames = io.BytesIO(), iter(frames)
    first_frame = next(frames)
    (height, width, _), (codec, pixel_format, options, max_fps) = first_frame.shape, CODECS[video_format]
    with av.open(file, "w", format=video_format) as container:
        fps = Fraction(min(frames_per_second, max_fps)).limit_denominator(100)
        stream = container.add_stream(codec, fps, options, width=width, height=height, pix_fmt=pixel_format)
        assert isinstance(stream, av.VideoStream)
        for frame in itertools.chain([first_frame], frames):
            converted = _quantize_colors(frame) if video_format == "gif" else av.VideoFrame.from_ndarray(frame)
            container.mux(stream.encode(converted))
        container.mux(stream.encode())
    return file.getvalue()


def compose_panels(images_by_caption: Mapping[str, np.ndarray], aspect_ratio: float) -> np.ndarray:
    """Resize the images to `aspect_ratio` (width / height), and place them in a row under their captions."""
    width = 2 * round(PANEL_HEIGHT * np.clip(aspect_ratio, 0.7, 2) / 2)
    shape = CAPTION_HEIGHT + PANEL_HEIGHT, len(images_by_caption) * (width + GAP_WIDTH) - GAP_WIDTH, 3
    canvas = np.full(shape, BACKGROUND_COLOR, np.uint8)
    for index, (caption, image) in enumerate(images_by_caption.items()):
        left, method = index * (width + GAP_WIDTH), cv2.INTER_AREA if len(image) > PANEL_HEIGHT else cv2.INTER_NEAREST
        canvas[CAPTION_HEIGHT:, left : left + width] = cv2.resize(image, (width, PANEL_HEIGHT), interpolation=method)
        cv2.putText(canvas, caption, (left + 6, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.45, TEXT_COLOR, 1, cv2.LINE_AA)
    return canvas


def write_video(path: Path, frames: Iterable[np.ndarray], frames_per_second: float) -> None:
    enlarged = (cv2.resize(f, None, fx=FILE_SCALE, fy=FILE_SCALE, interpolation=cv2.INTER_NEAREST) for f in frames)
    write_atomically(path, encode_video(enlarged, frames_per_second, get_video_format(path)))


def _quantize_colors(frame: np.ndarray) -> av.VideoFrame:
    image = Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)
    colors = np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.full((256, 4), 255, np.uint8)  # alpha, red, green, blue
    palette[: len(colors), 1:] = colors
    return av.VideoFrame.from_ndarray((np.asarray(image), palette), format="pal8")
