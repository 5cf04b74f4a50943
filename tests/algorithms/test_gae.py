import numpy as np
import pytest

from retrodream.algorithms.base import compute_gae
from retrodream.data.transitions import TransitionBatch


def create_batch(shaped_rewards, **flags):
    """Return one environment's steps from lists [T]. Steps are valid unless `valid_mask` is passed."""
    flags = {"valid_mask": [True] * len(shaped_rewards)} | flags
    return TransitionBatch.create(
        np.zeros((len(shaped_rewards), 1, 1)),
        shaped_rewards=np.array(shaped_rewards, float)[:, None],
        **{name: np.array(values)[:, None] for name, values in flags.items()},
    )


@pytest.mark.parametrize(("terminated", "expected"), [(True, 1 - 10), (False, 1 + 0.5 * 10 - 10)])
def test_truncation_bootstraps_and_termination_does_not(terminated, expected):
    batch = create_batch([1], is_first=[True], terminated=[terminated], truncated=[not terminated])
    assert compute_gae(batch, np.array([[10.0], [777.0]]), discount=0.5, gae_lambda=1) == expected


def test_advantages_are_discounted_returns_that_stop_at_a_life_loss():
    batch = create_batch([1, 2, 4], life_lost=[False, True, False])
    advantages = compute_gae(batch, np.array([[0.0], [0], [0], [8]]), discount=0.5, gae_lambda=1)
    assert advantages.ravel().tolist() == [2, 2, 8]


@pytest.mark.parametrize(("is_last_life", "expected"), [(False, 2 + 0.25 * 0.5 * (4 + 0.5 * 8)), (True, 2)])
def test_life_loss_discount_scales_later_returns_unless_the_episode_terminates(is_last_life, expected):
    batch = create_batch([2, 4], life_lost=[True, False], terminated=[is_last_life, False])
    advantages = compute_gae(batch, np.array([[0.0], [3], [8]]), discount=0.5, gae_lambda=1, life_loss_discount=0.25)
    assert advantages[0] == expected


def test_returns_do_not_cross_an_invalid_step():
    batch = create_batch([1, 0, 100], valid_mask=[True, False, True])
    assert compute_gae(batch, np.array([[0.0], [4], [0], [0]]), discount=0.5, gae_lambda=1)[0] == 3


def test_life_loss_does_not_escape_later_costs():
    def compute_advantage(life_lost):
        batch = create_batch([-1], life_lost=[life_lost])
        return compute_gae(batch, np.array([[-50.0], [-50]]), discount=0.99, gae_lambda=1)

    assert compute_advantage(life_lost=True) <= compute_advantage(life_lost=False)
