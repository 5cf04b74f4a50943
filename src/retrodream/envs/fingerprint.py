"""A hash that distinguishes environment functions with the same `__name__`."""

import hashlib
import io
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle


class _StablePickler(cloudpickle.Pickler):
    """Omits what varies between executions of one script: line numbers, class ids and set order."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, type):
            return f"{value.__module__}.{value.__qualname__}"
        return sorted(map(repr, value)) if isinstance(value, set | frozenset) else None


def compute_env_fingerprint(task: str | Callable[[], Any]) -> str | None:
    """Hash a function's code, arguments, closure and referenced globals. A task name needs no fingerprint."""
    if not callable(task):
        return None
    buffer = io.BytesIO()
    _StablePickler(buffer).dump(task)
    return hashlib.sha256(buffer.getvalue()).hexdigest()[:8]
