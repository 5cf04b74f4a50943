"""Validates a training command, opens or creates its run, and trains it."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from retrodream import envs
from retrodream.config.loader import FlatConfig, resolve_config, resume_config
from retrodream.config.schema import STAGES, Config
from retrodream.data.dataset import Dataset
from retrodream.envs.base import EnvFamily
from retrodream.envs.fingerprint import compute_env_fingerprint
from retrodream.rollout.factory import create_collector
from retrodream.rollout.scripted_policies import JerkPolicy
from retrodream.training.algorithm_setup import describe_algorithm
from retrodream.training.callbacks import ProgressCallback
from retrodream.training.demonstrations import import_demonstrations
from retrodream.training.final_evaluation import evaluate_best_agent, measure_baselines
from retrodream.training.memory_estimate import check_memory
from retrodream.training.migrations import migrate_chunk
from retrodream.training.run import REPORT_FILE, Manifest, Run, lock_run_directory
from retrodream.training.run_dataset import describe_dataset, get_dataset_name, open_store
from retrodream.training.trainer import Trainer
from retrodream.utils.device import DeviceContext, get_cpu_count, use_thread_count
from retrodream.utils.errors import UserError, make_unknown_name_error

STAGE_DEPENDENCIES = {"vision": ["collect"], "memory": ["collect", "vision"], "controller": ["vision", "memory"]}
EndCallback = Callable[[Run, EnvFamily, float], None]  # also takes the seconds that remain for a report


@dataclass
class TrainOptions:
    task: str | Callable[[], Any]
    overrides: FlatConfig
    path: str | Path | None = None
    stages: Sequence[str] | None = None  # None: the setting `stages`
    world: str | Path | None = None
    recordings: Sequence[str | Path] = ()
    workers: int | None = None
    device: str = "auto"
    cluster: str | None = None
    store: str | None = None
    is_adapting: bool = False  # to a test level, in a temporary run
    start_time: float = field(default_factory=time.monotonic)


def launch_training(options: TrainOptions, callback: ProgressCallback, on_end: EndCallback | None = None) -> Run:
    """`on_end` runs after the final evaluation, within the budget."""
    with ExitStack() as stack:
        trainer = _open_trainer(options, callback, stack)
        run, state, stage_names = trainer.run, trainer.state, trainer.stage_names
        if trainer.budget.is_exhausted() and (
            "controller" in stage_names or "collect" in state.iteration.completed_stages
        ):
            callback.log_message(f"{run.path} has used its budget. A larger --minutes trains it further.")
            if (run.path / REPORT_FILE).exists():  # otherwise it was stopped just before the end
                return run
        else:
            state.finished_budget = None
            run.save_config()
            callback.show_summary(_summarize_run(trainer))
            (run.path / REPORT_FILE).unlink(missing_ok=True)  # it describes the run before this command
            trainer.save_checkpoint()  # from here on, a missing checkpoint means that it was deleted
            if "collect" in stage_names or "controller" in stage_names:
                measure_baselines(trainer)
            trainer.run_iterations()
            if "controller" in stage_names:
                evaluate_best_agent(trainer)
                state.finished_budget = trainer.budget.limits
                trainer.save_checkpoint()
        if on_end:
            on_end(run, trainer.env_family, trainer.budget.get_report_seconds())
    return run


def _open_trainer(options: TrainOptions, callback: ProgressCallback, stack: ExitStack) -> Trainer:
    overrides, env_fingerprint = _collect_overrides(options), compute_env_fingerprint(options.task)
    path = Path(options.path or _choose_default_path(overrides["task"], env_fingerprint)).expanduser()
    if path.exists():
        stack.enter_context(lock_run_directory(path))
    stored_run = Run(path) if Run.exists(path) else None
    # A first command that failed must not block the corrected one.
    replaced_run = stored_run if stored_run and _has_conflict(stored_run, overrides) and stored_run.is_empty() else None
    stored_run = None if replaced_run else stored_run
    world_run = Run(options.world) if options.world and not stored_run else None
    if stored_run:
        config, env_fingerprint = resume_config(stored_run.config, overrides), stored_run.manifest.env_fingerprint
    else:
        if world_run and "controller" in (options.stages or ()):  # a frozen world model stays frozen on resuming
            overrides["stages"] = options.stages
        config = resolve_config(overrides, world_run.config if world_run else None)
    device, source_run = DeviceContext.select(options.device, config.precision), stored_run or world_run
    env_family = envs.create_env_family(options.task, config.game, source_run.manifest.spec if source_run else None)
    _check_options(options, config, env_family, stored_run)
    if source_run:
        source_run.check_action_space(env_family)
    check_memory(config, env_family.spec)
    dataset_name = get_dataset_name(config, env_family.spec, env_fingerprint)
    store = stack.enter_context(closing(open_store(options.store, dataset_name, path, stored_run)))
    collector = stack.enter_context(create_collector(env_family, config, device, options.workers, options.cluster))
    stack.enter_context(use_thread_count(min(get_cpu_count(), options.workers or get_cpu_count())))
    if not path.exists():
        stack.enter_context(lock_run_directory(path))
    if replaced_run:
        replaced_run.delete_files()
    manifest = Manifest(
        spec=env_family.spec,
        world=str(world_run.path.resolve()) if world_run else None,
        store=options.store and store.address,
        version=version("retrodream"),
        env_fingerprint=env_fingerprint,
    )
    run = stored_run or Run.create(path, config, manifest)
    try:
        run.config = config
        dataset = Dataset(store, describe_dataset(config, env_family.spec), run.manifest.id, migrate_chunk)
        stage_names = options.stages or config.stages
        trainer = Trainer(
            run, env_family, device, collector, dataset, callback, stage_names, options.start_time, options.is_adapting
        )
        stack.enter_context(closing(trainer.logger))
        _prepare_trainer(trainer, options.recordings)
    except UserError:
        if not stored_run:  # a rejected command leaves nothing for the corrected one to conflict with
            run.delete_files()
        raise
    return trainer


def _collect_overrides(options: TrainOptions) -> FlatConfig:
    name = envs.get_task_name(options.task)
    if (other_name := options.overrides.get("task", name)) != name and envs.get_task_name(other_name) != name:
        raise UserError(f"The settings are for task {other_name!r}, not {name!r}. Drop one of the two.")
    for stage_name in options.stages or ():
        if stage_name not in STAGES:
            raise make_unknown_name_error("stage", stage_name, STAGES)
    return options.overrides | {"task": name}


def _choose_default_path(task_name: str, env_fingerprint: str | None) -> Path:
    """Return runs/TASK, with a suffix if that run belongs to another function of the same name."""
    path = Path("runs", re.sub(r"[^\w.-]+", "-", task_name))
    suffixed_path = path.with_name(f"{path.name}-{env_fingerprint}")
    is_taken = Run.exists(path) and Run(path).manifest.env_fingerprint not in (None, env_fingerprint)
    return suffixed_path if env_fingerprint and (is_taken or suffixed_path.exists()) else path


def _has_conflict(run: Run, overrides: FlatConfig) -> bool:
    try:
        resume_config(run.config, overrides)
    except UserError:
        return True
    return False


def _check_options(options: TrainOptions, config: Config, env_family: EnvFamily, stored_run: Run | None) -> None:
    if not (config.minutes or config.rounds or config.steps):
        raise UserError("The run has no budget. Give --minutes, or set rounds or steps.")
    for level in env_family.list_levels(names=[*config.game.levels, *config.rollout.curriculum]):
        if level in env_family.splits.get("test", []) and not options.is_adapting:
            raise UserError(f"{level} is a test level, and training never sees those. Try `evaluate --adapt`.")
    if "jerk" in config.data.policies:
        JerkPolicy(env_family.spec.actions)  # raises if the game lacks its buttons
    if not stored_run and "agent" in config.data.policies and not options.world:
        raise UserError("data.policies names the agent, but there is none yet. Give a trained run as --world.")
    if stored_run and options.world and str(Path(options.world).resolve()) != stored_run.manifest.world:
        raise UserError(f"This run has --world {stored_run.manifest.world}. Drop --world, or start a new run.")


def _prepare_trainer(trainer: Trainer, recordings: Sequence[str | Path]) -> None:
    run, state = trainer.run, trainer.state
    if not trainer.load_checkpoint() and run.manifest.world:
        _load_world_run(trainer, Run(run.manifest.world))
    stored_digests = trainer.dataset.list_demonstration_digests()
    state.demonstration_digests = [digest for digest in state.demonstration_digests if digest in stored_digests]
    if recordings:
        import_demonstrations(trainer, recordings)
    if trainer.config.rollout.recording_starts:
        trainer.env_family.start_states = run.load_start_states()
        if not trainer.env_family.start_states:
            raise UserError("rollout.recording_starts needs recordings to start from. Give --recordings.")
    has_data = bool(trainer.dataset.list_names())
    _check_stage_dependencies(trainer, has_data)
    if not has_data and "collect" in trainer.stage_names:
        _reopen_collect_stage(trainer)


def _load_world_run(trainer: Trainer, world_run: Run) -> None:
    """Copy another run's world model, and its policy too if that collects data or is adapted."""
    model, agent_state = world_run.load_best_agent("controller" if trainer.inherits_policy else "memory")
    for name, module in trainer.model.get_components().items():
        if name != "controller":
            module.load_state_dict(model.get_components()[name].state_dict())
    if trainer.inherits_policy:
        try:
            trainer.model.policy_head.load_state_dict(model.policy_head.state_dict())
        except RuntimeError as error:
            raise UserError(
                f"The agent in {world_run.path} has another controller.learner, controller.inputs or controller.hidden."
            ) from error
    if trainer.is_adapting:
        trainer.algorithm.load_state_dict(agent_state["algorithm"])
    trainer.run.save_sample_chunk(world_run.load_sample_chunk())
    trainer.state.trained_stages += ["vision", "memory"]
    if "agent" not in trainer.config.data.policies:
        needs_data = trainer.config.controller.where == "dream"
        trainer.state.iteration.completed_stages += ["vision", "memory", *([] if needs_data else ["collect"])]


def _check_stage_dependencies(trainer: Trainer, has_data: bool) -> None:
    """Reject a stage whose input neither exists nor is about to be produced."""
    available = {*trainer.state.trained_stages, *trainer.stage_names, *(["collect"] if has_data else [])}
    for stage_name, dependencies in STAGE_DEPENDENCIES.items():
        for dependency in dependencies:
            if stage_name in trainer.stage_names and dependency not in available:
                missing, alternative = f"trained {dependency}", ", or give --world"
                if dependency == "collect":
                    missing, alternative = "data", ", or give --recordings" * trainer.env_family.supports_demonstrations
                raise UserError(f"Stage {stage_name} has no {missing}. Add {dependency} to --stages{alternative}.")


def _reopen_collect_stage(trainer: Trainer) -> None:
    """Collect again if the data was deleted and a later stage needs it."""
    state, iteration = trainer.state, trainer.state.iteration
    is_world_model_final = trainer.config.is_single_iteration and "memory" in iteration.completed_stages
    if (state.chunk_count or iteration.index) and not (is_world_model_final and "controller" in trainer.stage_names):
        iteration.completed_stages = [name for name in iteration.completed_stages if name != "collect"]
        iteration.counts_by_stage.pop("collect", None)
        iteration.seconds_by_stage.pop("collect", None)


def _summarize_run(trainer: Trainer) -> dict[str, str]:
    config, env_family, model, seconds = (
        trainer.config,
        trainer.env_family,
        trainer.model,
        trainer.state.elapsed_seconds,
    )
    limits = {"minutes": config.minutes, "rounds": config.rounds, "steps": config.steps}
    budget = ", ".join(f"{value:g} {unit}" for unit, value in limits.items() if value)
    modules = model.get_components()
    level_count = len(env_family.list_levels(names=config.game.levels))
    return {
        "task": f"{env_family.name}, {level_count} level{'s' * (level_count > 1)}"
        + ("" if env_family.spec.verified_rom else ", unverified ROM"),
        "image": env_family.observation_description,
        "preset": f"{config.preset}, seed {config.seed}",
        "run": str(trainer.run.path),
        "budget": budget + f"; resuming after {seconds / 60:.1f} min" * bool(trainer.state.step_count),
        "learner": describe_algorithm(config.controller),
        "weights": ", ".join(f"{name} {sum(p.numel() for p in m.parameters()):,}" for name, m in modules.items()),
        "compute": f"{trainer.device}, {trainer.experience.collector.env_count} parallel environments",
        "data": trainer.dataset.store.address,
    }
