"""Write docs/settings.md from the docstrings in the settings schema and the values of preset `fast`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from retrodream.config.loader import resolve_config

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
HEADER = """\
# Settings

<!-- Generated from src/retrodream/config/schema.py by scripts/generate_settings_table.py. Do not edit. -->

Change a setting with `--set KEY=VALUE` or `--config FILE.toml`: see [Training](training.md#settings). The defaults
are those of preset `fast`. The [preset files](../src/retrodream/config/presets) override some of them for individual
tasks, and a run's `config.toml` has the values that it used.
"""


def get_description(config_class: type[BaseModel], name: str) -> str:
    """Return the docstring of field `name`. A subclass that only changes the default inherits the docstring."""
    for base in config_class.__mro__:
        if issubclass(base, BaseModel) and name in base.model_fields and base.model_fields[name].description:
            return " ".join(str(base.model_fields[name].description).split())
    raise ValueError(f"{config_class.__name__}.{name} has no docstring.")


def list_choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in list_choices(argument)]


def format_section(title: str, prefix: str, config: BaseModel) -> str:
    config_class, values = type(config), config.model_dump(mode="json", warnings=False)
    lines = [f"## {title}", "", str(config_class.__doc__), "", "| Setting | Default | Description |", "|---|---|---|"]
    for name, field in config_class.model_fields.items():
        if isinstance(getattr(config, name), BaseModel):
            continue
        value = values[name]
        default = "unset" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"
        if field.is_required():
            default = "required"
        description = get_description(config_class, name)
        if choices := list_choices(field.annotation):
            description += f" Values: {', '.join(f'`{choice}`' for choice in choices)}."
        lines.append(f"| `{prefix}{name}` | {default} | {description} |")
    return "\n".join(lines) + "\n"


def format_settings_page() -> str:
    config = resolve_config({"task": "", "preset": "fast"})
    sections = [format_section("Top level", "", config)]
    sections += [
        format_section(f"`{name}`", f"{name}.", value) for name, value in config if isinstance(value, BaseModel)
    ]
    return "\n".join([HEADER, *sections])


if __name__ == "__main__":
    OUTPUT_PATH.write_text(format_settings_page(), encoding="utf-8")
