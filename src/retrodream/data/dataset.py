"""A run's view of a blob store, to which other runs may also write."""

import json
import logging
import re

from retrodream.data.chunks import Chunk, Migration, split_into_chunks
from retrodream.data.store import BlobStore
from retrodream.data.transitions import TransitionBatch
from retrodream.utils.errors import CorruptDataError, UserError

CHUNK_NAME = re.compile(r"(?P<owner>\w+)-(?P<number>\d+)-(?P<steps>\d+)\.chunk")
DEMONSTRATION_PREFIX = "recording_"  # of the owner; a name must tell this without the chunk being read
DESCRIPTION_NAME = "dataset.json"
logger = logging.getLogger(__name__)


def get_step_count(chunk_name: str) -> int:
    return int(chunk_name.removesuffix(".chunk").rpartition("-")[2])


class Dataset:
    def __init__(self, store: BlobStore, description: dict[str, object], run_id: str, migrate: Migration) -> None:
        """`description` holds what must be equal for two sets of steps to be trained on together."""
        self.store, self._run_id, self._migrate = store, run_id, migrate
        self._unreadable_names: set[str] = set()
        if DESCRIPTION_NAME not in store.list_names():
            store.write_blob(DESCRIPTION_NAME, json.dumps(description).encode())
        try:
            stored = json.loads(store.read_blob(DESCRIPTION_NAME))
        except ValueError as error:
            raise CorruptDataError(
                f"{DESCRIPTION_NAME} in {store.address} is corrupt. Delete it to have it rewritten."
            ) from error
        for key in stored | description:
            if stored.get(key) != (value := description.get(key)) and key != "verified_rom":
                raise UserError(
                    f"The dataset in {store.address} has {key} = {stored.get(key)!r}, not {value!r}. "
                    "Choose another with --set data.dataset=NAME."
                )

    def list_names(self) -> list[str]:
        """Return other runs' chunks and demonstrations first, then this run's from oldest to newest."""
        names = [n for n in self.store.list_names() if CHUNK_NAME.fullmatch(n) and n not in self._unreadable_names]
        return sorted(names, key=lambda name: name.startswith(f"{self._run_id}-"))

    def list_demonstration_digests(self) -> set[str]:
        owners = (name.partition("-")[0] for name in self.list_names() if name.startswith(DEMONSTRATION_PREFIX))
        return {owner.removeprefix(DEMONSTRATION_PREFIX) for owner in owners}

    def add_batch(self, batch: TransitionBatch, chunk_number: int, demonstration_digest: str = "") -> int:
        """Store `batch` as chunks numbered from `chunk_number`, and return the next free number."""
        owner = DEMONSTRATION_PREFIX + demonstration_digest if batch.is_demonstration else self._run_id
        for chunk in split_into_chunks(batch):
            self.store.write_blob(f"{owner}-{chunk_number:08d}-{len(chunk.rewards)}.chunk", chunk.to_bytes())
            chunk_number += 1
        return chunk_number

    def read_chunk(self, name: str) -> Chunk | None:
        """Return None, with a warning, for a corrupt or missing chunk."""
        try:
            return Chunk.from_bytes(self.store.read_blob(name), f"{name} in {self.store.address}", self._migrate)
        except (CorruptDataError, KeyError) as error:
            logger.warning("Skipping a chunk: %s", f"{name} is missing" if isinstance(error, KeyError) else error)
            self._unreadable_names.add(name)
            return None

    def list_own_chunks(self) -> dict[str, int]:
        """Return the number of each chunk that this run stored, by name."""
        matches = filter(None, map(CHUNK_NAME.fullmatch, self.store.list_names()))
        return {match[0]: int(match["number"]) for match in matches if match["owner"] == self._run_id}

    def roll_back(self, chunk_count: int) -> None:
        """Delete this run's chunks after the first `chunk_count`, which the resumed run collects again."""
        for name, number in self.list_own_chunks().items():
            if number >= chunk_count:
                self.store.delete_blob(name)
