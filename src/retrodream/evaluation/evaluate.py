"""The commands `evaluate` and `baseline`."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retrodream import envs
from retrodream.config.loader import FlatConfig, resolve_config
from retrodream.config.schema import Config
from retrodream.data.chunks import SequenceSampler
from retrodream.envs.base import EnvFamily
from retrodream.envs.fingerprint import compute_env_fingerprint
from retrodream.evaluation.adaptation import run_levels
from retrodream.evaluation.fine_tuning import fine_tune_on_level
from retrodream.evaluation.strategies import AdaptationStrategy, JerkStrategy, NoAdaptation, RejectionSamplingStrategy
from retrodream.models.imagination import ImaginationEnv
from retrodream.models.latent_world_model import LatentCache
from retrodream.rollout.episodes import EpisodeStats
from retrodream.rollout.factory import create_collector
from retrodream.rollout.scoring import EvaluationResult, create_evaluation_specs, run_episodes, summarize_episodes
from retrodream.rollout.scripted_policies import ConstantPolicy, JerkPolicy, RandomPolicy
from retrodream.training.algorithm_setup import load_search_distribution
from retrodream.training.callbacks import ProgressCallback
from retrodream.training.launch import TrainOptions
from retrodream.training.migrations import FORMAT
from retrodream.training.run import Run, lock_run_directory
from retrodream.utils.device import DeviceContext
from retrodream.utils.errors import UserError, make_unknown_name_error
from retrodream.utils.files import get_home_directory
from retrodream.utils.seeding import derive_evaluation_seed

DEFAULT_EPISODE_COUNT, EPISODES_PER_LEVEL = 30, 3  # for one level, and for each of several
MAX_EPISODE_COUNT = 100_000
ADAPT_METHODS = ("train", "draw")


@dataclass
class EvaluationOptions:
    episodes: int | None = None
    seed: int = 0
    split: str = "train"
    levels: Sequence[str] = ()
    adapt: int | None = None
    workers: int | None = None
    device: str = "auto"
    cluster: str | None = None
    adapt_method: str | None = None

    def __post_init__(self) -> None:
        if self.episodes is not None and not 1 <= self.episodes <= MAX_EPISODE_COUNT:
            raise UserError(f"--episodes must be from 1 to {MAX_EPISODE_COUNT:,}, not {self.episodes}.")
        if self.adapt is not None and self.adapt < 1:
            raise UserError(f"--adapt must be at least 1 step, not {self.adapt}. The contest gives 1000000.")
        if self.adapt and self.episodes:
            raise UserError("--adapt plays as many episodes as fit in its steps. Drop --episodes.")
        if self.adapt_method and not self.adapt:
            raise UserError("--adapt-method needs a budget. Add --adapt STEPS.")
        if self.adapt_method and self.adapt_method not in ADAPT_METHODS:
            raise make_unknown_name_error("adaptation method", self.adapt_method, ADAPT_METHODS)

    def list_levels(self, env_family: EnvFamily, config: Config) -> list[str]:
        return env_family.list_levels(self.split, self.levels or (config.game.levels if self.split == "train" else []))


def evaluate_run(
    run: Run, options: EvaluationOptions, env_function: Callable[[], Any] | None, callback: ProgressCallback
) -> EvaluationResult:
    start_time, (model, agent_state) = time.monotonic(), run.load_best_agent()
    env_family, search = run.create_env_family(env_function), load_search_distribution(model, agent_state)
    levels, method = (
        options.list_levels(env_family, run.config),
        options.adapt_method or ("draw" if search else "train"),
    )
    key = (run.manifest.id, agent_state["training_state"], method)
    if options.adapt and method == "train":
        hardware: dict[str, Any] = {"workers": options.workers, "device": options.device, "cluster": options.cluster}
        train_options, episodes = TrainOptions(env_function or env_family.name, {}, **hardware), []
        with _open_adaptation_directory(key, options, levels) as directory:
            for level in levels:
                episodes += fine_tune_on_level(
                    run, train_options, level, options.adapt, options.seed, directory / level, callback
                )
    else:
        strategy: AdaptationStrategy = NoAdaptation(model.create_policy())
        if options.adapt:
            if not search:
                raise UserError("This run has no search distribution to draw from. Use --adapt-method train.")
            strategy = RejectionSamplingStrategy(model, search)
        episodes = _run_strategy(env_family, run.config, strategy, levels, options, key, callback)
    result = summarize_episodes(env_family, episodes, time.monotonic() - start_time)
    return result | {"verified_rom": result["verified_rom"] and run.manifest.spec.verified_rom}


def evaluate_baseline(
    task: str | Callable[[], Any],
    policy: str,
    options: EvaluationOptions,
    overrides: FlatConfig,
    callback: ProgressCallback,
) -> EvaluationResult:
    start_time = time.monotonic()
    kind, _, buttons = policy.partition(":")
    if kind.lower() not in ("random", "jerk", "hold") or (kind.lower() == "hold") != bool(buttons):
        raise make_unknown_name_error("policy", policy, ["random", "jerk", "hold:RIGHT+B"])
    config = resolve_config(
        ({"game.actions": "pad"} if buttons else {}) | overrides | {"task": envs.get_task_name(task)}
    )
    env_family = envs.create_env_family(task if callable(task) else config.task, config.game)
    actions = env_family.spec.actions
    strategy: AdaptationStrategy = NoAdaptation(
        ConstantPolicy(actions.parse_action(buttons)) if buttons else RandomPolicy(actions)
    )
    if kind.lower() == "jerk":
        strategy = JerkStrategy(JerkPolicy(actions).actions)  # the policy checks the game's buttons
    levels, key = env_family.list_levels(options.split, options.levels), (config, policy, compute_env_fingerprint(task))
    episodes = _run_strategy(env_family, config, strategy, levels, options, key, callback)
    return summarize_episodes(env_family, episodes, time.monotonic() - start_time)


def evaluate_in_imagination(run: Run, options: EvaluationOptions, temperature: float | None) -> EvaluationResult:
    """Score imagined episodes. The result is not a score of the real game."""
    flags = {"--split": options.split != "train", "--level": options.levels, "--adapt": options.adapt}
    for flag, is_given in (flags | {"--cluster": options.cluster}).items():
        if is_given:
            raise UserError(f"{flag} applies only to the game: a dream starts from the run's training frames. Drop it.")
    (model, _), sampler = run.load_best_agent(), SequenceSampler([run.load_sample_chunk()])
    device = DeviceContext.select(options.device, run.config.precision)
    imagination = ImaginationEnv(model.to(device.device), device, temperature)
    latents, _ = LatentCache(model.world_model.vae.encoder, device).encode_frames(sampler.chunks[0].frames)
    seed = derive_evaluation_seed(options.seed, "dream")
    indices = sampler.sample_start_indices(
        np.random.default_rng(seed), options.episodes or DEFAULT_EPISODE_COUNT, "episode"
    )
    state, generator = (
        imagination.world_model.infer_start_states(sampler, latents, indices),
        device.create_generator(seed),
    )
    [scores] = imagination.estimate_returns(state, model.spec.max_steps, model.evaluation_exploration, generator)
    return {
        "task": run.config.task,
        "dream_temperature": imagination.temperature,
        "mean": float(scores.mean()),
        "std": float(scores.std()),
        "episodes": [{"score": score} for score in scores.tolist()],
    }


def _run_strategy(
    env_family: EnvFamily,
    config: Config,
    strategy: AdaptationStrategy,
    levels: list[str],
    options: EvaluationOptions,
    key: object,
    callback: ProgressCallback,
) -> list[EpisodeStats]:
    episode_count = options.episodes or (DEFAULT_EPISODE_COUNT if len(levels) == 1 else EPISODES_PER_LEVEL)
    device = DeviceContext.select(options.device, config.precision)
    with create_collector(env_family, config, device, options.workers, options.cluster) as collector:
        arguments = (collector, strategy, levels, options.seed, env_family.spec.max_steps, callback)
        if options.adapt:
            with _open_adaptation_directory(key, options, levels) as directory:
                return run_levels(*arguments, step_limit=options.adapt, state_path=directory / "levels.safetensors")
        if not isinstance(strategy, NoAdaptation):
            return run_levels(*arguments, episode_limit=episode_count)
        specs = create_evaluation_specs(levels, episode_count * len(levels), options.seed)
        return run_episodes(collector, strategy.policy, specs, callback.show_count)


@contextmanager
def _open_adaptation_directory(key: object, options: EvaluationOptions, levels: list[str]) -> Iterator[Path]:
    """Yield a directory outside the run that the same command finds again. It is deleted on success."""
    digest = hashlib.sha256(repr((FORMAT, key, options.adapt, options.seed, levels)).encode()).hexdigest()[:16]
    directory = get_home_directory() / "adapting" / digest
    with lock_run_directory(directory):
        yield directory
        shutil.rmtree(directory)
