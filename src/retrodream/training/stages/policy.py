"""Stage `controller`: trains the policy in the real environment or in imagination."""

import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch

from retrodream.algorithms.base import Algorithm
from retrodream.config.schema import Config, RLAlgorithmConfig
from retrodream.data.chunks import SequenceSampler
from retrodream.models.agent import AgentModel
from retrodream.models.imagination import ImaginationEnv
from retrodream.models.latent_world_model import LatentCache
from retrodream.models.world_model import State
from retrodream.rollout.episodes import EpisodeSpec, EpisodeStats
from retrodream.training.best_agent import BestAgentTracker
from retrodream.training.budget import Budget, BudgetExhaustedError
from retrodream.training.experience import ExperienceSource, TrainingData
from retrodream.training.metrics_logger import MetricsLogger
from retrodream.training.stages.base import Stage
from retrodream.training.state import TrainingState
from retrodream.utils.device import DeviceContext

STEPS_PER_ROLLOUT = 64  # of a fixed set of episodes


@dataclass
class PolicyStageInputs:
    config: Config
    state: TrainingState
    budget: Budget
    model: AgentModel
    device: DeviceContext
    experience: ExperienceSource
    data: TrainingData
    tracker: BestAgentTracker
    logger: MetricsLogger
    stores_experience: bool  # whether a later iteration trains the world model on it
    has_trained_policy: bool  # loaded from another run
    has_algorithm_state: bool  # loaded with it


class PolicyStage(Stage):
    name = "controller"
    is_extendable = True

    def __init__(self, inputs: PolicyStageInputs, algorithm: Algorithm) -> None:
        super().__init__(inputs.config, inputs.state, inputs.budget)
        self._inputs, self.algorithm, self._model = inputs, algorithm, inputs.model
        self._experience, self._tracker, self._logger = inputs.experience, inputs.tracker, inputs.logger

    @abstractmethod
    def _train_policy(self) -> Iterator[float]: ...

    def _iterate_steps(self) -> Iterator[float]:
        if self.name not in self._state.trained_stages and not self._inputs.has_algorithm_state:
            self._initialize_algorithm()
        self._state.mark_trained(self.name)
        self.algorithm.start_iteration(self._state.iteration.index)
        yield from self._train_policy()

    @torch.no_grad()
    def _initialize_algorithm(self) -> None:
        device, world_model = self._inputs.device, self._model.world_model
        sampler = SequenceSampler([self._inputs.data.load_sample_chunk()])
        latents, _ = LatentCache(world_model.vae.encoder, device).encode_frames(sampler.chunks[0].frames)
        indices, valid_mask = sampler.sample_sequences(np.random.default_rng(0), 16, 100)
        sequences = device.to_tensor(latents[indices]), device.to_tensor(sampler.actions[indices])
        features = device.copy_for_inference(world_model).infer_features(*sequences).cpu().numpy()[valid_mask]
        self.algorithm.initialize_from_features(features, self._inputs.has_trained_policy)

    def _require_seconds(self, min_seconds: float = 0) -> float:
        if (seconds := self._remaining_seconds) <= min_seconds:
            raise BudgetExhaustedError
        return seconds

    def _create_imagination(self) -> tuple[ImaginationEnv, Callable[[int, int], State]]:
        """Return the environment, and a function from a seed and a count to start states."""
        sampler, chunks = self._inputs.data.load_start_chunks()
        latents, _ = LatentCache(self._model.world_model.vae.encoder, self._inputs.device).encode_chunks(chunks)
        imagination = ImaginationEnv(self._model, self._inputs.device)

        def sample_start_states(seed: int, count: int) -> State:
            indices = sampler.sample_start_indices(np.random.default_rng(seed), count, self._config.dream.starts)
            return imagination.world_model.infer_start_states(sampler, latents, indices)

        return imagination, sample_start_states

    def _validate_policy(
        self, episode_count: int, fraction: float, population: np.ndarray | None = None
    ) -> Iterator[float]:
        """Score the policy in the real environment, or adopt the best of `population` [N, P] and score that."""
        specs = self._experience.create_validation_specs(episode_count)
        episodes = yield from self._run_candidates("check", specs, population, fraction)
        scores = np.array([[self._tracker.get_objective(episode) for episode in row] for row in episodes])
        best_index = scores.mean(1).argmax()
        if population is not None:
            self._model.policy_head.load_flat_parameters(torch.from_numpy(population[best_index]))
        self._tracker.record_episodes(episodes[best_index])
        self._state.iteration.needs_validation = False
        # A single iteration always validates on the same episodes, so its scores are directly comparable.
        tolerance = 0 if self._config.is_single_iteration else scores[best_index].std() / math.sqrt(episode_count)
        self._tracker.update_best_agent(scores[best_index].mean(), tolerance)

    def _run_candidates(
        self, purpose: str, specs: list[EpisodeSpec], population: np.ndarray | None, fraction: float
    ) -> Generator[float, None, list[list[EpisodeStats]]]:
        """Run the same R episodes with each of N candidates, or what a checkpoint left of them. Return [N][R]."""
        state, collector, data_config = self._state, self._experience.collector, self._config.data
        count, name = (
            1 if population is None else len(population),
            f"{purpose} {state.iteration.index} {self._completed_count}",
        )
        if state.batch_name != name:
            collector.cancel_episodes()
            collector.submit_episodes(
                replace(spec, candidate=c, index=c * len(specs) + r)
                for r, spec in enumerate(specs)
                for c in range(count)
            )
            state.batch_name, state.batch_episodes = name, []
        collector.set_policy(self._model.create_policy(self.algorithm.get_validation_exploration(), population))
        # Imagination samples start states from the data, which must therefore not change before the stage's end.
        may_store = self._inputs.stores_experience and (fraction == 1 or self._config.controller.where != "dream")
        while len(state.batch_episodes) < count * len(specs):
            is_stored = may_store and state.iteration.stored_step_count < data_config.round_steps
            step_count = data_config.clip if is_stored else STEPS_PER_ROLLOUT
            result = self._experience.collect_rollout(step_count, self._require_seconds(), is_stored)
            state.iteration.stored_step_count += is_stored * result.batch.step_count
            state.batch_episodes += map(asdict, result.finished)
            yield fraction
        episodes = sorted(map(EpisodeStats.from_fields, state.batch_episodes), key=lambda episode: episode.spec.index)
        state.batch_name, state.batch_episodes = "", []
        return [episodes[c * len(specs) : (c + 1) * len(specs)] for c in range(count)]


class OnlineStage(PolicyStage):
    """Alternates between collecting a segment of real experience and updating on it."""

    def __init__(self, inputs: PolicyStageInputs, algorithm: Algorithm, algorithm_config: RLAlgorithmConfig) -> None:
        super().__init__(inputs, algorithm)
        self._algorithm_config = algorithm_config

    def _train_policy(self) -> Iterator[float]:
        config, algorithm, experience, state = self._algorithm_config, self.algorithm, self._experience, self._state
        experience.collector.set_policy(self._model.create_policy(has_auxiliary=algorithm.needs_auxiliary_states))
        try:
            while self._completed_count < config.round_steps:
                seconds, fraction = self._require_seconds(), self._completed_count / config.round_steps
                is_stored = self._inputs.stores_experience and (
                    state.iteration.stored_step_count < fraction * self._config.data.round_steps
                )
                experience.collector.publish_weights(self._model.export_policy_weights(algorithm.get_exploration()))
                # The frame predictor needs segments that outlast a banner or an explosion.
                step_count = max(config.segment, self._config.data.clip * bool(is_stored and self._model.predictor))
                experience.fill_episode_queue(step_count)
                finished, batch = experience.collect_rollout(step_count, seconds, is_stored, with_features=True)
                self._tracker.record_episodes(finished)
                progress_fraction = self._budget.get_progress_fraction(fraction)
                metrics = algorithm.update_parameters(batch, progress_fraction, self._derive_step_seed())
                self._logger.log_metrics(self.name, metrics)
                state.has_unscored_updates = True
                state.iteration.stored_step_count += is_stored * batch.step_count
                yield self._record_progress(batch.step_count, config.round_steps)
        except BudgetExhaustedError:
            self._tracker.update_from_training_episodes()
            raise
        self._tracker.update_from_training_episodes()


class ImaginationStage(PolicyStage):
    """Updates on imagined rollouts only, then validates in the real environment."""

    def _train_policy(self) -> Iterator[float]:
        config, algorithm, state = self._config.dream, self.algorithm, self._state
        imagination, sample_start_states = self._create_imagination()
        while self._completed_count < config.batches:
            self._require_seconds()
            seed = self._derive_step_seed()
            start_states, generator = (
                sample_start_states(seed, config.batch),
                self._inputs.device.create_generator(seed),
            )
            batch = imagination.generate_rollout(start_states, config.horizon, algorithm.get_exploration(), generator)
            progress_fraction = self._budget.get_progress_fraction(self._completed_count / config.batches)
            metrics = algorithm.update_parameters(batch, progress_fraction, seed)
            mean_return = batch.shaped_rewards[batch.valid_mask].sum() / config.batch
            self._logger.log_metrics(self.name, metrics | {"dream_score": mean_return})
            state.iteration.needs_validation = state.has_unscored_updates = True
            yield self._record_progress(1, config.batches)
        if state.iteration.needs_validation:
            yield from self._validate_policy(self._config.controller.check_episodes, 1)
