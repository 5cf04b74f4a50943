import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

from retrodream.config.schema import MDNRNNConfig
from retrodream.models.mdn_rnn import MDNRNN, GaussianMixture, advance_time_features, split_state

HIDDEN_SIZE = 8


@pytest.fixture
def dynamics():
    torch.manual_seed(0)
    config = MDNRNNConfig(embedding=8, hidden=HIDDEN_SIZE, head=8)
    return MDNRNN(config, latent_size=3, action_size=2).requires_grad_(False)


@given(st.integers(0, 2**31))
def test_mixture_loss_equals_torch_distributions(seed):
    generator = torch.Generator().manual_seed(seed)
    logits, means, log_stds = torch.randn(3, 5, 3, 4, generator=generator)
    mixture, latents = GaussianMixture(logits, means, log_stds.exp()), torch.randn(5, 4, generator=generator)
    logits, means, stds = (field.transpose(1, 2).double() for field in mixture)
    reference = distributions.MixtureSameFamily(
        distributions.Categorical(logits=logits), distributions.Normal(means, stds)
    )
    expected = -reference.log_prob(latents.double()).float()
    torch.testing.assert_close(mixture.compute_negative_log_likelihood(latents), expected)


def test_mixture_loss_and_its_gradient_are_finite_in_the_tails():
    means = torch.zeros(1, 2, 1, requires_grad=True)
    mixture = GaussianMixture(torch.tensor([[[90.0], [-90.0]]]), means, torch.full((1, 2, 1), 0.02))
    loss = mixture.compute_negative_log_likelihood(torch.tensor([[1e4]]))
    loss.backward()
    assert loss.item() == pytest.approx(0.5 * (1e4 / 0.02) ** 2, rel=1e-4)
    assert means.grad.isfinite().all()


@pytest.mark.parametrize("temperature", [0.1, 1, 2])
def test_temperature_divides_the_logits_and_multiplies_the_variance(temperature):
    generator, count = torch.Generator().manual_seed(0), 40_000
    fields = (torch.tensor(values).view(1, 2, 1).expand(count, 2, 1) for values in ([1.0, 0], [50.0, -50], [1.0, 1]))
    noise = torch.rand(count, 1, generator=generator), torch.randn(count, 1, generator=generator)
    latents = GaussianMixture(*fields).sample(*noise, temperature)
    assert (latents > 0).float().mean() == pytest.approx(1 / (1 + math.exp(-1 / temperature)), abs=0.01)
    assert latents[latents > 0].std() == pytest.approx(math.sqrt(temperature), rel=0.03)


def test_prediction_depends_on_the_past_and_the_action_but_not_on_other_rows_or_the_future(dynamics):
    latents, actions = torch.randn(6, 2, 3), torch.randn(6, 2, 2)

    def predict_means():
        return dynamics.predict_outputs(dynamics.core(latents, actions), latents).next_latents.means[4, 0]

    def affects_prediction(tensor, index):
        before = predict_means()
        tensor[index] += 1
        return not torch.equal(before, predict_means())

    assert affects_prediction(latents, (0, 0))
    assert affects_prediction(actions, (4, 0))
    assert not affects_prediction(latents, (slice(None), 1))
    assert not affects_prediction(actions, (slice(None), 1))
    assert not affects_prediction(latents, (5, 0))


def test_single_steps_equal_the_sequence_pass(dynamics):
    latents, actions, state = torch.randn(6, 2, 3), torch.randn(6, 2, 2), torch.zeros(2, dynamics.core.state_size)
    for step_index, expected_output in enumerate(dynamics.core(latents, actions)):
        state = dynamics.core.step(latents[step_index], actions[step_index], state)
        torch.testing.assert_close(split_state(state, HIDDEN_SIZE)[1], expected_output)


def test_time_features_distinguish_late_steps_with_equal_lstm_outputs(dynamics):
    states = [torch.zeros(1, dynamics.core.state_size)]
    for _ in range(1200):
        states.append(dynamics.core.step(torch.zeros(1, 3), torch.zeros(1, 2), states[-1]))
    time_features, outputs, _ = split_state(torch.cat(states), HIDDEN_SIZE)
    torch.testing.assert_close(outputs[600], outputs[1200])
    assert (time_features[1200] - time_features[600]).max() > 0.2
    closed_form = advance_time_features(time_features[:1], torch.arange(1201)[:, None])
    torch.testing.assert_close(closed_form, time_features, atol=1e-4, rtol=0)


def test_loss_ignores_steps_after_the_end_of_a_segment(dynamics):
    latents, actions = torch.randn(7, 1, 3), torch.randn(6, 1, 2)
    rewards, terminals = torch.randn(6, 1), torch.zeros(6, 1)
    valid_mask = (torch.arange(7) < 4).float()[:, None]
    expected = dynamics.compute_losses(latents, actions, rewards, terminals, valid_mask)["loss"]
    latents[4:], actions[4:], rewards[4:], terminals[4:] = 9, 9, 9, 1
    assert dynamics.compute_losses(latents, actions, rewards, terminals, valid_mask)["loss"] == expected
