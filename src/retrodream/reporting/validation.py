"""Measures a run's world model on held-out steps."""

import time
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from retrodream.data.chunks import Chunk, SequenceSampler, split_into_chunks
from retrodream.data.transitions import TransitionBatch, shape_rewards
from retrodream.envs.base import EnvFamily
from retrodream.evaluation.prediction import measure_frame_prediction
from retrodream.models.interactive_rollout import InteractiveRollout
from retrodream.reporting.episode_videos import RecordedStep, iterate_episode_steps
from retrodream.rollout.collector import LocalCollector
from retrodream.rollout.scoring import create_evaluation_specs
from retrodream.rollout.scripted_policies import RandomPolicy

MIN_STEPS, MAX_STEPS, MAX_EPISODE_STEPS, VIDEO_STEPS = 30, 1500, 500, 240
PREDICTION_BATCH_STEPS = 2048
START_STATE_COUNT, PREDICTION_WINDOW_COUNT = 64, 16


class EncodedSequences(NamedTuple):
    sampler: SequenceSampler
    latents: np.ndarray  # [N, Z]: the posterior means


@dataclass
class ValidationData:
    rollout: InteractiveRollout
    trained_stages: list[str]
    held_out_chunk: Chunk | None = None  # None if the environment cannot be started
    video_steps: tuple[RecordedStep, ...] = ()

    @cached_property
    def training_split(self) -> EncodedSequences:
        return EncodedSequences(self.rollout.sampler, self.rollout.sample_latents)

    @cached_property
    def held_out_split(self) -> EncodedSequences:
        if not (chunk := self.held_out_chunk):
            return self.training_split
        return EncodedSequences(SequenceSampler([chunk]), self.rollout.encode_frames(chunk.frames))

    @cached_property
    def frame_prediction(self) -> dict[str, Any]:
        sampler, rng = self.held_out_split.sampler, np.random.default_rng(0)
        return measure_frame_prediction(self.rollout.world_model, sampler, PREDICTION_WINDOW_COUNT, rng)

    def collect_held_out_steps(self, env_family: EnvFamily, seconds: float) -> None:
        """Fill `held_out_chunk` and `video_steps` with the agent's policy, or a random one if it is untrained."""
        model, config, device = self.rollout.model, self.rollout.model.config, self.rollout.device
        is_trained = "controller" in self.trained_stages
        policy = model.create_policy() if is_trained else RandomPolicy(env_family.spec.actions, config.data.hold)
        specs = create_evaluation_specs(env_family.list_levels(names=config.game.levels), MAX_STEPS, seed=0)
        steps: list[RecordedStep] = []
        with LocalCollector(env_family, config, device, worker_count=1, env_count=1, group_count=1) as collector:
            episodes = (islice(iterate_episode_steps(collector, policy, spec), MAX_EPISODE_STEPS) for spec in specs)
            deadline = time.monotonic() + seconds
            for step in islice(chain.from_iterable(episodes), MAX_STEPS):
                steps.append(step if len(steps) < VIDEO_STEPS else step._replace(screen=steps[0].screen))
                if len(steps) >= MIN_STEPS and time.monotonic() > deadline:
                    break
        [self.held_out_chunk] = split_into_chunks(TransitionBatch.concatenate([step.transition for step in steps], 0))
        self.video_steps = tuple(steps[:VIDEO_STEPS])

    def decode_latents(self, latents: torch.Tensor) -> np.ndarray:
        """[B, Z] -> uint8 [B, S, S, 3]."""
        return self.rollout.vae.decode_latents(latents).numpy()

    def compute_explained_variance(self) -> float:
        """Return the fraction of the frames' variance that their reconstructions explain."""
        sampler, latents = self.held_out_split
        indices = sampler.get_evenly_spaced_indices(48)
        frames = sampler.get_frames(indices).astype(np.float32)
        squared_error = np.square(self.decode_latents(torch.from_numpy(latents[indices])) - frames).mean()
        mean_frame = self.rollout.sampler.get_evenly_spaced_frames(256).mean(0)
        return float(1 - squared_error / max(np.square(frames - mean_frame).mean(), 1e-6))

    @torch.no_grad()
    def compute_prediction_error(self, split: EncodedSequences) -> float:
        """Return the squared error of the predicted next z, divided by that of repeating the last z."""
        dynamics, (sampler, latents) = self.rollout.model.world_model.dynamics, split
        length = min(dynamics.config.sequence, 64)
        indices, is_valid = sampler.sample_sequences(np.random.default_rng(0), PREDICTION_BATCH_STEPS // length, length)
        z, actions = torch.from_numpy(latents[indices]), torch.from_numpy(sampler.actions[indices[:-1]])
        with self.rollout.device.autocast():
            predicted_z = dynamics.predict_outputs(dynamics.core(z[:-1], actions), z[:-1]).next_latents.compute_mean()
        errors = [float((estimate - z[1:])[is_valid[1:]].square().sum()) for estimate in (predicted_z, z[:-1])]
        return errors[0] / max(errors[1], 1e-9)

    def estimate_imagined_and_real_returns(self) -> tuple[float, float] | None:
        """Return the agent's mean shaped returns over `dream.horizon`, both from the same held-out start states."""
        rollout, config, (sampler, latents) = self.rollout, self.rollout.model.config, self.held_out_split
        horizon, indices = min(config.dream.horizon, MAX_EPISODE_STEPS), np.arange(len(sampler))
        terminal_indices = np.append(np.flatnonzero(sampler.is_terminal), len(sampler))
        ends = np.minimum(indices + horizon, terminal_indices[np.searchsorted(terminal_indices, indices)] + 1)
        is_valid_start = (ends <= sampler.segment_end) & (sampler.is_first | (config.dream.starts == "anywhere"))
        if not is_valid_start.any():
            return None
        starts = np.random.default_rng(0).choice(indices[is_valid_start], START_STATE_COUNT)
        windows = starts + np.arange(horizon)[:, None]
        rewards = sampler.rewards.take(windows, mode="clip") * (windows < ends[starts])
        real_returns = shape_rewards(rewards, np.zeros((2, len(starts))), config.rollout.furthest).sum(0)
        state = rollout.world_model.infer_start_states(sampler, latents, starts)
        exploration, generator = rollout.model.evaluation_exploration, rollout.device.create_generator(0)
        imagined_returns = rollout.imagination.estimate_returns(state, horizon, exploration, generator)
        return float(imagined_returns.mean()), float(real_returns.mean())
