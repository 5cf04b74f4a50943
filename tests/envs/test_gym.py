"""The user's Gymnasium environment: image selection, registration in workers, and ale-py."""

import json
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, GrayscaleObservation
from helpers import STORED_RUN, create_task_and_config, train_tiny_run
from toy import ContextualBanditEnv

import retrodream
from retrodream import UserError, envs
from retrodream.config.schema import EnvConfig
from retrodream.training.run import Run

RGB = Box(0, 255, (16, 16, 3), np.uint8)
BLACK = np.zeros(RGB.shape, np.uint8)
CLEAN_ENVIRON = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


class TransformedEnv(ContextualBanditEnv):
    """Observes `transform(render())` in `space`."""

    def __init__(self, space, transform, render_mode="rgb_array"):
        super().__init__(render_mode=render_mode)
        self.observation_space, self.transform = space, transform

    def _get_observation(self):
        return self.transform(super()._get_observation())


def define_env(space, transform, **options):
    return partial(TransformedEnv, space, transform, **options)


def stack_frames(count, padding_type):
    return FrameStackObservation(GrayscaleObservation(ContextualBanditEnv()), count, padding_type=padding_type)


def add_alpha(image):
    return np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])


make_cameras_env = define_env(
    Dict(cameras=Dict(front=RGB, rear=RGB)), lambda image: {"cameras": {"front": BLACK, "rear": image}}
)
make_goal_env = define_env(Dict(goal=RGB, image=RGB), lambda image: {"goal": BLACK, "image": image})
make_unit_float_env = define_env(Box(0, 255, RGB.shape, np.float32), lambda image: image / np.float32(255))
make_code_grid_env = define_env(Box(0, 255, (7, 7, 3), np.uint8), lambda _: np.full((7, 7, 3), 5, np.uint8))
IMAGE_CASES = {
    "stack": (partial(stack_frames, 4, "reset"), "the newest of 4 stacked frames"),
    "zero-padded stack": (partial(stack_frames, 4, "zero"), "the newest of 4 stacked frames"),
    "stack of 2": (partial(stack_frames, 2, "reset"), "the newest of 2 stacked frames"),
    "RGB stack": (lambda: FrameStackObservation(ContextualBanditEnv(), 3), "the newest of 3 stacked frames"),
    "channels-last stack": (
        define_env(Box(0, 255, (16, 16, 4), np.uint8), lambda image: np.dstack([BLACK, image[..., 0]])),
        "the newest of 4 stacked frames",
    ),
    "RGBA": (define_env(Box(0, 255, (16, 16, 4), np.uint8), add_alpha), "the observation, 16×16×4"),
    "unit floats": (make_unit_float_env, "values from 0 to 1"),
    "bytes in unit bounds": (define_env(Box(0, 1, RGB.shape), np.float32), "the observation"),
    "unbounded": (define_env(Box(-np.inf, np.inf, RGB.shape), np.float32, render_mode=None), "the observation"),
    "goal": (make_goal_env, "observation 'image', 16×16×3; ignored: goal"),
    "tuple": (define_env(Tuple([Discrete(2), RGB]), lambda image: (0, image)), "observation '1'"),
    "code grid": (make_code_grid_env, "render()"),
    "table": (define_env(Box(-np.inf, np.inf, (5, 5)), lambda _: np.eye(5, dtype=np.float32)), "render()"),
}


@pytest.mark.parametrize("case", IMAGE_CASES)
def test_selected_image_is_the_current_screen(case):
    make_env, description = IMAGE_CASES[case]
    family, _ = create_task_and_config(make_env)
    env = family.create_env("default")
    env.reset("default", 1)
    for _ in range(6):
        np.testing.assert_allclose(env.get_screen(), env.gym_env.unwrapped.render(), atol=1)
        env.step(0)
    assert description in family.observation_description


@pytest.mark.parametrize("case", ["stack", "unit floats", "goal"])
def test_loaded_agent_preprocesses_as_training_did(tmp_path, case):
    make_env = IMAGE_CASES[case][0]
    run = train_tiny_run(make_env, tmp_path / "run", {"rounds": 1, "evaluation.episodes": 0})
    agent, env = retrodream.load(run), make_env()
    env.reset(seed=1)
    with mock.patch.object(agent._policy, "select_actions", wraps=agent._policy.select_actions) as select_actions:
        for _ in range(4):
            agent.act(env.step(0)[0])
            np.testing.assert_allclose(select_actions.call_args.args[0].frames[0], env.unwrapped.render(), atol=1)
            assert (run.load_sample_chunk().frames == select_actions.call_args.args[0].frames[0]).all((1, 2, 3)).any()


def test_agent_trained_on_rendering_rejects_the_observation(tmp_path):
    run = train_tiny_run(make_code_grid_env, tmp_path / "run", {"rounds": 1, "evaluation.episodes": 0})
    with pytest.raises(UserError, match=r"env\.render\(\)"):
        retrodream.load(run).act(make_code_grid_env().reset()[0])


@pytest.mark.parametrize(("key", "expected_max"), [("cameras.front", 0), ("cameras.rear", 255), ("render", 255)])
def test_observation_key_selects_the_image(key, expected_max):
    env = create_task_and_config(make_cameras_env, {"game.observation_key": key})[0].create_env("default")
    env.reset("default", 0)
    assert env.get_screen().max() == expected_max


@pytest.mark.parametrize(
    ("make_env", "key", "message"),
    [
        (make_cameras_env, None, "cameras.front, cameras.rear.*game.observation_key"),
        (make_cameras_env, "cameras", "Valid keys: cameras.front, cameras.rear, render"),
        (ContextualBanditEnv, "render", 'Valid keys: observation.*render_mode="rgb_array"'),
        (define_env(Box(-np.inf, np.inf, (16, 16)), lambda image: image[..., 0] * 9.0), "observation", "0 to 2295"),
        (partial(lambda _: ContextualBanditEnv(), threading.Lock()), None, "cannot be sent to worker processes"),
    ],
)
def test_unusable_environment_is_rejected_with_the_cause(make_env, key, message):
    with pytest.raises(UserError, match=message):
        create_task_and_config(make_env, {"game.observation_key": key})


@pytest.mark.parametrize(
    ("make_env", "expected_shape", "expected_max"),
    [(make_goal_env, (16, 16, 3), 0), (make_unit_float_env, (16, 16, 3), 1), (make_code_grid_env, (7, 7, 3), 5)],
)
def test_legacy_run_keeps_its_image_and_scaling(make_env, expected_shape, expected_max):
    env = envs.create_env_family(make_env, EnvConfig(), Run(STORED_RUN).manifest.spec).create_env("default")
    env.reset("default", 0)
    assert (env.get_screen().shape, env.get_screen().max()) == (expected_shape, expected_max)


def test_stored_observation_key_overrides_detection():
    stored_spec = create_task_and_config(make_goal_env, {"game.observation_key": "goal"})[0].spec
    assert envs.create_env_family(make_goal_env, EnvConfig(), stored_spec).spec == stored_spec


def test_installed_command_imports_from_the_working_directory_without_shadowing():
    Path("my_module.py").write_text((Path(__file__).parents[1] / "toy.py").read_text())
    for name in ("random", "torch", "colorsys"):
        Path(f"{name}.py").write_text("raise SystemExit('shadowed')")
    with Path("my_module.py").open("a") as module:
        module.write("import colorsys\n")
    arguments = [Path(sys.executable).with_name("retrodream"), "baseline", "gym:my_module:Slider-v0"]
    output = subprocess.check_output([*arguments, "--episodes", "1", "--workers", "1", "--json"], env=CLEAN_ENVIRON)
    assert json.loads(output)["steps"] == 40


SCRIPT = """
import threading
import ale_py, gymnasium, numpy as np, retrodream

class ConstantEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, reward):
        self.reward = reward
    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}
    def step(self, action):
        return self.observation_space.sample(), self.reward, False, False, {}

gymnasium.register("ByClass-v0", ConstantEnv, kwargs={"reward": 1})
gymnasium.register("ByName-v0", "__main__:ConstantEnv", kwargs={"reward": 2})
gymnasium.register("Unpicklable-v0", ConstantEnv, kwargs={"reward": threading.Lock()})
for task in "gym:ByClass-v0", lambda: gymnasium.make("ByName-v0"), lambda: gymnasium.make("ALE/Pong-v5"):
    overrides = {"game.max_steps": 5}
    print(retrodream.baseline(task, episodes=1, workers=1, quiet=True, overrides=overrides)["mean"])
"""


def test_workers_receive_the_environments_that_a_script_registered():
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=CLEAN_ENVIRON, capture_output=True, text=True)
    assert result.stdout.split() == ["5.0", "10.0", "0.0"], result.stderr
    assert "Overriding" not in result.stderr


def collect_frames(env, seed, step_count=60):
    env.reset("default", seed)
    frames = [env.get_screen()]
    for action in np.random.default_rng(0).integers(env.gym_env.action_space.n, size=step_count):
        env.step(action)
        frames.append(env.get_screen())
    return np.stack(frames)


@pytest.mark.parametrize("name", ["Breakout", "MsPacman"])
def test_atari_episode_depends_only_on_seed_and_actions(name):
    family, _ = create_task_and_config(f"gym:ALE/{name}-v5")
    env = family.create_env("default")
    expected = collect_frames(env, 1, 120)
    with mock.patch.object(ale_py.ALEInterface, "loadROM") as load_rom:
        assert not np.array_equal(collect_frames(env, 2, 120), expected)  # sticky actions follow the seed
        np.testing.assert_array_equal(collect_frames(env, 1, 120), expected)
    load_rom.assert_not_called()


def test_atari_without_sticky_actions_matches_ale_py():
    make_env = partial(gymnasium.make, "ALE/Assault-v5", repeat_action_probability=0)
    env = create_task_and_config(make_env)[0].create_env("default")
    collect_frames(env, 7)
    actual = collect_frames(env, 1)
    env.gym_env = make_env()
    np.testing.assert_array_equal(actual, collect_frames(env, 1))


@pytest.mark.parametrize(
    ("task", "expected_rate"),
    [
        ("gym:ALE/Pong-v5", 15),
        ("gym:PongNoFrameskip-v4", 60),
        (lambda: AtariPreprocessing(gymnasium.make("PongNoFrameskip-v4")), 15),
    ],
)
def test_atari_step_rate_accounts_for_the_frame_skip(task, expected_rate):
    assert create_task_and_config(task)[0].spec.rate == expected_rate
