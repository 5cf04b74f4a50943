"""Kill one run at 30 random times, resume it after each, and compare it with an uninterrupted run."""

import subprocess
import sys
import time

import numpy as np
from common import CLI_COMMAND, get_temporary_path

from retrodream.data.chunks import Chunk
from retrodream.training.migrations import migrate_chunk
from retrodream.training.run import Run
from retrodream.utils.serialization import deserialize_state

KILL_COUNT = 30
# Checkpoint after every step of a stage, so that many kills interrupt a write.
CHECKPOINTING_SCRIPT = """
from retrodream import cli
from retrodream.training import trainer
trainer.CHECKPOINT_INTERVAL_SECONDS = (0, 0)
cli.main()
"""
ARGUMENTS = ["train", "airstriker", "--preset=debug", "--set=rounds=40", "--set=evaluation.report=false"]
ARGUMENTS += ["--set=game.max_steps=60", "--set=q_learning.round_steps=512", "--workers=1"]


def kill_training(run_path, delay_seconds):
    """Start or resume training, and kill it `delay_seconds` after its opening summary."""
    command = [sys.executable, "-c", CHECKPOINTING_SCRIPT, *ARGUMENTS, "--run", run_path]
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    assert process.stderr is not None
    first_line = process.stderr.readline()
    time.sleep(delay_seconds)
    assert first_line.startswith(b"task") and process.poll() is None, first_line
    process.kill()
    process.communicate()


def check_files(run_path):
    """Raise `CorruptDataError` if a checkpoint or a chunk is corrupt."""
    for path in run_path.glob("[!.]*.safetensors"):
        deserialize_state(path.read_bytes(), path)
    for path in run_path.rglob("[!.]*.chunk"):
        Chunk.from_bytes(path.read_bytes(), path, migrate_chunk)


def main():
    killed_path, reference_path, step_counts = get_temporary_path("killed"), get_temporary_path("reference"), []
    for delay_seconds in np.random.default_rng(0).uniform(0, 1.8, KILL_COUNT):
        kill_training(killed_path, delay_seconds)
        check_files(killed_path)
        step_counts.append(Run(killed_path).load_training_state().step_count)
    for path in (killed_path, reference_path):
        subprocess.run([*CLI_COMMAND, *ARGUMENTS, "--run", path], stderr=subprocess.DEVNULL, check=True)
    actual, expected = Run(killed_path).load_checkpoint(), Run(reference_path).load_checkpoint()
    assert actual and expected
    np.testing.assert_equal(actual["model"], expected["model"])
    total_steps = actual["training_state"]["step_count"]
    print(f"{KILL_COUNT} kills, at steps {step_counts[0]:,} to {step_counts[-1]:,} of {total_steps:,}:")
    print("every file was valid, every resume ran, and the final weights equal an uninterrupted run's.")


if __name__ == "__main__":
    main()
