"""Converts what earlier formats stored. A resumed run mixes formats, so each file is recognized by its keys."""

import re

import numpy as np

from retrodream.config.loader import FlatConfig
from retrodream.utils.serialization import StateDict

FORMAT = 5
# The settings that each format added, with the values that earlier runs had in effect.
IMPLIED_SETTINGS: dict[int, FlatConfig] = {
    2: {"vision.patches": False, "vision.spots": 0},
    4: {"memory.clock": 0, "q_learning.play_wander": 0},
    5: {"controller.first_life_only": False, "predictor.widths": []},
}
WEIGHT_PATTERNS = {
    r"\.spots\.centre$": ".saliency.target_mean",
    r"\.spots\.gain$": ".saliency.target_scale",
    r"\.spots\.": ".saliency.",
    r"\.centre$": ".input_mean",
    r"\.gain$": ".input_scale",
    r"\.peaks$": ".activation_maxima",
    r"\.recurrence\.": ".core.",
    r"\.scale\.": ".return_normalizer.",
    r"^vision\.": "world_model.vae.",
    r"^memory\.": "world_model.dynamics.",
    r"^controller\.": "policy_head.",
}
# Each table is old_key:new_key.
STATE_KEYS = """round:iteration trained:trained_stages seconds:elapsed_seconds spent:seconds_by_activity
    steps:step_count jobs:submitted_episode_count chunks:chunk_count epochs:epoch_count
    recordings:demonstration_digests baselines:baseline_scores scores:recent_scores
    all_levels_open:is_curriculum_complete reward_seen:has_seen_reward step_rate:steps_per_second
    episode_steps:mean_episode_steps stall_steps:no_progress_steps batch:batch_episodes"""
ITERATION_KEYS = """number:index done:completed_stages units:counts_by_stage seconds:seconds_by_stage
    stored:stored_step_count episodes:episode_count unchecked:needs_validation"""
DYNA_KEYS = "dream_gains:improvements next_daydream:next_iteration daydream_rest:backoff_iterations"
ALGORITHM_KEYS = """updates:update_count critic:value_network champion:best_candidate population:population_size
    rollouts:rollout_count"""
BASIS_KEYS = "centre:input_mean gain:input_scale outputs:output_size"
EPISODE_KEYS = """job:spec fitness:shaped_return steps:step_count milestone:last_progress_return
    milestone_step:last_progress_step peak:max_score peak_step:max_score_step"""
EPISODE_SPEC_KEYS = "stall_steps:no_progress_steps keep_actions:records_actions"


def get_implied_settings(run_format: int) -> FlatConfig:
    later_formats = range(run_format + 1, FORMAT + 1)
    return {name: value for number in later_formats for name, value in IMPLIED_SETTINGS.get(number, {}).items()}


def migrate_checkpoint(stored: StateDict) -> StateDict:
    """Convert a checkpoint or a best agent."""
    if "networks" not in stored:
        return stored
    state = _rename_keys(stored["progress"], STATE_KEYS)
    state["iteration"] = _rename_keys(state["iteration"], ITERATION_KEYS)
    state["batch_episodes"] = [_migrate_episode(episode) for episode in state["batch_episodes"]]
    dyna = {new: state.pop(old) for old, new in _parse_keys(DYNA_KEYS).items() if old in state}
    checkpoint = {
        "model": _migrate_weights(stored["networks"]),
        "metrics_logger": state.pop("log_sizes"),
        "replay_buffer": {"row_count": state.pop("replay_rows", 0)},
        "training_state": state,
    }
    if stored["learner"]:
        algorithm = checkpoint["algorithm"] = _rename_keys(stored["learner"], ALGORITHM_KEYS) | {"dyna": dyna}
        if algorithm.get("basis"):
            algorithm["basis"] = _rename_keys(algorithm["basis"], BASIS_KEYS)
    if "arena" in stored:
        running = [_rename_keys(saved, "slot:env_index") for saved in stored["arena"]["running"]]
        checkpoint["experience"] = {
            "running": [saved | {"episode": _migrate_episode(saved["episode"])} for saved in running],
            "queued": [_rename_keys(spec, EPISODE_SPEC_KEYS) for spec in stored["arena"]["waiting"]],
        }
    return checkpoint | {f"{name}_updater": state for name, state in stored.get("optimizers", {}).items()}


def migrate_chunk(columns: StateDict) -> StateDict:
    if "deaths" not in columns:
        return columns
    # One flag meant a life loss or a termination. At the end of a segment the two cannot be told apart.
    columns = _rename_keys(columns, "first:is_first cuts:is_segment_start")
    deaths, is_last = columns.pop("deaths"), np.append(columns["is_segment_start"][1:], True)
    return columns | {"terminated": deaths & is_last, "life_lost": deaths & ~is_last}


def migrate_replay_rows(rows: StateDict) -> StateDict:
    if "deaths" not in rows:
        return rows
    deaths, done = rows["deaths"], rows["over"]
    rows = _rename_keys(rows, "active:valid_mask gains:shaped_rewards scenes:features")
    return rows | {"terminated": deaths & done, "truncated": done & ~deaths, "life_lost": deaths & ~done}


def _migrate_weights(arrays: StateDict) -> StateDict:
    feature_size = arrays["controller.layers.0.weight"].shape[1]
    # Format 1 did not normalize the policy's inputs.
    arrays = {"controller.centre": np.zeros(feature_size, "f"), "controller.gain": np.ones(feature_size, "f")} | arrays
    for pattern, replacement in WEIGHT_PATTERNS.items():
        arrays = {re.sub(pattern, replacement, name): array for name, array in arrays.items()}
    return arrays


def _migrate_episode(episode: StateDict) -> StateDict:
    return _rename_keys(episode, EPISODE_KEYS) | {"spec": _rename_keys(episode["job"], EPISODE_SPEC_KEYS)}


def _parse_keys(table: str) -> dict[str, str]:
    return dict(pair.split(":") for pair in table.split())


def _rename_keys(mapping: StateDict, table: str) -> StateDict:
    new_keys = _parse_keys(table)
    return {new_keys.get(key, key): value for key, value in mapping.items()}
