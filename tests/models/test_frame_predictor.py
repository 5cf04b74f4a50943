import numpy as np
import pytest
import torch

from retrodream.algorithms.muon import orthogonalize_matrix
from retrodream.algorithms.unroll_pool import UnrollPool
from retrodream.data.chunks import Chunk, SequenceSampler
from retrodream.models.predictor.camera import estimate_shifts
from retrodream.models.predictor.model import FramePredictor


def create_frames(*leading_shape, frame_size=32):
    shape = (*leading_shape, frame_size, frame_size, 3)
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


@pytest.mark.parametrize("shift", [(0, 0), (3, -2), (-5, 4)])
def test_camera_shift_is_recovered(shift):
    image = create_frames(1).movedim(-1, 1) / 255
    estimate = estimate_shifts(image, image.roll(shift, (2, 3)), max_shift=6)
    np.testing.assert_allclose(estimate[0], shift, atol=0.2)


def test_observing_step_by_step_equals_inferring_the_state_at_once():
    predictor, frames, actions = FramePredictor(32, 2, [8]), create_frames(2, 6), torch.rand(2, 5, 2)
    state = predictor.infer_state(frames[:, :1], actions[:, :0])
    for index in range(5):
        state = predictor.observe_step(state, actions[:, index], frames[:, index + 1])
    for actual, expected in zip(state, predictor.infer_state(frames, actions)):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("frame_size", [16, 48])
@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_every_parameter_gets_a_finite_gradient(frame_size, use_bfloat16):
    is_start = np.arange(12) % 6 == 0
    frames, actions = create_frames(12, frame_size=frame_size).numpy(), np.ones((12, 2), np.float32)
    rewards = np.linspace(-1, 1, 12, dtype=np.float32)
    sampler = SequenceSampler(
        [Chunk(frames, actions, rewards, np.roll(is_start, -1), is_start & False, is_start, is_start)]
    )
    predictor = FramePredictor(frame_size, 2, [8, 8, 8])
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
        losses, state = predictor.compute_losses(
            *UnrollPool(predictor, sampler, 4).sample_batch(np.random.default_rng(0), 0)
        )
    losses["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in predictor.parameters())
    assert all(tensor.dtype == torch.float32 and not tensor.requires_grad for tensor in state)


def test_unrolls_never_cross_a_segment_boundary():
    """Each frame's pixels hold its index, and segments have 5 steps."""
    indices = np.arange(20, dtype=np.uint8)
    is_start, frames = indices % 5 == 0, np.broadcast_to(indices[:, None, None, None], (20, 16, 16, 3))
    zeros, never = np.zeros(20, np.float32), is_start & False
    sampler = SequenceSampler([Chunk(frames, zeros[:, None], zeros, never, never, is_start, is_start)])
    pool, rng = UnrollPool(FramePredictor(16, 1, [8]), sampler, 8), np.random.default_rng(0)
    for _ in range(40):
        state, batch = pool.sample_batch(rng, 1)
        current, following = batch.frames[:, 0, 0, 0].int(), batch.next_frames[:, 0, 0, 0].int()
        assert torch.equal(batch.has_next_frame, current % 5 < 4)
        assert torch.equal(following, current + batch.has_next_frame)
        assert torch.equal(state.get_last_frames()[:, 0, 0, 0] // 5, current // 5)
        pool.store_states(state)


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_orthogonalization_moves_singular_values_near_one(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    singular_values = torch.linalg.svdvals(orthogonalize_matrix(100 * matrix))
    assert singular_values.min() > 0.6 and singular_values.max() < 1.3
