"""Accounts for elapsed time, and computes what the budget still allows."""

import math
import time

from retrodream.config.schema import Config
from retrodream.training.state import TrainingState

REPORT_SECONDS = 10
MAX_RESERVE_FRACTION = 0.15  # of the budget, for the final evaluation and the report


class BudgetExhaustedError(Exception):
    """Ends training within a stage. A larger budget resumes from there."""


class Budget:
    def __init__(self, config: Config, state: TrainingState, max_episode_steps: int, start_time: float) -> None:
        self._config, self._state, self._max_episode_steps = config, state, max_episode_steps
        self._recorded_time, self.stage_name = start_time, "start"
        self.total_seconds = config.minutes * 60 if config.minutes else math.inf
        self.predictor_seconds = 0.0  # reserved for the frame predictor, over the whole run
        self.limits = [config.minutes, config.rounds, config.steps, config.search.generations]

    def get_elapsed_seconds(self) -> float:
        return self._state.elapsed_seconds + time.monotonic() - self._recorded_time

    def start_stage(self, name: str) -> None:
        self.record_elapsed_time()
        self.stage_name = name

    def record_elapsed_time(self, activity: str | None = None, stage_name: str | None = None) -> float:
        """Charge the seconds since the last call to the current stage, or to `stage_name`, and return them."""
        now, state, stage_name = time.monotonic(), self._state, stage_name or self.stage_name
        seconds, self._recorded_time = now - self._recorded_time, now
        state.elapsed_seconds += seconds
        accounts = (state.seconds_by_activity, activity or stage_name), (state.iteration.seconds_by_stage, stage_name)
        for totals, key in accounts:
            totals[key] = totals.get(key, 0) + seconds
        return seconds

    def is_exhausted(self) -> bool:
        """Return whether the run already finished, with limits no smaller than the current ones."""
        finished = self._state.finished_budget
        return finished is not None and all(new is None or (old or 0) >= new for old, new in zip(finished, self.limits))

    def get_report_seconds(self) -> float:
        return min(2 + REPORT_SECONDS * self._config.evaluation.report, self.total_seconds * MAX_RESERVE_FRACTION / 2)

    def estimate_episode_seconds(self, min_steps: float = 0) -> float:
        """Estimate the cost of one evaluation episode, which no-progress truncation does not shorten."""
        steps = math.inf if self._config.rollout.stall_steps else 1.5 * max(self._state.mean_episode_steps, min_steps)
        return min(steps, self._max_episode_steps) / self._state.steps_per_second

    def get_training_seconds(self) -> float:
        """Return the seconds that remain before the frame predictor's reserve and the final evaluation."""
        reserve = 1.2 * self._config.evaluation.episodes * self.estimate_episode_seconds() + self.get_report_seconds()
        reserve = min(reserve, self.total_seconds * MAX_RESERVE_FRACTION) + self._get_remaining_predictor_seconds()
        return self.total_seconds - self.get_elapsed_seconds() - reserve

    def get_stage_seconds(self, time_fraction: float) -> float:
        """Return the seconds that remain for the current stage, which may use `time_fraction` of the budget."""
        if math.isinf(self.total_seconds):
            return math.inf
        used_seconds = self._state.iteration.seconds_by_stage.get(self.stage_name, 0)
        return min(self.total_seconds * time_fraction - used_seconds, self.get_training_seconds())

    def get_remaining_steps(self) -> float:
        return self._config.steps - self._state.step_count if self._config.steps else math.inf

    def get_progress_fraction(self, iteration_fraction: float) -> float:
        """Return a value from 0 to 1. A budget in steps or rounds ignores the time, so that it is reproducible."""
        config, state = self._config, self._state
        if config.steps:
            return state.step_count / config.steps
        if config.rounds:
            return (state.iteration.index + iteration_fraction) / config.rounds
        seconds = self.get_elapsed_seconds() + self._get_remaining_predictor_seconds() - self.predictor_seconds
        return min(seconds / (self.total_seconds - self.predictor_seconds), 1)

    def _get_remaining_predictor_seconds(self) -> float:
        return max(self.predictor_seconds - self._state.seconds_by_activity.get("predictor", 0), 0)
