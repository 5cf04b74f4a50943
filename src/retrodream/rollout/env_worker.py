"""The worker process, which steps environments and resizes their frames. It does not import torch."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cv2
import numpy as np

from retrodream.envs.base import Env, EnvFamily, StepResult
from retrodream.rollout.episodes import EpisodeSpec
from retrodream.rollout.shared_buffers import SharedBuffers
from retrodream.utils.errors import UserError


class EnvWorker:
    """The parent process calls these methods through `WorkerHandle`."""

    def __init__(self) -> None:
        self._envs: dict[int, Env] = {}

    def load_env_family(self, search_path: list[str], env_family: bytes, buffers: tuple[int, np.dtype] | None) -> None:
        sys.path[:] = search_path  # the family may refer to the user's modules
        self._env_family: EnvFamily = pickle.loads(env_family)  # from the parent's pipe, never from a file
        if buffers:
            self._buffers = SharedBuffers(*buffers)

    def reset_and_step(self, resets: list[tuple[int, EpisodeSpec]], env_indices: list[int]) -> None:
        for env_index, spec in resets:
            if env_index not in self._envs:
                self._envs[env_index] = self._env_family.create_env(spec.level)
            self._envs[env_index].reset(spec.level, spec.seed, spec.start)
            self._write_result(env_index, StepResult(0))
        for env_index in env_indices:
            self.apply_actions(env_index, self._buffers.actions[env_index : env_index + 1])

    def apply_actions(self, env_index: int, actions: np.ndarray) -> None:
        """Take `actions` [T, A], or as many of them as the episode lasts."""
        env = self._envs[env_index]
        for action in actions:
            result = env.step(env.spec.actions.to_env_action(action))
            if result.done:
                break
        self._write_result(env_index, result)

    def get_screen(self, env_index: int) -> np.ndarray:
        return self._envs[env_index].get_screen()

    def start_demonstration(self, *arguments: Any) -> None:
        self._demonstration_chunks = self._env_family.replay_demonstration(*arguments)

    def read_demonstration_chunk(self) -> Any:
        return next(self._demonstration_chunks, None)

    def close(self) -> None:
        for env in self._envs.values():
            env.close()

    def _write_result(self, env_index: int, result: StepResult) -> None:
        self._buffers.results[env_index] = result
        if not result.done:
            self._buffers.frames[env_index] = self._envs[env_index].get_observation(self._buffers.frames.shape[1])


def serve_calls(connection: Connection) -> None:
    worker = EnvWorker()
    try:
        while True:
            method, arguments = connection.recv()
            reply: tuple[str, Any]
            try:
                reply = "ok", getattr(worker, method)(*arguments)
            except UserError as error:
                reply = "user_error", str(error)
            except Exception:
                reply = "failed", "".join(traceback.format_exc().splitlines(keepends=True)[-8:])
            connection.send(reply)
    except (EOFError, OSError):  # the parent closed the connection or exited
        worker.close()


def _exit_with_parent(parent_pid: int) -> None:
    """A hung environment never notices the closed pipe, so kill the whole process group."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    serve_calls(Connection(int(sys.argv[1])))
