"""Adaptation by continued training, in a temporary run for each level."""

from dataclasses import replace
from pathlib import Path

from retrodream.config.loader import flatten_config
from retrodream.config.schema import STAGES
from retrodream.rollout.episodes import EpisodeSpec, EpisodeStats
from retrodream.training.callbacks import ProgressCallback
from retrodream.training.launch import TrainOptions, launch_training
from retrodream.training.run import EPISODE_LOG, Run
from retrodream.utils.seeding import derive_seed

STEPS_PER_UPDATE = 2048
MIN_SEQUENTIAL_EPISODES = 4  # the episodes still running at the end of the budget are wasted


def fine_tune_on_level(
    run: Run, options: TrainOptions, level: str, step_limit: int, seed: int, directory: Path, callback: ProgressCallback
) -> list[EpisodeStats]:
    """Return every episode that finished while training on `level`. `options` gives the task and the hardware."""
    config, is_single_iteration = run.config, run.config.is_single_iteration
    env_count = max(1, min(step_limit // (MIN_SEQUENTIAL_EPISODES * run.manifest.spec.max_steps), config.rollout.slots))
    overrides = flatten_config(config) | {
        "seed": derive_seed("adapt", seed, level),
        "minutes": None,
        "rounds": 1 if is_single_iteration else None,
        "steps": step_limit,
        "game.levels": [level],
        "rollout.slots": env_count,
        "rollout.stall_steps": 0,  # only the contest's own rules end an episode
        "rollout.curriculum": [],
        "rollout.recording_starts": 0,
        "data.policies": ["random"],
        "controller.where": "game",
        "q_learning.first_discount": config.q_learning.discount,
        "search.generations": step_limit if is_single_iteration else config.search.generations,
        "evaluation.episodes": 0,
        "evaluation.baseline_episodes": 0,
    }
    del overrides["stages"]
    for name, section in {"q_learning": config.q_learning, "actor_critic": config.actor_critic}.items():
        overrides[f"{name}.segment"] = max(section.segment, min(STEPS_PER_UPDATE // env_count, 512))
        overrides[f"{name}.round_steps"] = step_limit if is_single_iteration else section.round_steps
    for name, training in {"vision": config.vision, "memory": config.memory}.items():
        overrides[f"{name}.learning_rate"] = training.learning_rate * max(training.final_rate, 1e-6)
        overrides[f"{name}.final_rate"] = 1
    options = replace(options, overrides=overrides, path=directory, stages=STAGES, world=run.path, is_adapting=True)
    return [
        EpisodeStats(
            EpisodeSpec(level, 0),
            row["score"],
            step_count=row["length"],
            life_loss_count=row["life_loss_count"],
            won=row["won"],
        )
        for row in launch_training(options, callback).read_log(EPISODE_LOG)
    ]
