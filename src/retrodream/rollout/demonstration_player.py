"""Replays demonstrations in worker processes, which isolate a crashing emulator."""

from collections.abc import Iterator

from retrodream.envs.base import EnvFamily
from retrodream.envs.demonstrations import DemonstrationChunk, DemonstrationInfo
from retrodream.rollout.worker_handle import WorkerFailureError, WorkerHandle
from retrodream.utils.errors import UserError

CHUNK_TIMEOUT_SECONDS = 120


class DemonstrationPlayer:
    def __init__(self) -> None:
        self._workers: dict[str, WorkerHandle] = {}  # by game, since a process has one emulator

    def iterate_chunks(
        self, env_family: EnvFamily, info: DemonstrationInfo, frame_size: int, for_training: bool
    ) -> Iterator[DemonstrationChunk]:
        """Raise a `UserError` that names the file if it cannot be replayed."""
        if not env_family.can_replay(info):
            raise UserError(
                f"{info.path} cannot be replayed: The ROM of {info.short_game_name} is missing, or {env_family.name} "
                "is another game. Add a ROM with: retrodream rom add PATH"
            )
        if info.game not in self._workers:
            self._workers[info.game] = WorkerHandle(env_family, CHUNK_TIMEOUT_SECONDS)
        worker = self._workers[info.game]
        try:
            worker.call_method("start_demonstration", info, frame_size, for_training)
            chunk = worker.call_method("read_demonstration_chunk")
            while chunk:
                worker.send_call("read_demonstration_chunk")  # the worker continues while the caller compresses
                yield chunk
                chunk = worker.receive_result()
        except (UserError, WorkerFailureError) as error:
            if isinstance(error, WorkerFailureError):
                self._workers.pop(info.game).close(grace_seconds=0)
            raise UserError(f"{info.path} cannot be replayed: {str(error).rstrip('.')}.") from None

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
