"""The world model of preset `fast`: a frame predictor imagines, and the latent model turns its frames into features.

A state is the latent model's tensors, followed by those of a `PredictorState`.
"""

import numpy as np
import torch
from torch import Tensor, nn

from retrodream.data.chunks import SequenceSampler
from retrodream.models.latent_world_model import LatentWorldModel
from retrodream.models.predictor.model import CONTEXT_STEPS, FramePredictor, PredictorState
from retrodream.models.world_model import FeatureExtractor, ImaginedStep, State, WorldModel
from retrodream.utils.device import DeviceContext

PREDICTOR_TENSOR_COUNT = len(PredictorState._fields)


def infer_predictor_states(predictor: FramePredictor, sampler: SequenceSampler, indices: np.ndarray) -> PredictorState:
    """Return the states at stored steps `indices` [B]. Before a segment's start, its first frame repeats."""
    lags, context_steps = np.arange(CONTEXT_STEPS - 1, -1, -1), (indices - sampler.segment_start[indices])[:, None]
    windows = indices[:, None] - np.minimum(lags, context_steps)
    frames = sampler.get_frames(windows.ravel())
    actions = (sampler.actions[windows] * (lags <= context_steps)[..., None])[:, :-1]
    arrays = frames.reshape(*windows.shape, *frames.shape[1:]), actions
    return predictor.infer_state(*(torch.from_numpy(array).to(predictor.is_trained.device) for array in arrays))


class PixelWorldModel(WorldModel):
    def __init__(self, latent_model: LatentWorldModel, predictor: FramePredictor, device: DeviceContext) -> None:
        super().__init__()
        self.latent_model, self.predictor, self._device = latent_model, predictor, device
        self.feature_sizes = latent_model.feature_sizes
        self.uniform_noise_size, self.gaussian_noise_size = predictor.noise_size, 0

    def create_initial_state(self, batch_size: int) -> State:
        frame_shape = self.latent_model.vae.encoder.input_mean.shape
        frames = torch.zeros(batch_size, *frame_shape, dtype=torch.uint8, device=self._device.device)
        return *self.latent_model.create_initial_state(batch_size), *self._start_predictor_state(frames)

    def observe_step(self, state: State, previous_actions: Tensor | None, frames: Tensor) -> State:
        latent_state, predictor_state = _split_state(state)
        if previous_actions is None:
            predictor_state = self._start_predictor_state(frames)
        else:
            predictor_state = self.predictor.observe_step(predictor_state, previous_actions, frames)
        return *self.latent_model.observe_step(latent_state, previous_actions, frames), *predictor_state

    def imagine_step(
        self, state: State, actions: Tensor, uniform_noise: Tensor, gaussian_noise: Tensor, temperature: float
    ) -> ImaginedStep:
        latent_state, predictor_state = _split_state(state)
        with self._device.autocast():
            prediction = self.predictor.predict_step(predictor_state, actions, temperature, uniform_noise)
        latent_state = self.latent_model.observe_step(latent_state, actions, prediction.state.get_last_frames())
        return ImaginedStep((*latent_state, *prediction.state), *prediction[1:])

    def extract_features(self, state: State) -> Tensor:
        return self.latent_model.extract_features(_split_state(state)[0])

    def extract_latents_and_outputs(self, state: State) -> Tensor:
        return self.latent_model.extract_latents_and_outputs(_split_state(state)[0])

    def decode_state(self, state: State) -> Tensor:
        return _split_state(state)[1].get_last_frames()

    def infer_start_states(self, sampler: SequenceSampler, latents: np.ndarray, indices: np.ndarray) -> State:
        latent_state = self.latent_model.infer_start_states(sampler, latents, indices)
        return *latent_state, *infer_predictor_states(self.predictor, sampler, indices)

    def get_components(self) -> dict[str, nn.Module]:
        return self.latent_model.get_components() | {"predictor": self.predictor}

    def create_feature_extractor(self) -> FeatureExtractor:
        return self.latent_model.create_feature_extractor()

    def _start_predictor_state(self, frames: Tensor) -> PredictorState:
        no_actions = torch.zeros(len(frames), 0, self.latent_model.action_size, device=frames.device)
        return self.predictor.infer_state(frames[:, None], no_actions)


def _split_state(state: State) -> tuple[State, PredictorState]:
    return state[:-PREDICTOR_TENSOR_COUNT], PredictorState(*state[-PREDICTOR_TENSOR_COUNT:])
