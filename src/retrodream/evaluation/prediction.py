"""How well the world model predicts the frames, rewards and terminals of episodes that it has not seen."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from retrodream.data.chunks import SequenceSampler, split_into_chunks
from retrodream.data.transitions import TransitionBatch
from retrodream.evaluation.evaluate import EvaluationOptions
from retrodream.models.imagination import sample_model_noise
from retrodream.models.latent_world_model import LatentCache
from retrodream.models.world_model import ImaginedStep, State, WorldModel
from retrodream.rollout.collector import LocalCollector
from retrodream.rollout.scoring import STEPS_PER_PROGRESS_UPDATE, create_evaluation_specs
from retrodream.rollout.scripted_policies import RandomPolicy
from retrodream.training.callbacks import ProgressCallback
from retrodream.training.run import Run
from retrodream.utils.device import DeviceContext
from retrodream.utils.errors import UserError

HORIZONS, CONTEXT_STEPS = (1, 4, 8, 16), 16
ENV_COUNT, STEPS_PER_ENV = 4, 3072
WINDOW_COUNT, BATCH_SIZE = 512, 64
EVENT_SAMPLE_COUNT = 1024  # steps with an event, and as many without
MIN_SQUARED_ERROR = 1 / 12  # of rounding to integers; keeps the PSNR of identical frames finite


def evaluate_prediction(
    run: Run, options: EvaluationOptions, env_function: Callable[[], Any] | None, callback: ProgressCallback
) -> dict[str, Any]:
    flags = {"--adapt": options.adapt, "--episodes": options.episodes, "--cluster": options.cluster}
    for flag, value in flags.items():
        if value:
            raise UserError(f"{flag} does not apply to --prediction, which plays a fixed number of steps. Drop it.")
    (model, agent_state), env_family = run.load_best_agent("memory"), run.create_env_family(env_function)
    config, device = run.config, DeviceContext.select(options.device, run.config.precision)
    has_policy = "controller" in agent_state["training_state"]["trained_stages"]
    step_count = STEPS_PER_ENV * 64**2 // max(config.vision.frame_size, 64) ** 2  # bounds the memory
    batches = []
    with LocalCollector(env_family, config, device, options.workers, ENV_COUNT) as collector:
        collector.set_policy(
            model.create_policy() if has_policy else RandomPolicy(model.spec.actions, config.data.hold)
        )
        levels = options.list_levels(env_family, config)
        collector.submit_episodes(create_evaluation_specs(levels, ENV_COUNT * step_count, options.seed))
        for start in range(0, step_count, STEPS_PER_PROGRESS_UPDATE):
            callback.show_count(ENV_COUNT * start, ENV_COUNT * step_count, "steps")
            batches.append(collector.collect_rollout(STEPS_PER_PROGRESS_UPDATE, with_frames=True).batch)
    sampler = SequenceSampler(split_into_chunks(TransitionBatch.concatenate(batches, axis=0)))
    simulator, rng = model.create_simulator(device), np.random.default_rng(abs(options.seed))
    latents, _ = LatentCache(model.world_model.vae.encoder, device).encode_chunks(dict(enumerate(sampler.chunks)))
    return (
        {"task": config.task, "steps": len(sampler)}
        | measure_frame_prediction(simulator, sampler, WINDOW_COUNT, rng)
        | measure_event_prediction(simulator, sampler, latents, rng)
    )


@torch.no_grad()
def measure_frame_prediction(
    simulator: WorldModel, sampler: SequenceSampler, window_count: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Return the PSNR at temperature 0 after `CONTEXT_STEPS` real frames, with the squared error pooled over windows.

    If no episode is long enough, the context is shorter and the longer horizons are omitted.
    """
    max_length = int((sampler.segment_end - sampler.segment_start).max())
    context_steps = max(1, min(CONTEXT_STEPS, max_length // 2))
    horizons = [horizon for horizon in HORIZONS if context_steps + horizon <= max_length]
    length = context_steps + max(horizons, default=0)
    starts = np.flatnonzero(np.arange(len(sampler)) + length <= sampler.segment_end)
    windows = rng.permutation(starts)[:window_count, None] + np.arange(length)
    # Each window gets another window's actions.
    future_actions = {"psnr": sampler.actions[windows[:, context_steps - 1 : -1]]}
    future_actions["shuffled_action_psnr"] = np.roll(future_actions["psnr"], 1, axis=0)
    errors = {name: np.zeros(len(horizons)) for name in (*future_actions, "repeat_psnr")}
    mean_frame = simulator.to_tensor(sampler.get_evenly_spaced_frames(256)).float().mean(0)
    detail_energies = np.zeros((2, len(horizons)))  # of the real frames, and the part that the prediction has too
    for rows in np.array_split(np.arange(len(windows)), math.ceil(len(windows) / BATCH_SIZE)):
        frames = simulator.to_tensor(np.stack([sampler.get_frames(window) for window in windows[rows]]))
        actions = simulator.to_tensor(sampler.actions[windows[rows, : context_steps - 1]]).transpose(0, 1)
        start_state = simulator.observe_sequence(frames[:, :context_steps], actions)
        predictions = {"repeat_psnr": [frames[:, context_steps - 1]] * len(horizons)}
        for name, window_actions in future_actions.items():
            state, predictions[name] = start_state, []
            for horizon, step_actions in enumerate(window_actions[rows].swapaxes(0, 1), 1):
                state = _predict_without_noise(simulator, state, step_actions).state
                predictions[name] += [simulator.decode_state(state)] if horizon in horizons else []
        for index, horizon in enumerate(horizons):
            real = frames[:, context_steps - 1 + horizon].float()
            for name in errors:
                errors[name][index] += (
                    float((predictions[name][index] - real).square().mean()) * len(rows) / len(windows)
                )
            details = [_filter_high_frequencies(image - mean_frame) for image in (real, predictions["psnr"][index])]
            detail_energies[:, index] += [float((details[0] * detail).sum()) for detail in details]
    psnr = {name: (10 * np.log10(255**2 / error.clip(MIN_SQUARED_ERROR))).tolist() for name, error in errors.items()}
    detail = ((detail_energies[1] + 1) / (detail_energies[0] + 1)).tolist()
    return {
        "horizons": horizons,
        **psnr,
        "detail": detail,
        "context_steps": context_steps,
        "window_count": len(windows),
    }


@torch.no_grad()
def measure_event_prediction(
    simulator: WorldModel, sampler: SequenceSampler, latents: np.ndarray, rng: np.random.Generator
) -> dict[str, Any]:
    """Return the F1 scores, one step ahead, of a nonzero reward's sign and of a life loss or termination."""
    has_event = (sampler.rewards != 0) | sampler.is_terminal
    strata = [np.flatnonzero(mask) for mask in (sampler.is_terminal, has_event & ~sampler.is_terminal, ~has_event)]
    samples = [rng.permutation(stratum)[:EVENT_SAMPLE_COUNT] for stratum in strata]
    indices = np.concatenate(samples)
    weights = np.concatenate([np.full(len(a), len(b) / max(len(a), 1)) for a, b in zip(samples, strata)])
    outputs = []
    for batch in np.array_split(indices, math.ceil(len(indices) / BATCH_SIZE)):
        state = simulator.infer_start_states(sampler, latents, batch)
        result = _predict_without_noise(simulator, state, sampler.actions[batch])
        outputs.append(torch.stack([result.rewards, result.terminal_probabilities]).cpu().numpy())
    rewards, terminal_probabilities = np.concatenate(outputs, axis=1)
    magnitudes = np.abs(sampler.rewards[sampler.rewards != 0])
    threshold = np.median(magnitudes) / 2 if len(magnitudes) else math.inf
    reward_signs = np.sign(rewards) * (np.abs(rewards) > threshold)
    return {
        "reward_f1": _compute_f1(reward_signs, np.sign(sampler.rewards[indices]), weights),
        "terminal_f1": _compute_f1(terminal_probabilities > 0.5, sampler.is_terminal[indices], weights),
        "reward_count": len(magnitudes),
        "terminal_count": len(strata[0]),
    }


def _predict_without_noise(simulator: WorldModel, state: State, actions: np.ndarray) -> ImaginedStep:
    vectors = simulator.to_tensor(np.ascontiguousarray(actions))
    noise = sample_model_noise(simulator, (len(actions),), torch.Generator(vectors.device))
    return simulator.imagine_step(state, vectors, *noise, temperature=0)


def _filter_high_frequencies(images: torch.Tensor) -> torch.Tensor:
    """[B, S, S, 3] -> each pixel's difference from its 3×3 mean, [B, 3, S, S]."""
    planes = images.movedim(-1, 1)
    return planes - torch.nn.functional.avg_pool2d(planes, 3, 1, 1, count_include_pad=False)


def _compute_f1(predicted: np.ndarray, actual: np.ndarray, weights: np.ndarray) -> float:
    """Zero is the negative class. Without any positive, the score is 0."""
    positive_weight = weights @ (predicted != 0) + weights @ (actual != 0)
    return float(2 * weights @ ((predicted == actual) & (actual != 0)) / positive_weight) if positive_weight else 0.0
