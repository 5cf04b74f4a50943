"""Carries Gymnasium's registry to worker processes, which do not run the user's script."""

import contextlib
import copy
import pickle
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator


def snapshot_registry() -> dict[str, EnvSpec]:
    """Return a picklable copy of the registry."""
    specs = {}
    for env_id, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):  # an unrelated registration must not fail the task
            specs[env_id] = make_portable_spec(spec)
    return specs


def make_portable_spec(spec: EnvSpec) -> EnvSpec:
    """Return a copy of `spec` that imports its entry point only when the environment is created."""
    entry_point: Any = spec.entry_point
    spec = copy.copy(spec)
    spec.vector_entry_point = None
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        entry_point = load_env_creator(entry_point)
    if callable(entry_point):
        spec.entry_point = partial(_create_env, cloudpickle.dumps(entry_point))
        if hasattr(entry_point, "metadata"):  # `gymnasium.make` reads the render modes from it
            vars(spec.entry_point)["metadata"] = entry_point.metadata
    cloudpickle.dumps(spec)
    return spec


@contextlib.contextmanager
def use_registry(specs: dict[str, EnvSpec]) -> Iterator[None]:
    """Register `specs`. Those that replaced an entry of this process are reverted on exit."""
    original = dict(gymnasium.registry)
    gymnasium.registry.update(specs)
    try:
        with warnings.catch_warnings():
            # Importing an entry point's module registers its environments a second time.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            yield
    finally:
        gymnasium.registry.update(original)


def _create_env(entry_point: bytes, /, **kwargs: Any) -> gymnasium.Env:
    return pickle.loads(entry_point)(**kwargs)  # from the parent's pipe, never from a file
