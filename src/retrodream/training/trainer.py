"""Runs the stages in iterations, and saves and loads their state."""

import contextlib
import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from retrodream.algorithms.gradient_updater import make_divergence_error
from retrodream.data.dataset import Dataset
from retrodream.envs.base import EnvFamily
from retrodream.models.agent import AgentModel
from retrodream.rollout.collector import Collector
from retrodream.training.algorithm_setup import create_policy_stage
from retrodream.training.best_agent import MIN_SCORE_COUNT, BestAgentTracker
from retrodream.training.budget import Budget, BudgetExhaustedError
from retrodream.training.callbacks import ProgressCallback
from retrodream.training.experience import ExperienceSource, TrainingData
from retrodream.training.metrics_logger import MetricsLogger
from retrodream.training.run import EPISODE_LOG, METRIC_LOG, REPLAY_DIRECTORY, Run
from retrodream.training.stages.base import Stage
from retrodream.training.stages.collect import CollectStage
from retrodream.training.stages.policy import PolicyStageInputs
from retrodream.training.stages.predictor import PredictorStage
from retrodream.training.stages.world_model import MemoryStage, VisionStage
from retrodream.training.state import IterationState, TrainingState
from retrodream.utils.device import DeviceContext, export_state_dict
from retrodream.utils.errors import CorruptDataError
from retrodream.utils.serialization import StateDict

CHECKPOINT_INTERVAL_SECONDS = (5, 30)  # bounds; within them, checkpoints take a fiftieth of the time


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class Trainer:
    def __init__(
        self,
        run: Run,
        env_family: EnvFamily,
        device: DeviceContext,
        collector: Collector,
        dataset: Dataset,
        callback: ProgressCallback,
        stage_names: Sequence[str],
        start_time: float,
        is_adapting: bool,
    ) -> None:
        """With `is_adapting`, the run continues another run's agent, and every episode counts toward a score."""
        self.run, self.env_family, self.device, self.dataset, self.callback = run, env_family, device, dataset, callback
        self.stage_names, self.is_adapting = stage_names, is_adapting
        self.config, self.state = config, state = run.config, TrainingState()
        self.model = AgentModel(config, env_family.spec).to(device.device)
        self.budget = budget = Budget(config, state, env_family.spec.max_steps, start_time)
        self.logger = logger = MetricsLogger(run, state, budget)
        episode_logger = logger if is_adapting else None
        self.experience = ExperienceSource(config, state, budget, env_family, collector, dataset, episode_logger)
        self.tracker = BestAgentTracker(config, state, logger, callback, self.save_best_agent, not is_adapting)
        self.inherits_policy = is_adapting or "agent" in config.data.policies
        data = TrainingData(run, state, dataset)
        world_model_stages = [
            stage_class(config, state, budget, self.model.world_model, data, device, logger)
            for stage_class in (VisionStage, MemoryStage)
        ]
        inputs = PolicyStageInputs(
            *(config, state, budget, self.model, device, self.experience, data, self.tracker, logger),
            stores_experience=not config.is_single_iteration and not {"vision", "memory"}.isdisjoint(stage_names),
            has_trained_policy=self.inherits_policy,
            has_algorithm_state=is_adapting,
        )
        policy_stage, replay_buffer = create_policy_stage(inputs, run.path / REPLAY_DIRECTORY)
        self.algorithm = policy_stage.algorithm
        stages = [CollectStage(config, state, budget, self.model, self.experience), *world_model_stages, policy_stage]
        self._stages: list[Stage] = [stage for stage in stages if stage.name in stage_names]
        self._components: dict[str, Stateful] = {"metrics_logger": logger, "experience": self.experience}
        self._components |= {f"{stage.name}_updater": stage.updater for stage in world_model_stages}
        self._components |= {"replay_buffer": replay_buffer} if replay_buffer else {}
        self._predictor_stage = None
        if self.model.predictor:
            predictor_stage = PredictorStage(config, state, budget, self.model.predictor, dataset, device, logger)
            self._components["predictor_updater"] = predictor_stage.updater
            if "memory" in stage_names and not is_adapting:
                self._predictor_stage = predictor_stage
                budget.predictor_seconds = 60 * (config.minutes or 0) * config.predictor.time_share
                if config.controller.where == "dream" and "controller" in stage_names:
                    self._stages.insert(-1, predictor_stage)
        self._checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS[0]

    def load_checkpoint(self) -> bool:
        """Load the checkpoint, or else the best agent. Return whether there was either."""
        run, state = self.run, self.state
        checkpoint, best = run.load_checkpoint(), None
        with contextlib.suppress(CorruptDataError) if checkpoint else contextlib.nullcontext():
            best = run.load_best_state()
        saved = checkpoint or (best or {}) | self._describe_stored_files()
        if "model" in saved:
            run.rename_corrupt_checkpoint()
            run.load_weights(self.model, saved["model"])
        components: dict[str, Stateful] = {**self._components, "algorithm": self.algorithm, "training_state": state}
        for name, component in components.items():
            if name in saved:
                component.load_state_dict(saved[name])
        if not checkpoint:
            self._skip_past_stored_files(has_best_agent=best is not None)
        elif best and best["training_state"]["is_curriculum_complete"] == state.is_curriculum_complete:
            scores = state.best_score, best["training_state"]["best_score"]  # the best agent may be the newer file
            state.best_score = max((score for score in scores if score is not None), default=None)
        self.dataset.roll_back(state.chunk_count)
        return "model" in saved

    def save_checkpoint(self) -> None:
        start_time = time.monotonic()
        # An optimizer is two thirds of the file, so it is omitted once its model is final.
        final_stages = self.state.iteration.completed_stages if self.config.is_single_iteration else []
        names = [name for name in self._components if name.removesuffix("_updater") not in final_stages]
        self.run.save_checkpoint(self.get_agent_state() | {name: self._components[name].state_dict() for name in names})
        now = time.monotonic()
        self._checkpoint_time = now + float(np.clip(50 * (now - start_time), *CHECKPOINT_INTERVAL_SECONDS))

    def save_checkpoint_if_due(self) -> None:
        if time.monotonic() >= self._checkpoint_time:
            self.save_checkpoint()

    def save_best_agent(self) -> None:
        self.run.save_best_agent(self.get_agent_state())

    def get_agent_state(self) -> StateDict:
        for name, module in self.model.get_components().items():
            if not all(tensor.isfinite().all() for tensor in module.state_dict().values()):
                raise make_divergence_error(name)
        self.budget.record_elapsed_time()
        weights = export_state_dict(self.model)
        return {"model": weights, "algorithm": self.algorithm.state_dict(), "training_state": self.state.state_dict()}

    def run_iterations(self) -> None:
        state, iteration_count = self.state, self.config.rounds
        self.experience.resume_episodes()
        with contextlib.suppress(BudgetExhaustedError):
            while iteration_count is None or state.iteration.index < iteration_count:
                for stage in self._stages:
                    if stage.name in state.iteration.completed_stages:
                        continue
                    # The first iteration runs every stage, however briefly, so that any budget produces an agent.
                    if state.iteration.index and self.budget.get_training_seconds() <= 0:
                        raise BudgetExhaustedError
                    self._run_stage(stage)
                # The last iteration stays open, so that a larger budget continues from its end.
                if not self._stages[-1].is_extendable or state.iteration.index + 1 == iteration_count:
                    break
                state.iteration = IterationState(state.iteration.index + 1, completed_stages=["collect"])
        if self._predictor_stage:
            self.save_checkpoint()
            self._predictor_stage.is_final = True
            self._run_stage(self._predictor_stage)
            self.run.update_best_predictor(export_state_dict(self.model))
        self.save_checkpoint()

    def _run_stage(self, stage: Stage) -> None:
        iteration, budget = self.state.iteration, self.budget
        budget.start_stage(stage.name)
        while (
            fraction := stage.run_step(time.monotonic() + budget.get_stage_seconds(stage.time_fraction))
        ) is not None:
            budget.record_elapsed_time()
            self._show_status(stage.name, fraction)
            if stage.allows_checkpoint:
                self.save_checkpoint_if_due()
        if not stage.is_extendable:
            iteration.completed_stages.append(stage.name)
        if not iteration.index:
            self.save_checkpoint()

    def _describe_stored_files(self) -> StateDict:
        """Return component states that keep everything on disk."""
        log_sizes = {name: len(self.run.read_complete_lines(name)) for name in (METRIC_LOG, EPISODE_LOG)}
        return {"metrics_logger": log_sizes, "replay_buffer": {}}

    def _skip_past_stored_files(self, has_best_agent: bool) -> None:
        """Without a checkpoint, continue after the stored data and logs instead of rolling them back."""
        state = self.state
        state.chunk_count = max(
            [state.chunk_count, *(number + 1 for number in self.dataset.list_own_chunks().values())]
        )
        for row in (row for name in (METRIC_LOG, EPISODE_LOG) for row in self.run.read_log(name)[-1:]):
            state.step_count = max(state.step_count, row["steps"])
            state.elapsed_seconds = max(state.elapsed_seconds, 60 * row["minutes"])
        if has_best_agent:
            self.callback.log_message(f"{self.run.path} has no checkpoint. Continuing from its best agent.")

    def _show_status(self, stage_name: str, stage_fraction: float) -> None:
        state, seconds = self.state, self.budget.get_elapsed_seconds()
        remaining_seconds = self.budget.total_seconds - seconds
        if not self.config.minutes:
            fraction = self.budget.get_progress_fraction(0)
            if not fraction:  # there is no earlier iteration to extrapolate from, so estimate the current stage
                seconds, fraction = state.iteration.seconds_by_stage[stage_name], stage_fraction
            remaining_seconds = seconds * (1 / fraction - 1) if fraction else remaining_seconds
        score = float(np.mean(state.recent_scores[-MIN_SCORE_COUNT:])) if state.recent_scores else None
        label = f"round {state.iteration.index + 1} {stage_name}"
        self.callback.show_status(label, score, state.steps_per_second, remaining_seconds)
