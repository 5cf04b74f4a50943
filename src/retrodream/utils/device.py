"""Selects the device, the precision and the thread count."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import loky
import numpy as np
import torch
from torch import Tensor, nn

from retrodream.utils.cuda_graph import CudaGraph
from retrodream.utils.errors import UserError, make_unknown_name_error

DEVICES = ("auto", "cpu", "cuda", "mps")
Network = TypeVar("Network", bound=nn.Module)
Result = TypeVar("Result")


def get_cpu_count() -> int:
    """Return the CPU count that the affinity mask and the cgroup quota (v1 or v2) allow."""
    return loky.cpu_count()


@contextmanager
def use_thread_count(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    if count == previous_count:  # setting it clears caches
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@dataclass(frozen=True)
class DeviceContext:
    device: torch.device
    dtype: torch.dtype
    use_int8: bool = False  # for inference with the published networks

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto") -> "DeviceContext":
        if device not in DEVICES:
            raise make_unknown_name_error("device", device, DEVICES)
        if torch.get_num_threads() > get_cpu_count():  # torch's default ignores a cgroup quota
            torch.set_num_threads(get_cpu_count())
        is_available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        if device == "auto":
            device = next(name for name in ("cuda", "mps", "cpu") if is_available[name])
        elif not is_available[device]:
            raise UserError(
                f"PyTorch {torch.__version__} finds no {device} device on this machine. "
                "Use --device cpu, or install a build of PyTorch that supports it."
            )
        if precision != "auto":
            return cls(torch.device(device), getattr(torch, precision))
        dtype = torch.bfloat16 if _has_bfloat16(device) else torch.float32
        return cls(torch.device(device), dtype, device == "cpu" and _has_int8())

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context for training."""
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def create_generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)

    def copy_for_inference(self, network: Network) -> Network:
        """Return a copy without gradients, with its weights cast to `dtype`."""
        return copy.deepcopy(network).requires_grad_(False).to(self.device, self.dtype)

    def capture_cuda_graph(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """On CUDA, replay `function`'s many small kernels as one graph.

        It must take only tensors, give the same result when called twice, and never read a value on the host.
        """
        return CudaGraph(function) if self.device.type == "cuda" else function


@contextmanager
def seed_weight_initialization(seed: int) -> Iterator[None]:
    """Make the modules constructed inside reproducible, without changing the global random state."""
    with torch.random.fork_rng(devices=[]), use_thread_count(1):
        torch.default_generator.manual_seed(seed)
        yield


def export_state_dict(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in module.state_dict().items()}


def import_state_dict(module: nn.Module, arrays: dict[str, np.ndarray]) -> None:
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


def _has_bfloat16(device: str) -> bool:
    """Emulated bfloat16 is over a hundred times slower than float32, so require hardware support."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _has_int8() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2")) and torch.backends.mkldnn.is_available()
