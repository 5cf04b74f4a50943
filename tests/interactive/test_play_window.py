import os
import subprocess

import numpy as np
import pytest
from helpers import start_cli_process, train_tiny_run, wait_until

from retrodream.envs.retro.bk2 import read_input_log


@pytest.fixture
def virtual_display(monkeypatch):
    server = subprocess.Popen(
        ["Xvfb", "-noreset", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "800x600x24"],
        stdout=subprocess.PIPE,
        text=True,
    )
    monkeypatch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    yield
    server.terminate()
    server.communicate()


def run_xdotool(*args):
    return subprocess.run(["xdotool", *map(str, args)], capture_output=True, text=True).stdout.strip()


def get_window_title():
    """Move the pointer over the window: with no window manager, keys go to the window under it."""
    pointer_location = run_xdotool("mousemove", 400, 300, "getmouselocation")
    return run_xdotool("getwindowname", pointer_location.rpartition(":")[2])


def wait_for_title(expected_text):
    wait_until(lambda: expected_text in get_window_title(), timeout_seconds=60)


def press_key(key, expected_title):
    run_xdotool("key", key)
    wait_for_title(expected_title)


def test_keys_switch_modes_and_the_recorded_demonstration_trains(tmp_path, virtual_display, airstriker_run):
    process = start_cli_process("play", airstriker_run.path, "--record", "demos")
    try:
        wait_for_title("you play the game")
        run_xdotool("keydown", "Left", "sleep", 0.5, "keyup", "Left", "sleep", 0.2, "key", "z", "sleep", 0.2)
        press_key("d", "you play the dream, temperature 1.00")
        press_key("minus", "temperature 0.90")
        press_key("Tab", "the agent plays the dream")
        press_key("Tab", "you play the dream")
        press_key("d", "you play the game")
        run_xdotool("key", "Escape")
        stderr = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 0 and "The game ran at" in stderr and "The dream ran at" in stderr
    [path] = (tmp_path / "demos").iterdir()
    input_log = read_input_log(path)
    assert {input_log.button_names[column] for column in np.flatnonzero(input_log.is_pressed.any(0))} == {"LEFT", "A"}
    run = train_tiny_run("airstriker", tmp_path / "run", {"data.first_steps": 0}, recordings="demos", stages="vision")
    assert run.load_sample_chunk().actions[:, run.manifest.spec.actions.names.index("LEFT")].any()


def test_play_accepts_a_task_without_a_run(virtual_display):
    process = start_cli_process("play", "gym:CartPole-v1")
    try:
        wait_for_title("you play the game")
        run_xdotool("key", "1", "Tab", "d", "Escape")
        assert "The game ran at" in process.communicate(timeout=60)[1]
    finally:
        process.kill()


def test_missing_display_error_suggests_watch():
    display_variables = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    environment = {name: value for name, value in os.environ.items() if name not in display_variables}
    process = start_cli_process("play", "airstriker", env=environment)
    assert "retrodream watch" in process.communicate(timeout=60)[1]
    assert process.returncode == 2
