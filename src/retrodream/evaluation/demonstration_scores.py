"""Scores demonstrations by replaying them."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache
from typing import NamedTuple

from retrodream.config.schema import EnvConfig
from retrodream.envs import create_env_family
from retrodream.envs.demonstrations import DemonstrationInfo
from retrodream.rollout.demonstration_player import DemonstrationPlayer
from retrodream.utils.errors import UserError

FRAME_SIZE = 8  # the frames are discarded


class ReplayResult(NamedTuple):
    score: float
    steps: int


def score_demonstrations(infos: Sequence[DemonstrationInfo]) -> tuple[dict[DemonstrationInfo, ReplayResult], list[str]]:
    """Return the result of each file's first episode, and a message for each file that cannot be replayed."""
    results, error_messages = {}, []
    get_env_family = cache(lambda task_name: create_env_family(task_name, EnvConfig()))
    with closing(DemonstrationPlayer()) as player:
        for info in infos:
            try:
                chunks = player.iterate_chunks(get_env_family(info.task_name), info, FRAME_SIZE, for_training=False)
                rewards = [reward for chunk in chunks for reward in chunk.rewards.tolist()]
                results[info] = ReplayResult(sum(rewards), len(rewards))
            except UserError as error:
                error_messages.append(str(error) if str(info.path) in str(error) else f"{info.path}: {error}")
    return results, error_messages
