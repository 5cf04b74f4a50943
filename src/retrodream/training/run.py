"""Reads and writes the run directory."""

import json
import logging
import os
import secrets
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import tomli_w
from pydantic import BaseModel, Field

from retrodream import envs
from retrodream.config.loader import read_settings_file, validate_settings
from retrodream.config.schema import Config
from retrodream.data.chunks import Chunk
from retrodream.envs.base import EnvFamily, EnvSpec
from retrodream.models.agent import AgentModel
from retrodream.training.migrations import FORMAT, get_implied_settings, migrate_checkpoint, migrate_chunk
from retrodream.training.state import TrainingState
from retrodream.utils.device import import_state_dict
from retrodream.utils.errors import CorruptDataError, UserError
from retrodream.utils.files import write_atomically
from retrodream.utils.serialization import StateDict, deserialize_state, serialize_state

MANIFEST_FILE, CONFIG_FILE, EVALUATION_FILE, REPORT_FILE = "run.json", "config.toml", "evaluation.json", "report.html"
CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE = "checkpoint.safetensors", "checkpoint.previous.safetensors"
BEST_FILE, SAMPLE_FILE, METRIC_LOG, EPISODE_LOG = "best.safetensors", "sample.chunk", "metrics.jsonl", "episodes.jsonl"
DATA_DIRECTORY, REPLAY_DIRECTORY, STARTS_DIRECTORY, TENSORBOARD_DIRECTORY = "data", "replay", "starts", "tensorboard"
RESERVED_NAMES = (
    *(CONFIG_FILE, EVALUATION_FILE, REPORT_FILE, CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE, BEST_FILE, SAMPLE_FILE),
    *(METRIC_LOG, EPISODE_LOG, DATA_DIRECTORY, REPLAY_DIRECTORY, STARTS_DIRECTORY, TENSORBOARD_DIRECTORY),
)
AGENT_COMPONENTS = ("model", "algorithm", "training_state")
logger = logging.getLogger(__name__)


class Manifest(BaseModel, ser_json_inf_nan="strings"):
    format: int = FORMAT
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    spec: EnvSpec
    world: str | None = None
    store: str | None = None  # without its password
    version: str | None = None  # of the retrodream that created the run
    env_fingerprint: str | None = None  # of the environment function, if there is one


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / MANIFEST_FILE).is_file():
            raise UserError(
                f"{self.path} is not a run: it has no {MANIFEST_FILE}. Give a directory that `retrodream train` wrote."
            )
        self.manifest = _read_manifest(self.path)
        stored_settings = read_settings_file(self.path / CONFIG_FILE)
        self.config = validate_settings(get_implied_settings(self.manifest.format) | stored_settings)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def evaluation(self) -> dict[str, Any] | None:
        """The evaluation that ended training, in the form of `evaluate --json`."""
        path = self.path / EVALUATION_FILE
        return json.loads(path.read_bytes()) if path.exists() else None

    @staticmethod
    def exists(path: Path) -> bool:
        return (path / MANIFEST_FILE).exists() and any((path / name).exists() for name in RESERVED_NAMES)

    @classmethod
    def create(cls, path: Path, config: Config, manifest: Manifest) -> "Run":
        if (path / MANIFEST_FILE).exists():  # only the remains of an interrupted `create` may be replaced
            _read_manifest(path)
        for name in RESERVED_NAMES:
            if (path / name).exists():
                raise UserError(f"{path} is not a run, but it holds a {name}. Choose another directory with --run.")
        write_atomically(path / MANIFEST_FILE, manifest.model_dump_json().encode())
        _write_config(path, config)
        return cls(path)

    def is_empty(self) -> bool:
        """Return whether the run holds no data, metrics or agent, as after a first command that failed."""
        paths = [*self.path.glob(f"{DATA_DIRECTORY}/*.chunk")]
        paths += [self.path / name for name in (BEST_FILE, METRIC_LOG, EPISODE_LOG)]
        has_files = any(path.exists() and path.stat().st_size for path in paths)
        return not has_files and not self.load_training_state().step_count

    def delete_files(self) -> None:
        for path in (self.path / name for name in (*RESERVED_NAMES, MANIFEST_FILE)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def save_config(self) -> None:
        """Write every setting. From here on the run is in the current format."""
        _write_config(self.path, self.config)
        self.manifest.format = FORMAT
        write_atomically(self.path / MANIFEST_FILE, self.manifest.model_dump_json().encode())

    def create_env_family(self, env_function: Callable[[], Any] | None = None) -> EnvFamily:
        env_family = envs.create_env_family(env_function or self.config.task, self.config.game, self.manifest.spec)
        self.check_action_space(env_family)
        return env_family

    def check_action_space(self, env_family: EnvFamily) -> None:
        expected, actual = self.manifest.spec, env_family.spec
        if (expected.actions, expected.repeat) != (actual.actions, actual.repeat):
            raise UserError(
                f"{self.path} has actions {expected.actions.names} with repeat {expected.repeat}, but "
                f"{env_family.name} has {actual.actions.names} with repeat {actual.repeat}. "
                "Use a run that was trained on this game."
            )

    def save_checkpoint(self, checkpoint: StateDict) -> None:
        next_path, path = self.path / ".next.safetensors", self.path / CHECKPOINT_FILE
        write_atomically(next_path, serialize_state(checkpoint))
        if path.exists():
            path.replace(self.path / PREVIOUS_CHECKPOINT_FILE)
        next_path.replace(path)

    def load_checkpoint(self) -> StateDict | None:
        return self._load_first_valid(CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE)

    def load_training_state(self) -> TrainingState:
        state = TrainingState()
        if checkpoint := self.load_checkpoint():
            state.load_state_dict(checkpoint["training_state"])
        return state

    def rename_corrupt_checkpoint(self) -> None:
        """Otherwise the next checkpoint would rotate the corrupt one over the last valid one."""
        try:
            self._load_first_valid(CHECKPOINT_FILE)
        except CorruptDataError:
            (self.path / CHECKPOINT_FILE).replace(self.path / "checkpoint.corrupt.safetensors")

    def has_best_agent(self) -> bool:
        return (self.path / BEST_FILE).exists()

    def save_best_agent(self, agent_state: StateDict) -> None:
        (self.path / EVALUATION_FILE).unlink(missing_ok=True)  # it scored the previous agent
        write_atomically(self.path / BEST_FILE, serialize_state(agent_state))

    def update_best_predictor(self, weights: StateDict) -> None:
        """Replace the best agent's frame predictor with the one in `weights`. Its policy does not depend on it."""
        if self.has_best_agent():
            state = self._load_first_valid(BEST_FILE, CHECKPOINT_FILE) or {}
            state["model"] |= {name: array for name, array in weights.items() if name.startswith("predictor.")}
            write_atomically(self.path / BEST_FILE, serialize_state({name: state[name] for name in AGENT_COMPONENTS}))

    def load_best_state(self) -> StateDict | None:
        return self._load_first_valid(BEST_FILE)

    def load_best_agent(self, required_stage: str = "controller") -> tuple[AgentModel, StateDict]:
        """Return the best agent, or else the latest, and the state that was saved with it."""
        state = self._load_first_valid(BEST_FILE, CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE)
        if state is None or required_stage not in state["training_state"]["trained_stages"]:
            command = shlex.join(["retrodream", "train", self.config.task, "--run", str(self.path)])
            if self.config.task.startswith(envs.FUNCTION_PREFIX):
                command = f"retrodream.train(make_env, run={str(self.path)!r})"
            raise UserError(f"{self.path} has no trained {required_stage} yet. Continue with: {command}")
        model = AgentModel(self.config, self.manifest.spec)
        self.load_weights(model, state["model"])
        return model.eval(), state

    def load_weights(self, model: AgentModel, arrays: StateDict) -> None:
        try:
            import_state_dict(model, arrays)
        except RuntimeError as error:
            raise UserError(f"The weights do not fit {self.path / CONFIG_FILE}. Undo any edit of its sizes.") from error

    def has_sample_chunk(self) -> bool:
        return (self.path / SAMPLE_FILE).exists()

    def save_sample_chunk(self, chunk: Chunk) -> None:
        write_atomically(self.path / SAMPLE_FILE, chunk.to_bytes())

    def load_sample_chunk(self) -> Chunk:
        """Return one chunk of training data, so that imagination and reports need no store."""
        if not self.has_sample_chunk():
            raise UserError(f"{self.path} has no frames to dream from yet. Train it further.")
        return Chunk.from_bytes((self.path / SAMPLE_FILE).read_bytes(), self.path / SAMPLE_FILE, migrate_chunk)

    def save_start_states(self, digest: str, start_states: StateDict) -> None:
        write_atomically(self.path / STARTS_DIRECTORY / f"{digest}.safetensors", serialize_state(start_states))

    def load_start_states(self) -> StateDict:
        paths = sorted((self.path / STARTS_DIRECTORY).glob("*.safetensors"))
        return {name: state for path in paths for name, state in deserialize_state(path.read_bytes(), path).items()}

    def save_evaluation(self, result: dict[str, Any]) -> None:
        write_atomically(self.path / EVALUATION_FILE, json.dumps(result).encode())

    def append_to_log(self, name: str, size: int, rows: list[dict[str, Any]]) -> int:
        """Write `rows` after the first `size` bytes, replacing what a killed run left there. Return the new size."""
        with (self.path / name).open("ab") as file:
            file.truncate(min(size, file.tell()))
            file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
            file.flush()
            os.fsync(file.fileno())
        return (self.path / name).stat().st_size

    def read_log(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.read_complete_lines(name).splitlines()]

    def read_complete_lines(self, name: str) -> bytes:
        content = (self.path / name).read_bytes() if (self.path / name).exists() else b""
        return content[: content.rfind(b"\n") + 1]  # the last line may be partly written

    def _load_first_valid(self, *names: str) -> StateDict | None:
        first_error = None
        for path in [self.path / name for name in names]:
            try:
                state = deserialize_state(path.read_bytes(), path)
            except FileNotFoundError:
                continue
            except CorruptDataError as error:
                first_error = first_error or error
                continue
            if first_error:
                logger.warning("%s. Using %s instead.", first_error, path.name)
            return migrate_checkpoint(state)
        if first_error:
            raise CorruptDataError(
                f"{first_error}, and no earlier copy is valid. Restore it, or start a new run with --run."
            )
        return None


@contextmanager
def lock_run_directory(path: Path) -> Iterator[None]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is writing to {path}. Wait for it, or use another --run.") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot use {path} as a directory: {error.strerror}. Choose another with --run.") from None
    with lock:
        yield


def _read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise UserError(
                f"{directory} is in format {fields['format']}, and this retrodream reads up to {FORMAT}. "
                "Upgrade retrodream."
            )
        return Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError) as error:
        raise CorruptDataError(f"{path} is corrupt, or is not retrodream's. Choose another --run.") from error


def _write_config(directory: Path, config: Config) -> None:
    write_atomically(directory / CONFIG_FILE, tomli_w.dumps(config.model_dump(mode="json", exclude_none=True)).encode())
