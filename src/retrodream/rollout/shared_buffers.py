"""The shared memory through which actions, frames and step results cross between processes."""

import mmap

import numpy as np

from retrodream.envs.base import StepResult


def create_layout(env_count: int, frame_size: int, action_size: int) -> np.dtype:
    return np.dtype(
        [
            ("results", np.float64, (env_count, len(StepResult._fields))),
            ("actions", np.float32, (env_count, action_size)),
            ("frames", np.uint8, (env_count, frame_size, frame_size, 3)),
        ]
    )


class SharedBuffers:
    def __init__(self, descriptor: int, layout: np.dtype) -> None:
        fields = np.frombuffer(mmap.mmap(descriptor, layout.itemsize), layout)
        self.results, self.actions, self.frames = (fields[name][0] for name in ("results", "actions", "frames"))

    def read_result(self, env_index: int) -> StepResult:
        return StepResult._make(self.results[env_index].tolist())
