"""The Retro Contest's protocol: each level separately gets a budget of steps, within which the agent may learn."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from retrodream.evaluation.strategies import AdaptationStrategy
from retrodream.rollout.collector import Collector
from retrodream.rollout.episodes import EpisodeSpec, EpisodeStats
from retrodream.rollout.scoring import STEPS_PER_PROGRESS_UPDATE
from retrodream.training.callbacks import ProgressCallback
from retrodream.utils.errors import CorruptDataError
from retrodream.utils.files import write_atomically
from retrodream.utils.seeding import derive_evaluation_seed
from retrodream.utils.serialization import StateDict, deserialize_state, serialize_state

SAVE_INTERVAL_SECONDS = 10
MIN_SEQUENTIAL_EPISODES = 8  # parallel episodes cannot learn from each other


class LevelBudget:
    """Steps are reserved before an episode starts, so only a level's first episode can exceed the budget."""

    def __init__(self, level: str, step_limit: float, episode_limit: float, max_episode_steps: int) -> None:
        self._level, self._max_episode_steps = level, max_episode_steps
        self._step_limit, self._episode_limit = step_limit, episode_limit
        self._running: set[EpisodeSpec] = set()
        self.load_state_dict({"strategy_state": {}, "episodes": []})

    @property
    def progress_fraction(self) -> float:
        return min(max(self._step_count / self._step_limit, len(self._episodes) / self._episode_limit), 1)

    def start_episode(self, seed: int, candidate: int, max_parallel_count: int) -> EpisodeSpec | None:
        max_steps, running_count = self._max_episode_steps, len(self._running)
        remaining_steps = self._step_limit - self._step_count - running_count * max_steps
        min_episode_count = min(self._episode_limit, self._step_limit / max_steps)
        if (
            running_count >= min(max_parallel_count, max(1, min_episode_count // MIN_SEQUENTIAL_EPISODES))
            or remaining_steps < (max_steps if running_count else 1)
            or len(self._episodes) + running_count >= self._episode_limit
        ):
            return None
        if self._episodes:  # the first episode always completes, so that every level has a score
            max_steps = int(min(remaining_steps, max_steps))
        index = next(self._indices)
        episode_seed = derive_evaluation_seed(seed, self._level, index)
        spec = EpisodeSpec(self._level, episode_seed, index, candidate, max_steps=max_steps, records_actions=True)
        self._running.add(spec)
        return spec

    def finish_episode(self, episode: EpisodeStats) -> None:
        self._running.remove(episode.spec)
        self._episodes.append(replace(episode, actions=None))
        self._step_count += episode.step_count

    def list_complete_episodes(self) -> list[EpisodeStats]:
        """An episode that the end of the budget truncated does not count, as in the contest."""
        episodes = [
            e for e in self._episodes if e.step_count != e.spec.max_steps or e.step_count == self._max_episode_steps
        ]
        return sorted(episodes, key=lambda episode: episode.spec.index)

    def state_dict(self) -> StateDict:
        return {"strategy_state": self.strategy_state, "episodes": [asdict(episode) for episode in self._episodes]}

    def load_state_dict(self, state: StateDict) -> None:
        self.strategy_state = state["strategy_state"]
        self._episodes = [EpisodeStats.from_fields(fields) for fields in state["episodes"]]
        self._step_count = sum(episode.step_count for episode in self._episodes)
        self._indices = itertools.count(max((episode.spec.index + 1 for episode in self._episodes), default=0))


def run_levels(
    collector: Collector,
    strategy: AdaptationStrategy,
    levels: Sequence[str],
    seed: int,
    max_episode_steps: int,
    callback: ProgressCallback,
    step_limit: float = math.inf,
    episode_limit: float = math.inf,
    state_path: Path | None = None,
) -> list[EpisodeStats]:
    """Run each level up to its limit. With `state_path`, an interrupted evaluation resumes."""
    budgets = {level: LevelBudget(level, step_limit, episode_limit, max_episode_steps) for level in levels}
    for level, state in _load_state(state_path, callback).items():
        budgets[level].load_state_dict(state)
    parameters: dict[int, Any] = {}  # of the running episodes, by candidate
    save_time, max_parallel_count = time.monotonic(), -(-collector.env_count // len(budgets))
    while True:
        has_new_episodes = False
        for budget in budgets.values():
            free_candidates = (index for index in itertools.count() if index not in parameters)
            while spec := budget.start_episode(seed, next(free_candidates), max_parallel_count):
                arguments = budget.strategy_state, budget.progress_fraction, spec.seed
                parameters[spec.candidate], has_new_episodes = strategy.select_parameters(*arguments), True
                collector.submit_episodes([spec])
        if not parameters:
            return [episode for budget in budgets.values() for episode in budget.list_complete_episodes()]
        if has_new_episodes:
            collector.set_policy(strategy.create_policy(parameters))
        for episode in collector.collect_rollout(STEPS_PER_PROGRESS_UPDATE).finished:
            budget = budgets[episode.spec.level]
            strategy.record_episode(budget.strategy_state, parameters.pop(episode.spec.candidate), episode)
            budget.finish_episode(episode)
        percent = 100 * sum(budget.progress_fraction for budget in budgets.values()) / len(budgets)
        callback.show_count(round(percent), 100, "percent")
        if state_path and time.monotonic() - save_time > SAVE_INTERVAL_SECONDS:
            write_atomically(state_path, serialize_state({level: b.state_dict() for level, b in budgets.items()}))
            save_time = time.monotonic()


def _load_state(path: Path | None, callback: ProgressCallback) -> StateDict:
    if not (path and path.exists()):
        return {}
    try:
        state = deserialize_state(path.read_bytes(), path)
    except CorruptDataError as error:
        callback.log_message(f"{error}. Restarting.")
        return {}
    callback.log_message(f"Resuming after {sum(len(level['episodes']) for level in state.values())} episodes.")
    return state
