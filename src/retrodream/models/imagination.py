"""The world model as a batched environment: the paper's "dream"."""

import numpy as np
import torch
from torch import Tensor

from retrodream.data.transitions import TransitionBatch, shape_rewards
from retrodream.models.agent import AgentModel
from retrodream.models.policy_head import Exploration
from retrodream.models.world_model import ImaginedStep, State, WorldModel, get_batch_size, select_rows
from retrodream.utils.device import DeviceContext
from retrodream.utils.errors import UserError

BLOCK_STEPS = 16  # between two checks of which rollouts have terminated


def check_temperature(temperature: float) -> None:
    if not 0 <= temperature <= 100:
        raise UserError(f"The temperature must be from 0 to 100, not {temperature}. Try 1.")


def sample_model_noise(
    world_model: WorldModel, shape: tuple[int, ...], generator: torch.Generator, action_size: int = 0
) -> tuple[Tensor, Tensor]:
    """Return uniform noise [*shape, U + A], of which the last `action_size` are the policy's; and Gaussian noise."""
    device = generator.device
    return (
        torch.rand(*shape, world_model.uniform_noise_size + action_size, generator=generator, device=device),
        torch.randn(*shape, world_model.gaussian_noise_size, generator=generator, device=device),
    )


class ImaginationEnv:
    """Uses a snapshot of the world model, and the policy head's current weights."""

    def __init__(
        self,
        model: AgentModel,
        device: DeviceContext,
        temperature: float | None = None,
        world_model: WorldModel | None = None,
    ) -> None:
        """`world_model` replaces the model's default simulator."""
        self.temperature = model.config.dream.temperature if temperature is None else temperature
        check_temperature(self.temperature)
        self._config, self._device, self._action_size = model.config, device, model.spec.actions.size
        self.world_model, self._policy_head = world_model or model.create_simulator(device), model.policy_head
        self._captured_unroll = device.capture_cuda_graph(self.unroll_policy)

    def sample_noise(self, step_count: int, batch_size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return sample_model_noise(self.world_model, (step_count, batch_size), generator, self._action_size)

    @torch.no_grad()
    def step(self, state: State, actions: Tensor, uniform_noise: Tensor, gaussian_noise: Tensor) -> ImaginedStep:
        """Take `actions` [B, A] with one step's noise."""
        model_noise = uniform_noise[:, : -self._action_size]
        result = self.world_model.imagine_step(state, actions, model_noise, gaussian_noise, self.temperature)
        if self._config.dream.deaths == "likely":
            return result._replace(is_terminal=result.terminal_probabilities > 0.5)
        return result

    @torch.no_grad()
    def unroll_policy(
        self, uniform_noise: Tensor, gaussian_noise: Tensor, exploration: Tensor, weights: Tensor, *state: Tensor
    ) -> tuple[Tensor, ...]:
        """Return features [T + 1, B, F], actions, rewards, terminations and the final state's tensors.

        `exploration` is [2]; `weights` is [B, P], or empty for the policy head's own. Takes only tensors and reads
        no value on the host, so that CUDA can replay it as one graph.
        """
        rows = []
        for step_uniform, step_gaussian in zip(uniform_noise, gaussian_noise):
            features, action_noise = self.world_model.extract_features(state), step_uniform[:, -self._action_size :]
            actions = self._policy_head.select_actions(
                features, action_noise, Exploration(*exploration), weights if weights.numel() else None
            )
            state, _, rewards, terminated, _ = self.step(state, actions, step_uniform, step_gaussian)
            rows.append((features, actions, rewards, terminated))
        features, *columns = (torch.stack(column) for column in zip(*rows))
        return torch.cat([features, self.world_model.extract_features(state)[None]]), *columns, *state

    def generate_rollout(
        self, state: State, step_count: int, exploration: Exploration, generator: torch.Generator
    ) -> TransitionBatch:
        noise = self.sample_noise(step_count, get_batch_size(state), generator)
        outputs = self._captured_unroll(*noise, noise[0].new_tensor(exploration), noise[0].new_empty(0), *state)
        features, actions, rewards, terminated = (tensor.cpu().numpy() for tensor in outputs[:4])
        shaped_rewards = shape_rewards(rewards, np.zeros((2, get_batch_size(state))), self._config.rollout.furthest)
        return TransitionBatch.create(
            actions,
            rewards=rewards,
            shaped_rewards=shaped_rewards - np.float32(self._config.rollout.life_loss_penalty) * terminated,
            terminated=terminated,
            valid_mask=_mask_until_termination(terminated),
            features=features,
        )

    def estimate_returns(
        self,
        state: State,
        step_count: int,
        exploration: Exploration,
        generator: torch.Generator,
        population: Tensor | None = None,
    ) -> np.ndarray:
        """Return the shaped return [N, B] of each candidate in `population` [N, P] from each of B states.

        Candidates share their noise, as they share seeds in the real environment.
        """
        state_count, to_tensor = get_batch_size(state), self._device.to_tensor
        rows = np.arange(state_count * (1 if population is None else len(population)))
        returns, is_running, scores = (
            np.zeros(len(rows), np.float32),
            np.ones(len(rows), bool),
            np.zeros((2, len(rows))),
        )
        state = select_rows(state, to_tensor(rows % state_count))
        for start in range(0, step_count, BLOCK_STEPS):
            noise = self.sample_noise(min(BLOCK_STEPS, step_count - start), state_count, generator)
            uniform_noise, gaussian_noise = (tensor[:, to_tensor(rows % state_count)] for tensor in noise)
            weights = noise[0].new_empty(0) if population is None else population[to_tensor(rows // state_count)]
            outputs = self._captured_unroll(
                uniform_noise, gaussian_noise, weights.new_tensor(exploration), weights, *state
            )
            rewards, terminated, state = outputs[2].cpu().numpy(), outputs[3].cpu().numpy(), outputs[4:]
            shaped_rewards = shape_rewards(rewards, scores, self._config.rollout.furthest)
            returns[rows] += (shaped_rewards * (is_running & _mask_until_termination(terminated))).sum(0)
            is_running &= ~terminated.any(0)
            if not is_running.any():
                break
            if is_running.sum() <= len(rows) * 3 // 4:  # shrink by a fixed ratio, so that few shapes occur
                kept = np.argsort(~is_running, stable=True)[: len(rows) * 3 // 4]
                rows, is_running, scores = rows[kept], is_running[kept], scores[:, kept]
                state = select_rows(state, to_tensor(kept))
        return returns.reshape(-1, state_count)


def _mask_until_termination(terminated: np.ndarray) -> np.ndarray:
    return terminated.cumsum(0) - terminated == 0
