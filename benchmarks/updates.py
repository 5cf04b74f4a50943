"""Preset `article`'s VAE and MDN-RNN updates, against the same networks in plain float32 PyTorch."""

import torch
from common import measure_calls_per_second, print_result
from torch import distributions, nn
from torch.nn import functional

from retrodream import envs
from retrodream.algorithms.gradient_updater import GradientUpdater
from retrodream.config.loader import resolve_config
from retrodream.models.agent import AgentModel
from retrodream.utils.device import DeviceContext

FRAME_COUNT, SEQUENCE_STEPS, SEQUENCE_COUNT = 64, 500, 4


def measure_plain_updates(modules, compute_loss, device):
    optimizer = torch.optim.Adam(nn.ModuleList(modules).to(device).parameters())

    def apply_update():
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss.item()

    return measure_calls_per_second(apply_update, warmup_count=1)


def measure_plain_vae(frames):
    encoder_channels, decoder_channels = [3, 32, 64, 128, 256], [9216, 128, 64, 32, 16, 3]
    channel_pairs = zip(encoder_channels, encoder_channels[1:])
    encoder_layers = [layer for pair in channel_pairs for layer in (nn.Conv2d(*pair, 4, 2), nn.ReLU())]
    encoder = nn.Sequential(*encoder_layers, nn.Flatten(), nn.Linear(9216, 400))
    shapes = zip(decoder_channels, decoder_channels[1:], (5, 5, 5, 6, 6))
    decoder_layers = [layer for shape in shapes for layer in (nn.ConvTranspose2d(*shape, 2), nn.ReLU())]
    decoder = nn.Sequential(nn.Linear(200, 9216), nn.Unflatten(1, (9216, 1, 1)), *decoder_layers[:-1])

    def compute_loss():
        pixels = frames.permute(0, 3, 1, 2).contiguous() / 255
        mean, log_variance = encoder(pixels).chunk(2, 1)
        logits = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (functional.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") + 4 * kl) / FRAME_COUNT

    return measure_plain_updates([encoder, decoder], compute_loss, frames.device)


def measure_plain_mdn_rnn(latents, actions):
    embedding, lstm, head = nn.Linear(204, 1024), nn.LSTM(1024, 1024), nn.Linear(1024, 3 * 200 * 8)

    def compute_loss():
        h, _ = lstm(embedding(torch.cat([latents[:-1], actions], 2)).relu())
        logits, means, log_stds = head(h).unflatten(2, (3, 200, 8)).unbind(2)
        weights, components = distributions.Categorical(logits=logits), distributions.Normal(means, log_stds.exp())
        return -distributions.MixtureSameFamily(weights, components).log_prob(latents[1:]).mean()

    return measure_plain_updates([embedding, lstm, head], compute_loss, latents.device)


def measure_updates(network, batch, device):
    updater = GradientUpdater("network", network.parameters(), network.compute_losses, device)
    return measure_calls_per_second(lambda: updater.apply_update(batch, 1e-3), warmup_count=1)


def print_comparison(name, batch_size, unit, plain_updates_per_second, updates_per_second):
    print_result(f"{name}: plain float32", plain_updates_per_second * batch_size, unit)
    print_result(f"{name}: retrodream", updates_per_second * batch_size, unit, plain_updates_per_second * batch_size)


def main():
    device, config = DeviceContext.select(), resolve_config({"task": "airstriker", "preset": "article"})
    spec = envs.create_env_family("airstriker", config.game).spec
    world_model = AgentModel(config, spec).to(device.device).world_model
    frames = torch.randint(256, (FRAME_COUNT, 128, 128, 3), dtype=torch.uint8, device=device.device)
    latents = torch.randn(SEQUENCE_STEPS + 1, SEQUENCE_COUNT, 200, device=device.device)
    actions = torch.rand(SEQUENCE_STEPS, SEQUENCE_COUNT, 4, device=device.device).round()
    zeros, valid_mask = torch.zeros_like(actions[..., 0]), torch.ones_like(latents[..., 0])
    print(device)
    vae_batch, dynamics_batch = (frames, frames, latents[:FRAME_COUNT, 0]), (latents, actions, zeros, zeros, valid_mask)
    rates = measure_plain_vae(frames), measure_updates(world_model.vae, vae_batch, device)
    print_comparison("VAE", FRAME_COUNT, "frames/s", *rates)
    rates = measure_plain_mdn_rnn(latents, actions), measure_updates(world_model.dynamics, dynamics_batch, device)
    print_comparison("MDN-RNN", SEQUENCE_STEPS * SEQUENCE_COUNT, "steps/s", *rates)


if __name__ == "__main__":
    main()
