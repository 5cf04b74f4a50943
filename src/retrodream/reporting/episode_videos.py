"""Videos of the agent in the real environment, and of imagined rollouts."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from retrodream.data.transitions import TransitionBatch
from retrodream.models.interactive_rollout import InteractiveRollout
from retrodream.models.policy import Policy
from retrodream.reporting.video import compose_panels, write_video
from retrodream.rollout.collector import LocalCollector
from retrodream.rollout.episodes import EpisodeSpec
from retrodream.rollout.scoring import create_evaluation_specs
from retrodream.training.run import Run
from retrodream.utils.device import use_thread_count
from retrodream.utils.formatting import format_score

COMPARISON_STEPS = 32


class RecordedStep(NamedTuple):
    screen: np.ndarray  # at the environment's own resolution
    transition: TransitionBatch  # one step, with its observation
    score: float

    @property
    def aspect_ratio(self) -> float:
        return self.screen.shape[1] / self.screen.shape[0]


def iterate_episode_steps(collector: LocalCollector, policy: Policy, spec: EpisodeSpec) -> Iterator[RecordedStep]:
    """Run one episode. `collector` must have a single environment."""
    collector.cancel_episodes()
    collector.set_policy(policy)
    collector.submit_episodes([spec])
    collector.collect_rollout(1)  # only resets the environment
    while episodes := collector.list_pending_episodes():
        screen, score = collector.pool.get_screen(0), episodes[0].score
        yield RecordedStep(screen, collector.collect_rollout(1, with_frames=True).batch, score)


def render_recorded_step(rollout: InteractiveRollout, step: RecordedStep) -> np.ndarray:
    assert step.transition.observations is not None
    observation = step.transition.observations[0, 0]
    panels = {
        f"game: {format_score(step.score)}": step.screen,
        "observation": observation,
        "reconstruction": rollout.vae.decode_latents(rollout.vae.encoder(torch.tensor(observation[None])))[0].numpy(),
    }
    return compose_panels(panels, step.aspect_ratio)


def iterate_comparison_frames(rollout: InteractiveRollout, steps: Iterable[RecordedStep]) -> Iterator[np.ndarray]:
    """Show the game beside an open-loop prediction under its actions, restarted every `COMPARISON_STEPS` steps."""
    observed_state = imagined_state = rollout.state
    action = None
    for index, step in enumerate(steps):
        assert step.transition.observations is not None
        rollout.state = observed_state
        rollout.observe_frame(step.transition.observations[0, 0], action)
        observed_state, action = rollout.state, step.transition.actions[0, 0]
        rollout.state = imagined_state if index % COMPARISON_STEPS else observed_state
        panels = {f"game: {format_score(step.score)}": step.screen}
        panels[f"dream, step {index % COMPARISON_STEPS}"] = rollout.decode_frame()
        yield compose_panels(panels, step.aspect_ratio)
        rollout.imagine_step(action)
        imagined_state = rollout.state


def iterate_imagined_frames(
    rollout: InteractiveRollout, action: np.ndarray | None, seed: int, aspect_ratio: float = 1
) -> Iterator[np.ndarray]:
    """Imagine rollouts without end, under a constant `action` [A] or, if it is None, the agent's actions."""
    rng = np.random.default_rng(abs(seed))
    while True:
        rollout.start_from_sample(rng)
        score, terminated = 0.0, False
        while not terminated:
            yield compose_panels({f"dream: {format_score(score)}": rollout.decode_frame()}, aspect_ratio)
            reward, terminated = rollout.imagine_step(rollout.select_action() if action is None else action)
            score += reward


def write_episode_video(
    run_path: Path, path: Path | None, level: str | None, seed: int, max_steps: int | None, shows_dream: bool
) -> Path:
    run = Run(run_path)
    path, (model, _), env_family = path or run.path / "watch.mp4", run.load_best_agent(), run.create_env_family()
    rollout = InteractiveRollout(model, run.load_sample_chunk())
    levels = env_family.list_levels(names=[level] if level else run.config.game.levels)
    [episode_spec] = create_evaluation_specs(levels, 1, seed)
    collector = LocalCollector(env_family, run.config, rollout.device, worker_count=1, env_count=1, group_count=1)
    with collector, use_thread_count(1):
        steps = itertools.islice(iterate_episode_steps(collector, model.create_policy(), episode_spec), max_steps)
        reconstructions = (render_recorded_step(rollout, step) for step in steps)
        frames = iterate_comparison_frames(rollout, steps) if shows_dream else reconstructions
        write_video(path, frames, env_family.spec.steps_per_second)
    return path


def write_imagination_video(
    run_path: Path, path: Path | None, temperature: float | None, buttons: str | None, seed: int, step_count: int
) -> Path:
    run = Run(run_path)
    path, spec = path or run.path / "dream.mp4", run.manifest.spec
    action = spec.actions.parse_action(buttons) if buttons else None
    model, _ = run.load_best_agent("memory" if buttons else "controller")
    rollout = InteractiveRollout(model, run.load_sample_chunk(), temperature)
    with use_thread_count(1):
        frames = itertools.islice(iterate_imagined_frames(rollout, action, seed), step_count)
        write_video(path, frames, spec.steps_per_second)
    return path
