"""Errors that the command line prints as a message instead of a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Invalid input. The message names the cause and the fix; the command exits 2."""


class RunError(Exception):
    """A runtime failure, such as a crashed environment or an unreachable database. The command exits 1."""


class CorruptDataError(UserError):
    """Stored bytes differ from what was written."""


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> UserError:
    """Return the error for a misspelled `name`, with the closest of `valid_names`."""
    by_lower_case = {option.lower(): option for option in valid_names}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    options = list(by_lower_case.values())
    listing = ", ".join(options[:12]) + (", ..." if len(options) > 12 else "")
    hint = f"Did you mean {by_lower_case[matches[0]]!r}?" if matches else f"Choose from: {listing}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the {extra!r} extra ({error}). In retrodream's directory, with its environment "
            f'active, run: pip install ".[{extra}]"'
        ) from error
