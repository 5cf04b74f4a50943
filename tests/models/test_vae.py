import torch
from helpers import CPU_FLOAT32, create_task_and_config

from retrodream.config.schema import VAEConfig
from retrodream.models.vae import VAE
from retrodream.utils.device import DeviceContext


def test_saliency_loss_keeps_a_one_pixel_ball_in_the_latent_beside_a_large_paddle():
    torch.manual_seed(0)
    ball, paddle = torch.randint(32, (1000, 2)), torch.randint(24, (1000, 1)) + torch.arange(8)
    frames, rows = torch.zeros(1000, 32, 32, 3, dtype=torch.uint8), torch.arange(1000)
    frames[rows[:, None], 28:, paddle] = 200
    frames[rows, ball[:, 0], ball[:, 1]] = 120

    def measure_position_error(saliency_weight):
        """Return the median distance in pixels from a frame's ball to that of its nearest neighbor in z."""
        vae = VAE(VAEConfig(frame_size=32, latents=16, channels=[16, 32], spots=saliency_weight))
        vae.calibrate_inputs(frames)
        optimizer = torch.optim.Adam(vae.parameters(), 3e-3)
        for batch in frames[torch.randint(1000, (300, 32))]:
            optimizer.zero_grad()
            vae.compute_losses(batch, batch, torch.randn(32, 16))["loss"].backward()
            optimizer.step()
        latents = vae.encoder(frames)
        return (ball - ball[torch.cdist(latents, latents).argsort(1)[:, 1]]).float().norm(dim=1).median()

    assert measure_position_error(saliency_weight=1) < 5 < 10 < measure_position_error(saliency_weight=0)


def test_saliency_loss_supports_the_transposed_convolution_decoder():
    vae = VAE(create_task_and_config("airstriker", {"vision.loss": "standardized"}, "paper")[1].vision)
    frames = torch.randint(256, (4, 64, 64, 3), dtype=torch.uint8)
    vae.calibrate_inputs(frames)
    assert 0 < vae.compute_losses(frames, frames, torch.randn(4, 32))["spots"] < 10


def test_bfloat16_latents_are_close_to_float32(airstriker_run):
    encoder = airstriker_run.load_best_agent()[0].world_model.vae.encoder
    frames = torch.from_numpy(airstriker_run.load_sample_chunk().frames[:32])
    expected = CPU_FLOAT32.copy_for_inference(encoder)(frames)
    actual = DeviceContext.select("cpu", "bfloat16").copy_for_inference(encoder)(frames)
    assert (expected - actual).abs().mean() < 0.03 * expected.abs().mean()
