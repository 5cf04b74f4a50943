"""Steps per second on all cores: a plain PyTorch loop, the bare emulator, and retrodream's rollouts."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import cv2
import numpy as np
import stable_retro
import torch
from common import (
    MEASUREMENT_SECONDS,
    get_temporary_path,
    install_synthetic_roms,
    measure_calls_per_second,
    print_result,
)
from torch import nn

import retrodream
from retrodream import envs
from retrodream.config.loader import resolve_config
from retrodream.models.agent import AgentModel
from retrodream.models.policy_head import Exploration
from retrodream.rollout.collector import LocalCollector
from retrodream.rollout.scoring import create_evaluation_specs
from retrodream.training.run import METRIC_LOG
from retrodream.utils.device import DeviceContext, get_cpu_count


@torch.no_grad()
def measure_plain_loop(_):
    """The reference implementation: four calls of `env.step`, an area resize, float32 networks at batch size 1."""
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    env, channels = stable_retro.make("Airstriker-Genesis-v0", render_mode=None), [3, 32, 64, 128, 256]
    layers = [layer for pair in zip(channels, channels[1:]) for layer in (nn.Conv2d(*pair, 4, 2), nn.ReLU())]
    encoder = nn.Sequential(*layers, nn.Flatten(), nn.Linear(9216, 200))
    embedding, cell, policy = nn.Linear(204, 1024), nn.LSTMCell(1024, 1024), nn.Linear(2248, 4)
    frame, state = env.reset()[0], (torch.zeros(1, 1024),) * 2

    def run_step():
        nonlocal frame, state
        observation = cv2.resize(frame, (128, 128), interpolation=cv2.INTER_AREA)
        z = encoder(torch.from_numpy(observation).permute(2, 0, 1)[None] / 255)
        action = (policy(torch.cat([z, *state], 1)) > 0).float()
        state = cell(embedding(torch.cat([z, action], 1)).relu(), state)
        button_mask = np.zeros(12, np.int8)
        button_mask[[0, 5, 6, 7]] = action[0].numpy()
        for _ in range(4):
            frame, _, terminated, _, _ = env.step(button_mask)
        if terminated:
            frame = env.reset()[0]

    return measure_calls_per_second(run_step)


def measure_bare_emulator(_):
    env = stable_retro.make("Airstriker-Genesis-v0", render_mode=None)
    env.reset()
    return measure_calls_per_second(lambda: [env.em.step() for _ in range(4)])


def sum_over_cores(function):
    with ProcessPoolExecutor(get_cpu_count(), multiprocessing.get_context("spawn")) as pool:
        return sum(pool.map(function, range(get_cpu_count())))


def measure_steady_state(task, preset, level_names=()):
    """Return the steps per second after the workers have started, with every environment busy."""
    config = resolve_config({"task": task, "preset": preset})
    env_family = envs.create_env_family(task, config.game)
    with LocalCollector(env_family, config, DeviceContext.select()) as collector:
        collector.set_policy(AgentModel(config, env_family.spec).create_policy(Exploration(scale=1)))
        levels = list(np.random.default_rng(0).permutation(env_family.list_levels(names=level_names)))
        collector.submit_episodes(create_evaluation_specs(levels, 2000, 0))
        collector.collect_rollout(20)
        start_time = time.monotonic()
        return collector.collect_rollout(10_000, MEASUREMENT_SECONDS).batch.step_count / (time.monotonic() - start_time)


def measure_article_commands():
    """Return the steps per second of a generation (80 x 5 episodes) and of `evaluate`, including start-up."""
    overrides = {
        "vision": {"first_updates": 1, "batch": 8},
        "memory": {"first_updates": 1, "batch": 1},
        "data": {"first_steps": 1, "clip": 8},
        "search.generations": 1,
        "controller.check_episodes": 1,
        "game.max_steps": 150,
        "evaluation": {"episodes": 0, "baseline_episodes": 0, "report": False},
    }
    path = get_temporary_path("article")
    run = retrodream.train("airstriker", path, preset="article", overrides=overrides, quiet=True)
    last_row_by_stage = {row["stage"]: row for row in run.read_log(METRIC_LOG)}
    start_row, end_row = last_row_by_stage["memory"], last_row_by_stage["controller"]
    generation_seconds = 60 * (end_row["minutes"] - start_row["minutes"])
    result = retrodream.evaluate(run, 192, quiet=True)
    return (end_row["steps"] - start_row["steps"]) / generation_seconds, result["steps"] / result["seconds"]


def main():
    print(f"{get_cpu_count()} cores, {DeviceContext.select()}")
    plain_rate = sum_over_cores(measure_plain_loop)
    print_result("article: the plain loop", plain_rate, "steps/s")
    for name, steps_per_second in zip(("a CMA-ES generation", "evaluate"), measure_article_commands()):
        print_result(f"article: {name}", steps_per_second, "steps/s", plain_rate)
    emulator_rate = sum_over_cores(measure_bare_emulator)
    print_result("the bare emulator, four rendered frames per step", emulator_rate, "steps/s")
    print_result("fast: rollouts", measure_steady_state("airstriker", "fast"), "steps/s", emulator_rate)
    install_synthetic_roms(has_obstacles=True)
    one_level_rate = measure_steady_state("sonic", "fast", ["GreenHillZone.Act1"])
    print_result("fast, synthetic ROM: one level", one_level_rate, "steps/s")
    all_levels_rate = measure_steady_state("sonic", "fast")
    print_result("fast, synthetic ROM: 47 levels of three games", all_levels_rate, "steps/s", one_level_rate)


if __name__ == "__main__":
    main()
