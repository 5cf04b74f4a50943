"""Importing demonstrations: frames per second against the bare emulator, and peak memory against their count."""

import subprocess
import time

import numpy as np
from common import CLI_COMMAND, get_temporary_path, install_synthetic_roms, measure_command, print_result

from retrodream import envs
from retrodream.config.schema import EnvConfig
from retrodream.training.run import Run

LEVEL, EPISODE_STEPS, ACTION_REPEAT = "GreenHillZone.Act1", 500, 4
DEMONSTRATION_COUNTS = (12, 60)
EMULATOR_FRAME_COUNT = 10_000


def record_demonstrations(env, directory, count):
    directory.mkdir()
    actions = env.spec.actions
    for seed in range(count):
        env.reset(LEVEL, seed)
        env.start_recording(directory / f"{seed}.bk2")
        for vector in actions.sample_actions(np.random.default_rng(seed).random((EPISODE_STEPS, actions.size))):
            env.repeat_action(actions.to_env_action(vector), ACTION_REPEAT)
        env.close()


def measure_bare_emulator(env):
    start_time = time.monotonic()
    for _ in range(EMULATOR_FRAME_COUNT):
        env.emulator.core.step()
    return EMULATOR_FRAME_COUNT / (time.monotonic() - start_time)


def main():
    install_synthetic_roms()
    env = envs.create_env_family("sonic", EnvConfig()).create_env(LEVEL)
    for count in DEMONSTRATION_COUNTS:
        record_demonstrations(env, get_temporary_path(str(count)), count)
    emulator_rate = measure_bare_emulator(env)
    print_result("the bare emulator, one core", emulator_rate, "frames/s")
    for count in DEMONSTRATION_COUNTS:
        path = get_temporary_path(f"run{count}")
        command = [*CLI_COMMAND, "train", "sonic", "--run", path, "--recordings", get_temporary_path(str(count))]
        command += ["--stages=collect", "--set=data.first_steps=0", "--set=evaluation.baseline_episodes=0"]
        _, gigabytes = measure_command(command, stderr=subprocess.DEVNULL)
        seconds = Run(path).load_training_state().seconds_by_activity["recordings"]
        frames_per_second = count * EPISODE_STEPS * ACTION_REPEAT / seconds
        print_result(f"importing {count} demonstrations", frames_per_second, "frames/s", emulator_rate)
        print_result("  peak memory", gigabytes, "GB")


if __name__ == "__main__":
    main()
