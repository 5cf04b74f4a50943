"""The world model as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from retrodream.models.interactive_rollout import InteractiveRollout
from retrodream.models.trained_world_model import WorldModelState
from retrodream.utils.errors import UserError, make_unknown_name_error

OBSERVATION_TYPES, START_MODES = ("features", "pixels"), ("episode", "anywhere")
FEATURE_BOUND = 100.0  # latents are close to a standard normal; Gymnasium expects finite bounds


class WorldModelEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, rollout: InteractiveRollout, observation: str, render_mode: str | None) -> None:
        if observation not in OBSERVATION_TYPES:
            raise make_unknown_name_error("observation", observation, OBSERVATION_TYPES)
        if render_mode not in (None, "rgb_array"):
            raise make_unknown_name_error("render mode", render_mode or "", ["rgb_array"])
        self._rollout, self._env_spec, self._observes_pixels = rollout, rollout.model.spec, observation == "pixels"
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self._env_spec.steps_per_second}
        actions, shape = self._env_spec.actions, self._get_observation().shape
        self.action_names = actions.names
        self.observation_space = (
            spaces.Box(0, 255, shape, np.uint8)
            if self._observes_pixels
            else spaces.Box(-FEATURE_BOUND, FEATURE_BOUND, shape)
        )
        if actions.kind == "choices":
            groups = actions.groups
            self.action_space = spaces.Discrete(groups[0]) if len(groups) == 1 else spaces.MultiDiscrete(groups)
        elif actions.kind == "buttons":
            self.action_space = spaces.MultiBinary(actions.size)
        else:
            self.action_space = spaces.Box(-1, 1, (actions.size,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """Start at a stored episode's first step, at any with {"start": "anywhere"}, or at {"state": state}."""
        super().reset(seed=seed)
        start = (options or {}).get("state", (options or {}).get("start", "episode"))
        if isinstance(start, WorldModelState):
            expected_shapes = [tensor.shape for tensor in self._rollout.state]
            if [tensor.shape for tensor in start.tensors] != expected_shapes:
                raise UserError("The state must come from this run's world model and have a batch size of 1.")
            self._rollout.start_from_state(self.np_random, start.tensors)
        elif isinstance(start, str) and start in START_MODES:
            self._rollout.start_from_sample(self.np_random, start)
        else:
            raise make_unknown_name_error("start", str(start)[:40], START_MODES)
        self._step_count = 0
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        vector, groups = np.ravel(action), self._env_spec.actions.groups
        if groups:
            vector = np.concatenate([np.eye(size)[index] for size, index in zip(groups, vector, strict=True)])
        reward, terminated = self._rollout.imagine_step(vector)
        self._step_count += 1
        truncated = self._step_count >= self._env_spec.max_steps and not terminated
        return self._get_observation(), reward, terminated, truncated, {}

    def render(self) -> Any:
        return self._rollout.decode_frame() if self.render_mode else None

    def _get_observation(self) -> np.ndarray:
        if self._observes_pixels:
            return self._rollout.decode_frame()
        features = self._rollout.world_model.extract_latents_and_outputs(self._rollout.state)
        return features[0].numpy().clip(-FEATURE_BOUND, FEATURE_BOUND)
