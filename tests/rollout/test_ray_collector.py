import pytest
from helpers import (
    RING_WALK_TASK,
    create_collector,
    create_task_and_config,
    find_free_port,
    run_cli,
    train_tiny_run,
    wait_until,
)
from servers import RayCluster, kill_process_tree

import retrodream
from retrodream.rollout.ray_collector import RayCollector
from retrodream.rollout.scoring import create_evaluation_specs, run_episodes
from retrodream.rollout.scripted_policies import RandomPolicy


@pytest.fixture(scope="module")
def cluster():
    cluster = RayCluster()
    yield cluster
    cluster.stop()


def test_rom_and_weights_are_sent_to_a_node_that_has_neither(tmp_path, cluster, add_sonic_roms):
    add_sonic_roms("sonic1")
    overrides = {"game.max_steps": 30}
    run = train_tiny_run("sonic", tmp_path / "run", overrides, cluster=cluster.address)
    assert run.load_training_state().step_count > 800 and run.load_sample_chunk().frames.any()
    local, remote = (
        retrodream.baseline("sonic", "random", 1, split="test", overrides=overrides, cluster=address, quiet=True)
        for address in (None, cluster.address)
    )
    assert local["episodes"] == remote["episodes"]


def test_added_node_is_used_and_its_loss_changes_no_result(cluster):
    env_family, config = create_task_and_config(RING_WALK_TASK)
    policy, specs = RandomPolicy(env_family.spec.actions), create_evaluation_specs(["default"], 60, seed=0)
    with create_collector(RING_WALK_TASK) as local_collector:
        expected = run_episodes(local_collector, policy, specs)
    with RayCollector(env_family, config, cluster.address, worker_count=None) as collector:
        collector.set_policy(policy)
        batch = collector.collect_rollout(1).batch
        assert batch.valid_mask.shape[1] == 4 and batch.observations is None
        node = cluster.add_node()
        wait_until(lambda: collector.collect_rollout(1).batch.valid_mask.shape[1] == 8)
        collector.submit_episodes(specs)
        finished, batch = collector.collect_rollout(50)
        assert batch.valid_mask.any(0).all()
        kill_process_tree(node)
        while collector.list_pending_episodes():
            finished += collector.collect_rollout(50).finished
        assert collector.env_count == 4
    assert sorted(finished, key=lambda episode: episode.spec.index) == expected


def test_environment_exception_on_a_node_is_reported(cluster):
    result = run_cli("baseline", "gym:toy:Crashing-v0", "--cluster", cluster.address)
    assert result.exit_code == 1 and "injected fault" in result.stderr


def test_unreachable_cluster_error_suggests_ray_start():
    result = run_cli("baseline", RING_WALK_TASK, "--cluster", f"127.0.0.1:{find_free_port()}")
    assert result.exit_code == 2 and "ray start" in result.stderr
