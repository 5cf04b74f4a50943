"""The batch of experience that collectors, the imagination and the replay buffer all produce."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

FLAG_NAMES = ("is_first", "terminated", "truncated", "life_lost", "valid_mask")


class TransitionBatch(NamedTuple):
    """T steps of N environments. Fields are [T, N] unless noted, and are undefined where `valid_mask` is false.

    Step t holds an observation, the action taken on it, and the reward and flags that the action produced.
    """

    actions: np.ndarray  # [T, N, A]
    rewards: np.ndarray
    shaped_rewards: np.ndarray
    is_first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    life_lost: np.ndarray
    valid_mask: np.ndarray
    observations: np.ndarray | None = None  # uint8 [T, N, S, S, 3]
    features: np.ndarray | None = None  # [T + 1, N, F]: the policy's input, also after the last step
    auxiliary_states: np.ndarray | None = None  # [T, N, K]: the rest of the world model's state
    is_demonstration: bool = False

    @property
    def done(self) -> np.ndarray:
        return self.terminated | self.truncated

    @property
    def step_count(self) -> int:
        return int(self.valid_mask.sum())

    @classmethod
    def create(cls, actions: np.ndarray, **fields: Any) -> "TransitionBatch":
        """Return a batch whose omitted rewards are zero and whose omitted flags are false."""
        defaults: dict[str, Any] = {name: np.zeros(actions.shape[:2], bool) for name in FLAG_NAMES}
        defaults |= {name: np.zeros(actions.shape[:2], np.float32) for name in ("rewards", "shaped_rewards")}
        return cls(actions, **defaults | fields)

    @classmethod
    def concatenate(cls, batches: Sequence["TransitionBatch"], axis: int) -> "TransitionBatch":
        columns = zip(*batches)
        return cls._make(np.concatenate(c, axis) if isinstance(c[0], np.ndarray) else c[0] for c in columns)


def shape_reward(reward: Any, score: Any, max_score: Any, use_max_progress: bool) -> tuple[Any, Any, Any]:
    """Return the shaped reward, the new score and its new maximum. Arguments are scalars or arrays [N].

    With `use_max_progress`, only an increase of the maximum is rewarded, so backtracking costs nothing.
    """
    new_score = score + reward
    new_max_score = np.maximum(max_score, new_score)
    return new_max_score - max_score if use_max_progress else reward, new_score, new_max_score


def shape_rewards(rewards: np.ndarray, scores: np.ndarray, use_max_progress: bool) -> np.ndarray:
    """Shape `rewards` [T, N]. `scores` [2, N] holds each score and its maximum, and is updated in place."""
    shaped_rewards = np.empty_like(rewards)
    for step_index, reward in enumerate(rewards):
        shaped_rewards[step_index], scores[0], scores[1] = shape_reward(reward, scores[0], scores[1], use_max_progress)
    return shaped_rewards
