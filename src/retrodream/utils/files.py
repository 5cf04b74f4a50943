"""File system helpers."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from retrodream.utils.errors import UserError


def get_home_directory() -> Path:
    """Return the directory for user data that belongs to no run, such as ROMs."""
    return Path(os.environ.get("RETRODREAM_HOME") or platformdirs.user_data_dir("retrodream")).expanduser()


def write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file and rename it, so that a crash or a full disk leaves the old file intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def iterate_files(paths: Iterable[str | Path]) -> Iterator[tuple[Path, bool]]:
    """Yield every file at or under `paths`, and whether it was named explicitly."""
    for path in [Path(path).expanduser() for path in paths]:
        if path.is_dir():
            yield from ((file, False) for file in sorted(path.rglob("*")) if file.is_file())
        elif path.is_file():
            yield path, True
        else:
            raise UserError(f"{path} is not a file or a directory. Check the path.")
