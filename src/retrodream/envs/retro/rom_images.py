"""Reads ROM images from files, directories and zip archives, and parses Genesis headers."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from retrodream.utils import files
from retrodream.utils.errors import UserError

MEGABYTE = 1 << 20
MAX_IMAGE_BYTES = 32 * MEGABYTE
MAX_ARCHIVE_BYTES = 512 * MEGABYTE
SMD_HEADER_SIZE = 512
SMD_BLOCK_SIZE = 16384
ZIP_MAGIC = b"PK\x03\x04"
# zipfile raises RuntimeError (NotImplementedError) and ValueError for some kinds of corruption.
READ_ERRORS = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class RomImage:
    source: str
    content: bytes


@dataclass(frozen=True)
class RomReadFailure:
    source: str
    reason: str


def is_genesis(content: bytes) -> bool:
    return b"SEGA" in content[0x100:0x110]


def read_title(content: bytes) -> str:
    """Return the overseas title in a Genesis header, or else the domestic one."""
    return _decode_text(content[0x150:0x180]) or _decode_text(content[0x120:0x150])


def read_serial(content: bytes) -> str:
    return _decode_text(content[0x180:0x18E])


def decode_smd(content: bytes) -> bytes:
    """Undo a Super Magic Drive copier's header and interleaving. File extensions are unreliable."""
    if is_genesis(content):
        return content
    if is_genesis(content[SMD_HEADER_SIZE : SMD_HEADER_SIZE + SMD_BLOCK_SIZE]):
        return content[SMD_HEADER_SIZE:]
    for start in (SMD_HEADER_SIZE, 0):
        if is_genesis(_deinterleave_block(content[start : start + SMD_BLOCK_SIZE])):
            offsets = range(start, len(content), SMD_BLOCK_SIZE)
            return b"".join(_deinterleave_block(content[offset : offset + SMD_BLOCK_SIZE]) for offset in offsets)
    return content


def iterate_images(paths: Sequence[str | Path]) -> Iterator[RomImage | RomReadFailure]:
    """Yield every file and zip member at or under `paths`, with one in memory at a time."""
    for path in paths:
        try:
            matches = [file for file, _ in files.iterate_files([path])]
        except (UserError, OSError) as error:
            yield RomReadFailure(str(path), str(error))
            continue
        if not matches:
            yield RomReadFailure(str(path), "The directory contains no files, or cannot be read.")
        for file in matches:
            try:
                yield from _read_file(file)
            except READ_ERRORS as error:
                yield _make_read_failure(str(file), error)


def _read_file(path: Path) -> Iterator[RomImage | RomReadFailure]:
    source, size = str(path), path.stat().st_size
    with path.open("rb") as file:
        if file.read(4) != ZIP_MAGIC and path.suffix.lower() != ".zip":
            file.seek(0)
            is_too_large = size > MAX_IMAGE_BYTES
            yield _make_size_failure(source) if is_too_large else _create_image(source, file.read(MAX_IMAGE_BYTES + 1))
            return
        if size <= MAX_ARCHIVE_BYTES:
            with zipfile.ZipFile(file) as archive:
                members = [member for member in archive.infolist() if not member.filename.endswith("/")]
                if not members:
                    yield RomReadFailure(source, "The zip contains no files.")
                # zipfile stops at a member's declared size, so the bound also applies to false sizes.
                if sum(member.file_size for member in members) <= MAX_ARCHIVE_BYTES:
                    for member in members:
                        yield _read_member(f"{source}:{_replace_unprintable(member.filename)}", archive, member)
                    return
    max_megabytes = MAX_ARCHIVE_BYTES // MEGABYTE
    yield RomReadFailure(
        source, f"The zip is over {max_megabytes} MB, compressed or extracted. Extract the ROM and add that."
    )


def _read_member(source: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> RomImage | RomReadFailure:
    if member.file_size > MAX_IMAGE_BYTES:
        return _make_size_failure(source)
    if member.flag_bits & 1:
        return RomReadFailure(source, "It is encrypted. Extract it with its password and add that.")
    # zipfile cannot bound the memory that the other methods take.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return RomReadFailure(source, "It uses an unsupported compression method. Extract it and add that.")
    try:
        with archive.open(member) as file:
            content = file.read(member.file_size + 1)
    except READ_ERRORS as error:
        return _make_read_failure(source, error)
    if content.startswith(ZIP_MAGIC) or member.filename.lower().endswith(".zip"):
        return RomReadFailure(source, "A zip inside a zip is not opened. Extract it and add that.")
    return _create_image(source, content)


def _create_image(source: str, content: bytes) -> RomImage | RomReadFailure:
    return _make_size_failure(source) if len(content) > MAX_IMAGE_BYTES else RomImage(source, decode_smd(content))


def _make_size_failure(source: str) -> RomReadFailure:
    return RomReadFailure(source, f"It is over {MAX_IMAGE_BYTES // MEGABYTE} MB, too large for a ROM.")


def _make_read_failure(source: str, error: Exception) -> RomReadFailure:
    if isinstance(error, OSError) and error.strerror:
        return RomReadFailure(source, f"It cannot be read: {error.strerror}.")
    return RomReadFailure(source, f"The zip is corrupt ({error}). Try another copy.")


def _deinterleave_block(block: bytes) -> bytes:
    result, half = bytearray(len(block)), len(block) // 2
    result[1::2], result[0::2] = block[:half], block[half:]
    return bytes(result)


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _decode_text(field: bytes) -> str:
    return " ".join(_replace_unprintable(field.decode("ascii", "ignore")).split())
