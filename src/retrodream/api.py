"""The Python interface. The command line calls the same functions."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retrodream.config.loader import flatten_mapping, read_settings_file
from retrodream.evaluation.evaluate import EvaluationOptions, evaluate_baseline, evaluate_in_imagination, evaluate_run
from retrodream.evaluation.prediction import evaluate_prediction
from retrodream.models.agent import Agent
from retrodream.models.trained_world_model import TrainedWorldModel
from retrodream.reporting.console import ConsoleReporter
from retrodream.reporting.training_end import report_training_end
from retrodream.rollout.scoring import EvaluationResult
from retrodream.training.launch import TrainOptions, launch_training
from retrodream.training.run import Run
from retrodream.utils.device import DeviceContext
from retrodream.utils.errors import UserError

if TYPE_CHECKING:
    from retrodream.models.gym_env import WorldModelEnv

RunPath = str | Path | Run
EnvFunction = Callable[[], Any]


def train(
    task: str | EnvFunction,
    run: RunPath | None = None,
    *,
    preset: str | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    stages: str | Sequence[str] | None = None,
    world: RunPath | None = None,
    recordings: str | Path | Sequence[str | Path] = (),
    workers: int | None = None,
    device: str = "auto",
    cluster: str | None = None,
    store: str | None = None,
    quiet: bool = False,
    started: float | None = None,
) -> Run:
    """Train an agent in the directory `run`, or resume the one that is there.

    `task` is a task name, or a function that returns a Gymnasium environment. `overrides` holds settings by
    name, such as {"vision.beta": 4}. `started` is the `time.monotonic()` from which the budget counts.
    """
    flags = {"preset": preset, "minutes": minutes, "seed": seed}
    settings = (read_settings_file(config) if config else {}) | flatten_mapping(overrides or {})
    stage_names = stages.split(",") if isinstance(stages, str) else stages
    options = TrainOptions(
        task,
        overrides=settings | {name: value for name, value in flags.items() if value is not None},
        path=Path(run) if run else None,
        stages=None if stage_names is None else [name.strip().lower() for name in stage_names],
        world=Path(world) if world else None,
        recordings=_to_list(recordings),
        workers=workers,
        device=device,
        cluster=cluster,
        store=store,
        start_time=started or time.monotonic(),
    )
    with ConsoleReporter(quiet) as console:
        return launch_training(options, console, partial(report_training_end, console))


def load(run: RunPath, device: str = "cpu") -> Agent:
    """Return the run's best agent. One frame at a time is too little work for a GPU, hence the default."""
    model, _ = Run(Path(run)).load_best_agent()
    return Agent(model, DeviceContext.select(device, model.config.precision))


def load_world_model(run: RunPath, device: str = "cpu") -> TrainedWorldModel:
    """Return the run's world model, to encode frames and to predict from your own frames and actions."""
    model, _ = Run(Path(run)).load_best_agent("memory")
    return TrainedWorldModel(model, DeviceContext.select(device, model.config.precision))


def evaluate(
    run: RunPath,
    episodes: int | None = None,
    *,
    seed: int = 0,
    split: str = "train",
    levels: str | Sequence[str] = (),
    adapt: int | None = None,
    adapt_method: str | None = None,
    dream: bool = False,
    prediction: bool = False,
    temperature: float | None = None,
    env: EnvFunction | None = None,
    workers: int | None = None,
    device: str = "auto",
    cluster: str | None = None,
    quiet: bool = False,
) -> EvaluationResult:
    """Score the run's best agent, or with `prediction` its world model.

    `env` is the function that the run was trained with, if any.
    """
    options = EvaluationOptions(episodes, seed, split, _to_list(levels), adapt, workers, device, cluster, adapt_method)
    if dream or temperature is not None:
        if prediction:
            raise UserError(
                "--prediction is measured against the game at temperature 0. Drop --dream and --temperature."
            )
        return evaluate_in_imagination(Run(Path(run)), options, temperature)
    with ConsoleReporter(quiet) as console:
        return (evaluate_prediction if prediction else evaluate_run)(Run(Path(run)), options, env, console)


def baseline(
    task: str | EnvFunction,
    policy: str = "random",
    episodes: int | None = None,
    *,
    seed: int = 0,
    split: str = "train",
    levels: str | Sequence[str] = (),
    adapt: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    quiet: bool = False,
) -> EvaluationResult:
    """Score a policy that needs no training: "random", "jerk" or "hold:RIGHT+B"."""
    options = EvaluationOptions(episodes, seed, split, _to_list(levels), adapt, workers, "cpu", cluster)
    with ConsoleReporter(quiet) as console:
        return evaluate_baseline(task, policy, options, flatten_mapping(overrides or {}), console)


def report(*runs: RunPath, out: str | Path | None = None, env: EnvFunction | None = None) -> Path:
    """Write one page about the runs, by default the first one's `report.html`, and return its path."""
    from retrodream.reporting.report import analyze_run, write_report

    reports = [analyze_run(Run(Path(run)), env_function=env, time_fraction=1 / len(runs)) for run in runs]
    return write_report(reports, out)


def dream_env(
    run: RunPath,
    temperature: float | None = None,
    observation: str = "features",
    render_mode: str | None = "rgb_array",
) -> "WorldModelEnv":
    """Return the run's world model as a `gymnasium.Env`, observed as "features" [z, h] or as "pixels"."""
    from retrodream.models.gym_env import WorldModelEnv
    from retrodream.models.interactive_rollout import InteractiveRollout

    run = Run(Path(run))
    rollout = InteractiveRollout(run.load_best_agent("memory")[0], run.load_sample_chunk(), temperature)
    return WorldModelEnv(rollout, observation, render_mode)


def _to_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Path) else list(value)
