"""A world model and a policy head, acting together."""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from retrodream.config.schema import Config
from retrodream.envs.base import EnvSpec
from retrodream.models.latent_world_model import LatentWorldModel
from retrodream.models.pixel_world_model import PixelWorldModel
from retrodream.models.policy import Policy, PolicyInput, PolicyOutput, create_policy_rng
from retrodream.models.policy_head import Exploration, PolicyHead
from retrodream.models.predictor.model import FramePredictor
from retrodream.models.q_network import DuelingQNetwork
from retrodream.models.stochastic_policy import StochasticPolicy
from retrodream.models.world_model import FeatureExtractor, WorldModel
from retrodream.utils.device import (
    DeviceContext,
    export_state_dict,
    import_state_dict,
    seed_weight_initialization,
    use_thread_count,
)
from retrodream.utils.seeding import derive_seed


class PolicyWeights(NamedTuple):
    """What changes while the world model is frozen."""

    policy_head: dict[str, np.ndarray]
    exploration: Exploration


class AgentModel(nn.Module):
    policy_head: PolicyHead

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__()
        self.config, self.spec, learner = config, spec, config.controller.learner
        with seed_weight_initialization(derive_seed(config.seed, "weights")):
            self.world_model = LatentWorldModel(config, spec)
            arguments = self.world_model.feature_sizes, config.controller.hidden, spec.actions
            if learner == "q_learning":
                self.policy_head = DuelingQNetwork(*arguments, config.q_learning.temperature)
            else:
                self.policy_head = StochasticPolicy(*arguments)
            widths = config.predictor.widths
            self.predictor = FramePredictor(config.vision.frame_size, spec.actions.size, widths) if widths else None
        scale = 0 if learner == "cma" else config.controller.play_noise
        self.evaluation_exploration = Exploration(scale, config.q_learning.play_wander)

    def get_components(self) -> dict[str, nn.Module]:
        """Return the separately trained modules, by the name of the stage that trains each."""
        predictor = {"predictor": self.predictor} if self.predictor else {}
        return self.world_model.get_components() | predictor | {"controller": self.policy_head}

    def create_simulator(self, device: DeviceContext) -> WorldModel:
        """Return a snapshot of the world model that imagines: with the frame predictor, once that is trained."""
        latent_model = device.copy_for_inference(self.world_model)
        if not self.predictor or not self.predictor.is_trained:
            return latent_model
        # Its frames must stay float32, so it runs under autocast instead of having its weights cast.
        predictor = replace(device, dtype=torch.float32).copy_for_inference(self.predictor)
        return PixelWorldModel(latent_model, predictor, device)

    def create_policy(
        self, exploration: Exploration | None = None, population: np.ndarray | None = None, has_auxiliary: bool = False
    ) -> "AgentPolicy":
        """Return the evaluation policy, or one with other `exploration`, or candidates `population` [N, P]."""
        return AgentPolicy(
            self.world_model.create_feature_extractor(),
            self.policy_head,
            exploration or self.evaluation_exploration,
            self.config.memory.reset_steps,
            has_auxiliary,
            None if population is None else torch.from_numpy(population).float(),
        )

    def export_policy_weights(self, exploration: Exploration) -> PolicyWeights:
        return PolicyWeights(export_state_dict(self.policy_head), exploration)


@dataclass
class AgentPolicy(Policy):
    """All candidates share one forward pass of the feature extractor."""

    feature_extractor: FeatureExtractor
    policy_head: PolicyHead
    exploration: Exploration
    reset_steps: int
    has_auxiliary: bool  # whether to output the rest of the world model's state, to imagine from
    population: Tensor | None

    def __post_init__(self) -> None:
        self.state_size, self.feature_size = self.feature_extractor.recurrent_size, self.policy_head.feature_size
        self.auxiliary_size = self.feature_extractor.auxiliary_size * self.has_auxiliary

    def copy_for_inference(self, device: DeviceContext) -> "AgentPolicy":
        return replace(
            self,
            feature_extractor=self.feature_extractor.copy_for_inference(device),
            policy_head=copy.deepcopy(self.policy_head).to(device.device),
            population=None if self.population is None else self.population.to(device.device),
        )

    def load_weights(self, weights: PolicyWeights) -> None:
        import_state_dict(self.policy_head, weights.policy_head)
        self.exploration = weights.exploration

    @torch.inference_mode()
    def select_actions(self, inputs: PolicyInput) -> PolicyOutput:
        device = self.policy_head.input_mean.device
        if self.reset_steps:
            inputs.states[inputs.step_counts % self.reset_steps == 0] = 0
        frames, states, uniform_noise = (torch.from_numpy(array).to(device) for array in inputs[:3])
        features, auxiliary_states = self.feature_extractor.observe_frames(frames, states)
        weights = None if self.population is None else self.population[inputs.candidates]
        actions = self.policy_head.select_actions(features, uniform_noise, self.exploration, weights)
        states = self.feature_extractor.advance_state(features, actions, states)
        outputs = actions, states, features, auxiliary_states[:, : self.auxiliary_size]
        return PolicyOutput(*(tensor.cpu().numpy() for tensor in outputs))


class Agent:
    """A trained agent for your own environment loop."""

    def __init__(self, model: AgentModel, device: DeviceContext) -> None:
        self._spec, self._frame_size = model.spec, model.config.vision.frame_size
        self.action_repeat = model.spec.repeat
        self._policy = model.create_policy().copy_for_inference(device)
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode. A `seed` makes the agent's random choices reproducible."""
        self._rng = create_policy_rng(seed)
        self._states = np.zeros((1, self._policy.state_size), np.float32)
        self._step_count = 0

    def act(self, frame: Any) -> Any:
        """Return the environment's own action for `frame`. Repeat it for `action_repeat` steps.

        `frame` is the image that training used, or a `Dict` or `Tuple` observation that contains it.
        """
        frames = self._spec.preprocess_frame(frame, self._frame_size)[None].copy()
        uniform_noise = self._rng.random((1, self._spec.actions.size)).astype(np.float32)
        zeros = np.zeros(1, int)
        with use_thread_count(1):  # one frame is too little work to parallelize
            output = self._policy.select_actions(
                PolicyInput(frames, self._states, uniform_noise, zeros + self._step_count, zeros, zeros)
            )
        self._states, self._step_count = output.states, self._step_count + 1
        return self._spec.actions.to_env_action(output.actions[0])
