import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import TINY_OVERRIDES, format_set_flags

import retrodream

PROJECT_DIRECTORY = Path(__file__).parents[1]


def test_built_wheel_trains_and_reports_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=PROJECT_DIRECTORY, check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    module_path = subprocess.check_output(
        [sys.executable, "-c", "import retrodream; print(retrodream.__file__)"], env=environment, text=True
    )
    assert module_path.startswith(str(tmp_path))
    flags = format_set_flags(TINY_OVERRIDES | {"game.max_steps": 30, "evaluation.report": True})
    subprocess.run(
        ["site/bin/retrodream", "train", "airstriker", "--preset", "debug", "--workers", "1", *flags],
        env=environment,
        check=True,
    )
    assert "Reconstructions" in (tmp_path / "runs/airstriker/report.html").read_text()


def test_version_matches_pyproject():
    assert (
        retrodream.__version__
        == tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())["project"]["version"]
    )


@pytest.mark.parametrize(
    ("python_version", "platform", "message"),
    [("3.15", "Linux x86_64", "below 3.15"), ("3.10", "Linux x86_64", "3.11"), ("3.12", "Linux aarch64", "aarch64")],
)
def test_setup_rejects_an_unsupported_platform_before_installing(tmp_path, python_version, platform, message):
    shutil.copytree(PROJECT_DIRECTORY / "scripts", "scripts")
    stubs = {
        "python3": f"case $2 in *version_info*) echo {python_version};; *) exit 1;; esac",
        "uname": f"echo {platform}",
    }
    for name, body in stubs.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["scripts/setup"], env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr
    assert not Path(".venv").exists()
