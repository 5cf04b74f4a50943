"""Helpers for the benchmarks. Importing this module makes the tests' synthetic ROM and servers importable."""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS_DIRECTORY))
CLI_COMMAND = [sys.executable, "-m", "retrodream"]
MEASUREMENT_SECONDS = 8
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="retrodream-")


def get_temporary_path(name):
    return Path(TEMPORARY_DIRECTORY.name, name)


def install_synthetic_roms(has_obstacles=False):
    """Add a synthetic ROM of each Sonic game to a temporary library."""
    import synthetic_rom

    from retrodream.envs.retro import SONIC_GAMES, roms

    os.environ["RETRODREAM_HOME"] = str(get_temporary_path("home"))
    for game in SONIC_GAMES:
        path = get_temporary_path(f"{game}.md")
        path.write_bytes(synthetic_rom.build_rom(game, has_obstacles))
        roms.add_roms([path], game)


def measure_calls_per_second(function, warmup_count=10):
    for _ in range(warmup_count):
        function()
    start_time, call_count = time.monotonic(), 0
    while time.monotonic() - start_time < MEASUREMENT_SECONDS:
        function()
        call_count += 1
    return call_count / (time.monotonic() - start_time)


def measure_command(command, **options):
    """Run `command`. Return its seconds, and the peak of its processes' summed resident memory in GB."""
    start_time, process, max_bytes = time.monotonic(), psutil.Popen(list(map(str, command)), **options), 0
    while process.poll() is None:
        try:
            processes = [process, *process.children(recursive=True)]
            max_bytes = max(max_bytes, sum(tree_process.memory_info().rss for tree_process in processes))
            process.wait(0.25)
        except psutil.Error:
            continue
    assert not process.returncode, command
    return time.monotonic() - start_time, max_bytes / 1e9


def print_result(name, value, unit, baseline=None):
    ratio = f"  {value / baseline:5.2f}x" if baseline else ""
    print(f"{name:<52}{value:>10,.{0 if value >= 100 else 2}f} {unit}{ratio}", flush=True)
