"""Strategies that select a level's next episode from its earlier ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodream.algorithms.cma_es import CMAES
from retrodream.envs.actions import ActionSpace
from retrodream.models.agent import AgentModel
from retrodream.models.policy import Policy
from retrodream.rollout.episodes import EpisodeStats
from retrodream.rollout.scripted_policies import JerkPolicy
from retrodream.utils.serialization import StateDict


class AdaptationStrategy(ABC):
    """`state` is all that it knows of one level. `parameters` are what it selected for one episode."""

    @abstractmethod
    def create_policy(self, parameters: dict[int, Any]) -> Policy:
        """Return the policy that runs each entry of `parameters` as the candidate of that index."""

    def select_parameters(self, state: StateDict, progress_fraction: float, seed: int) -> Any:
        return None

    def record_episode(self, state: StateDict, parameters: Any, episode: EpisodeStats) -> None:  # noqa: B027
        pass


@dataclass
class NoAdaptation(AdaptationStrategy):
    policy: Policy

    def create_policy(self, parameters: dict[int, Any]) -> Policy:
        return self.policy


@dataclass
class JerkStrategy(AdaptationStrategy):
    """Explore with the script, and increasingly often replay the action sequence with the best mean score."""

    actions: ActionSpace

    EXPLOIT_BIAS, MAX_SEQUENCE_COUNT = 0.25, 50

    def create_policy(self, parameters: dict[int, Any]) -> Policy:
        return JerkPolicy(self.actions, {index: entry["actions"] for index, entry in parameters.items() if entry})

    def select_parameters(self, state: StateDict, progress_fraction: float, seed: int) -> Any:
        exploits = np.random.default_rng(seed).random() < self.EXPLOIT_BIAS + progress_fraction
        return state["sequences"][0] if exploits and state else None

    def record_episode(self, state: StateDict, parameters: Any, episode: EpisodeStats) -> None:
        sequences = state.setdefault("sequences", [])
        if parameters:
            parameters["scores"].append(episode.score)
        else:
            sequences.append({"actions": episode.actions, "scores": [episode.max_score]})
        sequences.sort(key=lambda sequence: -np.mean(sequence["scores"]))
        del sequences[self.MAX_SEQUENCE_COUNT :]


@dataclass
class RejectionSamplingStrategy(AdaptationStrategy):
    """The article's method: sample policies from the search distribution, and keep the first above `MIN_SCORE`."""

    model: AgentModel
    search: CMAES

    MIN_SCORE = 2000

    def create_policy(self, parameters: dict[int, Any]) -> Policy:
        candidates = np.zeros((max(parameters) + 1, len(self.search.mean)))
        for index, seed in parameters.items():
            candidates[index] = self.search.sample_candidates(seed, 1)[0]
        return self.model.create_policy(population=self.search.to_weights(candidates))

    def select_parameters(self, state: StateDict, progress_fraction: float, seed: int) -> Any:
        return state.get("accepted_seed", seed)

    def record_episode(self, state: StateDict, parameters: Any, episode: EpisodeStats) -> None:
        if episode.score > self.MIN_SCORE:
            state.setdefault("accepted_seed", parameters)
