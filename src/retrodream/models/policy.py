"""The interface between a collector and whatever selects its actions."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from retrodream.utils.device import DeviceContext


class PolicyInput(NamedTuple):
    """B running episodes, before their next step."""

    frames: np.ndarray  # uint8 [B, S, S, 3]
    states: np.ndarray  # [B, R]: the policy's own, zero at the start of an episode
    uniform_noise: np.ndarray  # [B, A], from each episode's seed
    step_counts: np.ndarray  # [B]
    scores: np.ndarray  # [B]
    candidates: np.ndarray  # [B]


class PolicyOutput(NamedTuple):
    actions: np.ndarray  # [B, A]
    states: np.ndarray  # [B, R]
    features: np.ndarray | None = None  # [B, F]
    auxiliary_states: np.ndarray | None = None  # [B, K]


class Policy(ABC):
    """Stateless between calls, so that an episode can be saved, moved and resumed."""

    state_size = feature_size = auxiliary_size = 0

    @abstractmethod
    def select_actions(self, inputs: PolicyInput) -> PolicyOutput: ...

    def copy_for_inference(self, device: "DeviceContext") -> "Policy":
        """Return a snapshot that runs on `device`."""
        return self

    def load_weights(self, weights: Any) -> None:
        """Update a snapshot in place."""
        raise NotImplementedError


def create_policy_rng(seed: int | None) -> np.random.Generator:
    """Return an episode's random stream for the policy, independent of the environment's."""
    return np.random.default_rng(None if seed is None else [seed, 1])
