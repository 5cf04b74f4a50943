"""Collects real experience for training: selects the episodes, counts their steps and stores them."""

import math

import numpy as np

from retrodream.config.schema import Config
from retrodream.data.chunk_cache import ChunkCache
from retrodream.data.chunks import Chunk, SequenceSampler
from retrodream.data.dataset import Dataset
from retrodream.envs.base import EnvFamily
from retrodream.rollout.collector import Collector, RolloutResult
from retrodream.rollout.episodes import EpisodeSpec
from retrodream.training.budget import Budget, BudgetExhaustedError
from retrodream.training.metrics_logger import MetricsLogger
from retrodream.training.run import Run
from retrodream.training.run_dataset import open_world_dataset
from retrodream.training.state import TrainingState
from retrodream.utils.seeding import derive_seed, derive_training_seed
from retrodream.utils.serialization import StateDict

MAX_ROLLOUT_SECONDS = 25  # so that a very slow environment still reaches its checkpoints


class ExperienceSource:
    def __init__(
        self,
        config: Config,
        state: TrainingState,
        budget: Budget,
        env_family: EnvFamily,
        collector: Collector,
        dataset: Dataset,
        episode_logger: MetricsLogger | None,
    ) -> None:
        """With an `episode_logger`, every episode is logged, a CMA-ES candidate's too."""
        self._config, self._state, self._budget, self._env_family = config, state, budget, env_family
        self.collector, self._dataset, self._episode_logger = collector, dataset, episode_logger
        self._suspended_state: StateDict | None = None

    def create_episode_spec(self, *key: object, allow_start_state: bool = True) -> EpisodeSpec:
        """Return the training episode that `key` identifies in this run."""
        config, rollout, start_states = self._config, self._config.rollout, self._env_family.start_states
        rng = np.random.default_rng(derive_seed(config.seed, "job", *key))
        in_curriculum = rollout.curriculum and not self._state.is_curriculum_complete
        levels = self._env_family.list_levels(names=rollout.curriculum if in_curriculum else config.game.levels)
        level, start = levels[rng.integers(len(levels))], None
        if allow_start_state and rng.random() < rollout.recording_starts:
            names = [name for name, start_state in start_states.items() if start_state["level"] in levels]
            if names:
                start = names[rng.integers(len(names))]
                level = start_states[start]["level"]
        step_limit = self._state.no_progress_steps or rollout.stall_steps
        return EpisodeSpec(level, derive_training_seed(config.seed, *key), start=start, no_progress_steps=step_limit)

    def create_validation_specs(self, episode_count: int) -> list[EpisodeSpec]:
        """Each iteration has its own, because they become training data."""
        index = self._state.iteration.index
        return [self.create_episode_spec("check", index, n, allow_start_state=False) for n in range(episode_count)]

    def fill_episode_queue(self, step_count: int) -> None:
        """Queue enough episodes that no environment is idle in the next `step_count` steps."""
        state = self._state
        required_count = self.collector.env_count * (2 + math.ceil(2 * step_count / state.mean_episode_steps))
        for _ in range(required_count - len(self.collector.list_pending_episodes())):
            self.collector.submit_episodes([self.create_episode_spec(state.submitted_episode_count)])
            state.submitted_episode_count += 1

    def collect_rollout(
        self, step_count: int, seconds: float, is_stored: bool, with_features: bool = False
    ) -> RolloutResult:
        state = self._state
        step_count = int(min(step_count, self._budget.get_remaining_steps() / self.collector.env_count))
        if not step_count:
            raise BudgetExhaustedError
        self._budget.record_elapsed_time()
        result = self.collector.collect_rollout(step_count, min(seconds, MAX_ROLLOUT_SECONDS), with_features, is_stored)
        batch, seconds = result.batch, self._budget.record_elapsed_time("playing")
        state.step_count += batch.step_count
        state.has_seen_reward |= bool(batch.rewards.any())
        if batch.step_count > batch.valid_mask.size / 2:
            state.steps_per_second += 0.3 * (batch.step_count / seconds - state.steps_per_second)
        for episode in result.finished:
            state.mean_episode_steps += 0.05 * (episode.step_count - state.mean_episode_steps)
        if self._episode_logger:
            self._episode_logger.log_episodes(result.finished)
        if is_stored:
            state.chunk_count = self._dataset.add_batch(batch, state.chunk_count)
        return result

    def suspend_episodes(self) -> None:
        """Keep the running episodes for checkpoints, so that the collector is free for evaluation."""
        self._suspended_state = self.collector.state_dict()

    def resume_episodes(self) -> None:
        if self._suspended_state:
            self.collector.load_state_dict(self._suspended_state)
        self._suspended_state = None

    def state_dict(self) -> StateDict:
        return self._suspended_state or self.collector.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._suspended_state = state


class TrainingData:
    """The stored experience that the world model trains on and imagined rollouts start from."""

    def __init__(self, run: Run, state: TrainingState, dataset: Dataset) -> None:
        self._run, self._state, self._dataset = run, state, dataset
        self._cache = ChunkCache(dataset, run.config.data)

    @property
    def rotation_index(self) -> int:
        return int(self._state.epoch_count / self._run.config.data.swap_epochs) + self._state.iteration.index

    def load_chunks(self) -> tuple[SequenceSampler, dict[str, Chunk]]:
        """Return a sampler over the cached chunks, and those chunks by name."""
        return self._cache.load_sampler(self.rotation_index), self._cache.chunks

    def load_start_chunks(self) -> tuple[SequenceSampler, dict[str, Chunk]]:
        """Like `load_chunks`, for start states. A run without data uses that of `--world`, or else its sample."""
        if self._dataset.list_names():
            return self.load_chunks()
        if world_dataset := open_world_dataset(self._run):
            cache = ChunkCache(world_dataset, self._run.config.data)
            return cache.load_sampler(self.rotation_index), cache.chunks
        chunk = self.load_sample_chunk()
        return SequenceSampler([chunk]), {"sample": chunk}

    def record_trained_steps(self, step_count: int) -> None:
        self._state.epoch_count += step_count / self._run.config.data.buffer_steps

    def load_sample_chunk(self) -> Chunk:
        return self._run.load_sample_chunk()

    def save_sample_chunk(self) -> None:
        """Save the newest large cached chunk that contains an episode's start, if there is one."""

        def rank_chunk(chunk: Chunk) -> tuple[bool, int]:
            return bool(chunk.is_first.any()), min(len(chunk.rewards), 1000)

        self._run.save_sample_chunk(max(reversed(self._cache.chunks.values()), key=rank_chunk))
