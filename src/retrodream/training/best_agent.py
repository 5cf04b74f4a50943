"""Tracks the agent's scores and keeps the best agent."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from retrodream.config.schema import Config
from retrodream.rollout.episodes import EpisodeStats
from retrodream.training.callbacks import ProgressCallback
from retrodream.training.metrics_logger import MetricsLogger
from retrodream.training.state import TrainingState
from retrodream.utils.formatting import format_score

MAX_SCORE_COUNT, MIN_SCORE_COUNT = 500, 20


class BestAgentTracker:
    def __init__(
        self,
        config: Config,
        state: TrainingState,
        logger: MetricsLogger,
        callback: ProgressCallback,
        save_agent: Callable[[], None],
        logs_episodes: bool,
    ) -> None:
        self._config, self._state, self._logger, self._callback = config, state, logger, callback
        self._save_agent, self._logs_episodes = save_agent, logs_episodes

    def get_objective(self, episode: EpisodeStats, is_shaped: bool = False) -> float:
        """Return the score or shaped return by which agents are compared. By default a life loss cannot raise it."""
        first_life = episode.first_life_shaped_return if is_shaped else episode.first_life_score
        if self._config.controller.first_life_only and first_life is not None:
            return first_life
        return episode.shaped_return if is_shaped else episode.score

    def record_episodes(self, episodes: Sequence[EpisodeStats]) -> None:
        episodes = [episode for episode in episodes if episode.spec.start is None]
        if self._logs_episodes:
            self._logger.log_episodes(episodes)
        self._state.recent_scores = [*self._state.recent_scores, *map(self.get_objective, episodes)][-MAX_SCORE_COUNT:]
        self._state.iteration.episode_count += len(episodes)

    def update_from_training_episodes(self) -> None:
        """Training episodes are noisy and lag the policy, so a later agent wins unless it is clearly worse."""
        new_count, self._state.iteration.episode_count = self._state.iteration.episode_count, 0
        if new_count:
            scores = self._state.recent_scores[-max(new_count, MIN_SCORE_COUNT) :]
            self.update_best_agent(float(np.mean(scores)), 2 * float(np.std(scores)) / math.sqrt(len(scores)))

    def update_best_agent(self, score: float, tolerance: float = 0) -> None:
        """Save the world model and the policy if `score + tolerance` is at least the best recorded score."""
        state, rollout = self._state, self._config.rollout
        self._logger.log_metrics("game", {"score": score, "steps_per_second": state.steps_per_second}, is_forced=True)
        state.has_unscored_updates = False
        is_best = state.best_score is None or score + tolerance >= state.best_score
        state.best_score = score if state.best_score is None else max(score, state.best_score)
        if rollout.curriculum and not state.is_curriculum_complete and score >= rollout.curriculum_score:
            self._callback.log_message(
                f"The curriculum's score is reached ({format_score(score)}): all levels are open."
            )
            state.is_curriculum_complete, state.best_score, state.recent_scores = True, None, []
        if is_best:
            self._save_agent()
