"""Reject settings that cannot fit in RAM before anything is allocated or written."""

import math
from pathlib import Path

import psutil
import torch

from retrodream.config.schema import Config
from retrodream.envs.base import EnvSpec
from retrodream.models.agent import AgentModel
from retrodream.utils.errors import UserError

CGROUP_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
BYTES_PER_PARAMETER = 16  # the weight, its gradient and two Adam moments


def get_memory_limit() -> int:
    """Return the bytes of physical memory, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in CGROUP_LIMIT_FILES if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def estimate_memory(config: Config, spec: EnvSpec, env_count: int) -> dict[str, float]:
    """Return lower bounds in bytes for the large allocations, keyed by the settings that size them."""
    vision, memory, data = config.vision, config.memory, config.data
    with torch.device("meta"):
        model = AgentModel(config, spec)
    world_size = sum(p.numel() for p in model.world_model.parameters())
    policy_size = sum(p.numel() for p in model.policy_head.parameters())
    frame_bytes, feature_size = 3 * vision.frame_size**2, model.policy_head.feature_size
    stored_steps = data.first_steps + data.round_steps * (config.rounds - 1) if config.rounds else math.inf
    sequence_steps = memory.batch * min(memory.sequence, data.clip)
    estimates: dict[str, float] = {
        "rollout.slots, data.clip or vision.frame_size": 2 * env_count * data.clip * frame_bytes,
        "data.buffer_steps or vision.frame_size": min(data.buffer_steps, stored_steps) * frame_bytes,
        "vision.channels, vision.latents or memory.hidden": BYTES_PER_PARAMETER * world_size,
        "vision.batch": 16 * vision.batch * frame_bytes,
        "memory.batch or memory.sequence": 32 * sequence_steps * (memory.hidden + memory.gaussians * vision.latents),
    }
    if config.predictor.widths:
        predictor = config.predictor
        estimates["predictor.buffer_steps or vision.frame_size"] = (
            min(predictor.buffer_steps, stored_steps) * frame_bytes
        )
        estimates["predictor.batch or predictor.widths"] = predictor.batch * frame_bytes * (100 + predictor.widths[0])
    learner = config.controller.learner
    if learner == "cma":
        estimates["search.population or controller.hidden"] = 20 * config.search.population * policy_size
    else:
        estimates[f"rollout.slots or {learner}.segment"] = (
            4 * env_count * getattr(config, learner).segment * feature_size
        )
        estimates["controller.hidden"] = BYTES_PER_PARAMETER * policy_size
    if learner == "q_learning":
        estimates["q_learning.replay_steps"] = 2 * config.q_learning.replay_steps * feature_size
    if config.controller.where == "dream" and learner != "cma":
        estimates["dream.batch or dream.horizon"] = 8 * config.dream.batch * config.dream.horizon * feature_size
    return estimates


def check_memory(config: Config, spec: EnvSpec) -> None:
    estimates, limit = estimate_memory(config, spec, config.rollout.slots), get_memory_limit()
    if (total := sum(estimates.values())) > limit:
        setting_names, largest = max(estimates.items(), key=lambda item: item[1])
        raise UserError(
            f"These settings need at least {total / 1e9:,.1f} GB of memory, and this machine has {limit / 1e9:,.1f}. "
            f"Lower {setting_names}, which account for {largest / 1e9:,.1f} GB."
        )
