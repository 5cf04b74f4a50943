"""Finds the dataset that belongs to a run."""

import contextlib
import re
from pathlib import Path

from retrodream.config.schema import Config
from retrodream.data.dataset import DESCRIPTION_NAME, Dataset
from retrodream.data.store import BlobStore, DirectoryStore
from retrodream.envs.base import EnvSpec
from retrodream.envs.frames import FULL_FRAME
from retrodream.training.migrations import migrate_chunk
from retrodream.training.run import DATA_DIRECTORY, Run
from retrodream.utils.errors import UserError
from retrodream.utils.seeding import derive_seed


def describe_dataset(config: Config, spec: EnvSpec) -> dict[str, object]:
    """Dataset names hash this, so a key is added only when it differs from what stored datasets imply."""
    return {
        "format": 1,
        "task": config.task,
        "vision.frame_size": config.vision.frame_size,
        "game.repeat": spec.repeat,
        "game.actions": [spec.actions.kind, *spec.actions.names],
        "verified_rom": spec.verified_rom,
        **({} if spec.view == FULL_FRAME else {"game.view": list(spec.view)}),
        **({"game.observation_key": key} if (key := config.game.observation_key) else {}),
    }


def get_dataset_name(config: Config, spec: EnvSpec, env_fingerprint: str | None) -> str:
    slug = re.sub(r"\W+", "_", config.task, flags=re.ASCII)[:40]
    key = (describe_dataset(config, spec), *filter(None, [env_fingerprint]))
    return config.data.dataset or f"{slug}_{derive_seed(*key) % 16**8:08x}"


def open_world_dataset(run: Run) -> Dataset | None:
    """Return the local dataset of the run that `run` took its world model from, if it still exists and fits."""
    if not run.manifest.world or not Path(run.manifest.world, DATA_DIRECTORY, DESCRIPTION_NAME).exists():
        return None
    with contextlib.suppress(UserError):
        world_run = Run(run.manifest.world)
        store, description = (
            DirectoryStore(world_run.path / DATA_DIRECTORY),
            describe_dataset(run.config, run.manifest.spec),
        )
        dataset = Dataset(store, description, world_run.manifest.id, migrate_chunk)
        return dataset if dataset.list_names() else None
    return None


def open_store(address: str | None, dataset_name: str, run_directory: Path, stored_run: Run | None) -> BlobStore:
    address = address or (stored_run.manifest.store if stored_run else None)
    if not address:
        return DirectoryStore(run_directory / DATA_DIRECTORY)
    if not address.startswith(("mongodb://", "mongodb+srv://")):
        # The address is not echoed: a mistyped one still contains its password.
        raise UserError("--store must begin with mongodb:// or mongodb+srv://. Without it, data stays in the run.")
    from retrodream.data.mongo import MongoStore  # pymongo is an extra

    store = MongoStore(address, dataset_name)
    if stored_run and store.address != stored_run.manifest.store:
        store.close()
        location = stored_run.manifest.store or "its own directory"
        raise UserError(f"This run keeps its data in {location}, not in that --store. Start a new run with --run.")
    return store
