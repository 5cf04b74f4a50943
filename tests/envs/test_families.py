from contextlib import closing
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import RING_WALK_TASK, create_task_and_config, run_cli, train_tiny_run
from hypothesis import given
from hypothesis import strategies as st
from toy import ContextualBanditEnv, LivesEnv

import retrodream
from retrodream import UserError
from retrodream.envs import doom
from retrodream.envs.frames import convert_to_rgb, resize_frame

GRAYSCALE = spaces.Box(0, 255, (21, 34), np.uint8)
FLOAT_CHANNELS_FIRST = spaces.Box(-1, 1, (3, 40, 24), np.float32)


@pytest.mark.parametrize("task", ["carracing", "takecover", "coinrun"])
def test_debug_run_trains_and_evaluates_on_each_engine(tmp_path, task):
    run = train_tiny_run(
        task,
        tmp_path / "run",
        {"game.max_steps": 25, "rollout.slots": 4, "data.first_steps": 100, "q_learning.round_steps": 64},
    )
    first, second = (retrodream.evaluate(run, 3, workers=workers, quiet=True) for workers in (1, 2))
    assert first["episodes"] == second["episodes"] and first["steps"] > 3
    assert run.load_sample_chunk().frames.std() > 5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run"]


@pytest.mark.parametrize("task", ["carracing", "takecover"])
def test_paper_preset_trains_and_evaluates(tmp_path, task):
    overrides = {"data.first_steps": 50, "data.clip": 25, "game.max_steps": 20, "dream.horizon": 20}
    overrides |= {"rollout.slots": 2}
    overrides |= {f"{model}.{name}": 2 for model in ("vision", "memory") for name in ("first_updates", "batch")}
    overrides |= {"search.population": 4, "search.rollouts": 1, "search.generations": 1}
    overrides |= {"controller.check_episodes": 1}
    overrides |= {"evaluation": {"episodes": 1, "baseline_episodes": 0, "report": False}}
    run = retrodream.train(task, tmp_path / "run", preset="paper", overrides=overrides, workers=1, quiet=True)
    assert run.evaluation["steps"] == 20
    assert retrodream.evaluate(run, 3, dream=True, temperature=0.1)["dream_temperature"] == 0.1


@pytest.mark.parametrize("action_names", [["UP", "UP", "LEFT+UP", "RIGHT"], ["UP"]])  # skids; leaves the field
def test_carracing_frames_and_rewards_match_gymnasium(action_names):
    family, _ = create_task_and_config("carracing")
    env, reference_env = family.create_env("default"), gymnasium.make("CarRacing-v3")
    rng = np.random.default_rng(0)
    env.reset("default", 2)  # an earlier track must leave no cached shapes
    env.reset("default", 3)
    frame, _ = reference_env.reset(seed=3)
    for _ in range(70):
        np.testing.assert_array_equal(env.get_screen(), frame)
        action = family.spec.actions.to_env_action(family.spec.actions.parse_action(rng.choice(action_names)))
        frames, rewards, terminations, *_ = zip(*(reference_env.step(action) for _ in range(4)))
        if any(terminations):
            break
        assert env.step(action).reward == pytest.approx(sum(rewards))
        frame = frames[-1]


def test_left_key_is_the_negative_direction_of_a_continuous_axis():
    family, _ = create_task_and_config("carracing", {"game.actions": "continuous"})
    assert family.find_keyboard_action({"LEFT", "UP"}).tolist() == [-1, 1, 0]
    assert family.create_env("default").convert_buttons({"LEFT", "UP"}).tolist() == [-1, 1, 0]


def get_flags(result):
    return {name for name in ("terminated", "truncated", "life_lost", "won") if getattr(result, name)}


def create_env(task_name, action_name, level="default", seed=3):
    family, _ = create_task_and_config(task_name)
    env = family.create_env(level)
    env.reset(level, seed)
    return env, family.spec.actions.to_env_action(family.spec.actions.parse_action(action_name))


def step_until_done(env, action):
    while not (result := env.step(action)).done:
        pass
    return result


def move_car(env, position):
    car = env._car_racing.car
    offset = np.array(position) - np.array(car.hull.position)
    for body in (car.hull, *car.wheels):
        body.position += offset


def test_carracing_skipped_tile_is_a_life_loss_without_termination():
    env, gas = create_env("carracing", "UP")
    assert not any(env.step(gas).life_lost for _ in range(8))
    move_car(env, np.mean(env._car_racing.road[20].fixtures[0].shape.vertices, 0))
    assert [get_flags(env.step(gas)) for _ in range(2)] == [{"life_lost"}, set()]


def test_carracing_distinguishes_win_life_loss_and_time_limit():
    env, gas = create_env("carracing", "UP")
    for tile in env._car_racing.road[1:]:
        move_car(env, np.mean(tile.fixtures[0].shape.vertices, 0))
        if (result := env.repeat_action(0 * gas, 2)).done:
            break
    assert get_flags(result) == {"truncated", "won"}
    env.reset("default", 3)
    move_car(env, (1000, 1000))
    assert get_flags(env.step(gas)) == {"terminated", "life_lost"}
    env.reset("default", 3)
    assert get_flags(env.repeat_action(0 * gas, 1000)) == {"truncated"}


def test_coinrun_distinguishes_win_life_loss_and_time_limit():
    env, jump_right = create_env("coinrun", "RIGHT+UP", "seen")
    assert get_flags(env.repeat_action(np.int32(4), 1000)) == {"truncated"}
    endings = set()
    for seed in range(20):
        env.reset("seen", seed)
        result = step_until_done(env, jump_right)
        endings.add((result.reward, *sorted(get_flags(result))))
    assert endings - {(0, "truncated")} == {(10, "terminated", "won"), (0, "life_lost", "terminated")}


def test_take_cover_distinguishes_life_loss_and_time_limit(monkeypatch):
    for max_tics, expected_flags in [(2100, {"terminated", "life_lost"}), (20, {"truncated"})]:
        monkeypatch.setattr(doom, "MAX_TICS", max_tics)
        env, left = create_env("takecover", "LEFT")
        with closing(env):
            assert get_flags(step_until_done(env, left)) == expected_flags


def test_gym_distinguishes_life_loss_termination_and_time_limit():
    env, action = create_env(LivesEnv, "0")
    flags = {step: get_flags(env.step(action)) for step in range(1, 11)}
    assert {step: names for step, names in flags.items() if names} == {
        4: {"life_lost"},
        8: {"life_lost"},
        10: {"terminated"},
    }
    assert get_flags(step_until_done(*create_env(RING_WALK_TASK, "0"))) == {"truncated"}


def test_missing_life_count_is_not_a_life_loss():
    env, action = create_env(LivesEnv, "0")
    with mock.patch.object(LivesEnv, "step", ContextualBanditEnv.step):
        assert get_flags(env.step(action)) == set()


def test_crop_box_applies_in_training_and_to_a_loaded_agent(tmp_path):
    run = train_tiny_run(ContextualBanditEnv, tmp_path / "run", {"game.view": [0.25, 0.75, 0, 0.5], "rounds": 1})
    frames = run.load_sample_chunk().frames
    assert (frames == frames[:, :1, :1]).all() and set(frames[:, 0, 0, 0]) == {0, 255}  # all white or all black
    agent = retrodream.load(run)
    with mock.patch.object(agent._policy, "select_actions", wraps=agent._policy.select_actions) as select_actions:
        agent.act(np.pad(np.full((8, 8, 3), 9, np.uint8), [(4, 4), (0, 8), (0, 0)]))
    assert (select_actions.call_args.args[0].frames[0] == 9).all()


def test_take_cover_counts_tics_and_random_policy_matches_the_paper():
    result = retrodream.baseline(
        "takecover", "random", 40, overrides={"game.repeat": 1, "rollout.slots": 4}, quiet=True
    )
    assert 170 < result["mean"] < 280
    assert all(episode["score"] == episode["steps"] for episode in result["episodes"])


def test_coinrun_trains_on_200_levels_and_tests_on_others():
    env = create_task_and_config("coinrun")[0].create_env("seen")

    def get_level_index(split, seed):
        env.reset(split, seed)
        return env._env.config["start_level"]

    assert {get_level_index("seen", seed) for seed in range(2**30, 2**30 + 400)} == set(range(200))
    assert min(get_level_index("unseen", seed) for seed in (0, 1, 2**30 - 1)) >= 200


@pytest.mark.parametrize(
    "options",
    [
        {"action_space": spaces.Discrete(3, start=-1), "image_space": GRAYSCALE, "reward": 1e6},
        {"action_space": spaces.MultiDiscrete([2, 3]), "image_space": FLOAT_CHANNELS_FIRST, "reward": 1e-5},
        {"action_space": spaces.MultiBinary([2, 2]), "observation_kind": "dict"},
        {
            "action_space": spaces.Box(np.float32([-2, 0]), np.float32([2, np.inf])),
            "observation_kind": "vector",
            "render_mode": "rgb_array",
        },
    ],
    ids=["discrete grayscale huge", "multidiscrete float tiny", "multibinary dict", "box rendered"],
)
@pytest.mark.parametrize("learner", ["q_learning", "actor_critic"])
def test_training_supports_any_action_space_image_format_and_reward_scale(tmp_path, options, learner):
    make_env = partial(ContextualBanditEnv, **options)
    overrides = {"controller.learner": learner, learner: {"round_steps": 1500, "learning_rate": 0.005}}
    run = train_tiny_run(make_env, tmp_path / "run", overrides)
    assert retrodream.evaluate(run, 10, env=make_env, quiet=True)["mean"] >= 9 * options.get("reward", 1)
    env, agent = make_env(), retrodream.load(run)
    env.reset(seed=0)
    assert env.action_space.contains(agent.act(env.render()))
    assert agent.action_repeat == 1
    with pytest.raises(UserError, match="env=make_env"):
        retrodream.evaluate(run)


def test_lambda_is_accepted_as_a_task():
    assert retrodream.baseline(lambda: ContextualBanditEnv(reward=2), "hold:1", 4, quiet=True)["steps"] == 40


def test_time_limit_is_not_stored_as_a_termination(ring_walk_run):
    assert (
        ring_walk_run.load_sample_chunk().is_first.sum() > 2 and not ring_walk_run.load_sample_chunk().terminated.any()
    )


def test_registered_environment_without_image_observations_is_rendered():
    family, _ = create_task_and_config("gym:CartPole-v1")
    env = family.create_env("default")
    env.reset("default", 0)
    assert (env.get_screen().shape, family.spec.repeat, family.spec.max_steps) == ((400, 600, 3), 1, 500)


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (partial(ContextualBanditEnv, observation_kind="vector"), "no images"),
        (partial(ContextualBanditEnv, spaces.Tuple([spaces.Discrete(2)])), "not supported"),
        (partial(ContextualBanditEnv, spaces.Discrete(10**9)), "limit is 1024"),
        (partial(ContextualBanditEnv, reward=np.nan), "reward of nan"),
        (lambda: 7, "gymnasium.Env"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_unusable_environment_is_rejected_before_the_run_is_created(tmp_path, make_env, message):
    with pytest.raises(UserError, match=message):
        train_tiny_run(make_env, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_world_model_with_another_action_space_is_rejected(ring_walk_run):
    cli_result = run_cli("train", "airstriker", "--world", ring_walk_run.path)
    assert cli_result.exit_code == 2 and "Use a run that was trained on this game" in cli_result.stderr


@given(st.integers(5, 500), st.integers(5, 500), st.sampled_from([(), (1,), (3,), (4,)]), st.integers(0, 255))
def test_resizing_a_uniform_image_preserves_its_color(height, width, channels, gray_value):
    frame = resize_frame(convert_to_rgb(np.full((height, width, *channels), gray_value, np.uint8)), 64)
    assert frame.shape == (64, 64, 3) and (frame == gray_value).all()
