"""A run's metric and episode logs. Rows are written with a checkpoint, so resuming never duplicates them."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from retrodream.rollout.episodes import EpisodeStats
from retrodream.training.budget import Budget
from retrodream.training.run import EPISODE_LOG, METRIC_LOG, TENSORBOARD_DIRECTORY, Run
from retrodream.training.state import TrainingState
from retrodream.utils.serialization import StateDict

MIN_ROW_INTERVAL_SECONDS = 2


class MetricsLogger:
    def __init__(self, run: Run, state: TrainingState, budget: Budget) -> None:
        self._run, self._state, self._budget = run, state, budget
        self._pending_rows: dict[str, list[dict[str, Any]]] = {METRIC_LOG: [], EPISODE_LOG: []}
        self._file_sizes: dict[str, int] = {}
        self._last_row_times: dict[str, float] = {}
        self._events_writer: EventsWriter | None = None

    def log_metrics(self, stage_name: str, metrics: Mapping[str, Any], is_forced: bool = False) -> None:
        now = self._budget.get_elapsed_seconds()
        if is_forced or now - self._last_row_times.get(stage_name, -math.inf) >= MIN_ROW_INTERVAL_SECONDS:
            self._last_row_times[stage_name] = now
            row = self._get_timestamp() | {"round": self._state.iteration.index, "stage": stage_name}
            self._pending_rows[METRIC_LOG].append(row | {name: float(value) for name, value in metrics.items()})

    def log_episodes(self, episodes: Iterable[EpisodeStats]) -> None:
        self._pending_rows[EPISODE_LOG] += [
            self._get_timestamp()
            | {"level": e.spec.level, "score": e.score, "length": e.step_count}
            | {"life_loss_count": e.life_loss_count, "won": e.won}
            for e in episodes
        ]

    def has_episodes(self) -> bool:
        return bool(self._pending_rows[EPISODE_LOG] or self._file_sizes.get(EPISODE_LOG))

    def state_dict(self) -> StateDict:
        """Write the pending rows, and return the files' sizes."""
        if self._events_writer is None:  # not SummaryWriter, whose thread would hide a full disk
            directory = self._run.path.resolve() / TENSORBOARD_DIRECTORY
            directory.mkdir(exist_ok=True)
            self._events_writer = EventsWriter(str(directory / "events"))
        for row in self._pending_rows[METRIC_LOG]:
            for name in row.keys() - {"minutes", "round", "stage"}:
                summary, step = scalar(f"{row['stage']}/{name}", row[name]), round(row["minutes"] * 60)
                self._events_writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._events_writer.flush()
        for name, rows in self._pending_rows.items():
            self._file_sizes[name] = self._run.append_to_log(name, self._file_sizes.get(name, 0), rows)
            rows.clear()
        return dict(self._file_sizes)

    def load_state_dict(self, state: StateDict) -> None:
        self._file_sizes = state

    def close(self) -> None:
        if self._events_writer:
            self._events_writer.close()

    def _get_timestamp(self) -> dict[str, Any]:
        return {"minutes": round(self._budget.get_elapsed_seconds() / 60, 4), "steps": self._state.step_count}
