"""World-model training from files and from MongoDB, and on a dataset of ten times the typical size."""

import os
import shutil
import subprocess

from common import CLI_COMMAND, get_temporary_path, measure_command, print_result
from servers import MongoServer

import retrodream
from retrodream.data.dataset import get_step_count
from retrodream.training.run import Run
from retrodream.training.run_dataset import get_dataset_name, open_store

TYPICAL_STEPS = 300_000  # about what a 20-minute run stores
UPDATE_COUNT = 400
OVERRIDES = {
    "vision.first_updates": UPDATE_COUNT,
    "memory.first_updates": UPDATE_COUNT,
    "evaluation.report": False,
    "evaluation.baseline_episodes": 0,
    "data.first_steps": 4000,
    "data.recent": 0,
    "data.swap_epochs": 0.3,  # ten times the default rotation rate, to load the store
}


def measure_training(name, step_count, address=None):
    """Replicate one chunk up to `step_count` steps and train on it. Return milliseconds per update and peak GB."""
    path = get_temporary_path(name)
    run = retrodream.train("airstriker", path, overrides=OVERRIDES, stages="collect", store=address, quiet=True)
    store = address and open_store(address, get_dataset_name(run.config, run.manifest.spec, None), run.path, run)
    chunk_path = min(get_temporary_path("typical").glob("data/*.chunk"))
    chunk_steps = get_step_count(chunk_path.name)
    for index in range(step_count // chunk_steps):
        copy_name = f"copy-{index:08d}-{chunk_steps}.chunk"
        if store:
            store.write_blob(copy_name, chunk_path.read_bytes())
        else:
            os.link(chunk_path, run.path / "data" / copy_name)
    command = [*CLI_COMMAND, "train", "airstriker", "--run", run.path, "--stages", "vision,memory"]
    _, gigabytes = measure_command(command, stderr=subprocess.DEVNULL)
    seconds = Run(run.path).load_training_state().seconds_by_activity
    return 1e3 * (seconds["vision"] + seconds["memory"]) / (2 * UPDATE_COUNT), gigabytes


def main():
    typical_milliseconds, typical_gigabytes = measure_training("typical", TYPICAL_STEPS)
    print_result(f"files, {TYPICAL_STEPS:,} steps", typical_milliseconds, "ms/update")
    print_result("  peak memory", typical_gigabytes, "GB")
    milliseconds, gigabytes = measure_training("large", 10 * TYPICAL_STEPS)
    print_result(f"files, {10 * TYPICAL_STEPS:,} steps", milliseconds, "ms/update", typical_milliseconds)
    print_result("  peak memory", gigabytes, "GB", typical_gigabytes)
    if shutil.which("mongod"):
        get_temporary_path("database").mkdir()
        server = MongoServer(get_temporary_path("database"))
        try:
            milliseconds, _ = measure_training("mongo", TYPICAL_STEPS, f"{server.address}/speed")
            print_result(f"MongoDB, {TYPICAL_STEPS:,} steps", milliseconds, "ms/update", typical_milliseconds)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
