"""The user's ROM library: one directory per game, laid out as a stable-retro custom integration."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import stable_retro

from retrodream.envs.retro import SONIC_GAMES, rom_check, rom_images
from retrodream.envs.retro.emulator import INTEGRATIONS
from retrodream.envs.retro.rom_images import RomImage, RomReadFailure
from retrodream.utils import files
from retrodream.utils.errors import UserError, make_unknown_name_error

# The two ROMs of sonic3k, in concatenation order. Each is also a separate game.
KNUCKLES, SONIC_3 = "SonicAndKnuckles-Genesis-v0", "SonicTheHedgehog3-Genesis-v0"
HALF_NAMES = {KNUCKLES: "Sonic & Knuckles", SONIC_3: "Sonic 3"}
HALF_SIZE = 2 * rom_images.MEGABYTE
GAMES_BY_SERIAL = {"00001009": "sonic1", "00004049": "sonic1", "00001051": "sonic2", "MK-1563": "sonic3k"}
NES_MAGIC, NES_HEADER_SIZE = b"NES\x1a", 16


@dataclass(frozen=True)
class Rom:
    game: str  # stable-retro's id
    path: Path
    is_verified: bool  # its hash is one that stable-retro expects for the game


@dataclass(frozen=True)
class RomImportResult:
    source: str
    game: str | None  # stable-retro's id, or None if the file was skipped
    message: str


def get_library_directory() -> Path:
    return files.get_home_directory() / "roms"


def find_rom(game_id: str) -> Rom | None:
    """Return the game's ROM in the library, or else one that stable-retro itself has."""
    try:
        return _find_library_rom(game_id) or _describe_rom(
            game_id, Path(stable_retro.data.get_romfile_path(game_id, INTEGRATIONS))
        )
    except FileNotFoundError:
        return None


def require_rom(game_id: str) -> Rom:
    rom = find_rom(game_id)
    if rom is None:
        raise UserError(f"The ROM of {game_id} is missing. Add your copy with: retrodream rom add PATH")
    return rom


def list_installed_roms() -> list[Rom]:
    return [rom for path in sorted(get_library_directory().glob("*")) if (rom := _find_library_rom(path.name))]


def add_roms(paths: Sequence[str | Path], as_game: str | None = None) -> list[RomImportResult]:
    """Store the ROMs at or under `paths`, and return a result for each file and zip member.

    `as_game` accepts one Genesis image with an unknown hash as that Sonic game, if the level states run on it.
    """
    if as_game is not None and as_game not in SONIC_GAMES:
        raise make_unknown_name_error("game", as_game, SONIC_GAMES)
    results: list[RomImportResult] = []
    halves: list[RomImage] = []
    candidates = _UnverifiedImages()
    for image in rom_images.iterate_images(paths):
        if isinstance(image, RomReadFailure):
            results.append(RomImportResult(image.source, None, image.reason))
        elif _identify_half(image.content):
            halves.append(image)
        elif _identify_game(image.content):
            results.append(_store_image(image))
        elif as_game and rom_images.is_genesis(image.content) and _identify_by_serial(image.content) in (None, as_game):
            candidates.add_candidate([image.source], image.content)
        else:
            results.append(RomImportResult(image.source, None, _describe_unknown_image(image.content)))
    results += _add_halves(halves, candidates if as_game == "sonic3k" else None)
    # Last, so that a verified image among the same files takes precedence.
    return results + (candidates.store_candidate(as_game) if as_game else [])


@functools.cache
def load_known_hashes() -> dict[str, tuple[str, str]]:
    """Return the game and file extension for each SHA-1 in stable-retro's `rom.sha` files."""
    hashes = stable_retro.data.get_known_hashes()
    return {sha1.strip(): (game, extension) for sha1, (game, extension, _) in hashes.items()}


class _UnverifiedImages:
    """The candidates for `--as`. Only one can be stored, so only one is kept in memory."""

    def __init__(self) -> None:
        self.sources: dict[str, list[str]] = {}
        self.content = b""

    def add_candidate(self, sources: list[str], content: bytes) -> None:
        self.sources.setdefault(_compute_sha1(content), []).extend(sources)
        self.content = content

    def store_candidate(self, as_game: str) -> list[RomImportResult]:
        if len(self.sources) > 1:
            names = [" + ".join(sources[:2]) for sources in self.sources.values()]
            listing = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
            raise UserError(
                f"--as {as_game} matches {len(names)} different images: {listing}. "
                "None of them was added. Pass only one of them."
            )
        if not self.sources:
            return []
        first, *others = dict.fromkeys(self.sources[_compute_sha1(self.content)])
        stored = _store_image(RomImage(first, self.content), SONIC_GAMES[as_game])
        return [stored, *(RomImportResult(source, stored.game, stored.message) for source in others)]


def _add_halves(halves: list[RomImage], candidates: _UnverifiedImages | None) -> list[RomImportResult]:
    """Join Sonic & Knuckles and Sonic 3. Unknown joins go to `candidates`, if there is one."""
    halves_by_game = {game: [half for half in halves if _identify_half(half.content) == game] for game in HALF_NAMES}
    join_inputs = [halves_by_game[game] or _load_stored_half(game) for game in HALF_NAMES] if halves else [[], []]
    # A verified half is stored: it is a game, and the other half may be added later.
    standalone_results = {half.source: _store_image(half) for half in halves if _identify_game(half.content)}
    joined_results: dict[str, RomImportResult] = {}
    unknown_joins = []
    for knuckles, sonic_3 in itertools.product(*join_inputs):
        sources = [half.source for half in (knuckles, sonic_3) if half in halves]
        content = knuckles.content + sonic_3.content
        if _identify_game(content):
            stored = _store_image(RomImage(knuckles.source, content))
            message = f"Joined Sonic & Knuckles and Sonic 3. {stored.message}"
            joined_results |= {source: RomImportResult(source, stored.game, message) for source in sources}
        else:
            unknown_joins.append((sources, knuckles, sonic_3))
    if candidates and unknown_joins and not joined_results:
        for sources, knuckles, sonic_3 in unknown_joins:
            candidates.add_candidate(sources, knuckles.content + sonic_3.content)
        return []

    def describe_unjoined_half(half: RomImage) -> RomImportResult:
        half_name, other_name = (
            HALF_NAMES.values() if half in halves_by_game[KNUCKLES] else reversed(HALF_NAMES.values())
        )
        if all(join_inputs):
            message = f"Joined with {other_name}, it has an unknown hash. To use it anyway, pass --as sonic3k."
        else:
            message = f"For sonic3k, {other_name} is needed too: add the two together."
        standalone = standalone_results.get(half.source, RomImportResult(half.source, None, ""))
        return RomImportResult(
            half.source, standalone.game, f"This is {half_name}. {message} {standalone.message}".strip()
        )

    return [joined_results.get(half.source) or describe_unjoined_half(half) for half in halves]


def _store_image(image: RomImage, unverified_game: str = "") -> RomImportResult:
    match = _identify_game(image.content)
    game, extension = match or (unverified_game, ".md")
    label = game if match else f"{game} (unverified: its scores will say so)"
    path, backup_message = get_library_directory() / game / f"rom{extension}", ""
    try:
        previous_content = path.read_bytes() if path.is_file() else None
        if previous_content == image.content:
            return RomImportResult(image.source, game, f"Already in the library as {label}.")
        current = find_rom(game)
        if current and current.is_verified and not match:
            return RomImportResult(image.source, None, f"Its hash is unknown, and {current.path} is verified.")
        if current and current.is_verified and previous_content is not None:
            return RomImportResult(image.source, game, f"Already in the library as {game}, from another valid image.")
        if not match and (failure := rom_check.check_level_states(game, image.content)):
            advice = "stable-retro's level states need the revision that they were saved from. Try another image."
            return RomImportResult(image.source, None, f"It does not run as {game}: {failure}. {advice}")
        if previous_content is not None:
            backup = path.with_name(f"replaced-{_compute_sha1(previous_content)[:12]}{extension}")
            files.write_atomically(backup, previous_content)
            backup_message = f" The earlier image is kept as {backup}."
        files.write_atomically(path, image.content)
    except OSError as error:
        return RomImportResult(image.source, None, f"It is {game}, but cannot be stored: {error}.")
    return RomImportResult(image.source, game, f"Added as {label}.{backup_message}")


def _find_library_rom(game: str) -> Rom | None:
    paths = (get_library_directory() / game / f"rom{extension}" for extension in stable_retro.data.EMU_EXTENSIONS)
    return next((_describe_rom(game, path) for path in paths if path.is_file()), None)


def _describe_rom(game: str, path: Path) -> Rom:
    match = _identify_game(path.read_bytes())
    return Rom(game, path, is_verified=match is not None and match[0] == game)


def _load_stored_half(game: str) -> list[RomImage]:
    rom = find_rom(game)
    return [RomImage(str(rom.path), rom.path.read_bytes())] if rom else []


def _compute_sha1(content: bytes) -> str:
    return hashlib.sha1(content, usedforsecurity=False).hexdigest()


def _identify_game(content: bytes) -> tuple[str, str] | None:
    """Return the game and file extension, if the hash is known."""
    is_nes = content.startswith(NES_MAGIC)
    match = load_known_hashes().get(_compute_sha1(content[NES_HEADER_SIZE:] if is_nes else content))
    # A NES image without its header has the right hash, but does not run.
    return match if match and is_nes == (match[1] == ".nes") else None


def _identify_half(content: bytes) -> str | None:
    """Return which of sonic3k's two ROMs `content` is, or None."""
    if len(content) != HALF_SIZE or not rom_images.is_genesis(content):
        return None
    if match := _identify_game(content):
        return match[0] if match[0] in HALF_NAMES else None
    title, serial = rom_images.read_title(content).upper(), rom_images.read_serial(content)
    if "MK-1563" in serial or title == "SONIC & KNUCKLES":
        return KNUCKLES
    return SONIC_3 if "MK-1079" in serial or title == "SONIC THE HEDGEHOG 3" else None


def _identify_by_serial(content: bytes) -> str | None:
    """Return the Sonic game whose serial number is in the header."""
    return next((game for number, game in GAMES_BY_SERIAL.items() if number in rom_images.read_serial(content)), None)


def _describe_unknown_image(content: bytes) -> str:
    if not rom_images.is_genesis(content):
        return "Not a ROM that stable-retro knows."
    title, serial_game = rom_images.read_title(content), _identify_by_serial(content)
    if serial_game or "SONIC" in title.upper():
        return (
            f"Its header says {title!r}, but its hash is unknown (another revision, or a hack). "
            f"To use it anyway, pass --as {serial_game or '|'.join(SONIC_GAMES)}."
        )
    return f"A Genesis image ({title or 'untitled'}) whose hash stable-retro does not know."
