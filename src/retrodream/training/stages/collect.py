"""Stage `collect`: the initial data, from policies that need no training."""

from collections.abc import Iterator

from retrodream.config.schema import Config
from retrodream.models.agent import AgentModel
from retrodream.models.policy import Policy
from retrodream.rollout.scripted_policies import JerkPolicy, RandomPolicy
from retrodream.training.budget import Budget
from retrodream.training.experience import ExperienceSource
from retrodream.training.stages.base import Stage
from retrodream.training.state import TrainingState


class CollectStage(Stage):
    name = "collect"

    def __init__(
        self, config: Config, state: TrainingState, budget: Budget, model: AgentModel, experience: ExperienceSource
    ) -> None:
        super().__init__(config, state, budget)
        self._model, self._experience, self.time_fraction = model, experience, config.data.time_share

    def _iterate_steps(self) -> Iterator[float]:
        config, state, collector = self._config.data, self._state, self._experience.collector
        policies = [self._create_policy(name) for name in config.policies]
        while self._completed_count < config.first_steps and (not self._completed_count or self._remaining_seconds > 0):
            # Each policy gets an equal fraction of the steps, or of the time if that runs out first.
            fraction = max(self._completed_count / config.first_steps, self._get_time_fraction())
            index = min(int(fraction * len(policies)), len(policies) - 1)
            is_starting = not state.batch_name.startswith("collect")
            if state.batch_name != f"collect {index}":
                collector.cancel_episodes()
                state.batch_name = f"collect {index}"
            collector.set_policy(policies[index])
            self._experience.fill_episode_queue(config.clip)
            if is_starting:
                collector.collect_rollout(1)  # creates and resets the environments, and takes no step
                self._budget.record_elapsed_time(stage_name="start")
                yield 0
                continue
            seconds = self._remaining_seconds / len(policies)
            batch = self._experience.collect_rollout(config.clip, seconds, is_stored=True).batch
            yield self._record_progress(batch.step_count, config.first_steps)
        collector.cancel_episodes()
        state.batch_name = ""

    def _create_policy(self, name: str) -> Policy:
        if name == "agent":
            return self._model.create_policy(self._model.evaluation_exploration._replace(scale=1))
        actions = self._model.spec.actions
        return JerkPolicy(actions) if name == "jerk" else RandomPolicy(actions, self._config.data.hold)

    def _get_time_fraction(self) -> float:
        max_seconds = self._budget.total_seconds * self.time_fraction
        return self._state.iteration.seconds_by_stage.get(self.name, 0) / max_seconds if max_seconds > 0 else 0
