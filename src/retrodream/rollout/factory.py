"""Selects the local or the Ray collector."""

from retrodream.config.schema import Config
from retrodream.envs.base import EnvFamily
from retrodream.rollout.collector import Collector, LocalCollector
from retrodream.utils.device import DeviceContext
from retrodream.utils.errors import UserError

MAX_WORKER_COUNT = 1024


def create_collector(
    env_family: EnvFamily, config: Config, device: DeviceContext, worker_count: int | None, cluster: str | None
) -> Collector:
    if worker_count is not None and not 1 <= worker_count <= MAX_WORKER_COUNT:
        raise UserError(f"--workers must be from 1 to {MAX_WORKER_COUNT}, not {worker_count}.")
    if cluster is None:
        return LocalCollector(env_family, config, device, worker_count)
    from retrodream.rollout.ray_collector import RayCollector  # Ray is an extra

    return RayCollector(env_family, config, cluster, worker_count)
