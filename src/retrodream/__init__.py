"""World Models for games played from pixels."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from retrodream.api import baseline, dream_env, evaluate, load, load_world_model, report, train

    __version__: str

from retrodream.utils.errors import RunError, UserError

__all__ = ["RunError", "UserError", "baseline", "dream_env", "evaluate", "load", "load_world_model", "report", "train"]


def __getattr__(name: str) -> Any:
    # Workers and `--help` import this package too, and must not import torch.
    if name == "__version__":
        from importlib.metadata import version

        return version("retrodream")
    if name in __all__:
        from retrodream import api

        return getattr(api, name)
    raise AttributeError(f"module 'retrodream' has no attribute {name!r}")
