"""An episode's specification and its running statistics."""

from dataclasses import dataclass, replace

import numpy as np

from retrodream.config.schema import RolloutConfig
from retrodream.data.transitions import shape_reward
from retrodream.envs.base import StepResult


@dataclass(frozen=True)
class EpisodeSpec:
    """An episode to run. Nothing in it depends on the worker that runs it."""

    level: str
    seed: int
    index: int = 0  # for the caller's use
    candidate: int = 0
    start: str | None = None  # the name of a start state
    max_steps: int | None = None
    no_progress_steps: int = 0  # after which it is truncated; 0 for never
    records_actions: bool = False


@dataclass
class EpisodeStats:
    spec: EpisodeSpec
    score: float = 0
    shaped_return: float = 0
    step_count: int = 0
    last_progress_return: float = 0
    last_progress_step: int = 0
    max_score: float = 0
    max_score_step: int = 0
    life_loss_count: int = 0
    won: bool = False
    first_life_score: float | None = None  # at the first life loss
    first_life_shaped_return: float | None = None
    actions: np.ndarray | None = None  # [T, A] up to `max_score_step`, with `spec.records_actions`

    @classmethod
    def from_fields(cls, fields: dict) -> "EpisodeStats":
        return replace(cls(**fields), spec=EpisodeSpec(**fields["spec"]))

    @property
    def has_stalled(self) -> bool:
        return 0 < self.spec.no_progress_steps <= self.step_count - self.last_progress_step

    def record_step(self, result: StepResult, config: RolloutConfig) -> float:
        """Update the statistics, and return the shaped reward."""
        shaped_reward, self.score, max_score = shape_reward(result.reward, self.score, self.max_score, config.furthest)
        self.step_count += 1
        if max_score > self.max_score:
            self.max_score, self.max_score_step = self.score, self.step_count
        self.shaped_return, self.won = self.max_score if config.furthest else self.score, bool(result.won)
        if result.life_lost:
            if not self.life_loss_count:
                self.first_life_score, self.first_life_shaped_return = self.score, self.shaped_return
            self.life_loss_count += 1
        if self.shaped_return > self.last_progress_return + config.stall_reward:
            self.last_progress_return, self.last_progress_step = self.shaped_return, self.step_count
        return shaped_reward - config.life_loss_penalty * result.life_lost
