"""Any Gymnasium environment that observes or renders images."""

import math
import sys
from collections.abc import Callable
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium import spaces

from retrodream.config.schema import EnvConfig
from retrodream.envs import ale, gym_registry, observations
from retrodream.envs.actions import ActionSpace
from retrodream.envs.base import Env, EnvFamily, EnvSpec, StepResult, build_env_spec
from retrodream.envs.frames import RENDER_KEY, is_image_shape
from retrodream.envs.observations import ImageSource
from retrodream.utils.errors import UserError

MAX_ACTION_SIZE = 1024
DEFAULT_MAX_FRAMES = 27_000
MAX_PROBE_STEPS = 64


class GymEnv(Env):
    def __init__(self, spec: EnvSpec, gym_env: gymnasium.Env) -> None:
        super().__init__(spec)
        self.gym_env = gym_env
        self.info: dict[str, Any] = {}
        self._life_count = -math.inf

    def reset(self, level: str, seed: int, start: str | None = None) -> None:
        self._observation, self.info = self.gym_env.reset(seed=seed)
        self._life_count = -math.inf
        self._update_life_count()

    def repeat_action(self, action: Any, frame_count: int) -> StepResult:
        total_reward, life_lost = 0.0, False
        for _ in range(frame_count):
            self._observation, reward, terminated, truncated, self.info = self.gym_env.step(action)
            total_reward += float(reward)
            life_lost |= self._update_life_count()
            if terminated or truncated:
                break
        if not math.isfinite(total_reward):
            raise ValueError(f"the environment returned a reward of {total_reward}")
        return StepResult(total_reward, bool(terminated), bool(truncated and not terminated), life_lost)

    def get_screen(self) -> np.ndarray:
        is_rendered = self.spec.observation_key == RENDER_KEY
        return self.spec.extract_frame(self.gym_env.render() if is_rendered else self._observation)

    def close(self) -> None:
        self.gym_env.close()

    def _update_life_count(self) -> bool:
        """Return whether `info["lives"]`, which Atari and many retro environments report, has decreased."""
        previous, lives = self._life_count, self.info.get("lives")
        if isinstance(lives, Real):
            self._life_count = float(lives)
        return self._life_count < previous


class GymFamily(EnvFamily):
    """Probes the environment once, so that an unusable one is rejected before a run starts."""

    def __init__(
        self, name: str, config: EnvConfig, stored_spec: EnvSpec | None, make_env: Callable[..., gymnasium.Env]
    ) -> None:
        self.name, self._make_env = name, make_env
        self._make_kwargs: dict[str, Any] = {}
        try:
            self._probe_env(config, stored_spec)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{name} does not run. {type(error).__name__}: {error}") from error
        self._registry = gym_registry.snapshot_registry()

    def create_env(self, level: str) -> GymEnv:
        with gym_registry.use_registry(self._registry):
            return GymEnv(self.spec, self._create_gym_env())

    def _create_gym_env(self) -> gymnasium.Env:
        env = self._make_env(**self._make_kwargs)
        if not isinstance(env, gymnasium.Env):
            raise UserError(f"{self.name} returned a {type(env).__name__}. It must return one gymnasium.Env.")
        if ale.is_ale_env(env):
            ale.enable_fast_reset(env)
        return env

    def _can_render(self, env: gymnasium.Env) -> bool:
        return env.render_mode == "rgb_array"

    def _enable_rendering(self) -> None:
        """Make later environments render. A user's function selects its own `render_mode`."""

    def _probe_env(self, config: EnvConfig, stored_spec: EnvSpec | None) -> None:
        with self._create_gym_env() as env:
            self._check_picklable(env)
            max_frames = (env.spec and env.spec.max_episode_steps) or DEFAULT_MAX_FRAMES
            actions = _build_action_space(env.action_space)
            self.spec = build_env_spec(config, {"own": actions}, 1, max_frames, env.metadata.get("render_fps") or 30)
            if ale.is_ale_env(env):
                self.spec.rate = ale.measure_step_rate(env, self._get_default_action())
            key = config.observation_key
            if stored_spec:
                key = stored_spec.observation_key or observations.find_legacy_key(env.observation_space)
            source = self._select_observed_image(env, key, stored_spec)
            keys = [key for key, _ in observations.iterate_leaves(env.observation_space)]
            if source:
                self._apply_source(env, source, keys)
                return
        self._enable_rendering()
        with self._create_gym_env() as env:
            frames = self._sample_frames(env, lambda _: {RENDER_KEY: self._render_frame(env)})[RENDER_KEY]
            pixel_range = stored_spec.pixel_range if stored_spec else observations.infer_render_range(frames)
            self._apply_source(env, ImageSource(RENDER_KEY, frames[0].shape, None, pixel_range), [])

    def _check_picklable(self, env: gymnasium.Env) -> None:
        try:
            cloudpickle.dumps(self._make_env)
            if env.spec and env.spec.id in gymnasium.registry:
                gym_registry.make_portable_spec(gymnasium.registry[env.spec.id])
        except Exception as error:
            raise UserError(
                f"{self.name} cannot be sent to worker processes ({error}). Create that object inside the "
                "environment's constructor, or define the environment in an importable module."
            ) from error

    def _select_observed_image(
        self, env: gymnasium.Env, key: str | None, stored_spec: EnvSpec | None
    ) -> ImageSource | None:
        """Return the image at `key`, or the best one if `key` is None. None stands for `render()`."""
        image_spaces, can_render = observations.find_image_spaces(env.observation_space), self._can_render(env)
        image_spaces.pop(RENDER_KEY, None)
        valid_keys = [*image_spaces, *[RENDER_KEY] * can_render]
        if key is not None and key not in valid_keys:
            hint = ' Create the environment with render_mode="rgb_array".' * (key == RENDER_KEY)
            raise UserError(
                f"game.observation_key = {key!r} is not an image of {self.name}. "
                f"Valid keys: {', '.join(valid_keys) or 'none'}.{hint}"
            )
        if key == RENDER_KEY:
            return None
        if key and stored_spec:
            return ImageSource(key, image_spaces[key].shape, stored_spec.stack_axis, stored_spec.pixel_range)
        if key:
            image_spaces = {key: image_spaces[key]}
        samples = self._sample_frames(env, lambda observation: observations.extract_images(observation, image_spaces))
        sources = [observations.analyze_frames(name, samples[name], space) for name, space in image_spaces.items()]
        source = observations.select_image([source for source in sources if source], can_render and not key)
        if source or (can_render and not key):
            return source
        for source in filter(None, sources):
            values = np.stack(samples[source.key])
            raise UserError(
                f"The values of {source.describe()} cannot be scaled to pixels: they span {values.min():g} to "
                f"{values.max():g} in {image_spaces[source.key]}. Give the observation space the real bounds, "
                'such as 0 and 255, or learn from render_mode="rgb_array".'
            )
        raise UserError(
            f"{self.name} has no images to learn from in {image_spaces[key] if key else env.observation_space}. "
            'Use an image observation, or render_mode="rgb_array".'
        )

    def _sample_frames(
        self, env: gymnasium.Env, get_images: Callable[[Any], dict[str, np.ndarray]]
    ) -> dict[str, list[np.ndarray]]:
        """Return at least two consecutive frames of each image, and more while their range is undetermined."""
        samples = {key: [image] for key, image in get_images(env.reset(seed=0)[0]).items()}
        for step_index in range(MAX_PROBE_STEPS):
            if step_index and all(map(observations.is_informative, samples.values())):
                break
            observation, _, terminated, truncated, _ = env.step(self._get_default_action())
            for key, image in get_images(observation).items():
                samples[key].append(image)
            if terminated or truncated:
                break
        return samples

    def _render_frame(self, env: gymnasium.Env) -> np.ndarray:
        frame = np.array(env.render())
        if not is_image_shape(frame.shape):
            raise UserError(f"render() of {self.name} must return an RGB image, not an array of shape {frame.shape}.")
        return frame

    def _get_default_action(self) -> Any:
        return self.spec.actions.to_env_action(self.spec.actions.find_nearest_action([]))

    def _apply_source(self, env: gymnasium.Env, source: ImageSource, observation_keys: list[str]) -> None:
        assert source.pixel_range
        self.spec.observation_key, self.spec.image_shape = source.key, source.shape
        self.spec.stack_axis, self.spec.pixel_range = source.stack_axis, source.pixel_range
        self.observation_description = source.describe()
        if ignored := [key for key in observation_keys if key != source.key]:
            self.observation_description += f"; ignored: {', '.join(ignored)}"
        if not source.is_plausible:
            self.observation_description += '; if this is not the screen, use render_mode="rgb_array"'
        probe_env = GymEnv(self.spec, env)
        probe_env.reset("default", 0)
        probe_env.get_screen()
        probe_env.step(self._get_default_action())


class RegisteredGymFamily(GymFamily):
    def __init__(self, name: str, config: EnvConfig, stored_spec: EnvSpec | None) -> None:
        env_id = name.partition(":")[2]
        if ":" in env_id and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # last, so that a file there cannot shadow an installed module
        super().__init__(name, config, stored_spec, partial(gymnasium.make, env_id))

    def _can_render(self, env: gymnasium.Env) -> bool:
        return "rgb_array" in env.metadata.get("render_modes", ())

    def _enable_rendering(self) -> None:
        self._make_kwargs["render_mode"] = "rgb_array"


def _build_action_space(space: spaces.Space) -> ActionSpace:
    shared_fields: dict[str, Any] = {"shape": list(space.shape or ()), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        _check_action_size(space, sum(sizes))
        offsets = np.ravel(space.start).tolist()
        indices = [(group, index) for group, size in enumerate(sizes) for index in range(size)]
        return ActionSpace(
            kind="choices",
            names=[f"{f'{group}=' if len(sizes) > 1 else ''}{offsets[group] + index}" for group, index in indices],
            groups=sizes,
            matrix=[[index * (column == group) for column in range(len(sizes))] for group, index in indices],
            offset=offsets,
            **shared_fields,
        )
    if isinstance(space, spaces.MultiBinary | spaces.Box):
        action_size = math.prod(space.shape)
        _check_action_size(space, action_size)
        shared_fields["names"] = [str(index) for index in range(action_size)]
        if isinstance(space, spaces.MultiBinary):
            return ActionSpace(
                kind="buttons", matrix=np.eye(action_size).tolist(), offset=[0] * action_size, **shared_fields
            )
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
        # An unbounded dimension gets a range of 2; clipping uses the true bounds.
        range_low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
        range_high = np.where(np.isfinite(high), high, range_low + 2)
        return ActionSpace(
            kind="continuous",
            matrix=np.diag((range_high - range_low) / 2).tolist(),
            offset=((range_high + range_low) / 2).tolist(),
            low=low.tolist(),
            high=high.tolist(),
            **shared_fields,
        )
    raise UserError(f"Action space {space} is not supported. Use Discrete, MultiDiscrete, MultiBinary or Box.")


def _check_action_size(space: spaces.Space, action_size: int) -> None:
    if action_size > MAX_ACTION_SIZE:
        raise UserError(f"{space} needs {action_size} outputs; the limit is {MAX_ACTION_SIZE}. Use fewer actions.")
