"""The counters and statistics that a checkpoint holds beside the weights."""

from dataclasses import asdict, dataclass, field
from typing import Any

from retrodream.utils.serialization import StateDict


@dataclass
class IterationState:
    index: int = 0
    completed_stages: list[str] = field(default_factory=list)
    counts_by_stage: dict[str, int] = field(default_factory=dict)  # completed steps, updates or generations
    seconds_by_stage: dict[str, float] = field(default_factory=dict)
    stored_step_count: int = 0  # of the agent's experience, added to the dataset
    episode_count: int = 0  # finished since the agent was last compared with the best
    needs_validation: bool = False


@dataclass
class TrainingState:
    iteration: IterationState = field(default_factory=IterationState)
    trained_stages: list[str] = field(default_factory=list)
    elapsed_seconds: float = 0
    seconds_by_activity: dict[str, float] = field(default_factory=dict)
    step_count: int = 0
    submitted_episode_count: int = 0
    chunk_count: int = 0
    predictor_update_count: int = 0
    epoch_count: float = 0  # over the chunk cache; determines its rotation
    demonstration_digests: list[str] = field(default_factory=list)
    baseline_scores: dict[str, float] | None = None
    recent_scores: list[float] = field(default_factory=list)
    best_score: float | None = None
    has_unscored_updates: bool = False  # the policy changed after it was last compared with the best
    is_curriculum_complete: bool = False
    has_seen_reward: bool = False
    steps_per_second: float = 1000
    mean_episode_steps: float = 500
    no_progress_steps: int = 0  # overrides `rollout.stall_steps` when CMA-ES is short of time
    batch_name: str = ""  # the set of episodes in progress
    batch_episodes: list[dict[str, Any]] = field(default_factory=list)  # those of it that have finished
    finished_budget: list[float | None] | None = None

    def state_dict(self) -> StateDict:
        return asdict(self)

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state, iteration=IterationState(**state["iteration"]))

    def mark_trained(self, stage_name: str) -> None:
        if stage_name not in self.trained_stages:
            self.trained_stages.append(stage_name)
