"""The rollout loop in Ray actors, one for each CPU of the cluster."""

import logging
import math
import socket
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from retrodream.config.schema import Config
from retrodream.data.transitions import TransitionBatch
from retrodream.envs.base import EnvFamily
from retrodream.models.policy import Policy
from retrodream.rollout.collector import Collector, LocalCollector, RolloutResult
from retrodream.rollout.episodes import EpisodeSpec, EpisodeStats
from retrodream.rollout.worker_pool import MAX_ATTEMPTS
from retrodream.utils.device import DeviceContext
from retrodream.utils.errors import RunError, UserError, import_extra

ray = import_extra("ray", "ray")

MAX_CALL_SECONDS = 20
NODE_TIMEOUT_SECONDS = 300
EPISODES_PER_ENV = 4  # assigned to an actor: enough to keep it busy, few enough to leave work for a new node
logger = logging.getLogger(__name__)


class RemoteCollector:
    """Runs inference on the node's CPU. Weights and the ROM arrive through Ray; frames leave only as training data."""

    def start_collector(self, env_family: EnvFamily, config: Config, env_count: int) -> None:
        device = DeviceContext.select("cpu", config.precision)
        self._collector = LocalCollector(env_family, config, device, worker_count=1, env_count=env_count, group_count=1)

    def collect_rollout(
        self, must_cancel: bool, policy: Policy | None, weights: Any, specs: list[EpisodeSpec], *arguments: Any
    ) -> tuple[RolloutResult, list[EpisodeStats]]:
        if must_cancel:
            self._collector.cancel_episodes()
        if policy:
            self._collector.set_policy(policy)
        if weights:
            self._collector.publish_weights(weights)
        self._collector.submit_episodes(specs)
        return self._collector.collect_rollout(*arguments), self._collector.list_pending_episodes()


@dataclass
class _RemoteHandle:
    actor: Any
    startup_call: Any  # resolves when the actor is ready, and is None from then on
    policy: Any = None  # the object references that the actor last received
    weights: Any = None
    must_cancel: bool = False
    episodes: list[EpisodeStats] = field(default_factory=list)


class RayCollector(Collector):
    def __init__(self, env_family: EnvFamily, config: Config, address: str, worker_count: int | None) -> None:
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect_to_cluster(address)
        self._env_family, self._config, self._max_actor_count = env_family, config, worker_count or math.inf
        self._envs_per_actor = max(1, config.rollout.slots // 2)
        self._handles: list[_RemoteHandle] = []
        self._queue: deque[EpisodeSpec] = deque()
        self._failed_start_count = 0
        self.env_count = self._envs_per_actor * max(1, self._get_capacity())

    def set_policy(self, policy: Policy) -> None:
        self._policy, self._weights = ray.put(policy.copy_for_inference(DeviceContext.select("cpu", "float32"))), None

    def publish_weights(self, weights: Any) -> None:
        self._weights = ray.put(weights)

    def submit_episodes(self, specs: Iterable[EpisodeSpec]) -> None:
        self._queue.extend(specs)

    def collect_rollout(
        self, step_count: int, seconds: float = math.inf, with_features: bool = False, with_frames: bool = False
    ) -> RolloutResult:
        results: list[RolloutResult] = []
        while not results:
            handles = self._list_ready_handles()
            self.env_count = self._envs_per_actor * len(handles)
            arguments = (step_count, min(seconds, MAX_CALL_SECONDS), with_features, with_frames)
            calls = [self._start_call(*pair, arguments) for pair in zip(handles, self._assign_episodes(handles))]
            # An actor replaces its own unresponsive workers, so the timeout must exceed that.
            timeout = MAX_CALL_SECONDS + (MAX_ATTEMPTS + 1) * self._config.rollout.patience
            ray.wait(calls, num_returns=len(calls), timeout=timeout)
            for handle, call in zip(handles, calls):
                if reply := self._receive_reply(handle, call):
                    results.append(reply[0])
                    handle.episodes = reply[1]
        batch = TransitionBatch.concatenate([result.batch for result in results], axis=1)
        return RolloutResult([episode for result in results for episode in result.finished], batch)

    def list_pending_episodes(self) -> list[EpisodeStats]:
        return [*(episode for handle in self._handles for episode in handle.episodes), *map(EpisodeStats, self._queue)]

    def cancel_episodes(self) -> None:
        self._queue.clear()
        for handle in self._handles:
            handle.episodes, handle.must_cancel = [], True

    def close(self) -> None:
        for handle in self._handles:
            ray.kill(handle.actor)
        if self._owns_connection:
            ray.shutdown()

    def _get_capacity(self) -> int:
        return int(min(ray.cluster_resources().get("CPU", 0), self._max_actor_count))

    def _list_ready_handles(self) -> list[_RemoteHandle]:
        """Start actors on CPUs that have joined. Block only while no actor is ready."""
        deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
        while True:
            for _ in range(self._get_capacity() - len(self._handles)):
                actor = ray.remote(num_cpus=1)(RemoteCollector).remote()
                call = actor.start_collector.remote(self._env_family, self._config, self._envs_per_actor)
                self._handles.append(_RemoteHandle(actor, call))
            for handle in [handle for handle in self._handles if handle.startup_call]:
                if ray.wait([handle.startup_call], timeout=0)[0]:
                    self._receive_reply(handle, handle.startup_call)
                    handle.startup_call = None
            if ready := [handle for handle in self._handles if not handle.startup_call]:
                return ready
            if time.monotonic() > deadline:
                raise RunError(
                    f"The cluster had no free CPU for {NODE_TIMEOUT_SECONDS} s. Add a node, and repeat the command."
                )
            time.sleep(0.05)

    def _assign_episodes(self, handles: list[_RemoteHandle]) -> list[list[EpisodeSpec]]:
        """Give each queued episode to the actor that has the fewest."""
        assigned: list[list[EpisodeSpec]] = [[] for _ in handles]
        loads = np.array([len(handle.episodes) for handle in handles])
        while self._queue and loads.min() < EPISODES_PER_ENV * self._envs_per_actor:
            assigned[loads.argmin()].append(self._queue.popleft())
            loads[loads.argmin()] += 1
        return assigned

    def _start_call(self, handle: _RemoteHandle, specs: list[EpisodeSpec], arguments: tuple) -> Any:
        policy = None if handle.policy is self._policy else self._policy
        weights = None if handle.weights is self._weights else self._weights
        call = handle.actor.collect_rollout.remote(handle.must_cancel, policy, weights, specs, *arguments)
        handle.policy, handle.weights, handle.must_cancel = self._policy, self._weights, False
        handle.episodes = [*handle.episodes, *map(EpisodeStats, specs)]
        return call

    def _receive_reply(self, handle: _RemoteHandle, call: Any) -> Any:
        """Return the call's result. If the actor is lost, queue its episodes again and return None."""
        try:
            reply = ray.get(call, timeout=1)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError | RunError):
                raise error.cause from None
            raise RunError(f"A node failed: {error}") from None
        except ray.exceptions.RayError as error:
            self._failed_start_count += bool(handle.startup_call)
            if self._failed_start_count > MAX_ATTEMPTS * len(self._handles):
                raise RunError(f"Actors do not start. Install the same retrodream on every node.\n{error}") from None
            logger.warning("Lost a Ray actor; its %d episodes will be restarted.", len(handle.episodes))
            ray.kill(handle.actor)
            self._handles = [other for other in self._handles if other is not handle]
            self._queue.extendleft(episode.spec for episode in reversed(handle.episodes))
            return None
        self._failed_start_count *= not handle.startup_call
        return reply


def _connect_to_cluster(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would retry for minutes
            url = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), timeout=5).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot join a Ray cluster at {address} ({error}). Start one with `ray start --head`; give its HOST:PORT."
        ) from None
