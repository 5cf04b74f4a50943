"""The report's images and videos of the world model, as data URIs."""

import base64
import io
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from retrodream.reporting.episode_videos import iterate_imagined_frames, render_recorded_step
from retrodream.reporting.validation import ValidationData
from retrodream.reporting.video import compose_panels, encode_video

COLUMN_COUNT = 8
IMAGINED_STEPS = 60


class ReportFigure(NamedTuple):
    title: str
    caption: str
    data_uri: str
    is_video: bool = False


def create_figures(data: ValidationData, baseline_buttons: str | None, time_fraction: float) -> list[ReportFigure]:
    """`time_fraction` scales the length of the imagined rollouts."""
    rollout, split, spec = data.rollout, data.held_out_split, data.rollout.model.spec
    aspect_ratio = data.video_steps[0].aspect_ratio if data.video_steps else 1
    figures = []
    if data.video_steps:
        policy_name = "The best agent" if "controller" in data.trained_stages else "The random policy"
        frames: Iterator[np.ndarray] = (render_recorded_step(rollout, step) for step in data.video_steps)
        caption = f"{policy_name}, on a seed that training never used."
        figures.append(_create_video("Episode", caption, frames, spec.steps_per_second))
    indices = split.sampler.get_evenly_spaced_indices(COLUMN_COUNT)
    z = torch.from_numpy(split.latents[indices])
    interpolated_z = z[1].lerp(z[(z - z[1]).norm(dim=1).argmax()], torch.linspace(0, 1, COLUMN_COUNT)[:, None])
    caption = "Frames above; below, decoded from z. An object of a pixel or two may be in z without showing here."
    figures.append(
        _create_grid("Reconstructions", caption, [split.sampler.get_frames(indices), data.decode_latents(z)])
    )
    caption = "Equal steps from one frame's latent to another's."
    figures.append(_create_grid("Latent interpolation", caption, [data.decode_latents(interpolated_z)]))
    if "memory" in data.trained_stages:
        buttons, step_count = baseline_buttons or spec.actions.names[-1], math.ceil(time_fraction * IMAGINED_STEPS)
        frames = _iterate_prediction_frames(data, aspect_ratio, step_count)
        caption = "After a few real frames, the memory receives only the actions."
        figures.append(_create_video("Truth, dream and error", caption, frames, min(spec.steps_per_second, 10)))
        action = spec.actions.find_nearest_action(buttons.split("+"))
        frames = islice(iterate_imagined_frames(rollout, action, 0, aspect_ratio), 2 * step_count)
        caption = "The world model imagines every frame."
        figures.append(_create_video(f"A dream under {buttons}", caption, frames, spec.steps_per_second))
    return figures


def _iterate_prediction_frames(data: ValidationData, aspect_ratio: float, step_count: int) -> Iterator[np.ndarray]:
    """Compare the middle of the longest held-out segment with the open-loop prediction under its actions."""
    rollout, (sampler, latents) = data.rollout, data.held_out_split
    longest_index = (sampler.segment_end - sampler.segment_start).argmax()
    start, end = sampler.segment_start[longest_index], sampler.segment_end[longest_index]
    start = max(start, (start + end - step_count) // 2)
    rollout.state = rollout.world_model.infer_start_states(sampler, latents, np.array([start]))
    for index in range(start, min(end, start + step_count)):
        real, imagined = sampler.get_frames(np.array([index]))[0], rollout.decode_frame()
        error = np.maximum(real, imagined) - np.minimum(real, imagined)
        yield compose_panels({"truth": real, f"dream, step {index - start}": imagined, "error": error}, aspect_ratio)
        rollout.imagine_step(sampler.actions[index])


def _create_video(title: str, caption: str, frames: Iterable[np.ndarray], frames_per_second: float) -> ReportFigure:
    return ReportFigure(title, caption, _to_data_uri("video/mp4", encode_video(frames, frames_per_second)), True)


def _create_grid(title: str, caption: str, rows: list[np.ndarray]) -> ReportFigure:
    """Each row is uint8 [N, S, S, 3]."""
    padded_rows = [np.pad(row, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=60) for row in rows]
    file = io.BytesIO()
    Image.fromarray(np.vstack([np.hstack(list(row)) for row in padded_rows])).save(file, "png")
    return ReportFigure(title, caption, _to_data_uri("image/png", file.getvalue()))


def _to_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
