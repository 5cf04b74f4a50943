"""The parent's side of a worker process. Every call has a timeout."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from retrodream.envs.base import EnvFamily
from retrodream.utils.errors import RunError, UserError

STARTUP_TIMEOUT_SECONDS = 120  # importing and creating an environment may take far longer than a step
ENVIRONMENT_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "SDL_AUDIODRIVER": "dummy",
}


class WorkerFailureError(RunError):
    """The worker exited or timed out, or its environment raised an exception."""


class WorkerHandle:
    def __init__(
        self, env_family: EnvFamily, timeout_seconds: float, buffers: tuple[int, np.dtype] | None = None
    ) -> None:
        self._timeout_seconds, self._reply_count = timeout_seconds, 0
        self._setup_arguments: tuple[Any, ...] | None = (sys.path, cloudpickle.dumps(env_family), buffers)
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            # multiprocessing would import the user's main script, and torch, again.
            # In its own process group, the worker gets no Ctrl-C and can be killed with its children.
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "retrodream.rollout.env_worker",
                    str(child_socket.fileno()),
                    str(os.getpid()),
                ],
                pass_fds=[child_socket.fileno(), *([buffers[0]] if buffers else [])],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=os.environ | ENVIRONMENT_VARIABLES,
                process_group=0,
            )
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._set_timeout(max(timeout_seconds, STARTUP_TIMEOUT_SECONDS))

    def send_call(self, method: str, *arguments: Any) -> None:
        """Start a call. If the worker has failed, `receive_result` raises."""
        with contextlib.suppress(OSError):
            if self._setup_arguments:
                self._connection.send(("load_env_family", self._setup_arguments))
                self._setup_arguments = None
            self._connection.send((method, arguments))

    def receive_result(self) -> Any:
        """Return the result of the oldest outstanding call."""
        if self._reply_count == 0:
            self._receive_reply()
        result = self._receive_reply()
        if self._reply_count == 2:
            self._set_timeout(self._timeout_seconds)
        return result

    def call_method(self, method: str, *arguments: Any) -> Any:
        self.send_call(method, *arguments)
        return self.receive_result()

    def close_connection(self) -> None:
        self._connection.close()
        self._socket.close()

    def close(self, grace_seconds: float = 2) -> None:
        self.close_connection()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _receive_reply(self) -> Any:
        try:
            status, result = self._connection.recv()
        except BlockingIOError:
            raise WorkerFailureError(
                f"Worker {self.process.pid} did not reply within rollout.patience={self._timeout_seconds:g} seconds."
            ) from None
        except (EOFError, OSError):
            self.close()
            raise WorkerFailureError(f"Worker {self.process.pid} exited with code {self.process.returncode}.") from None
        self._reply_count += 1
        if status != "ok":
            raise (UserError if status == "user_error" else WorkerFailureError)(result)
        return result

    def _set_timeout(self, seconds: float) -> None:
        timeout = struct.pack("ll", *divmod(max(round(seconds * 1e6), 1), 1_000_000))
        for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, direction, timeout)
