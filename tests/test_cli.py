import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BANDIT_TASK, run_cli, train_tiny_run
from toy import ContextualBanditEnv

import retrodream
from retrodream.training.run import Run

TRAIN_ARGS = ["train", "airstriker", "--preset", "debug", "--workers", 1]


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["train", "airstrikr"], "Did you mean 'airstriker'?"),
        (["train", "airstriker", "--preset", "artcle"], "Did you mean 'article'?"),
        ([*TRAIN_ARGS, "--set", "vision.betta=4"], "Did you mean 'vision.beta'?"),
        ([*TRAIN_ARGS, "--set", "beta=4"], "Did you mean 'vision.beta'?"),
        ([*TRAIN_ARGS, "--set", "vision.beta=-1"], "vision.beta = -1: Input should be greater than or equal to 0"),
        ([*TRAIN_ARGS, "--set", "vision.beta=nan"], "finite"),
        ([*TRAIN_ARGS, "--set", "minutes=true"], "minutes = True: Input should not be a boolean"),
        ([*TRAIN_ARGS, "--set", "controller.hidden=[8,true]"], "should not be a boolean"),
        ([*TRAIN_ARGS, "--set", "seed=" + "[" * 2000 + "]" * 2000], "levels deep"),
        ([*TRAIN_ARGS, "--set", "seed={" + "a." * 2000 + "a=1}"], "levels deep"),
        ([*TRAIN_ARGS, "--set", "seed=" + "9" * 5000], "seed"),
        ([*TRAIN_ARGS, "--set", "vision.beta"], "KEY=VALUE"),
        ([*TRAIN_ARGS, "--set", "game.view=[0.5,0.5,0,1]"], "above the bottom"),
        ([*TRAIN_ARGS, "--set", "vision.frame_size=48", "--set", "vision.channels=[8,8,8,8]"], "multiple of 32"),
        ([*TRAIN_ARGS, "--set", "controller.where=dreams"], "'game' or 'dream'"),
        (["train", "airstriker", "--preset", "article", "--set", "vision.frame_size=64"], "vision.deconvolutions"),
        ([*TRAIN_ARGS, "--minutes", 0], "minutes"),
        ([*TRAIN_ARGS, "--workers", 0], "--workers"),
        ([*TRAIN_ARGS, "--device", "gpu"], "Unknown device"),
        ([*TRAIN_ARGS, "--stages", "vison"], "Did you mean 'vision'?"),
        ([*TRAIN_ARGS, "--stages", "vision"], "Stage vision has no data"),
        ([*TRAIN_ARGS, "--stages", "collect,controller"], "no trained vision"),
        ([*TRAIN_ARGS, "--config", "missing.toml"], "missing.toml"),
        ([*TRAIN_ARGS, "--world", "nowhere"], "nowhere is not a run"),
        ([*TRAIN_ARGS, "--store", "postgres://me:hunter2@localhost"], "mongodb://"),
        (["train", "sonic"], "rom add"),
        (["train", "retro:SonicTheHedgehog-Genesis"], "rom add"),
        (["train", "retro:Airstrikr-Genesis"], "Did you mean 'Airstriker-Genesis-v0'?"),
        (["train", "gym:CartPol-v1"], "CartPole"),
        (["evaluate", "."], "is not a run"),
        (["report", "nowhere"], "is not a run"),
        (["baseline", "airstriker", "--policy", "randon"], "Did you mean 'random'?"),
        (["baseline", "airstriker", "--policy", "hold:RIHGT"], "Did you mean 'RIGHT'?"),
        (["baseline", "airstriker", "--split", "test"], "no test levels"),
        (["baseline", "airstriker", "--episodes", 0], "--episodes"),
        (["baseline", BANDIT_TASK, "--policy", "jerk"], "JERK needs"),
        (["rom", "add", "nowhere.md"], "nowhere.md"),
    ],
)
def test_invalid_input_exits_2_with_its_cause_and_creates_no_run(tmp_path, args, expected_message):
    result = run_cli(*args)
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected_message in result.stderr and "hunter2" not in result.stderr
    assert not list(tmp_path.rglob("run.json"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_unavailable_device_error_suggests_the_cpu():
    result = run_cli(*TRAIN_ARGS, "--device", "cuda")
    assert result.exit_code == 2 and "--device cpu" in result.stderr


def test_missing_extra_error_contains_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom", None)
    result = run_cli("train", "takecover", "--workers", 1)
    assert result.exit_code == 2 and 'pip install ".[takecover]"' in result.stderr


def test_help_and_tasks_import_no_large_dependency():
    code = "import sys, retrodream.cli, retrodream.envs; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert "airstriker" in run_cli("tasks").stdout


def test_json_output_excludes_native_prints(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import ctypes, os, gymnasium, toy\n"
        "os.write(1, b'unbuffered')\n"
        "ctypes.CDLL(None).printf(b'buffered')\n"
        "gymnasium.register('Noisy-v0', toy.ContextualBanditEnv)\n"
    )
    args = [Path(sys.executable).with_name("retrodream"), "baseline", "gym:noisy:Noisy-v0", "--json"]
    assert json.loads(subprocess.check_output(args))["steps"] == 300


def test_advice_omits_recordings_for_gymnasium_tasks(tmp_path):
    assert "--recordings" not in run_cli("train", BANDIT_TASK, "--stages", "vision", "--workers", 1).stderr
    make_env = partial(ContextualBanditEnv, reward=0)
    page = retrodream.report(train_tiny_run(make_env, tmp_path / "run"), env=make_env).read_text()
    assert "No reward was ever seen" in page and "--recordings" not in page


def test_version_is_printed_and_recorded(ring_walk_run):
    assert run_cli("--version").stdout == f"retrodream {retrodream.__version__}\n"
    assert Run(ring_walk_run).manifest.version == retrodream.__version__
    assert np.array(retrodream.__version__.split("."), int).size == 3
