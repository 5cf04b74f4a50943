"""Minimal Gymnasium environments for the tests. Workers import this module by name, as they would a user's."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

EPISODE_STEPS = 10


class ContextualBanditEnv(gymnasium.Env):
    """Each step, a random half of the image is white. The action that equals `side` earns `reward`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, action_space=None, image_space=None, reward=1.0, observation_kind="image", render_mode=None):
        self.action_space = action_space or spaces.Discrete(2)
        self.image_space = image_space or spaces.Box(0, 255, (16, 16, 3), np.uint8)
        self.observation_kind, self.reward, self.render_mode = observation_kind, reward, render_mode
        vector_space = spaces.Box(0, 1, (1,))
        self.observation_space = {
            "image": self.image_space,
            "vector": vector_space,
            "dict": spaces.Dict(view=self.image_space, side=vector_space),
        }[observation_kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._get_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.step_count += 1
        reward = self.reward * ((np.ravel(action)[0] > 0) == self.side)
        return self._get_observation(), reward, self.step_count == EPISODE_STEPS, False, {}

    def render(self):
        image = self.image_space.low.copy()
        rows = image.transpose(1, 2, 0) if image.shape[0] == 3 else image
        half = rows.shape[1] // 2
        rows[2:-2, self.side * half : (self.side + 1) * half] = self.image_space.high.max()
        return image

    def _get_observation(self):
        self.side = int(self.np_random.integers(2))
        image, vector = self.render(), np.array([self.side], np.float32)
        return {"image": image, "vector": vector, "dict": {"view": image, "side": vector}}[self.observation_kind]


class RingWalkEnv(gymnasium.Env):
    """The actions move a block along a ring of 8 positions, for 40 steps. Transitions are deterministic."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.integers(8), 0
        return self._get_observation(), {}

    def step(self, action):
        self.position, self.step_count = (self.position + 2 * action - 1) % 8, self.step_count + 1
        return self._get_observation(), float(self.position == 0), False, self.step_count == 40, {}

    def _get_observation(self):
        image = np.zeros((16, 16, 3), np.uint8)
        image[:, 2 * self.position : 2 * self.position + 2] = 255
        return image


class LivesEnv(ContextualBanditEnv):
    """Reports lives as Atari does, and loses one every fourth step."""

    def reset(self, **options):
        return super().reset(**options)[0], {"lives": 3}

    def step(self, action):
        return *super().step(action)[:4], {"lives": 3 - self.step_count // 4}


class RandomTransitionEnv(RingWalkEnv):
    """The next position is random, so a dynamics model can only overfit."""

    def step(self, action):
        self.position = self.np_random.integers(8)
        return super().step(action)


class FaultInjectionEnv(ContextualBanditEnv):
    """Fails on its third step with `fault` (freeze, die or raise). With a `marker` path, it fails only once."""

    def __init__(self, fault, marker=None):
        super().__init__()
        self.fault, self.marker = fault, marker

    def step(self, action):
        if self.step_count == 2 and not (self.marker and Path(self.marker).exists()):
            if self.marker:
                Path(self.marker).touch()
            if self.fault == "freeze":
                time.sleep(600)
            elif self.fault == "die":
                os._exit(3)
            else:
                raise ZeroDivisionError("injected fault")
        return super().step(action)


gymnasium.register("Beacon-v0", ContextualBanditEnv)
gymnasium.register("Slider-v0", RingWalkEnv, max_episode_steps=40)
gymnasium.register("Crashing-v0", FaultInjectionEnv, kwargs={"fault": "raise"})
