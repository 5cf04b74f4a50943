"""The rotating subset of a dataset that training holds in memory."""

from collections.abc import Iterable

from retrodream.config.schema import DataConfig
from retrodream.data.chunks import Chunk, SequenceSampler
from retrodream.data.dataset import DEMONSTRATION_PREFIX, Dataset, get_step_count
from retrodream.utils.errors import UserError
from retrodream.utils.seeding import derive_seed


def select_chunks(names: list[str], config: DataConfig, rotation_index: int) -> list[str]:
    """Select the newest chunks, then demonstrations in up to half of the remaining capacity, then older chunks."""
    collected = [name for name in names if not name.startswith(DEMONSTRATION_PREFIX)]
    newest = _take_until_full(reversed(collected), config.buffer_steps * config.recent)
    older, capacity = collected[: len(collected) - len(newest)], config.buffer_steps - _count_steps(newest)

    def select_window(names: list[str], capacity: float) -> list[str]:
        names = [names[index] for index in sorted(range(len(names)), key=derive_seed)]
        if not names or _count_steps(names) <= capacity:
            return names
        stride = max(1, round(len(_take_until_full(names, capacity)) * config.swap_share))
        offset = rotation_index * stride % len(names)
        return _take_until_full(names[offset:] + names[:offset], capacity)

    demonstrations = [name for name in names if name.startswith(DEMONSTRATION_PREFIX)]
    demonstrations = select_window(demonstrations, max(capacity / 2, capacity - _count_steps(older)))
    return demonstrations + select_window(older, capacity - _count_steps(demonstrations)) + newest[::-1]


def _count_steps(names: list[str]) -> int:
    return sum(map(get_step_count, names))


def _take_until_full(names: Iterable[str], capacity: float) -> list[str]:
    selected = []
    for name in names:
        if capacity <= 0:
            break
        selected.append(name)
        capacity -= get_step_count(name)
    return selected


class ChunkCache:
    def __init__(self, dataset: Dataset, config: DataConfig) -> None:
        self._dataset, self._config = dataset, config
        self.chunks: dict[str, Chunk] = {}

    def load_sampler(self, rotation_index: int) -> SequenceSampler:
        """Cache the chunks of `rotation_index`. Only those not yet cached are read."""
        while names := select_chunks(self._dataset.list_names(), self._config, rotation_index):
            self.chunks = {name: self.chunks[name] for name in names if name in self.chunks}
            loaded = {name: self.chunks.get(name) or self._dataset.read_chunk(name) for name in names}
            self.chunks = {name: chunk for name, chunk in loaded.items() if chunk}
            if len(self.chunks) == len(names):
                return SequenceSampler(list(self.chunks.values()))
        raise UserError("There is no data to train on. Run the collect stage first: add it to --stages.")
