"""The LSTM dynamics model, the paper's "memory". It predicts the next latent, the reward and termination.

z[t] and state[t] select action[t]; z[t] and action[t] produce state[t + 1];
state[t + 1] predicts z[t + 1], and the reward and termination that action[t] causes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from retrodream.config.schema import MDNRNNConfig

MIN_STD = 0.02  # otherwise a constant latent dimension has unbounded likelihood
MIN_TIME_CONSTANT = 64  # steps


class GaussianMixture(NamedTuple):
    """K Gaussians for each of Z dimensions. Each field is [..., K, Z]."""

    logits: Tensor
    means: Tensor
    stds: Tensor

    def compute_negative_log_likelihood(self, latents: Tensor) -> Tensor:
        """[..., Z] -> [..., Z]. Computed in log space, so it is finite in the tails."""
        distance = (latents.unsqueeze(-2) - self.means) / self.stds
        log_density = -0.5 * distance.square() - self.stds.log() - 0.5 * math.log(2 * math.pi)
        return -(self.logits.log_softmax(-2) + log_density).logsumexp(-2)

    def compute_mean(self) -> Tensor:
        return (self.logits.softmax(-2) * self.means).sum(-2)

    def sample(self, uniform_noise: Tensor, gaussian_noise: Tensor, temperature: float) -> Tensor:
        """Noise [..., Z] -> z [..., Z]. `temperature` divides the logits and multiplies the variance."""
        cumulative = (self.logits / temperature).softmax(-2)[..., :-1, :].cumsum(-2)
        components = (cumulative < uniform_noise.unsqueeze(-2)).sum(-2, keepdim=True)
        mean, std = (field.gather(-2, components).squeeze(-2) for field in (self.means, self.stds))
        return mean + std * gaussian_noise * math.sqrt(temperature)


class DynamicsOutput(NamedTuple):
    next_latents: GaussianMixture
    rewards: Tensor  # [...], in the environment's units
    terminal_logits: Tensor  # [...]


class RecurrentCore(nn.Module):
    """The part of the dynamics model that acting needs. A state is [B, C + 2H]: time features, output h, cell c.

    The time features rise from 0 toward 1 during an episode. An LSTM trained on short sequences does not retain the
    episode's age, and so cannot distinguish a pause between levels from the end of the game.
    """

    def __init__(self, config: MDNRNNConfig, input_size: int) -> None:
        super().__init__()
        self.embed = _build_layer(input_size, config.embedding, nn.ReLU())
        self.lstm = nn.LSTM(config.embedding or input_size, config.hidden)
        self.state_size = config.clock + 2 * config.hidden

    def forward(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Sequences [T, B, Z] and [T, B, A], each from a zero state -> h [T, B, H]."""
        return self.lstm(self.embed(torch.cat([latents, actions], -1)))[0]

    def step(self, latents: Tensor, actions: Tensor, state: Tensor) -> Tensor:
        """[B, Z], [B, A] and a state -> the next state. The cell is float32 whatever the weights' dtype."""
        input_weight, hidden_weight, input_bias, hidden_bias = self.lstm.parameters()
        time_features, h, c = split_state(state, self.lstm.hidden_size)
        x = self.embed(torch.cat([latents, actions], 1).to(input_weight.dtype))
        gates = functional.linear(x, input_weight, input_bias).float()
        gates += functional.linear(h.to(x.dtype), hidden_weight, hidden_bias)
        return compute_next_state(gates, time_features, c)


def split_state(state: Tensor, hidden_size: int) -> list[Tensor]:
    """A recurrent state -> its time features [B, C], h [B, H] and c [B, H]."""
    return list(state.split([state.shape[1] - 2 * hidden_size, hidden_size, hidden_size], 1))


def advance_time_features(time_features: Tensor, step_count: Tensor | int) -> Tensor:
    """Decay `time_features` [B, C] toward 1 for `step_count` [B, 1] steps.

    Feature i has a time constant of `MIN_TIME_CONSTANT * 4**i` steps.
    """
    time_constants = MIN_TIME_CONSTANT * 4 ** torch.arange(time_features.shape[1], device=time_features.device)
    return 1 - (1 - time_features) * (1 - 1 / time_constants) ** step_count


def compute_next_state(gates: Tensor, time_features: Tensor, c: Tensor) -> Tensor:
    """Gate pre-activations [B, 4H], time features [B, C] and the cell [B, H] -> a recurrent state."""
    input_gate, forget_gate, _, output_gate = gates.sigmoid().chunk(4, 1)
    c = torch.addcmul(forget_gate * c, input_gate, gates.chunk(4, 1)[2].tanh())
    return torch.cat([advance_time_features(time_features, 1), output_gate * c.tanh(), c], 1)


class MDNRNN(nn.Module):
    reward_scale: Tensor

    def __init__(self, config: MDNRNNConfig, latent_size: int, action_size: int) -> None:
        super().__init__()
        self.config = config
        self.core = RecurrentCore(config, latent_size + action_size)
        self.head = _build_layer(config.hidden, config.head, nn.SiLU())
        self.mixture = nn.Linear(config.head or config.hidden, 3 * config.gaussians * latent_size)
        self.outcome = nn.Linear(config.head or config.hidden, 2)
        self.register_buffer("reward_scale", torch.tensor(1.0))

    def calibrate_rewards(self, rewards: Tensor) -> None:
        """Predict rewards in units of the RMS of the nonzero `rewards` [N], so that their scale does not matter."""
        if rewards.any():
            self.reward_scale.copy_(rewards[rewards != 0].square().mean().sqrt())

    def predict_outputs(self, h: Tensor, latents: Tensor) -> DynamicsOutput:
        """`h` [..., H] is the LSTM's output after the input `latents` [..., Z]."""
        hidden = self.head(h.to(self.mixture.weight.dtype))
        logits, means, raw_stds = self.mixture(hidden).float().unflatten(-1, (3, -1, latents.shape[-1])).unbind(-3)
        if self.config.predict_change:
            means = means + latents.unsqueeze(-2)
        rewards, terminal_logits = self.outcome(hidden).float().unbind(-1)
        mixture = GaussianMixture(logits, means, functional.softplus(raw_stds) + MIN_STD)
        return DynamicsOutput(mixture, rewards * self.reward_scale, terminal_logits)

    def compute_losses(
        self, latents: Tensor, actions: Tensor, rewards: Tensor, terminals: Tensor, valid_mask: Tensor
    ) -> dict[str, Tensor]:
        """`latents` [T + 1, B, Z], `actions` [T, B, A], `rewards` and `terminals` [T, B] -> scalars.

        `valid_mask` [T + 1, B] is 1 until a sequence's segment ends, and 0 after.
        """
        output = self.predict_outputs(self.core(latents[:-1], actions), latents[:-1])
        latent_errors = output.next_latents.compute_negative_log_likelihood(latents[1:]).mean(-1)
        latent = compute_masked_mean(latent_errors, valid_mask[1:])
        reward = compute_masked_mean(((output.rewards - rewards) / self.reward_scale).square(), valid_mask[:-1])
        cross_entropy = functional.binary_cross_entropy_with_logits(output.terminal_logits, terminals, reduction="none")
        death = compute_masked_mean(cross_entropy * (1 + (self.config.death_weight - 1) * terminals), valid_mask[:-1])
        return {"loss": latent + reward + death, "latent": latent, "reward": reward, "death": death}


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def _build_layer(input_size: int, output_size: int, activation: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(input_size, output_size), activation) if output_size else nn.Identity()
