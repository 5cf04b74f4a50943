import gc
import os
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # test files run in parallel
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
os.environ.pop("RETRODREAM_STORE", None)

import pytest
import servers  # noqa: F401  (sets Ray's environment variables)
from helpers import RING_WALK_TASK, train_tiny_run
from hypothesis import settings
from synthetic_rom import build_rom

import retrodream
from retrodream.envs.retro import SONIC_GAMES, roms

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
ACCURATE_OVERRIDES = {
    "vision.first_updates": 400,
    "vision.beta": 1,
    "memory.first_updates": 400,
    "memory.learning_rate": 0.01,
    "data.first_steps": 1000,
}


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    """Give each test its own data directory and working directory."""
    monkeypatch.setenv("RETRODREAM_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_process_emulator():
    """For a test that creates an emulator in this process, where only one can exist."""
    gc.collect()
    yield
    gc.collect()


@pytest.fixture
def add_sonic_roms(tmp_path):
    def add_roms(*games, has_obstacles=False):
        for game in games or SONIC_GAMES:
            rom_path = tmp_path / f"{game}.md"
            rom_path.write_bytes(build_rom(game, has_obstacles))
            assert roms.add_roms([rom_path], game)[0].game

    return add_roms


@pytest.fixture(scope="session")
def airstriker_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "airstriker"
    return retrodream.train("airstriker", directory, preset="debug", workers=1, quiet=True)


@pytest.fixture(scope="session")
def ring_walk_run(tmp_path_factory):
    """A run whose VAE and MDN-RNN are accurate. It has no frame predictor."""
    return train_tiny_run(RING_WALK_TASK, tmp_path_factory.mktemp("runs") / "ring_walk", ACCURATE_OVERRIDES)


@pytest.fixture(scope="session")
def predictor_run(tmp_path_factory):
    """The same, with an accurate frame predictor."""
    overrides = {"predictor.widths": [16, 24], "predictor.round_updates": 250, "predictor.batch": 16}
    return train_tiny_run(RING_WALK_TASK, tmp_path_factory.mktemp("runs") / "predictor", ACCURATE_OVERRIDES | overrides)
