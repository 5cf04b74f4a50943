"""The interface of a world model. Only the world model itself reads the contents of a state."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from retrodream.data.chunks import SequenceSampler
from retrodream.utils.device import DeviceContext

State = tuple[Tensor, ...]  # each tensor is [B, ...]


def get_batch_size(state: State) -> int:
    return len(state[0])


def select_rows(state: State, rows: Tensor) -> State:
    return tuple(tensor[rows] for tensor in state)


class ImaginedStep(NamedTuple):
    state: State
    rewards: Tensor  # [B]
    expected_rewards: Tensor  # [B]: less noisy than `rewards`, which may be sampled
    is_terminal: Tensor  # bool [B]: a sampled life loss or termination
    terminal_probabilities: Tensor  # [B]


class FeatureExtractor(ABC):
    """The part of a world model that acting needs. Between steps it keeps one float32 vector for each episode."""

    recurrent_size: int
    auxiliary_size: int

    @abstractmethod
    def observe_frames(self, frames: Tensor, recurrent_states: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [B, S, S, 3] and [B, R] -> the policy's features [B, F] and the rest of the state [B, K]."""

    @abstractmethod
    def advance_state(self, features: Tensor, actions: Tensor, recurrent_states: Tensor) -> Tensor:
        """[B, F], [B, A] and [B, R] -> the next recurrent states [B, R]."""

    @abstractmethod
    def copy_for_inference(self, device: DeviceContext) -> "FeatureExtractor": ...


class WorldModel(nn.Module, ABC):
    feature_sizes: list[int]  # of the groups that `extract_features` concatenates
    uniform_noise_size: int
    gaussian_noise_size: int

    @abstractmethod
    def create_initial_state(self, batch_size: int) -> State:
        """Return the state before an episode's first frame."""

    @abstractmethod
    def observe_step(self, state: State, previous_actions: Tensor | None, frames: Tensor) -> State:
        """Update `state` with real `frames`, uint8 [B, S, S, 3]. `previous_actions` [B, A] is None at the first."""

    @abstractmethod
    def imagine_step(
        self, state: State, actions: Tensor, uniform_noise: Tensor, gaussian_noise: Tensor, temperature: float
    ) -> ImaginedStep:
        """Sample the result of `actions` [B, A]. Reads no value on the host, so CUDA can capture it."""

    @abstractmethod
    def extract_features(self, state: State) -> Tensor:
        """Return the policy's input [B, F]."""

    @abstractmethod
    def extract_latents_and_outputs(self, state: State) -> Tensor:
        """Return [z, h] as [B, Z + H], whatever the policy's inputs are."""

    @abstractmethod
    def decode_state(self, state: State) -> Tensor:
        """Return the state's frames, uint8 [B, S, S, 3]."""

    @abstractmethod
    def infer_start_states(self, sampler: SequenceSampler, latents: np.ndarray, indices: np.ndarray) -> State:
        """Return the states at stored steps `indices` [B]. `latents` [N, Z] is the cached encoding of all steps."""

    @abstractmethod
    def get_components(self) -> dict[str, nn.Module]:
        """Return the separately trained modules, by the name of the stage that trains each."""

    @abstractmethod
    def create_feature_extractor(self) -> FeatureExtractor: ...

    @torch.no_grad()
    def observe_sequence(self, frames: Tensor, actions: Tensor) -> State:
        """Return the state after real `frames`, uint8 [B, K, S, S, 3], and the `actions` [K - 1, B, A] between."""
        state = self.create_initial_state(len(frames))
        for previous_actions, step_frames in zip([None, *actions], frames.unbind(1)):
            state = self.observe_step(state, previous_actions, step_frames)
        return state

    def compute_losses(self, component_name: str, *batch: Tensor) -> dict[str, Tensor]:
        """Return one component's scalar losses, of which "loss" is minimized."""
        return self.get_components()[component_name].compute_losses(*batch)  # type: ignore[operator]

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(next(self.parameters()).device)
