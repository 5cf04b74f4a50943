"""Merges a preset, a settings file and overrides into a validated `Config`."""

import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from retrodream.config.schema import Config
from retrodream.utils.errors import UserError, make_unknown_name_error

FlatConfig = dict[str, Any]  # by dotted name, such as "vision.beta"

PRESETS = ("fast", "article", "paper", "debug")
BUDGET_SETTINGS = ("minutes", "rounds", "steps")
CHANGEABLE_SETTINGS = (*BUDGET_SETTINGS, "stages", "search.generations", "precision", "rollout.patience")
# A run must share these with the run whose world model it loads.
WORLD_MODEL_SETTINGS = (
    *("game.actions", "game.repeat", "game.view", "game.observation_key"),
    *(f"vision.{name}" for name in ("frame_size", "latents", "channels", "patches", "deconvolutions", "loss", "spots")),
    *(f"memory.{name}" for name in ("embedding", "hidden", "clock", "head", "gaussians", "predict_change")),
    "predictor.widths",
)
MAX_FILE_BYTES = 1 << 20
MAX_NESTING_DEPTH = 16


def flatten_mapping(table: Mapping[str, Any], prefix: str = "") -> FlatConfig:
    values: FlatConfig = {}
    for key, value in table.items():
        if _exceeds_depth(value, MAX_NESTING_DEPTH):
            raise UserError(f"Setting {key!r} is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it.")
        values |= flatten_mapping(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return values


def flatten_config(config: Config) -> FlatConfig:
    return flatten_mapping(config.model_dump(mode="json"))


def read_settings_file(path: str | Path) -> FlatConfig:
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is over 1 MB, too large for a settings file. Check the path.")
        return flatten_mapping(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except RecursionError:
        raise UserError(f"{path} is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}. Correct the file.") from error


def parse_assignments(assignments: Iterable[str]) -> FlatConfig:
    """Read `KEY=VALUE` pairs. A value is TOML, or else plain text, or `[a,b]` with bare words."""
    values: FlatConfig = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UserError(f"--set {assignment!r} has no value. Write KEY=VALUE, such as vision.beta=4.")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except RecursionError:
            raise UserError(f"--set {key} is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it.") from None
        except ValueError:  # invalid TOML, or an integer beyond Python's digit limit
            is_list = text.startswith("[") and text.endswith("]")
            values[key] = [word.strip() for word in text[1:-1].split(",")] if is_list else text
        flatten_mapping({key: values[key]})  # checks the nesting depth
        if key == "game.observation_key" and not isinstance(values[key], str):  # tuple indices, such as 0.10
            values[key] = text
    return values


def validate_settings(values: FlatConfig) -> Config:
    defaults = flatten_config(Config(task=""))
    nested: dict[str, Any] = {}
    for name, value in values.items():
        if name not in defaults:
            if matches := [repr(option) for option in defaults if option.endswith(f".{name}")]:
                raise UserError(f"Unknown setting {name!r}. Did you mean {' or '.join(matches)}?")
            raise make_unknown_name_error("setting", name, defaults)
        if isinstance(defaults[name], list) and isinstance(value, str):
            value = [word.strip() for word in value.split(",")]
        if name == "game.observation_key" and type(value) is int:  # a tuple index
            value = str(value)
        if not isinstance(defaults[name], bool) and _contains_boolean(value):  # pydantic would read true as 1
            raise UserError(f"Change this setting: {name} = {value!r}: Input should not be a boolean.")
        section, _, key = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[key] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc']))} = {problem['input']!r}: {problem['msg']}."
            if problem["loc"]
            else f"{problem['ctx']['error']}."
            for problem in error.errors()
        ]
        raise UserError("Change this setting: " + "\n".join(problems)) from None


def resolve_config(overrides: FlatConfig, world: Config | None = None) -> Config:
    """Return a new run's config: the preset, its values for the task, then `overrides`."""
    preset = overrides.get("preset", world.preset if world else "fast")
    values = _load_preset(str(preset), overrides["task"]) | {"preset": preset}
    if not world:
        return validate_settings(_apply_overrides(values, overrides))
    inherited = flatten_config(world)
    values |= {name: inherited[name] for name in WORLD_MODEL_SETTINGS}
    if "agent" in validate_settings(_apply_overrides(values, overrides)).data.policies:  # its policy is loaded too
        values["controller.learner"] = world.controller.learner
    config = validate_settings(_apply_overrides(values, overrides))
    _reject_conflicts(config, world, WORLD_MODEL_SETTINGS, "The run in --world", "Drop the setting")
    return config


def resume_config(stored: Config, overrides: FlatConfig) -> Config:
    """Return an existing run's config. Its budget may change; any other difference is rejected."""
    values = flatten_config(stored)
    has_same_budget = all(overrides[name] == values[name] for name in BUDGET_SETTINGS if name in overrides)
    config = validate_settings(values | overrides if has_same_budget else _apply_overrides(values, overrides))
    fixed_names = [name for name in overrides if name not in CHANGEABLE_SETTINGS]
    _reject_conflicts(config, stored, fixed_names, "This run", "Drop the setting, or start a new run with --run")
    return config


def _exceeds_depth(value: Any, max_depth: int) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    children = value.values() if isinstance(value, Mapping) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)


def _contains_boolean(value: Any) -> bool:
    return any(map(_contains_boolean, value)) if isinstance(value, list | tuple) else isinstance(value, bool)


def _apply_overrides(values: FlatConfig, overrides: FlatConfig) -> FlatConfig:
    """A budget in `overrides` replaces the others, but a single-iteration preset keeps `rounds = 1`."""
    if any(name in overrides for name in BUDGET_SETTINGS):
        is_single_iteration = _load_preset(values["preset"], overrides["task"]).get("rounds") == 1
        values = values | dict.fromkeys(BUDGET_SETTINGS) | ({"rounds": values["rounds"]} if is_single_iteration else {})
    return values | overrides


def _reject_conflicts(new: Config, old: Config, names: Iterable[str], owner: str, fix: str) -> None:
    requested, existing = flatten_config(new), flatten_config(old)
    for name in names:
        if requested[name] != existing[name]:
            raise UserError(f"{owner} has {name} = {existing[name]!r}, not {requested[name]!r}. {fix}.")


def _load_preset(preset: str, task: str) -> FlatConfig:
    if preset not in PRESETS:
        raise make_unknown_name_error("preset", preset, PRESETS)
    values: FlatConfig = {}
    for layer in ("common", preset):
        table = tomllib.loads((files("retrodream.config.presets") / f"{layer}.toml").read_text(encoding="utf-8"))
        family_table = table.pop("tasks", {}).get(task.partition(":")[0], {})
        values |= flatten_mapping(table) | flatten_mapping(family_table)
    return values
