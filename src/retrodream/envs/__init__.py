"""Environment families by task name. Each family is imported on demand, and none imports torch."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from retrodream.utils.errors import UserError, make_unknown_name_error

if TYPE_CHECKING:
    from retrodream.config.schema import EnvConfig
    from retrodream.envs.base import EnvFamily, EnvSpec

# name: (module:class of its EnvFamily, description). The class is called with (name, env_config, stored_spec).
TASKS = {
    "airstriker": ("retro.airstriker:Airstriker", "A Genesis shooter that ships with stable-retro"),
    "sonic": ("retro.sonic:Sonic", "The Retro Contest's 58 levels; needs `retrodream rom add`"),
    "carracing": ("carracing:CarRacing", "Gymnasium's CarRacing-v3; extra `carracing`"),
    "takecover": ("doom:TakeCover", "ViZDoom's Take Cover; extra `takecover`"),
    "coinrun": ("coinrun:CoinRun", "200 easy CoinRun levels, tested on held-out levels; extra `coinrun`"),
    "retro:GAME": ("retro.scenario:ScenarioRetroFamily", "Any stable-retro game whose ROM you have"),
    "gym:ID": ("gym:RegisteredGymFamily", "Any Gymnasium environment that observes or renders images"),
}
FUNCTION_PREFIX = "function:"


def get_task_name(task: str | Callable[[], Any]) -> str:
    """Return the normalized name under which a run stores `task`."""
    if callable(task):
        return FUNCTION_PREFIX + getattr(task, "__name__", type(task).__name__)
    if not isinstance(task, str):
        raise UserError(f"A task is a name, or a function that creates an environment, not {task!r}.")
    family, colon, argument = task.strip().partition(":")
    name = family.lower() + colon + argument
    _get_family_location(name)
    return name


def create_env_family(
    task: str | Callable[[], Any], env_config: "EnvConfig", stored_spec: "EnvSpec | None" = None
) -> "EnvFamily":
    """Create the family of `task`. With a run's `stored_spec`, a Gymnasium family keeps its image and scaling."""
    if callable(task):
        from retrodream.envs.gym import GymFamily

        return GymFamily(get_task_name(task), env_config, stored_spec, task)
    module, _, class_name = _get_family_location(task).partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(task, env_config, stored_spec)


def _get_family_location(name: str) -> str:
    if name.startswith(FUNCTION_PREFIX):
        raise UserError(
            "This run's environment came from a Python function. "
            "Pass that function again, as in retrodream.evaluate(run, env=make_env)."
        )
    for pattern, (location, _) in TASKS.items():
        if pattern.partition(":")[:2] == name.partition(":")[:2]:
            return location
    raise make_unknown_name_error("task", name, TASKS)
