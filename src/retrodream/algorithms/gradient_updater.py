"""An optimizer step that skips non-finite gradients, with a state that is saved without pickle."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from retrodream.algorithms.muon import Muon
from retrodream.utils.device import DeviceContext
from retrodream.utils.errors import RunError
from retrodream.utils.serialization import StateDict

MAX_CONSECUTIVE_FAILURES = 5
MAX_GRAPH_PARAMETERS = 2_000_000  # below this, kernel launches dominate and a CUDA graph takes little memory
MUON_LEARNING_RATE_RATIO = 10 / 3  # to Adam's
Losses = dict[str, Tensor]  # "loss" is minimized; the others are returned to the caller
logger = logging.getLogger(__name__)


class GradientUpdater:
    def __init__(
        self,
        name: str,
        parameters: Iterable[nn.Parameter],
        compute_losses: Callable[..., Losses],
        device: DeviceContext,
        max_gradient_norm: float = math.inf,
        muon_parameters: Sequence[nn.Parameter] = (),
        has_side_effects: bool = False,
    ) -> None:
        """`compute_losses` takes a batch's tensors. Muon replaces Adam for `muon_parameters`, among `parameters`.

        With `has_side_effects`, `compute_losses` is not captured as a CUDA graph, which would call it an extra time.
        """
        self._name, self._max_gradient_norm, self._failure_count = name, max_gradient_norm, 0
        self._compute_losses, self._device = compute_losses, device
        self._parameters = [parameter for parameter in parameters if parameter.numel()]
        self._muon, muon_ids = Muon(muon_parameters), set(map(id, muon_parameters))
        self._adam_parameters = [parameter for parameter in self._parameters if id(parameter) not in muon_ids]
        betas = (0.9, 0.99 if muon_ids else 0.999)
        self._optimizer = torch.optim.Adam(self._adam_parameters, betas=betas, fused=True)
        is_captured = sum(map(Tensor.numel, self._parameters)) <= MAX_GRAPH_PARAMETERS and not has_side_effects
        self._run_backward = (
            device.capture_cuda_graph(self._compute_gradients) if is_captured else self._compute_gradients
        )

    def apply_update(self, batch: Iterable[Tensor], learning_rate: float) -> Losses:
        """Take one step and return the losses. If the gradient is not finite, skip the step and return none."""
        losses, gradients, total_norm = self._run_backward(*batch)
        norm = float(total_norm)
        if not math.isfinite(norm):
            self._failure_count += 1
            if self._failure_count >= MAX_CONSECUTIVE_FAILURES:
                raise make_divergence_error(self._name)
            logger.warning("Skipping a %s update whose gradient is NaN or infinite.", self._name)
            return {}
        self._failure_count = 0
        for parameter, gradient in zip(self._parameters, gradients):
            parameter.grad = gradient
        if norm > self._max_gradient_norm:
            torch._foreach_mul_([g for g in gradients if g is not None], self._max_gradient_norm / norm)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._muon.step(MUON_LEARNING_RATE_RATIO * learning_rate)
        return losses

    def state_dict(self) -> StateDict:
        moments = self._optimizer.state_dict()["state"]
        state = {str(index): {k: v.cpu().numpy() for k, v in entry.items()} for index, entry in moments.items()}
        return state | {"muon": [buffer.cpu().numpy() for buffer in self._muon.momentum_buffers]}

    def load_state_dict(self, state: StateDict) -> None:
        for buffer, array in zip(self._muon.momentum_buffers, state.get("muon", [])):
            buffer.copy_(torch.tensor(array))
        moments = {int(i): {k: torch.tensor(v) for k, v in entry.items()} for i, entry in state.items() if i != "muon"}
        for index, entry in moments.items():
            for key in ("exp_avg", "exp_avg_sq"):  # the fused kernel needs the parameter's memory format
                entry[key] = torch.empty_like(self._adam_parameters[index]).copy_(entry[key])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})

    def _compute_gradients(self, *batch: Tensor) -> tuple[Losses, list[Tensor | None], Tensor]:
        """Return the losses, each parameter's gradient if it has one, and their norm []."""
        for parameter in self._parameters:
            parameter.grad = None
        with self._device.autocast():
            losses = self._compute_losses(*batch)
        losses["loss"].backward()
        gradients = [parameter.grad for parameter in self._parameters]
        norm = nn.utils.get_total_norm([gradient for gradient in gradients if gradient is not None])
        return {name: value.detach() for name, value in losses.items()}, gradients, norm


def make_divergence_error(name: str) -> RunError:
    return RunError(
        f"Training the {name} gave NaN or infinite values, so it stopped. The last valid checkpoint is kept. "
        "If it happens again, start a new run with a lower learning_rate, or with --set precision=float32."
    )
