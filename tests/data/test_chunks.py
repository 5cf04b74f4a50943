import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from retrodream.config.schema import DataConfig
from retrodream.data.chunk_cache import select_chunks
from retrodream.data.chunks import Chunk, SequenceSampler
from retrodream.data.dataset import DEMONSTRATION_PREFIX


def create_chunk(segment_lengths):
    """Each step's reward is the index of its segment."""
    segment_indices = np.repeat(np.arange(len(segment_lengths)), segment_lengths)
    is_start, step_count = np.diff(segment_indices, prepend=-1) > 0, len(segment_indices)
    frames, all_false = np.zeros((step_count, 1, 1, 3), np.uint8), np.zeros(step_count, bool)
    return Chunk(frames, np.zeros((step_count, 2)), segment_indices, all_false, all_false, is_start, is_start)


def create_chunk_names(count, owner="run"):
    return [f"{owner}-{number:08d}-100.chunk" for number in range(count)]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(2, 8), st.integers(0, 99))
def test_sampled_sequences_stay_within_one_segment(segment_lengths, length, seed):
    sampler = SequenceSampler([create_chunk(segment_lengths)])
    indices, valid_mask = sampler.sample_sequences(np.random.default_rng(seed), 16, length)
    segment_indices = sampler.rewards[indices[0]]
    assert (sampler.rewards[indices] == segment_indices).all()
    assert (np.diff(indices, axis=0)[valid_mask[1:]] == 1).all()
    assert (valid_mask[:-1].sum(0) == np.minimum(np.array(segment_lengths)[segment_indices], length)).all()


def test_cache_rotation_replaces_few_chunks_and_covers_all_of_them():
    config, names = DataConfig(buffer_steps=5000, recent=0, swap_share=0.08), create_chunk_names(500)
    selections = [set(select_chunks(names, config, rotation_index)) for rotation_index in range(125)]
    assert {len(selection) for selection in selections} == {50}
    assert {len(after - before) for before, after in zip(selections, selections[1:])} == {4}
    assert set.union(*selections) == set(names)


def test_cache_selects_the_newest_chunks_and_the_demonstrations():
    demonstrations, collected = create_chunk_names(5, DEMONSTRATION_PREFIX + "a"), create_chunk_names(500)
    selected = select_chunks(demonstrations + collected, DataConfig(buffer_steps=4000, recent=0.5), rotation_index=3)
    assert len(selected) == 40
    assert set(collected[-20:] + demonstrations) <= set(selected)
