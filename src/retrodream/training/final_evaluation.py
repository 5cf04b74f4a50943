"""The scores that a run reports: baselines at its start, the best agent at its end. Only complete episodes count."""

import math
import time

import numpy as np

from retrodream.models.policy import Policy
from retrodream.rollout.scoring import create_evaluation_specs, run_episodes, summarize_episodes
from retrodream.rollout.scripted_policies import ConstantPolicy, RandomPolicy
from retrodream.training.best_agent import MIN_SCORE_COUNT
from retrodream.training.trainer import Trainer

BASELINE_TIME_FRACTION, MAX_BASELINE_SECONDS = 0.02, 25


def measure_baselines(trainer: Trainer) -> None:
    """Score the baseline policies. One episode is timed to decide how many more fit."""
    env_family, config, collector = trainer.env_family, trainer.config, trainer.experience.collector
    if trainer.state.baseline_scores or not config.evaluation.baseline_episodes:
        return
    actions = env_family.spec.actions
    policies: dict[str, Policy] = {"random": RandomPolicy(actions)}
    if buttons := env_family.baseline_buttons:
        policies[f"hold {buttons}"] = ConstantPolicy(actions.find_nearest_action(buttons.split("+")))
    levels = env_family.list_levels(names=config.game.levels)
    specs = create_evaluation_specs(levels, config.evaluation.baseline_episodes, 0)
    seconds = min(trainer.budget.total_seconds * BASELINE_TIME_FRACTION, MAX_BASELINE_SECONDS) / len(policies)
    scores = {}
    for name, policy in policies.items():
        collector.set_policy(policy)
        collector.submit_episodes(specs[:1])
        collector.collect_rollout(1)  # start-up is not part of an episode's cost
        start_time = time.monotonic()
        episodes = run_episodes(collector, policy, specs[:1])
        episode_count = _fit_episode_count(len(specs), seconds, time.monotonic() - start_time)
        episodes += run_episodes(collector, policy, specs[1:episode_count])
        scores[name] = float(np.mean([episode.score for episode in episodes]))
    trainer.state.baseline_scores = scores
    trainer.budget.record_elapsed_time("evaluation")


def evaluate_best_agent(trainer: Trainer) -> None:
    config, run, budget, state = trainer.config, trainer.run, trainer.budget, trainer.state
    collector = trainer.experience.collector
    budget.start_stage("evaluation")
    trainer.experience.suspend_episodes()  # a larger budget continues them
    max_running_steps = max((episode.step_count for episode in collector.list_pending_episodes()), default=0)
    episode_seconds = budget.estimate_episode_seconds(max_running_steps)

    def count_affordable_episodes(max_count: int, time_fraction: float) -> int:
        seconds = budget.total_seconds - budget.get_elapsed_seconds() - budget.get_report_seconds()
        return _fit_episode_count(max_count, seconds * time_fraction, episode_seconds)

    if trainer.is_adapting:
        if not trainer.logger.has_episodes():  # the budget is shorter than an episode: run one, without updates
            specs = trainer.experience.create_validation_specs(1)
            trainer.logger.log_episodes(run_episodes(collector, trainer.model.create_policy(), specs))
    elif not run.has_best_agent() or (state.has_unscored_updates and state.best_score is None):
        state.has_unscored_updates = False
        trainer.save_best_agent()
    elif state.has_unscored_updates:
        _compare_latest_with_best(trainer, count_affordable_episodes(config.controller.check_episodes, 0.5))
    if config.evaluation.episodes:
        model, best_state = run.load_best_agent()
        if (best_step := best_state["training_state"]["step_count"]) < state.step_count:
            trainer.callback.log_message(f"The best agent is from step {best_step:,}; later ones scored lower.")
        levels = trainer.env_family.list_levels(names=config.game.levels)
        specs = create_evaluation_specs(levels, count_affordable_episodes(config.evaluation.episodes, 1), 0)
        start_time = time.monotonic()
        episodes = run_episodes(collector, model.create_policy(), specs, trainer.callback.show_count)
        result = summarize_episodes(trainer.env_family, episodes, time.monotonic() - start_time)
        run.save_evaluation(result)
        trainer.logger.log_metrics("evaluation", {"score": result["mean"]}, is_forced=True)


def _fit_episode_count(max_count: int, seconds: float, episode_seconds: float) -> int:
    return int(np.clip(seconds / episode_seconds, 1, max_count))


def _compare_latest_with_best(trainer: Trainer, episode_count: int) -> None:
    """No episode ended after the last update, so score the latest policy on validation episodes."""
    policy = trainer.model.create_policy(trainer.algorithm.get_validation_exploration())
    specs = trainer.experience.create_validation_specs(episode_count)
    scores = list(map(trainer.tracker.get_objective, run_episodes(trainer.experience.collector, policy, specs)))
    std = float(np.std([*scores, *trainer.state.recent_scores[-MIN_SCORE_COUNT:]]))
    trainer.tracker.update_best_agent(float(np.mean(scores)), 2 * std / math.sqrt(len(scores)))
