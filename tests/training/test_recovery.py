"""After a fault, a command never deletes or overwrites what it cannot replace."""

import resource
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    BANDIT_TASK,
    RING_WALK_TASK,
    TINY_OVERRIDES,
    format_set_flags,
    load_weights,
    read_directory_files,
    run_cli,
    start_cli_process,
    train_tiny_run,
)

import retrodream
from retrodream import RunError
from retrodream.models.vae import VAE
from retrodream.training.run import Run, lock_run_directory
from retrodream.training.trainer import Trainer


@pytest.fixture
def copied_run(tmp_path, ring_walk_run):
    return Run(shutil.copytree(ring_walk_run.path, tmp_path / "copy"))


def format_resume_args(run):
    """Return the command that extends `run` to three iterations."""
    return ["train", run.config.task, "--run", run.path, "--set", "rounds=3", "--workers", 1]


def corrupt_file(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def test_full_disk_exits_1_with_a_message_and_keeps_the_checkpoint(copied_run):
    """A file size limit makes real writes fail partway, as a full disk does."""
    expected, max_bytes = load_weights(copied_run), (copied_run.path / "checkpoint.safetensors").stat().st_size // 2
    args = format_resume_args(copied_run)
    process = start_cli_process(*args, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes,) * 2))
    stderr = process.communicate()[1]
    assert process.returncode == 1 and "Nothing that was saved is lost" in stderr and "Traceback" not in stderr
    np.testing.assert_equal(load_weights(copied_run), expected)
    assert not list(copied_run.path.rglob("*.partial"))
    assert run_cli(*args).exit_code == 0


def test_corrupt_checkpoint_is_reported_and_the_previous_one_resumes(copied_run, caplog):
    corrupt_file(copied_run.path / "checkpoint.safetensors")
    assert run_cli(*format_resume_args(copied_run)).exit_code == 0
    assert "checkpoint.safetensors is corrupt" in caplog.text
    assert copied_run.load_training_state().iteration.index == 2


def test_run_with_only_corrupt_checkpoints_is_rejected_and_unchanged(copied_run):
    for path in copied_run.path.glob("checkpoint*"):
        corrupt_file(path)
    expected_files = read_directory_files(copied_run.path)
    result = run_cli(*format_resume_args(copied_run))
    assert result.exit_code == 2 and "corrupt" in result.stderr
    assert read_directory_files(copied_run.path) == expected_files


def test_corrupt_best_agent_falls_back_to_the_checkpoint(copied_run, caplog):
    corrupt_file(copied_run.path / "best.safetensors")
    assert retrodream.evaluate(copied_run, 1, quiet=True)["steps"] == 40
    assert "best.safetensors is corrupt" in caplog.text


def test_corrupt_chunk_is_reported_and_skipped(copied_run, caplog):
    chunk_path = min((copied_run.path / "data").glob("*.chunk"))
    corrupt_file(chunk_path)
    assert run_cli(*format_resume_args(copied_run)).exit_code == 0
    assert f"{chunk_path.name} in" in caplog.text


def test_second_writer_is_rejected(copied_run):
    with lock_run_directory(copied_run.path):
        process = start_cli_process("train", RING_WALK_TASK, "--run", copied_run.path, "--workers", 1)
        assert "Another process is writing" in process.communicate()[1]
    assert process.returncode == 2


def test_nan_loss_stops_training_and_keeps_the_checkpoint(copied_run, monkeypatch):
    expected, compute_losses = load_weights(copied_run), VAE.compute_losses

    def compute_nan_losses(*args):
        return {name: loss * torch.nan for name, loss in compute_losses(*args).items()}

    monkeypatch.setattr(VAE, "compute_losses", compute_nan_losses)
    with pytest.raises(RunError, match="vision gave NaN"):
        retrodream.train(RING_WALK_TASK, copied_run, overrides={"rounds": 3}, workers=1, quiet=True)
    np.testing.assert_equal(load_weights(copied_run), expected)


def test_divergent_learning_rate_exits_1_with_a_message():
    flags = format_set_flags(TINY_OVERRIDES | {"vision.learning_rate": 1e30})
    result = run_cli("train", BANDIT_TASK, "--preset", "debug", "--workers", 1, *flags)
    assert result.exit_code == 1 and "NaN" in result.stderr


def test_run_without_checkpoints_continues_from_its_best_agent(copied_run):
    chunks, episodes = read_directory_files(copied_run.path / "data"), copied_run.read_log("episodes.jsonl")
    expected, weight_name = copied_run.load_best_agent()[1]["model"], "world_model.vae.encoder.mean.weight"
    for path in copied_run.path.glob("checkpoint*"):
        path.unlink()
    result = run_cli(*format_resume_args(copied_run), "--stages", "controller")
    assert result.exit_code == 0 and "Continuing from its best agent" in result.stderr
    assert chunks.items() <= read_directory_files(copied_run.path / "data").items()
    assert copied_run.read_log("episodes.jsonl")[: len(episodes)] == episodes
    np.testing.assert_array_equal(load_weights(copied_run)[weight_name], expected[weight_name])


def test_collected_data_survives_deleted_checkpoints(tmp_path):
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run", stages="collect")
    expected_files = read_directory_files(run.path / "data")
    for path in run.path.glob("checkpoint*"):
        path.unlink()
    train_tiny_run(BANDIT_TASK, run, stages="vision")
    assert read_directory_files(run.path / "data") == expected_files


@pytest.mark.parametrize("stages", ["collect", "collect,vision,memory,controller"])
def test_run_without_data_collects_again(tmp_path, stages):
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run", stages=stages)
    shutil.rmtree(run.path / "data")
    assert run_cli(*format_resume_args(run), *format_set_flags(TINY_OVERRIDES)).exit_code == 0
    assert list(run.path.glob("data/*.chunk")) and run.load_training_state().iteration.index == 2


def test_interrupted_extension_leaves_no_stale_result(tmp_path, monkeypatch):
    run = train_tiny_run(BANDIT_TASK, tmp_path / "run", {"evaluation.report": True})

    def interrupt_after_new_best(trainer):
        if trainer.state.iteration.index == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "save_checkpoint_if_due", interrupt_after_new_best)
    with pytest.raises(KeyboardInterrupt):
        retrodream.train(BANDIT_TASK, run, overrides={"rounds": 4}, workers=1, quiet=True)
    assert run.evaluation is None and not (run.path / "report.html").exists()
