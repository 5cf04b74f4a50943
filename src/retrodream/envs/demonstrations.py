"""What a demonstration is described and replayed as."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class DemonstrationInfo:
    path: Path
    game: str  # stable-retro's id
    frame_count: int
    digest: str  # of the state and the input, so a renamed or recompressed copy has the same digest
    short_game_name: str
    task_name: str  # the task that plays it


class DemonstrationChunk(NamedTuple):
    """Consecutive agent steps [T] of one replayed demonstration, and the start states saved during them."""

    frames: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    life_lost: np.ndarray
    is_first: np.ndarray
    start_states: dict[str, dict[str, Any]]
