"""Imports demonstrations into a run's dataset."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from retrodream.data.transitions import TransitionBatch
from retrodream.envs.demonstrations import DemonstrationInfo
from retrodream.envs.retro.bk2 import find_demonstrations
from retrodream.rollout.demonstration_player import DemonstrationPlayer
from retrodream.training.trainer import Trainer
from retrodream.utils.errors import UserError

logger = logging.getLogger(__name__)


def import_demonstrations(trainer: Trainer, paths: Sequence[str | Path]) -> None:
    """Add those that are new. An invalid file is reported and skipped, unless all are invalid."""
    env_family, digests = trainer.env_family, trainer.state.demonstration_digests
    if not env_family.supports_demonstrations:
        raise UserError(
            f"Recordings come from stable-retro games, and {env_family.name} is not one. Drop --recordings."
        )
    trainer.budget.start_stage("recordings")
    infos, error_messages = find_demonstrations(paths)
    with closing(DemonstrationPlayer()) as player:
        for index, info in enumerate(infos):
            trainer.callback.show_count(index, len(infos), "recordings")
            if info.digest not in digests:
                try:
                    _import_demonstration(trainer, player, info)
                except UserError as error:
                    error_messages.append(str(error))
                trainer.save_checkpoint_if_due()
    if not any(info.digest in digests for info in infos):
        raise UserError("\n".join(["None of the recordings can be used.", *error_messages[:10]]))
    for message in error_messages:
        logger.warning("Skipped: %s", message)


def _import_demonstration(trainer: Trainer, player: DemonstrationPlayer, info: DemonstrationInfo) -> None:
    start_states: dict[str, dict] = {}
    chunk_number = 0
    for chunk in player.iterate_chunks(trainer.env_family, info, trainer.config.vision.frame_size, for_training=True):
        batch = TransitionBatch.create(
            **{
                name: getattr(chunk, name)[:, None]
                for name in ("actions", "rewards", "terminated", "life_lost", "is_first")
            },
            observations=chunk.frames[:, None],
            valid_mask=np.ones((len(chunk.rewards), 1), bool),
            is_demonstration=True,
        )
        chunk_number = trainer.dataset.add_batch(batch, chunk_number, info.digest)
        trainer.state.has_seen_reward |= bool(chunk.rewards.any())
        start_states |= chunk.start_states
    trainer.run.save_start_states(info.digest, start_states)
    trainer.state.demonstration_digests.append(info.digest)
