"""Scores from the real environment, on seeds that training never uses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from retrodream.envs.base import EnvFamily
from retrodream.models.policy import Policy
from retrodream.rollout.collector import Collector
from retrodream.rollout.episodes import EpisodeSpec, EpisodeStats
from retrodream.utils.seeding import derive_evaluation_seed

STEPS_PER_PROGRESS_UPDATE = 128
EvaluationResult = dict[str, Any]


def create_evaluation_specs(levels: Sequence[str], episode_count: int, seed: int) -> list[EpisodeSpec]:
    """Cycle through `levels`. A level's seeds do not depend on the other levels."""
    levels = levels[
        :: max(1, len(levels) // max(episode_count, 1))
    ]  # with more levels than episodes, space them evenly
    keys = [(levels[index % len(levels)], index // len(levels)) for index in range(episode_count)]
    return [EpisodeSpec(key[0], derive_evaluation_seed(seed, *key), index) for index, key in enumerate(keys)]


def run_episodes(
    collector: Collector,
    policy: Policy,
    specs: Sequence[EpisodeSpec],
    on_progress: Callable[[int, int], None] = lambda finished_count, total_count: None,
) -> list[EpisodeStats]:
    """Run every episode to its end. There is no deadline, because one would exclude the longest episodes."""
    finished: list[EpisodeStats] = []
    collector.cancel_episodes()
    collector.set_policy(policy)
    collector.submit_episodes(specs)
    while len(finished) < len(specs):
        finished += collector.collect_rollout(STEPS_PER_PROGRESS_UPDATE).finished
        on_progress(len(finished), len(specs))
    return sorted(finished, key=lambda episode: episode.spec.index)


def summarize_episodes(env_family: EnvFamily, episodes: Sequence[EpisodeStats], seconds: float) -> EvaluationResult:
    """The mean is over levels, as in the Retro Contest; the standard deviation is over episodes."""
    by_level = defaultdict(list)
    for episode in episodes:
        by_level[episode.spec.level].append(episode.score)
    rows = [
        {"level": e.spec.level, "score": float(e.score), "steps": e.step_count, "life_loss_count": e.life_loss_count}
        | ({"won": e.won} if env_family.defines_win else {})
        for e in episodes
    ]
    return {
        "task": env_family.name,
        "mean": float(np.mean([np.mean(scores) for scores in by_level.values()])),
        "std": float(np.std([episode.score for episode in episodes])),
        **({"win_rate": float(np.mean([episode.won for episode in episodes]))} if env_family.defines_win else {}),
        "steps": sum(episode.step_count for episode in episodes),
        "seconds": seconds,
        "verified_rom": all(map(env_family.is_verified, by_level)),
        "levels": {level: {"mean": float(np.mean(s)), "episodes": len(s)} for level, s in by_level.items()},
        "episodes": rows,
    }
