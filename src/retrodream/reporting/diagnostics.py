"""Checks for the common failure modes of training."""

from typing import NamedTuple

from retrodream.reporting.validation import ValidationData
from retrodream.utils.formatting import format_score

MIN_EXPLAINED_VARIANCE = 0.1
MIN_ACTIVE_STD = 0.05  # of a latent dimension's mean over frames; the prior's is 1
OVERFIT_RATIO = 2
MIN_DETAIL_FRACTION = 0.5
MAX_OVERESTIMATE_FRACTION = 0.5  # of the imagined return


class DiagnosticResult(NamedTuple):
    name: str
    is_healthy: bool
    message: str
    advice: str  # shown only if the check fails


def check_reward(has_seen_reward: bool, supports_demonstrations: bool) -> DiagnosticResult:
    return DiagnosticResult(
        "reward",
        has_seen_reward,
        "The game has given rewards." if has_seen_reward else "No reward was ever seen, so there is nothing to learn.",
        "Check in the report's video that the game runs and the actions have an effect. In a new run, raise data.hold "
        f"so that the random policy explores further{', or give --recordings of good play' * supports_demonstrations}.",
    )


def check_world_model(data: ValidationData) -> list[DiagnosticResult]:
    """Run every check that the trained stages allow."""
    results = [_check_latent_collapse(data)]
    if "memory" in data.trained_stages and results[0].is_healthy:  # a collapsed z leaves nothing to predict
        results += _check_dynamics(data) + _check_dream_detail(data)
    trains_in_imagination = data.rollout.model.config.controller.where == "dream"
    if trains_in_imagination and "controller" in data.trained_stages and data.held_out_chunk:
        results += _check_model_exploitation(data)
    return results


def _check_latent_collapse(data: ValidationData) -> DiagnosticResult:
    is_active = data.training_split.latents.std(0) > MIN_ACTIVE_STD
    explained_variance = data.compute_explained_variance()
    is_healthy = bool(is_active.any()) and explained_variance >= MIN_EXPLAINED_VARIANCE
    return DiagnosticResult(
        "latent",
        is_healthy,
        ("The latent is in use" if is_healthy else "The latent has collapsed")
        + f": {is_active.sum()} of {len(is_active)} dimensions vary, "
        f"and they explain {max(explained_variance, 0):.0%} of the frames' variance.",
        "Lower vision.beta or raise vision.first_updates in a new run, or give more --minutes.",
    )


def _check_dynamics(data: ValidationData) -> list[DiagnosticResult]:
    training_error, held_out_error = map(data.compute_prediction_error, (data.training_split, data.held_out_split))
    beats_baseline = min(training_error, held_out_error) < 0.97
    is_overfit = held_out_error > OVERFIT_RATIO * training_error and held_out_error > 0.6
    prediction = DiagnosticResult(
        "prediction",
        beats_baseline,
        f"The memory {'does' if beats_baseline else 'does no'} better than repeating the last frame: "
        f"on held-out data its error is {held_out_error:.2f} times as large.",
        "Raise memory.first_updates or lower memory.learning_rate in a new run, or give more --minutes.",
    )
    overfitting = DiagnosticResult(
        "overfitting",
        not is_overfit,
        f"The memory {'overfits' if is_overfit else 'does not overfit'}: "
        f"that ratio is {training_error:.2f} on training data and {held_out_error:.2f} on held-out data.",
        "In a new run, collect more (data.first_steps, data.round_steps), or lower memory.first_updates.",
    )
    return [prediction, overfitting] if data.held_out_chunk else [prediction]


def _check_dream_detail(data: ValidationData) -> list[DiagnosticResult]:
    """PSNR rewards blur, so this checks the edges of whatever differs from the mean frame."""
    if not (detail_fractions := data.frame_prediction["detail"]):
        return []
    is_healthy, predictor = detail_fractions[0] >= MIN_DETAIL_FRACTION, data.rollout.model.predictor
    message = (
        f"The dream {'keeps' if is_healthy else 'loses'} small objects and edges: "
        f"one step ahead it reproduces {max(detail_fractions[0], 0):.0%} of the moving detail."
    )
    advice = "Give a larger budget, which also trains the frame predictor longer."
    if not predictor:
        advice = "This run has no frame predictor. Start a new run with --preset fast."
    elif not predictor.is_trained:
        advice = "The frame predictor trains at the end of a run. Let training finish."
    return [DiagnosticResult("detail", is_healthy, message, advice)]


def _check_model_exploitation(data: ValidationData) -> list[DiagnosticResult]:
    returns = data.estimate_imagined_and_real_returns()
    if returns is None:
        return []
    imagined_return, real_return = returns
    reward_scale = float(data.rollout.model.world_model.dynamics.reward_scale)
    is_exploited = imagined_return - real_return > max(
        MAX_OVERESTIMATE_FRACTION * abs(imagined_return), reward_scale / 2
    )
    message = (
        f"The controller {'exploits' if is_exploited else 'does not exploit'} the dream: from the same start states "
        f"its return is {format_score(imagined_return)} in the dream and {format_score(real_return)} in the game."
    )
    advice = "In a new run, raise dream.temperature, train the memory on more data, or set controller.where=game."
    return [DiagnosticResult("dream", not is_exploited, message, advice)]
