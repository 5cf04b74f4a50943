"""CMA-ES over the policy head's parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import cmaes
import numpy as np
import torch

from retrodream.algorithms.base import Algorithm, Metrics
from retrodream.config.schema import CMAESConfig
from retrodream.models.policy_head import Exploration, PolicyHead
from retrodream.utils.serialization import StateDict

MAX_FULL_COVARIANCE_SIZE = 1000  # parameters; above this, the linear algebra costs more than the episodes
MIN_INPUT_STD = 0.1  # an almost constant input holds only noise
# The library would save these only by pickling. `B` and `D` cache an eigendecomposition.
DISTRIBUTION_FIELDS = ("mean", "sigma", "C", "B", "D", "p_sigma", "pc", "g")


class Generation(NamedTuple):
    candidates: np.ndarray  # [N, P], in the search space
    fitness: np.ndarray  # [N, R]
    levels: Sequence[str]  # [R]


def compute_centered_ranks(values: np.ndarray) -> np.ndarray:
    """[N] -> ranks in [-0.5, 0.5]. Equal values get equal ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts + 1) / 2)[groups] / (len(values) - 1) - 0.5


def shape_fitness(fitness: np.ndarray, levels: Sequence[str], ranks: str) -> np.ndarray:
    """[N candidates, R rollouts] and each rollout's level -> [N]."""
    if ranks == "per_level":
        by_level = [fitness[:, np.array(levels) == level].mean(1) for level in dict.fromkeys(levels)]
        return np.mean([compute_centered_ranks(column) for column in by_level], 0)
    return compute_centered_ranks(fitness.mean(1)) if ranks == "overall" else fitness.mean(1)


class CMAES(Algorithm[Generation]):
    """Searches offsets from the initial parameters; `to_weights` maps a candidate to parameters."""

    def __init__(self, policy_head: PolicyHead, config: CMAESConfig) -> None:
        self.policy_head, self._config, self.rollout_count = policy_head, config, config.rollouts
        self._origin = policy_head.flatten_parameters().cpu().numpy()
        self.best_candidate = np.zeros(len(self._origin))  # of the last generation
        self._basis: StateDict | None = None
        self._create_optimizer(np.zeros(len(self._origin)), config.population)

    @property
    def mean(self) -> np.ndarray:
        return self._optimizer._mean.copy()

    @property
    def generation_index(self) -> int:
        return self._optimizer.generation

    @property
    def population_size(self) -> int:
        return self._optimizer.population_size

    def initialize_from_features(self, features: np.ndarray, has_trained_weights: bool) -> None:
        """Standardize the first layer's search space, so that all inputs together matter as much as the bias."""
        self._origin = self.policy_head.flatten_parameters().cpu().numpy()
        if self._config.standardize:
            input_scale = 1 / np.maximum(features.std(0), MIN_INPUT_STD) / np.sqrt(features.shape[1])
            output_size = len(self.policy_head.layers[0].get_parameter("bias"))
            self._basis = {"input_mean": features.mean(0), "input_scale": input_scale, "output_size": output_size}

    def to_weights(self, candidates: np.ndarray) -> np.ndarray:
        """[N, P] -> float32 [N, P]."""
        if self._basis:
            mean, scale, output_size = (self._basis[name] for name in ("input_mean", "input_scale", "output_size"))
            matrix, bias, rest = np.split(candidates, [output_size * len(scale), output_size * (len(scale) + 1)], 1)
            matrix = matrix.reshape(len(candidates), output_size, -1) * scale
            candidates = np.hstack([matrix.reshape(len(candidates), -1), bias - matrix @ mean, rest])
        return (self._origin + candidates).astype(np.float32)

    def shrink_generation(self, episode_count: float) -> None:
        """Reduce a generation to about `episode_count` episodes: fewer rollouts first, then fewer candidates."""
        config = self._config
        self.rollout_count = int(np.clip(episode_count // config.population, 1, config.rollouts))
        self._create_optimizer(self.mean, int(np.clip(episode_count, min(16, config.population), config.population)))

    def sample_candidates(self, seed: int, count: int | None = None) -> np.ndarray:
        """Return [N, P]. The same `seed` gives the same candidates."""
        self._optimizer.reseed_rng(seed % 2**32)
        return np.array([self._optimizer.ask() for _ in range(count or self.population_size)])

    def update_parameters(self, batch: Generation, progress_fraction: float, seed: int) -> Metrics:
        fitness = shape_fitness(batch.fitness, batch.levels, self._config.ranks)
        fitness = fitness - self._config.weight_decay * np.square(batch.candidates).mean(1)
        self.best_candidate = batch.candidates[fitness.argmax()].copy()
        self._optimizer.tell(list(zip(batch.candidates, -fitness)))  # the library minimizes
        self.policy_head.load_flat_parameters(torch.from_numpy(self.to_weights(self.mean[None])[0]))
        return {"best_fitness": torch.tensor(batch.fitness.mean(1).max())}

    def get_exploration(self) -> Exploration:
        return Exploration(0)

    def state_dict(self) -> StateDict:
        state = {name: getattr(self._optimizer, f"_{name}", None) for name in DISTRIBUTION_FIELDS}
        state |= {"population_size": self.population_size, "rollout_count": self.rollout_count}
        return state | {"best_candidate": self.best_candidate, "origin": self._origin, "basis": self._basis}

    def load_state_dict(self, state: StateDict) -> None:
        self._create_optimizer(state["mean"], state["population_size"])
        self.rollout_count, self.best_candidate = state["rollout_count"], state["best_candidate"]
        self._origin, self._basis = state["origin"], state["basis"]
        for name in DISTRIBUTION_FIELDS:
            value = state[name]
            setattr(self._optimizer, f"_{name}", value.copy() if isinstance(value, np.ndarray) else value)

    def _create_optimizer(self, mean: np.ndarray, population_size: int) -> None:
        optimizer_class = cmaes.CMA if len(mean) <= MAX_FULL_COVARIANCE_SIZE else cmaes.SepCMA
        self._optimizer = optimizer_class(mean.astype(float), self._config.step_size, population_size=population_size)
