"""Environments distributed over worker processes that may fail.

An episode is determined by its spec and its actions, so a replacement worker restores it by replaying them.
"""

import logging
import tempfile
from collections import defaultdict

import numpy as np

from retrodream.config.schema import Config
from retrodream.envs.base import EnvFamily
from retrodream.rollout.episodes import EpisodeSpec
from retrodream.rollout.shared_buffers import SharedBuffers, create_layout
from retrodream.rollout.worker_handle import WorkerFailureError, WorkerHandle
from retrodream.utils.errors import RunError

MAX_ATTEMPTS = 3
REPLAY_STEPS_PER_CALL = 100  # a call must end within the worker's timeout
WorkerKey = tuple[str, int]  # the family's worker key, and an index
logger = logging.getLogger(__name__)


class WorkerPool:
    def __init__(
        self,
        env_family: EnvFamily,
        config: Config,
        env_count: int,
        group_count: int,
        worker_count: int,
        is_isolated: bool,
    ) -> None:
        self._env_family, self._group_count, self._worker_count = env_family, group_count, worker_count
        self._timeout_seconds, self._is_isolated = config.rollout.patience, is_isolated
        self._layout = create_layout(env_count, config.vision.frame_size, env_family.spec.actions.size)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (unlinked, so that a crash leaves nothing behind)
        self._file.write(bytes(self._layout.itemsize))
        self._file.flush()
        self.buffers = SharedBuffers(self._file.fileno(), self._layout)
        self.workers: dict[WorkerKey, WorkerHandle] = {}
        self.action_history: dict[int, list[np.ndarray]] = {}
        self._assignments: dict[int, tuple[WorkerKey, EpisodeSpec]] = {}
        self._awaited_keys: list[set[WorkerKey]] = [set() for _ in range(group_count)]

    def send_commands(
        self, group: int, resets: list[tuple[int, EpisodeSpec]], env_indices: list[int], actions: np.ndarray
    ) -> None:
        """Start the episodes `resets`, and take `actions` [len(env_indices), A] in other environments of `group`."""
        commands: dict[WorkerKey, tuple[list, list]] = defaultdict(lambda: ([], []))
        for env_index, spec in resets:
            commands[self._assign_worker(env_index, spec)][0].append((env_index, spec))
        self.buffers.actions[env_indices] = actions
        for env_index, action in zip(env_indices, actions):
            self.action_history[env_index].append(action)
            commands[self._assignments[env_index][0]][1].append(env_index)
        for key, command in commands.items():
            self._get_worker(key).send_call("reset_and_step", *command)
        self._awaited_keys[group] = set(commands)

    def wait_for_group(self, group: int) -> None:
        """Block until the buffers hold the group's results."""
        while self._awaited_keys[group]:
            key = self._awaited_keys[group].pop()
            try:
                self.workers[key].receive_result()
            except WorkerFailureError as error:
                self._replace_worker(key, error)

    def release_env(self, env_index: int) -> None:
        del self._assignments[env_index], self.action_history[env_index]

    def restore_episodes(self, episodes: dict[int, tuple[EpisodeSpec, np.ndarray]]) -> None:
        """Replay each episode's actions [T, A]."""
        for env_index, (spec, actions) in episodes.items():
            self._assign_worker(env_index, spec)
            self.action_history[env_index] = list(actions)
        for key in {self._assignments[env_index][0] for env_index in episodes}:
            try:
                self._replay_episodes(key)
            except WorkerFailureError as error:
                self._replace_worker(key, error)

    def get_screen(self, env_index: int) -> np.ndarray:
        return self.workers[self._assignments[env_index][0]].call_method("get_screen", env_index)

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close_connection()
        for worker in self.workers.values():
            worker.close()
        self._file.close()

    def _assign_worker(self, env_index: int, spec: EpisodeSpec) -> WorkerKey:
        row, group = divmod(env_index, self._group_count)
        index = env_index if self._is_isolated else (row + group * (self._worker_count // 2)) % self._worker_count
        key = self._env_family.get_worker_key(spec.level), index
        self._assignments[env_index], self.action_history[env_index] = (key, spec), []
        return key

    def _get_worker(self, key: WorkerKey) -> WorkerHandle:
        if key not in self.workers:
            buffer_arguments = self._file.fileno(), self._layout
            self.workers[key] = WorkerHandle(self._env_family, self._timeout_seconds, buffer_arguments)
        return self.workers[key]

    def _replace_worker(self, key: WorkerKey, failure: WorkerFailureError) -> None:
        for keys in self._awaited_keys:
            keys.discard(key)
        for _ in range(MAX_ATTEMPTS - 1):
            self.workers.pop(key).close(grace_seconds=0)
            logger.warning("Replacing a worker: %s", str(failure).strip().splitlines()[-1])
            try:
                return self._replay_episodes(key)
            except WorkerFailureError as error:
                failure = error
        raise RunError(f"{self._env_family.name} failed {MAX_ATTEMPTS} times in a row:\n{failure}")

    def _replay_episodes(self, key: WorkerKey) -> None:
        worker = self._get_worker(key)
        for env_index, (assigned_key, spec) in self._assignments.items():
            if assigned_key == key:
                worker.call_method("reset_and_step", [(env_index, spec)], [])
                history = self.action_history[env_index]
                for start in range(0, len(history), REPLAY_STEPS_PER_CALL):
                    if not self.buffers.read_result(env_index).done:  # one that ignores its seed may end early
                        actions = np.array(history[start : start + REPLAY_STEPS_PER_CALL])
                        worker.call_method("apply_actions", env_index, actions)
