"""The interface of a training stage."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from retrodream.config.schema import Config
from retrodream.training.budget import Budget
from retrodream.training.state import TrainingState
from retrodream.utils.seeding import derive_seed


class Stage(ABC):
    """One part of an iteration. Between two steps, a checkpoint holds all of its state."""

    name: str
    time_fraction = math.inf  # of the budget, in one iteration
    is_extendable = False  # whether a larger budget continues it instead of starting the next iteration
    allows_checkpoint = True  # after the last step

    def __init__(self, config: Config, state: TrainingState, budget: Budget) -> None:
        self._config, self._state, self._budget = config, state, budget
        self._steps: Iterator[float] | None = None

    def run_step(self, deadline: float) -> float | None:
        """Return the completed fraction, or None at the end. `deadline` is a `time.monotonic()` value."""
        self._deadline, self._steps = deadline, self._steps or self._iterate_steps()
        fraction = next(self._steps, None)
        if fraction is None:
            self._steps = None
        return fraction

    @abstractmethod
    def _iterate_steps(self) -> Iterator[float]:
        """Run from `_completed_count` on, and yield the completed fraction wherever a checkpoint is possible."""

    @property
    def _completed_count(self) -> int:
        return self._state.iteration.counts_by_stage.get(self.name, 0)

    @property
    def _remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def _record_progress(self, count: int, total_count: int) -> float:
        self._state.iteration.counts_by_stage[self.name] = self._completed_count + count
        return self._completed_count / max(total_count, 1)

    def _derive_step_seed(self) -> int:
        return derive_seed(self._config.seed, self.name, self._state.iteration.index, self._completed_count)
