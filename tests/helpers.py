import contextlib
import io
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil

import retrodream
from retrodream import cli, envs
from retrodream.config.loader import resolve_config
from retrodream.rollout.collector import LocalCollector
from retrodream.training.run import Run
from retrodream.utils.device import DeviceContext

BANDIT_TASK, RING_WALK_TASK = "gym:toy:Beacon-v0", "gym:toy:Slider-v0"  # the stored runs contain the first id
CLI_COMMAND = [sys.executable, "-m", "retrodream"]
FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
STORED_RUN = FIXTURE_DIRECTORY / "format-1"  # its agent solves BANDIT_TASK
CPU_FLOAT32 = DeviceContext.select("cpu", "float32")
TINY_OVERRIDES = {
    "vision.frame_size": 16,
    "vision.latents": 4,
    "vision.channels": [8, 8],
    "vision.first_updates": 60,
    "vision.round_updates": 5,
    "memory.embedding": 16,
    "memory.hidden": 16,
    "memory.head": 16,
    "memory.first_updates": 20,
    "memory.round_updates": 5,
    "predictor.widths": [],
    "data.first_steps": 300,
    "data.round_steps": 100,
    "q_learning.round_steps": 256,
    "actor_critic.round_steps": 256,
    "evaluation.baseline_episodes": 0,
    "evaluation.report": False,
}
# On top of TINY_OVERRIDES, these let every algorithm solve BANDIT_TASK.
LEARNING_OVERRIDES = {
    "vision.first_updates": 150,
    "vision.beta": 2,
    "memory.first_updates": 500,
    "memory.learning_rate": 0.01,
    "memory.predict_change": False,  # consecutive observations are independent
    "memory.draw_latents": True,
    "data.first_steps": 1000,
    "q_learning.round_steps": 1500,
    "q_learning.learning_rate": 0.03,
    "actor_critic.round_steps": 1500,
    "actor_critic.learning_rate": 0.003,
    "dream.batches": 40,
    "dream.horizon": 4,
    "dream.batch": 128,
    "controller.hidden": [],
    "search.generations": 5,
    "search.rollouts": 2,
    "search.population": 12,
}


def train_tiny_run(task, directory, overrides=None, **options):
    """Train a run that takes a second or two."""
    options = {"preset": "debug", "workers": 1, "quiet": True} | options
    return retrodream.train(task, directory, overrides=TINY_OVERRIDES | (overrides or {}), **options)


def format_set_flags(overrides):
    return [part for key, value in overrides.items() for part in ("--set", f"{key}={str(value).lower()}")]


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def run_cli(*args):
    """Run the command line in this process, which avoids importing torch again. A traceback fails the test."""
    stdout, stderr = io.StringIO(), io.StringIO()
    argv = ["retrodream", *map(str, args)]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(cli, "STARTED", time.monotonic()),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            cli.main()
        except SystemExit as system_exit:
            return CommandResult(system_exit.code, stdout.getvalue(), stderr.getvalue())


def start_cli_process(*args, **options):
    return subprocess.Popen([*CLI_COMMAND, *map(str, args)], stderr=subprocess.PIPE, text=True, **options)


def create_task_and_config(task, overrides=None, preset="debug"):
    config = resolve_config({"task": envs.get_task_name(task), "preset": preset} | (overrides or {}))
    return envs.create_env_family(task, config.game), config


def create_collector(task, overrides=None, workers=1):
    return LocalCollector(*create_task_and_config(task, overrides), CPU_FLOAT32, workers)


def load_weights(run):
    return Run(run).load_checkpoint()["model"]


def assert_same_weights(actual_run, expected_run):
    actual, expected = load_weights(actual_run), load_weights(expected_run)
    for name in actual:
        np.testing.assert_array_equal(actual[name], expected[name], name)


def read_directory_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after timeout_seconds={timeout_seconds}."
        time.sleep(0.05)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
