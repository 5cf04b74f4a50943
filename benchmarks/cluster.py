"""Two Ray nodes on this machine against local collection, and the driver's cost per episode.

As root, with iproute2, the second node gets its own network namespace.
"""

import contextlib
import os
import pickle
import shutil
import subprocess
import time
from typing import NamedTuple

from common import print_result  # isort: skip  (first: it adds the tests to sys.path)
from servers import RayCluster

from retrodream import envs
from retrodream.config.loader import resolve_config
from retrodream.models.agent import AgentModel
from retrodream.models.policy_head import Exploration
from retrodream.rollout import scoring
from retrodream.rollout.factory import create_collector
from retrodream.utils.device import DeviceContext

HEAD_HOST, NODE_HOST = "10.213.0.1", "10.213.0.2"
MEASUREMENT_SECONDS, WORKER_COUNT = 12, 2


class CollectionCost(NamedTuple):
    steps_per_second: float
    mean_episode_steps: float
    received_bytes_per_episode: float
    sent_bytes_per_episode: float
    driver_seconds_per_episode: float
    driver_busy_fraction: float


@contextlib.contextmanager
def start_two_nodes():
    use_namespace = os.geteuid() == 0 and shutil.which("ip")
    print("in separate network namespaces" if use_namespace else "on the loopback")
    with contextlib.ExitStack() as stack:
        if use_namespace:
            stack.callback(subprocess.run, ["ip", "netns", "delete", "retrodream"])
            for arguments in (
                "netns add retrodream",
                "link add rd-head type veth peer name rd-node netns retrodream",
                f"addr add {HEAD_HOST}/30 dev rd-head",
                "link set rd-head up",
                f"-n retrodream addr add {NODE_HOST}/30 dev rd-node",
                "-n retrodream link set rd-node up",
                "-n retrodream link set lo up",
            ):
                subprocess.run(["ip", *arguments.split()], check=True)
        cluster = RayCluster(HEAD_HOST) if use_namespace else RayCluster()
        stack.callback(cluster.stop)
        cluster.add_node(*([NODE_HOST, ["ip", "netns", "exec", "retrodream"]] if use_namespace else []))
        yield cluster.address


def measure_collection(address, is_training):
    """Collect as Q(λ) does, with new weights and features for each segment, or as CMA-ES and `evaluate` do."""
    config = resolve_config({"task": "airstriker"})
    env_family = envs.create_env_family("airstriker", config.game)
    model, exploration = AgentModel(config, env_family.spec), Exploration(scale=1)
    rollout_steps = config.q_learning.segment if is_training else scoring.STEPS_PER_PROGRESS_UPDATE
    with create_collector(env_family, config, DeviceContext.select(), WORKER_COUNT, address) as collector:
        collector.set_policy(model.create_policy(exploration))
        collector.submit_episodes(scoring.create_evaluation_specs(["Level1"], 400, 0))
        while collector.collect_rollout(20).batch.valid_mask.shape[1] < config.rollout.slots:
            pass  # until every actor has started
        start_time, start_cpu_time, results = time.monotonic(), time.process_time(), []
        while time.monotonic() - start_time < MEASUREMENT_SECONDS:
            if is_training:
                collector.publish_weights(model.export_policy_weights(exploration))
            results.append(collector.collect_rollout(rollout_steps, with_features=is_training))
        seconds, driver_seconds = time.monotonic() - start_time, time.process_time() - start_cpu_time
    step_count = sum(result.batch.step_count for result in results)
    episode_steps = [episode.step_count for result in results for episode in result.finished]
    mean_episode_steps = sum(episode_steps) / len(episode_steps)
    episode_count = step_count / mean_episode_steps
    sent_bytes = is_training * len(results) * len(pickle.dumps(model.export_policy_weights(exploration)))
    return CollectionCost(
        step_count / seconds,
        mean_episode_steps,
        len(pickle.dumps(results)) / episode_count,
        sent_bytes / episode_count,
        driver_seconds / episode_count,
        driver_seconds / seconds,
    )


def main():
    local_rates = {is_training: measure_collection(None, is_training).steps_per_second for is_training in (False, True)}
    with start_two_nodes() as address:
        for is_training, name in ((False, "evaluation"), (True, "Q(lambda)")):
            cost = measure_collection(address, is_training)
            print_result(f"{name}: local", local_rates[is_training], "steps/s")
            print_result(f"{name}: two nodes", cost.steps_per_second, "steps/s", local_rates[is_training])
            print_result("  episode length", cost.mean_episode_steps, "steps")
            print_result("  results per episode", cost.received_bytes_per_episode / 1e3, "kB")
            print_result("  weights per episode, to each remote node", cost.sent_bytes_per_episode / 1e3, "kB")
            print_result("  driver time per episode, excluding updates", cost.driver_seconds_per_episode * 1e3, "ms")
            print_result("  estimate: workers that saturate the driver", WORKER_COUNT / cost.driver_busy_fraction, "")


if __name__ == "__main__":
    main()
