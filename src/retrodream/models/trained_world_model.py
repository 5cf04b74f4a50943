"""What `retrodream.load_world_model` returns: a run's world model, with NumPy inputs and outputs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from retrodream.models.agent import AgentModel
from retrodream.models.imagination import check_temperature, sample_model_noise
from retrodream.models.latent_world_model import LatentCache
from retrodream.models.world_model import State
from retrodream.utils.device import DeviceContext
from retrodream.utils.errors import UserError

DECODE_BATCH_SIZE = 256


@dataclass(frozen=True)
class WorldModelState:
    """The state of B rollouts. It is never modified, so it can be continued several times."""

    batch_size: int
    tensors: State = field(repr=False)


@dataclass(frozen=True)
class Prediction:
    frames: np.ndarray  # uint8 [B, T, S, S, 3]: the frame after each action
    rewards: np.ndarray  # [B, T]
    terminal_probabilities: np.ndarray  # [B, T]: of a life loss or the end of the episode
    state: WorldModelState  # after the last step


class TrainedWorldModel:
    def __init__(self, model: AgentModel, device: DeviceContext) -> None:
        self._spec, self._device = model.spec, device
        self._simulator = model.create_simulator(device)
        self._vae = device.copy_for_inference(model.world_model.vae)
        self.frame_size, self.latent_size = model.config.vision.frame_size, model.config.vision.latents
        self.action_repeat = model.spec.repeat

    def preprocess_frame(self, frame: Any) -> np.ndarray:
        """The game's own frame -> uint8 [S, S, 3], cropped and resized as in training."""
        return self._spec.preprocess_frame(frame, self.frame_size).copy()

    def encode_frames(self, frames: Any) -> np.ndarray:
        """uint8 [..., S, S, 3] -> the latent means [..., Z]."""
        frames = self._check_frames(frames)
        latents, _ = LatentCache(self._vae.encoder, self._device).encode_frames(frames.reshape(-1, *frames.shape[-3:]))
        return latents.reshape(*frames.shape[:-3], -1)

    def decode_latents(self, latents: Any) -> np.ndarray:
        """[..., Z] -> uint8 [..., S, S, 3]."""
        latents = np.array(latents, np.float32)
        if latents.shape[-1:] != (self.latent_size,) or not latents.size or not np.isfinite(latents).all():
            raise UserError(f"`latents` must be finite and of shape [..., {self.latent_size}], not {latents.shape}.")
        batches = self._device.to_tensor(latents).view(-1, self.latent_size).split(DECODE_BATCH_SIZE)
        frames = torch.cat([self._vae.decode_latents(batch) for batch in batches]).cpu().numpy()
        return frames.reshape(*latents.shape[:-1], *frames.shape[1:])

    def infer_state(self, frames: Any, actions: Any) -> WorldModelState:
        """Observe `frames`, uint8 [B, K, S, S, 3], and the game's own `actions` [B, K - 1, ...] between them."""
        frames = self._check_frames(frames)
        if frames.ndim != 5:
            raise UserError(f"`frames` must be of shape [B, K, S, S, 3], not {frames.shape}.")
        vectors = self._convert_actions(actions, "actions", len(frames))
        if len(vectors) != frames.shape[1] - 1:
            raise UserError(f"{frames.shape[1]} frames need {frames.shape[1] - 1} actions, not {len(vectors)}.")
        return WorldModelState(len(frames), self._simulator.observe_sequence(self._device.to_tensor(frames), vectors))

    @torch.no_grad()
    def predict_steps(
        self, state: WorldModelState, future_actions: Any, temperature: float = 1.0, seed: int = 0
    ) -> Prediction:
        """Imagine the result of the game's own `future_actions` [B, T, ...]. `temperature=0` adds no noise."""
        if not isinstance(state, WorldModelState):
            raise UserError(f"`state` must come from infer_state or a prediction, not be a {type(state).__name__}.")
        check_temperature(temperature)
        vectors = self._convert_actions(future_actions, "future_actions", state.batch_size)
        shape, tensors, generator = (state.batch_size, len(vectors)), state.tensors, self._device.create_generator(seed)
        frames = np.empty((*shape, self.frame_size, self.frame_size, 3), np.uint8)
        rewards, terminal_probabilities = np.empty((2, *shape), np.float32)
        for index, actions in enumerate(vectors):
            noise = sample_model_noise(self._simulator, (state.batch_size,), generator)
            result = self._simulator.imagine_step(tensors, actions, *noise, temperature)
            tensors = result.state
            frames[:, index] = self._simulator.decode_state(tensors).cpu()
            rewards[:, index], terminal_probabilities[:, index] = (
                result.rewards.cpu(),
                result.terminal_probabilities.cpu(),
            )
        return Prediction(frames, rewards, terminal_probabilities, WorldModelState(state.batch_size, tensors))

    def _check_frames(self, frames: Any) -> np.ndarray:
        frames, size = np.asarray(frames), self.frame_size
        if frames.dtype != np.uint8 or frames.shape[-3:] != (size, size, 3) or not frames.size:
            raise UserError(
                f"`frames` must be uint8 [..., {size}, {size}, 3], not {frames.dtype} {list(frames.shape)}. "
                "Convert each frame with preprocess_frame."
            )
        return np.require(frames, requirements=["C", "W"])  # torch rejects negative strides and read-only memory

    def _convert_actions(self, actions: Any, name: str, batch_size: int) -> torch.Tensor:
        """The game's own actions [B, T, ...] -> vectors [T, B, A]."""
        actions, space = np.asarray(actions), self._spec.actions
        if actions.shape[:2] == (batch_size, 0):
            return torch.zeros(0, batch_size, space.size)
        if actions.ndim < 2 or len(actions) != batch_size or list(actions.shape[2:]) != space.shape:
            raise UserError(f"`{name}` must be of shape {[batch_size, 'T', *space.shape]}, not {list(actions.shape)}.")
        vectors = space.from_env_actions(actions.reshape(-1, *space.shape))
        return self._device.to_tensor(vectors).unflatten(0, (batch_size, -1)).transpose(0, 1)
