import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retrodream.algorithms.cma_es import CMAES, Generation, compute_centered_ranks, shape_fitness
from retrodream.config.schema import CMAESConfig
from retrodream.envs.actions import ActionSpace
from retrodream.models.stochastic_policy import StochasticPolicy


def create_linear_policy(feature_size, action_count, initial_value=0.0):
    actions = ActionSpace.from_table({str(index): index for index in range(action_count)}, "int32")
    policy = StochasticPolicy([feature_size], [], actions)
    policy.load_flat_parameters(torch.full_like(policy.flatten_parameters(), initial_value))
    return policy


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=20))
def test_centered_ranks_preserve_order_and_ties(values):
    values = np.array(values)
    ranks = compute_centered_ranks(values)
    assert abs(ranks.sum()) < 1e-9 and abs(ranks).max() <= 0.5
    np.testing.assert_array_equal(np.sign(ranks[:, None] - ranks), np.sign(values[:, None] - values))


def test_per_level_ranks_prevent_a_high_reward_level_from_dominating():
    fitness, levels = np.array([[900.0, 1, 1], [0, 2, 2]]), ["high_reward", "a", "b"]
    assert shape_fitness(fitness, levels, "overall").argmax() == 0
    assert shape_fitness(fitness, levels, "per_level").argmax() == 1


@pytest.mark.parametrize("parameter_count", [5, 1200])
def test_cma_es_converges_and_resumes_from_its_state_dict(parameter_count):
    config = CMAESConfig(population=16, step_size=0.3)
    original, restored = (CMAES(create_linear_policy(parameter_count - 1, 1, value), config) for value in (0, 1))
    for generation_index in range(30):
        candidates = original.sample_candidates(generation_index)
        generation = Generation(candidates, -np.square(candidates[:, :1] - 1), ["level"])
        original.update_parameters(generation, progress_fraction=0, seed=generation_index)
    assert original.mean[0] == pytest.approx(1, abs=0.3)
    restored.load_state_dict(original.state_dict())
    np.testing.assert_array_equal(
        restored.to_weights(restored.sample_candidates(7)), original.to_weights(original.sample_candidates(7))
    )


def test_standardized_search_is_invariant_to_input_offset_and_scale():
    features, outputs = np.random.default_rng(0).normal(size=(50, 3)), []
    for inputs in (features, features * [1, 40, 3] + [500, -9, 0]):
        algorithm = CMAES(create_linear_policy(3, 2), CMAESConfig(standardize=True))
        algorithm.initialize_from_features(inputs, has_trained_weights=False)
        [weights] = algorithm.to_weights(algorithm.sample_candidates(0, 1))
        outputs.append(inputs @ weights[:6].reshape(2, 3).T + weights[6:])
    np.testing.assert_allclose(*outputs, atol=1e-4)
