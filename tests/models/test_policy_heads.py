import numpy as np
import pytest
import torch
from helpers import BANDIT_TASK, create_task_and_config

from retrodream.envs.actions import ActionSpace
from retrodream.models.agent import AgentModel
from retrodream.models.policy_head import Exploration
from retrodream.models.stochastic_policy import ValueNetwork


def create_model(task, overrides=None, preset="debug", actions=None):
    """Create an untrained model. `actions` replaces the task's action space."""
    env_family, config = create_task_and_config(task, overrides, preset)
    spec = env_family.spec.model_copy(update={"actions": actions or env_family.spec.actions})
    return AgentModel(config, spec).requires_grad_(False)


@pytest.mark.parametrize("action_kind", ["combos", "buttons"])
def test_stochastic_policy_samples_actions_with_the_probabilities_that_it_reports(action_kind):
    model = create_model("airstriker", {"game.actions": action_kind, "controller.learner": "actor_critic"})
    policy, generator = model.policy_head, torch.Generator().manual_seed(0)
    policy.load_flat_parameters(0.2 * torch.randn(len(policy.flatten_parameters()), generator=generator))
    features = torch.randn(1, policy.feature_size, generator=generator).expand(20_000, -1)
    uniform_noise = torch.rand(20_000, model.spec.actions.size, generator=generator)
    actions, counts = policy.select_actions(features, uniform_noise, Exploration(1)).unique(dim=0, return_counts=True)
    probabilities = policy.evaluate_actions(features[: len(actions)], actions)[0].exp()
    torch.testing.assert_close(counts / 20_000, probabilities, atol=0.012, rtol=0)


def test_calibration_gives_latent_and_recurrent_features_the_same_scale():
    policy_head = create_model("airstriker").policy_head
    latent_size, recurrent_size = policy_head.feature_sizes
    stds = torch.tensor([3] * latent_size + [0.2] * recurrent_size)
    features = torch.randn(2000, len(stds), generator=torch.Generator().manual_seed(0)) * stds + 5
    policy_head.calibrate_inputs(features)
    np.testing.assert_allclose(policy_head.normalize_inputs(features).mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(policy_head.normalize_inputs(features).std(0), 0.6, rtol=0.1)


def test_value_network_preserves_its_predictions_when_its_statistics_change():
    network, features = ValueNetwork(4, [8]).requires_grad_(False), torch.randn(5, 4)

    def predict_values():
        mean, std = network.get_mean_and_std()
        return network(features) * std + mean

    network.update_statistics(torch.tensor([1.0, 3.0]), network.layers[-1])
    network.layers[-1].weight.normal_()
    expected = predict_values()
    network.update_statistics(torch.tensor([-400.0, 900.0]), network.layers[-1])
    torch.testing.assert_close(predict_values(), expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(params=[("choices", [2, 3], 6), ("buttons", [], 2**5), ("continuous", [], 5**5)], ids=lambda p: p[0])
def q_network_and_inputs(request):
    """A random Q-network, one feature vector repeated for each action, and every action."""
    torch.manual_seed(0)
    kind, groups, action_count = request.param
    actions = ActionSpace.from_buttons(list("ABCDE"), list("ABCDE")).model_copy(update={"kind": kind, "groups": groups})
    network = create_model("airstriker", actions=actions).policy_head
    network.layers[-1].weight.normal_(std=0.1)
    features = torch.randn(1, network.feature_size)
    samples = network.select_actions(features.expand(60_000, -1), torch.rand(60_000, 5), Exploration(1, epsilon=1))
    all_actions = samples.unique(dim=0)
    assert len(all_actions) == action_count
    return network, features.expand(action_count, -1), all_actions


def test_evaluation_policy_rarely_selects_a_non_greedy_action():
    torch.manual_seed(0)
    model = create_model(BANDIT_TASK, preset="fast", actions=ActionSpace.from_table({"WAIT": 0, "FIRE": 1}, "int32"))
    network, exploration = model.policy_head, model.evaluation_exploration._replace(scale=0.5)
    network.layers[-1].bias[1] = 100
    actions = network.select_actions(torch.zeros(20_000, network.feature_size), torch.rand(20_000, 1), exploration)
    assert 0 < (actions != actions.mode(0).values).any(1).float().mean() < 0.01


def test_greedy_q_network_selects_the_action_with_the_highest_advantage(q_network_and_inputs):
    network, features, all_actions = q_network_and_inputs
    selected = network.select_actions(features, torch.rand(all_actions.shape), Exploration(0))
    assert (selected == all_actions[network.gather_advantages(all_actions, network(features)[1]).argmax()]).all()


def test_expected_advantage_equals_the_mean_over_sampled_actions(q_network_and_inputs):
    network, features, _ = q_network_and_inputs
    network.temperature, features = 0.3, features[:1].expand(20_000, -1)
    actions, advantages = network.select_actions(features, torch.rand(20_000, 5), Exploration(1)), network(features)[1]
    sample_mean = network.gather_advantages(actions, advantages).mean()
    assert abs(sample_mean - network.compute_expected_advantage(advantages)[0]) < 0.02


def test_q_network_preserves_its_predictions_when_its_statistics_change(q_network_and_inputs):
    network, features, all_actions = q_network_and_inputs

    def update_and_predict(returns):
        network.return_normalizer.update_statistics(torch.tensor(returns), network.layers[-1])
        (mean, std), (state_values, advantages) = network.return_normalizer.get_mean_and_std(), network(features)
        return (state_values + network.gather_advantages(all_actions, advantages)) * std + mean

    update_and_predict([1.0, 3.0])
    network.layers[-1].weight.normal_()
    expected = update_and_predict([1.0, 3.0])
    torch.testing.assert_close(update_and_predict([-400.0, 900.0]), expected, atol=1e-3, rtol=1e-3)
