import signal

import psutil
import pytest
from helpers import (
    RING_WALK_TASK,
    TINY_OVERRIDES,
    assert_same_weights,
    format_set_flags,
    has_exited,
    read_directory_files,
    run_cli,
    start_cli_process,
    train_tiny_run,
    wait_until,
)

import retrodream
from retrodream import UserError
from retrodream.training.run import Run
from retrodream.training.trainer import Trainer


def assert_same_run(actual, expected):
    def read_chunks(run):
        return sorted(read_directory_files(run.path / "data").values())

    def read_scores(run):
        return [(row["steps"], row["score"]) for row in run.read_log("episodes.jsonl")]

    assert_same_weights(actual, expected)
    assert actual.evaluation["episodes"] == expected.evaluation["episodes"]
    assert read_chunks(actual) == read_chunks(expected)
    assert read_scores(actual) == read_scores(expected)


@pytest.mark.parametrize("experience_source", ["auto", "dream"])
@pytest.mark.parametrize("algorithm", ["q_learning", "actor_critic", "cma"])
def test_interrupted_run_equals_an_uninterrupted_one(tmp_path, monkeypatch, algorithm, experience_source):
    """The run is interrupted repeatedly, in every stage, each time one step after a checkpoint."""
    overrides = {f"{model}.{kind}_updates": 3 for model in ("vision", "memory") for kind in ("first", "round")}
    overrides |= {
        "controller.learner": algorithm,
        "controller.where": experience_source,
        "controller.hidden": [],
        "dream.batches": 4,
        "search.rollouts": 2,
        "search.generations": 2,
        "q_learning": {"round_steps": 600, "segment": 12, "replay_steps": 1000},
        "actor_critic.round_steps": 600,
        "actor_critic.segment": 12,  # enough segments for a decision on Dyna updates
        "data.first_steps": 700,
    }
    uninterrupted = train_tiny_run(RING_WALK_TASK, tmp_path / "uninterrupted", overrides)
    call_count = 0

    def save_then_interrupt(trainer):
        nonlocal call_count
        call_count += 1
        if call_count % 4 == 3:
            trainer.save_checkpoint()
        elif call_count % 4 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "save_checkpoint_if_due", save_then_interrupt)
    for attempt in range(40):
        try:
            resumed = train_tiny_run(RING_WALK_TASK, tmp_path / "resumed", overrides)
            break
        except KeyboardInterrupt:
            assert attempt < 39
    assert attempt >= 4
    assert_same_run(resumed, uninterrupted)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_signaled_command_leaves_no_worker_and_resumes_with_its_overrides(tmp_path, signal_number):
    overrides, directory = TINY_OVERRIDES | {"rounds": 4, "game.max_steps": 150, "vision.beta": 3}, tmp_path / "stopped"
    args = ["train", "airstriker", "--run", directory, "--workers", 1]
    process = start_cli_process(*args, "--preset", "debug", *format_set_flags(overrides))
    for line in process.stderr:
        if line.startswith("round 2 controller"):
            break
    workers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    assert workers and process.returncode
    wait_until(lambda: all(map(has_exited, workers)))
    result = run_cli(*args)
    assert result.exit_code == 0 and "resuming" in result.stderr
    assert_same_run(Run(directory), train_tiny_run("airstriker", tmp_path / "uninterrupted", overrides))


def test_separate_stage_commands_equal_a_single_command(tmp_path):
    for stage_name in ("collect", "vision", "memory"):
        run = train_tiny_run(RING_WALK_TASK, tmp_path / "separate", {"rounds": 1}, stages=stage_name)
        with pytest.raises(UserError, match="no trained controller"):
            retrodream.load(run)
    run = train_tiny_run(RING_WALK_TASK, run, {"rounds": 1}, stages="controller")
    assert_same_run(run, train_tiny_run(RING_WALK_TASK, tmp_path / "single", {"rounds": 1}))
