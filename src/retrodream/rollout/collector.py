"""The rollout loop: many episodes in parallel, with one forward pass for each group of them."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NamedTuple, Self

import numpy as np

from retrodream.config.schema import Config
from retrodream.data.transitions import TransitionBatch
from retrodream.envs.base import EnvFamily
from retrodream.models.policy import Policy, PolicyInput, create_policy_rng
from retrodream.rollout.episodes import EpisodeSpec, EpisodeStats
from retrodream.rollout.worker_pool import WorkerPool
from retrodream.utils.device import DeviceContext, get_cpu_count, use_thread_count
from retrodream.utils.serialization import StateDict

ISOLATED_ENVS_PER_WORKER = 6  # each is a process, which costs memory


class RolloutResult(NamedTuple):
    finished: list[EpisodeStats]
    batch: TransitionBatch


class Collector(ABC):
    """Runs episodes, on this machine or on a cluster."""

    env_count: int

    @abstractmethod
    def set_policy(self, policy: Policy) -> None:
        """Use a snapshot of `policy`, in running episodes too."""

    @abstractmethod
    def publish_weights(self, weights: Any) -> None:
        """Update the snapshot through `Policy.load_weights`, which is cheaper than `set_policy`."""

    @abstractmethod
    def submit_episodes(self, specs: Iterable[EpisodeSpec]) -> None: ...

    @abstractmethod
    def collect_rollout(
        self, step_count: int, seconds: float = math.inf, with_features: bool = False, with_frames: bool = False
    ) -> RolloutResult:
        """Advance every environment by up to `step_count` steps, and by at least one whatever `seconds` is."""

    @abstractmethod
    def list_pending_episodes(self) -> list[EpisodeStats]:
        """Return the episodes that are running or queued."""

    @abstractmethod
    def cancel_episodes(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def state_dict(self) -> StateDict:
        return {"running": [], "queued": [asdict(episode.spec) for episode in self.list_pending_episodes()]}

    def load_state_dict(self, state: StateDict) -> None:
        specs = [saved["episode"]["spec"] for saved in state["running"]] + state["queued"]
        self.submit_episodes(EpisodeSpec(**spec) for spec in specs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalCollector(Collector):
    """While the workers step one group of environments, the policy selects actions for the other."""

    def __init__(
        self,
        env_family: EnvFamily,
        config: Config,
        device: DeviceContext,
        worker_count: int | None = None,
        env_count: int | None = None,
        group_count: int = 2,
    ) -> None:
        self.spec, self._config, self._device, cpu_count = env_family.spec, config.rollout, device, get_cpu_count()
        self._thread_count = max(1, cpu_count // 4) if device.device.type == "cpu" and group_count > 1 else 1
        worker_count = worker_count or (cpu_count if cpu_count <= 4 else cpu_count - self._thread_count)
        is_isolated = env_family.requires_isolation or config.rollout.isolate
        self.env_count = env_count or max(config.rollout.slots, 4 * worker_count * (worker_count > 8))
        if is_isolated:
            self.env_count = min(self.env_count, max(2, worker_count) * ISOLATED_ENVS_PER_WORKER)
        self._groups = [range(group, self.env_count, group_count) for group in range(group_count)]
        self.pool = WorkerPool(env_family, config, self.env_count, group_count, worker_count, is_isolated)
        self._queue: deque[EpisodeSpec] = deque()
        self._running: dict[int, EpisodeStats] = {}
        self._rngs: dict[int, np.random.Generator] = {}
        self._states = np.zeros((self.env_count, 0), np.float32)

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy.copy_for_inference(self._device)
        if self._states.shape[1] != policy.state_size:
            self._states = np.zeros((self.env_count, policy.state_size), np.float32)

    def publish_weights(self, weights: Any) -> None:
        self._policy.load_weights(weights)

    def submit_episodes(self, specs: Iterable[EpisodeSpec]) -> None:
        self._queue.extend(specs)

    def collect_rollout(
        self, step_count: int, seconds: float = math.inf, with_features: bool = False, with_frames: bool = False
    ) -> RolloutResult:
        deadline = time.monotonic() + seconds
        result = RolloutResult([], self._allocate_batch(step_count, with_features, with_frames))
        with use_thread_count(self._thread_count):
            for step_index in range(step_count):
                for group in range(len(self._groups)):
                    self._receive_results(group, step_index - 1, result)
                    self._dispatch_actions(group, step_index, result.batch)
                if not self._running or (step_index and time.monotonic() > deadline):
                    break
            for group, env_indices in enumerate(self._groups):
                self._receive_results(group, step_index, result)
                running = [env_index for env_index in env_indices if env_index in self._running]
                if running and result.batch.features is not None:  # to bootstrap from
                    inputs = self._create_policy_input(running, np.zeros((len(running), self.spec.actions.size)))
                    result.batch.features[step_index + 1, running] = self._policy.select_actions(inputs).features
        return result

    def list_pending_episodes(self) -> list[EpisodeStats]:
        return [*self._running.values(), *map(EpisodeStats, self._queue)]

    def cancel_episodes(self) -> None:
        self._queue.clear()
        for env_index in list(self._running):
            self._release_env(env_index)

    def state_dict(self) -> StateDict:
        running = [
            {
                "env_index": env_index,
                "episode": asdict(episode),
                "state": self._states[env_index].copy(),
                "actions": np.array(self.pool.action_history[env_index], np.float32),
            }
            for env_index, episode in self._running.items()
        ]
        return {"running": running, "queued": [asdict(spec) for spec in self._queue]}

    def load_state_dict(self, state: StateDict) -> None:
        restored = {saved["env_index"]: saved for saved in state["running"] if saved["env_index"] < self.env_count}
        super().load_state_dict(state | {"running": [s for s in state["running"] if s["env_index"] not in restored]})
        if restored:
            self._states = np.zeros((self.env_count, len(state["running"][0]["state"])), np.float32)
        for env_index, saved in restored.items():
            self._assign_env(env_index, EpisodeStats.from_fields(saved["episode"]))
            self._rngs[env_index].random((len(saved["actions"]), self.spec.actions.size))
            self._states[env_index] = saved["state"]
        self.pool.restore_episodes({index: (self._running[index].spec, s["actions"]) for index, s in restored.items()})
        for env_index in restored:
            if self.pool.buffers.read_result(env_index).done:  # an environment that ignores its seed ended early
                self._queue.appendleft(self._release_env(env_index).spec)

    def close(self) -> None:
        self.pool.close()

    def _dispatch_actions(self, group: int, step_index: int, batch: TransitionBatch) -> None:
        """Select actions for the group's running episodes, start new ones in its idle environments, and send both."""
        running = [env_index for env_index in self._groups[group] if env_index in self._running]
        rows = step_index, running
        actions = batch.actions[rows]
        if running:
            uniform_noise = np.array([self._rngs[env_index].random(actions.shape[1]) for env_index in running])
            inputs = self._create_policy_input(running, uniform_noise)
            actions[:], self._states[running], features, auxiliary_states = self._policy.select_actions(inputs)
            batch.valid_mask[rows], batch.is_first[rows], batch.actions[rows] = True, inputs.step_counts == 0, actions
            optional_columns = batch.observations, batch.features, batch.auxiliary_states
            for column, values in zip(optional_columns, (inputs.frames, features, auxiliary_states)):
                if column is not None:
                    column[rows] = values
        resets: list[tuple[int, EpisodeSpec]] = []
        for env_index in self._groups[group]:
            # With few episodes queued, leave half to the other group, so that the two overlap.
            if env_index not in self._running and len(self._queue) > len(resets) * (group + 1 < len(self._groups)):
                resets.append((env_index, self._queue.popleft()))
                self._assign_env(env_index, EpisodeStats(resets[-1][1]))
        self.pool.send_commands(group, resets, running, actions)

    def _receive_results(self, group: int, step_index: int, rollout: RolloutResult) -> None:
        if step_index < 0:
            return
        self.pool.wait_for_group(group)
        batch = rollout.batch
        for env_index in self._groups[group]:
            row = step_index, env_index
            if not batch.valid_mask[row]:
                continue
            episode, result = self._running[env_index], self.pool.buffers.read_result(env_index)
            batch.rewards[row], batch.life_lost[row] = result.reward, result.life_lost
            batch.shaped_rewards[row] = episode.record_step(result, self._config)
            if (
                result.done
                or episode.has_stalled
                or episode.step_count >= (episode.spec.max_steps or self.spec.max_steps)
            ):
                batch.terminated[row], batch.truncated[row] = result.terminated, not result.terminated
                if episode.spec.records_actions:
                    episode.actions = np.array(self.pool.action_history[env_index][: episode.max_score_step])
                rollout.finished.append(self._release_env(env_index))

    def _create_policy_input(self, env_indices: list[int], uniform_noise: np.ndarray) -> PolicyInput:
        episodes = [self._running[env_index] for env_index in env_indices]
        return PolicyInput(
            self.pool.buffers.frames[env_indices],
            self._states[env_indices],
            uniform_noise.astype(np.float32),
            np.array([episode.step_count for episode in episodes]),
            np.array([episode.score for episode in episodes]),
            np.array([episode.spec.candidate for episode in episodes]),
        )

    def _assign_env(self, env_index: int, episode: EpisodeStats) -> None:
        self._running[env_index], self._rngs[env_index] = episode, create_policy_rng(episode.spec.seed)
        self._states[env_index] = 0

    def _release_env(self, env_index: int) -> EpisodeStats:
        self.pool.release_env(env_index)
        return self._running.pop(env_index)

    def _allocate_batch(self, step_count: int, with_features: bool, with_frames: bool) -> TransitionBatch:
        def allocate(step_count: int, size: int) -> np.ndarray:
            return np.zeros((step_count, self.env_count, size), np.float32)

        return TransitionBatch.create(
            allocate(step_count, self.spec.actions.size),
            observations=np.zeros((step_count, *self.pool.buffers.frames.shape), np.uint8) if with_frames else None,
            features=allocate(step_count + 1, self._policy.feature_size) if with_features else None,
            auxiliary_states=allocate(step_count, self._policy.auxiliary_size) if with_features else None,
        )
