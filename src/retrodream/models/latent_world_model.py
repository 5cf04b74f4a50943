"""The world model of Ha and Schmidhuber: a VAE and an MDN-RNN. A state is (z [B, Z], recurrent state [B, R])."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retrodream.config.schema import Config
from retrodream.data.chunks import Chunk, SequenceSampler
from retrodream.envs.base import EnvSpec
from retrodream.models.int8 import Int8Encoder, Int8RecurrentCore
from retrodream.models.mdn_rnn import MDNRNN, RecurrentCore, advance_time_features, split_state
from retrodream.models.vae import VAE, Encoder
from retrodream.models.world_model import FeatureExtractor, ImaginedStep, State, WorldModel
from retrodream.utils.device import DeviceContext

CPU_BATCH_PIXELS = 64 * 64 * 64  # fits a CPU's cache; a GPU takes sixteen times as many


class LatentWorldModel(WorldModel):
    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__()
        self._warmup_steps, self._max_episode_steps = config.dream.warm_up, spec.max_steps
        self.vae = VAE(config.vision)
        self.dynamics = MDNRNN(config.memory, config.vision.latents, spec.actions.size)
        lstm_feature_size = config.memory.hidden * (len(config.controller.inputs) - 1)
        self.feature_sizes = [config.vision.latents, lstm_feature_size + config.memory.clock * bool(lstm_feature_size)]
        self.latent_size, self.action_size = config.vision.latents, spec.actions.size
        self.uniform_noise_size, self.gaussian_noise_size = self.latent_size + 1, self.latent_size

    def create_initial_state(self, batch_size: int) -> State:
        sizes = self.latent_size, self.dynamics.core.state_size
        return tuple(torch.zeros(batch_size, size, device=self.dynamics.reward_scale.device) for size in sizes)

    def observe_step(self, state: State, previous_actions: Tensor | None, frames: Tensor) -> State:
        latents, recurrent_states = state
        if previous_actions is not None:
            recurrent_states = self.dynamics.core.step(latents, previous_actions, recurrent_states)
        return self.vae.encoder(frames), recurrent_states

    def imagine_step(
        self, state: State, actions: Tensor, uniform_noise: Tensor, gaussian_noise: Tensor, temperature: float
    ) -> ImaginedStep:
        latents, recurrent_states = state
        recurrent_states = self.dynamics.core.step(latents, actions, recurrent_states)
        output = self.dynamics.predict_outputs(self._split_recurrent_states(recurrent_states)[1], latents)
        if temperature:
            latents = output.next_latents.sample(uniform_noise[:, :-1], gaussian_noise, temperature)
        else:
            latents = output.next_latents.compute_mean()
        probabilities = output.terminal_logits.sigmoid()
        is_terminal = probabilities > (uniform_noise[:, -1] if temperature else 0.5)
        return ImaginedStep((latents, recurrent_states), output.rewards, output.rewards, is_terminal, probabilities)

    def extract_features(self, state: State) -> Tensor:
        return torch.cat([state[0], state[1][:, : self.feature_sizes[1]]], 1)

    def extract_latents_and_outputs(self, state: State) -> Tensor:
        return torch.cat([state[0], self._split_recurrent_states(state[1])[1]], 1)

    def decode_state(self, state: State) -> Tensor:
        return self.vae.decode_latents(state[0])

    def restore_state(self, features: Tensor, auxiliary_states: Tensor) -> State:
        """Invert `FeatureExtractor.observe_frames`."""
        return torch.cat([features, auxiliary_states], 1).tensor_split([self.latent_size], 1)

    @torch.no_grad()
    def infer_start_states(self, sampler: SequenceSampler, latents: np.ndarray, indices: np.ndarray) -> State:
        to_tensor, recurrent_states = self.to_tensor, self.create_initial_state(len(indices))[1]
        context_steps = indices - sampler.segment_start[indices]
        for offset in range(min(self._warmup_steps, context_steps.max()), 0, -1):
            earlier = np.maximum(indices - offset, 0)
            inputs = to_tensor(latents[earlier]), to_tensor(sampler.actions[earlier])
            recurrent_states = self.dynamics.core.step(*inputs, recurrent_states)
            recurrent_states *= to_tensor(context_steps >= offset)[:, None]
        # A mid-episode segment has an unknown age. Arbitrary ages teach the policy to ignore the time features.
        ages = np.where(sampler.is_first[indices - context_steps], context_steps, indices % self._max_episode_steps)
        time_features = self._split_recurrent_states(recurrent_states)[0]
        time_features.copy_(advance_time_features(torch.zeros_like(time_features), to_tensor(ages)[:, None]))
        return to_tensor(latents[indices]), recurrent_states

    def infer_features(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Sequences [T, B, Z] and [T, B, A], each from the initial state -> the policy's inputs [T, B, F]."""
        recurrent_states, rows = self.create_initial_state(latents.shape[1])[1], []
        for step_latents, step_actions in zip(latents, actions):
            rows.append(self.extract_features((step_latents, recurrent_states)))
            recurrent_states = self.dynamics.core.step(step_latents, step_actions, recurrent_states)
        return torch.stack(rows)

    def get_components(self) -> dict[str, nn.Module]:
        return {"vision": self.vae, "memory": self.dynamics}

    def create_feature_extractor(self) -> FeatureExtractor:
        return LatentFeatureExtractor(self.vae.encoder, self.dynamics.core, *self.feature_sizes)

    def _split_recurrent_states(self, recurrent_states: Tensor) -> list[Tensor]:
        return split_state(recurrent_states, self.dynamics.config.hidden)


@dataclass
class LatentFeatureExtractor(FeatureExtractor):
    encoder: Encoder | Int8Encoder
    core: RecurrentCore | Int8RecurrentCore
    latent_size: int
    recurrent_feature_size: int

    def __post_init__(self) -> None:
        self.recurrent_size = self.core.state_size
        self.auxiliary_size = self.recurrent_size - self.recurrent_feature_size

    def observe_frames(self, frames: Tensor, recurrent_states: Tensor) -> tuple[Tensor, Tensor]:
        recurrent_features, auxiliary_states = recurrent_states.tensor_split([self.recurrent_feature_size], 1)
        return torch.cat([self.encoder(frames), recurrent_features], 1), auxiliary_states

    def advance_state(self, features: Tensor, actions: Tensor, recurrent_states: Tensor) -> Tensor:
        return self.core.step(features[:, : self.latent_size], actions, recurrent_states)

    def copy_for_inference(self, device: DeviceContext) -> FeatureExtractor:
        assert isinstance(self.encoder, Encoder) and isinstance(self.core, RecurrentCore)
        if device.use_int8 and self.encoder.activation_maxima.any():
            return replace(self, encoder=Int8Encoder(self.encoder), core=Int8RecurrentCore(self.core))
        return replace(self, encoder=device.copy_for_inference(self.encoder), core=device.copy_for_inference(self.core))


class LatentCache:
    """Encodes with a snapshot of the encoder, and each chunk only once."""

    def __init__(self, encoder: Encoder, device: DeviceContext) -> None:
        self._encoder, self._device = device.copy_for_inference(encoder), device
        self._cache: dict[str, np.ndarray] = {}

    @torch.no_grad()
    def encode_frames(self, frames: np.ndarray) -> np.ndarray:
        """uint8 [N, S, S, 3] -> the mean and the standard deviation of z, [2, N, Z]."""
        batch_size = CPU_BATCH_PIXELS // frames.shape[1] ** 2 * (1 if self._device.device.type == "cpu" else 16)
        parts = []
        for start in range(0, len(frames), batch_size):
            pixels = self._encoder.normalize_frames(self._device.to_tensor(frames[start : start + batch_size]))
            mean, log_variance = self._encoder.compute_posterior(pixels)
            parts.append(torch.stack([mean, (0.5 * log_variance).exp()]))
        return torch.cat(parts, 1).cpu().numpy()

    def encode_chunks(self, chunks: Mapping[Any, Chunk]) -> np.ndarray:
        self._cache = {
            name: self._cache[name] if name in self._cache else self.encode_frames(chunk.frames)
            for name, chunk in chunks.items()
        }
        return np.concatenate(list(self._cache.values()), 1)
