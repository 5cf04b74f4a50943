"""Demonstrations in stable-retro's .bk2 format: a save state and the buttons pressed on every frame."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrodream.envs.demonstrations import DemonstrationInfo
from retrodream.envs.retro import AIRSTRIKER_GAME, SONIC_GAMES
from retrodream.utils.errors import UserError
from retrodream.utils.files import iterate_files

MAX_BYTES = 64 << 20  # compressed or uncompressed; about sixteen hours of input
SHORT_NAMES = {game: name for name, game in SONIC_GAMES.items()}
TASK_NAMES = {AIRSTRIKER_GAME: "airstriker"} | dict.fromkeys(SONIC_GAMES.values(), "sonic")


class Bk2InputLog(NamedTuple):
    game: str
    state: bytes
    button_names: list[str]
    is_pressed: np.ndarray  # bool [frames, buttons]


def find_demonstrations(paths: Iterable[str | Path]) -> tuple[list[DemonstrationInfo], list[str]]:
    """Return the demonstrations at or under `paths`, and an error message for each invalid path or file."""
    infos, error_messages = [], []
    for root in paths:
        try:
            matches = [path for path, is_named in iterate_files([root]) if is_named or path.suffix.lower() == ".bk2"]
        except UserError as error:
            error_messages.append(str(error))
            continue
        if not matches:
            error_messages.append(f"{root} contains no .bk2 file. Check the path, and extract any archive.")
        for path in matches:
            try:
                input_log = read_input_log(path)
            except UserError as error:
                error_messages.append(str(error))
                continue
            digest = hashlib.sha256(input_log.state + input_log.is_pressed.tobytes()).hexdigest()[:20]
            game = input_log.game
            names = SHORT_NAMES.get(game, game), TASK_NAMES.get(game, f"retro:{game}")
            infos.append(DemonstrationInfo(path, game, len(input_log.is_pressed), digest, *names))
    return infos, error_messages


def read_input_log(path: Path) -> Bk2InputLog:
    from retrodream.envs.retro.emulator import find_integration_file  # other families must not load stable-retro

    def make_error(reason: str) -> UserError:
        return UserError(f"{path} {reason}.")

    try:
        with zipfile.ZipFile(path) as archive:
            if max(path.stat().st_size, sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
                raise make_error(f"is over the limit of {MAX_BYTES >> 20} MB. Record in shorter parts")
            header, log = (archive.read(name).decode().splitlines() for name in ("Header.txt", "Input Log.txt"))
            fields = {key: value for key, _, value in (line.partition(" ") for line in header)}
            if fields.get("MovieVersion") != "Retro" or "Core.bin" not in archive.namelist():
                raise make_error("was not recorded by stable-retro from a save state. Record with `retrodream play`")
            state = archive.read("Core.bin")
        columns, rows = log[1].strip("|").split("|"), log[2 : log.index("[/Input]")]
        if not all(column.startswith("P1 ") for column in columns):
            raise make_error("is a two-player recording. Use single-player recordings")
        # A row is "|..|", one character per button, and "|".
        characters = np.frombuffer("".join(rows).encode(), np.uint8).reshape(len(rows), len(columns) + 5)
        game = fields["GameName"]
        # Older files omit the version suffix, which experimental and contrib games do not have.
        if not find_integration_file(game, "rom.sha"):
            game = game.removesuffix("-v0") + "-v0"
    except OSError as error:
        raise make_error(f"cannot be read: {error.strerror}. Check its permissions") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, LookupError, ValueError) as error:
        raise make_error(f"is truncated or is not a .bk2 recording ({error}). Copy or record it again") from error
    return Bk2InputLog(game, state, [column[3:].upper() for column in columns], characters[:, 4:-1] != ord("."))
