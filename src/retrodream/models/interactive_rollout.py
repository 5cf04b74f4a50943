"""A single rollout of the world model on the CPU, for videos, the play window and `dream_env`."""

from functools import cached_property

import numpy as np
import torch

from retrodream.data.chunks import Chunk, SequenceSampler
from retrodream.models.agent import AgentModel
from retrodream.models.imagination import ImaginationEnv
from retrodream.models.latent_world_model import LatentCache
from retrodream.models.world_model import State
from retrodream.utils.device import DeviceContext


class InteractiveRollout:
    def __init__(self, model: AgentModel, sample: Chunk, temperature: float | None = None, seed: int = 0) -> None:
        """`sample` holds the stored steps from which imagined rollouts start."""
        self.model, self.device = model, DeviceContext.select("cpu", model.config.precision)
        self.imagination = ImaginationEnv(model, self.device, temperature)
        self.world_model, self.vae = self.imagination.world_model, self.device.copy_for_inference(model.world_model.vae)
        self.sampler = SequenceSampler([sample])
        self._generator = self.device.create_generator(seed)
        self.reset_state()

    @cached_property
    def sample_latents(self) -> np.ndarray:
        return self.encode_frames(self.sampler.chunks[0].frames)

    def encode_frames(self, frames: np.ndarray) -> np.ndarray:
        """uint8 [N, S, S, 3] -> latent means [N, Z]."""
        return LatentCache(self.model.world_model.vae.encoder, self.device).encode_frames(frames)[0]

    def reset_state(self) -> None:
        self.state = self.world_model.create_initial_state(1)

    def start_from_sample(self, rng: np.random.Generator, mode: str = "episode") -> None:
        self._seed_noise(rng)  # before the start is sampled; the order determines the rollout of a given seed
        indices = self.sampler.sample_start_indices(rng, 1, mode)
        self.state = self.world_model.infer_start_states(self.sampler, self.sample_latents, indices)

    def start_from_state(self, rng: np.random.Generator, state: State) -> None:
        self._seed_noise(rng)
        self.state = tuple(tensor.cpu() for tensor in state)

    def observe_frame(self, frame: np.ndarray, previous_action: np.ndarray | None) -> None:
        """Update the state with a real `frame`, uint8 [S, S, 3], which `previous_action` [A] led to."""
        actions = None if previous_action is None else torch.tensor(previous_action[None], dtype=torch.float32)
        self.state = self.world_model.observe_step(self.state, actions, torch.tensor(frame[None]))

    @torch.no_grad()
    def select_action(self) -> np.ndarray:
        """Return the agent's action [A]."""
        uniform_noise = torch.rand(1, self.model.spec.actions.size, generator=self._generator)
        features, exploration = self.world_model.extract_features(self.state), self.model.evaluation_exploration
        return self.model.policy_head.select_actions(features, uniform_noise, exploration)[0].numpy()

    def imagine_step(self, action: np.ndarray) -> tuple[float, bool]:
        """Take `action` [A]. Return the reward, and whether the rollout terminated."""
        uniform_noise, gaussian_noise = self.imagination.sample_noise(1, 1, self._generator)
        actions = torch.tensor(action[None], dtype=torch.float32)
        result = self.imagination.step(self.state, actions, uniform_noise[0], gaussian_noise[0])
        self.state = result.state
        return float(result.rewards), bool(result.is_terminal)

    def decode_frame(self) -> np.ndarray:
        """Return uint8 [S, S, 3]."""
        return self.world_model.decode_state(self.state)[0].numpy()

    def _seed_noise(self, rng: np.random.Generator) -> None:
        self._generator.manual_seed(int(rng.integers(2**62)))
