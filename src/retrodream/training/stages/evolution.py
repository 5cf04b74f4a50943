"""Stage `controller` with CMA-ES, in the real environment or in imagination."""

import math
from collections.abc import Iterator

import numpy as np

from retrodream.algorithms.cma_es import CMAES, Generation
from retrodream.training.stages.policy import PolicyStage

MIN_GENERATION_COUNT = 15  # a single iteration that is short of time shrinks its generations to fit this many
MIN_NO_PROGRESS_STEPS = 50  # it also truncates stalled episodes sooner, down to this


class EvolutionStage(PolicyStage):
    algorithm: CMAES

    def _train_policy(self) -> Iterator[float]:
        config, search, state, device = self._config.search, self.algorithm, self._state, self._inputs.device
        imagination, sample_start_states = self._create_imagination() if self._is_imagined else (None, None)
        generation_seconds = 0.0  # of an imagined generation, which cannot be interrupted
        while True:
            fraction = self._completed_count / config.generations
            if state.iteration.needs_validation:
                finalists = search.to_weights(np.stack([search.mean, search.best_candidate]))
                yield from self._validate_policy(self._get_validation_episode_count(), fraction, finalists)
            if self._completed_count >= config.generations:
                return
            self._require_seconds(1.5 * generation_seconds)
            seed = self._derive_step_seed()
            candidates = search.sample_candidates(seed)
            population = search.to_weights(candidates)
            if imagination and sample_start_states:
                self._budget.record_elapsed_time()
                fitness = imagination.estimate_returns(
                    sample_start_states(seed, search.rollout_count),
                    self._config.dream.horizon,
                    search.get_exploration(),
                    device.create_generator(seed),
                    device.to_tensor(population),
                )
                levels, generation_seconds = ["dream"] * search.rollout_count, self._budget.record_elapsed_time()
            else:
                keys = [("search", search.generation_index, index) for index in range(search.rollout_count)]
                specs = [self._experience.create_episode_spec(*key) for key in keys]
                episodes = yield from self._run_candidates("generation", specs, population, fraction)
                fitness = np.array([[self._tracker.get_objective(e, is_shaped=True) for e in row] for row in episodes])
                levels = [spec.level for spec in specs]
            progress_fraction = self._budget.get_progress_fraction(fraction)
            metrics = search.update_parameters(Generation(candidates, fitness, levels), progress_fraction, seed)
            mean_name = "dream_score" if self._is_imagined else "fitness"
            self._logger.log_metrics(self.name, {mean_name: fitness.mean()} | metrics, is_forced=True)
            fraction = self._record_progress(1, config.generations)
            state.has_unscored_updates = True
            state.iteration.needs_validation = search.generation_index % config.check_every == 0 or fraction == 1
            yield fraction

    @property
    def _is_imagined(self) -> bool:
        return self._config.controller.where == "dream"

    def _initialize_algorithm(self) -> None:
        super()._initialize_algorithm()
        config, state, stall_steps = self._config.search, self._state, self._config.rollout.stall_steps
        # The measured rate is the scripted policies'; inference about halves it.
        step_count = min(self._remaining_seconds * state.steps_per_second / 2, self._budget.get_remaining_steps())
        if not self._is_imagined and self._config.is_single_iteration and math.isfinite(step_count):
            episode_count = step_count / state.mean_episode_steps / min(MIN_GENERATION_COUNT, config.generations)
            if stall_steps > MIN_NO_PROGRESS_STEPS:  # early candidates spend most of their steps without progress
                fraction = np.clip(episode_count / config.population, MIN_NO_PROGRESS_STEPS / stall_steps, 1)
                state.no_progress_steps, episode_count = round(fraction * stall_steps), episode_count / fraction
            self.algorithm.shrink_generation(episode_count)

    def _get_validation_episode_count(self) -> int:
        """Shrink the validation in proportion to the generation."""
        config, search, count = self._config.search, self.algorithm, self._config.controller.check_episodes
        fraction = search.population_size * search.rollout_count / config.population / config.rollouts
        return min(count, max(3, round(count * fraction)))
