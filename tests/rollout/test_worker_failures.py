import os
import signal
from functools import partial

import psutil
import pytest
from helpers import (
    BANDIT_TASK,
    assert_same_weights,
    create_collector,
    has_exited,
    run_cli,
    start_cli_process,
    train_tiny_run,
    wait_until,
)
from toy import FaultInjectionEnv

from retrodream.rollout.episodes import EpisodeSpec
from retrodream.rollout.scripted_policies import RandomPolicy


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_killed_or_unresponsive_worker_is_replaced_and_no_episode_changes(signal_number, caplog):
    def collect_results(should_signal):
        with create_collector("airstriker", {"rollout.patience": 3}) as collector:
            collector.set_policy(RandomPolicy(collector.spec.actions))
            collector.submit_episodes(EpisodeSpec("Level1", seed, max_steps=100) for seed in range(4))
            collector.collect_rollout(70)
            [worker] = collector.pool.workers.values()
            if should_signal:
                os.kill(worker.process.pid, signal_number)
            finished = collector.collect_rollout(50).finished
        assert worker.process.poll() is not None
        return [(episode.spec.seed, episode.score, episode.step_count) for episode in finished]

    assert collect_results(should_signal=True) == collect_results(should_signal=False) != []
    assert "Replacing a worker" in caplog.text


@pytest.mark.parametrize("fault", ["die", "raise"])
def test_single_environment_failure_does_not_change_the_trained_weights(tmp_path, fault):
    run = train_tiny_run(partial(FaultInjectionEnv, fault, tmp_path / "marker"), tmp_path / "faulty")
    assert (tmp_path / "marker").exists()
    assert_same_weights(run, train_tiny_run(BANDIT_TASK, tmp_path / "reference"))


def test_repeated_environment_failure_exits_1_with_its_exception():
    result = run_cli("train", "gym:toy:Crashing-v0", "--preset", "debug", "--workers", 1)
    assert result.exit_code == 1 and "ZeroDivisionError: injected fault" in result.stderr


def test_unresponsive_worker_exits_when_its_parent_is_killed(tmp_path):
    (tmp_path / "hanging.py").write_text(
        "import gymnasium, toy\n"
        "gymnasium.register('Hanging-v0', toy.FaultInjectionEnv, kwargs={'fault': 'freeze', 'marker': 'marker'})"
    )
    process = start_cli_process("baseline", "gym:hanging:Hanging-v0", "--workers", 1)
    wait_until((tmp_path / "marker").exists)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.communicate()
    assert workers
    wait_until(lambda: all(map(has_exited, workers)))
