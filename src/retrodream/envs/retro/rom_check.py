"""Checks that a Sonic image with an unknown hash runs stable-retro's level states.

The emulator runs in a subprocess, because a state from another revision can crash or hang the core.
"""

import subprocess
import sys

import numpy as np
import stable_retro

from retrodream.envs.retro.emulator import Emulator, RomData

FRAME_COUNT = 120
TIMEOUT_SECONDS = 120
NO_MOVEMENT_EXIT_CODE = 3


def check_level_states(game: str, image: bytes) -> str | None:
    """Return why `image` cannot run `game`'s levels, or None if holding RIGHT moves the player."""
    command = [sys.executable, "-P", "-m", __name__, game]
    try:
        process = subprocess.run(command, input=image, capture_output=True, timeout=TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"the emulator did not finish within {TIMEOUT_SECONDS} s"
    if process.returncode == 0:
        return None
    if process.returncode == NO_MOVEMENT_EXIT_CODE:
        return "holding RIGHT does not move the player in any level"
    last_lines = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"the emulator crashed with exit code {process.returncode}", *last_lines])


def _responds_to_right(emulator: Emulator, level: str) -> bool:
    def measure_x_change(buttons: list[str]) -> int:
        emulator.start_episode(emulator, emulator.rom.read_level_state(level))
        start_x = emulator.data.lookup_value("x")
        emulator.set_buttons(np.array([button in buttons for button in emulator.rom.pad], np.uint8))
        for _ in range(FRAME_COUNT):
            emulator.core.step()
        return emulator.data.lookup_value("x") - start_x

    # A crashed game may overwrite x, but does so whatever the input.
    x_change = measure_x_change(["RIGHT"])
    return x_change > 0 and x_change > measure_x_change([])


def main(game: str) -> int:
    emulator = Emulator(RomData(game, ".md", sys.stdin.buffer.read()), scenario=None, skip_drawing=False)
    # One level is enough: some start with a cutscene that ignores input.
    is_responsive = any(_responds_to_right(emulator, level) for level in stable_retro.data.list_states(game))
    return 0 if is_responsive else NO_MOVEMENT_EXIT_CODE


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
