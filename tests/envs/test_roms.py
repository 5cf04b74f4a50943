import hashlib
import struct
import zipfile
from pathlib import Path

import pytest
import stable_retro
import synthetic_rom
from helpers import run_cli

from retrodream.envs.retro import SONIC_GAMES, rom_check, rom_images, roms
from retrodream.utils.errors import UserError

AIRSTRIKER = "Airstriker-Genesis-v0"
SONIC_1, SONIC_3K = SONIC_GAMES["sonic1"], SONIC_GAMES["sonic3k"]
BUNDLED_ROM = Path(stable_retro.data.get_romfile_path(AIRSTRIKER))


def build_genesis_image(title="", serial="", size=1 << 15):
    header = f"{'SEGA GENESIS':80}{title:48}{serial:14}".encode()
    return (bytes(256) + header + bytes(range(256)) * (size // 256))[:size]


def build_playable_image(game, title, serial=""):
    """A synthetic ROM that passes the check of `--as`, with the given header."""
    image = bytearray(synthetic_rom.build_rom(game)[: 2 << 20])
    image[0x150:0x18E] = f"{title:48}{serial:14}".encode()
    return bytes(image)


KNUCKLES = build_playable_image("sonic3k", "SONIC & KNUCKLES", "GM MK-1563 -00")
SONIC_3 = build_genesis_image("SONIC THE             HEDGEHOG 3", "GM MK-1079 -00", 2 << 20)


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RETRODREAM_HOME", str(tmp_path / "home"))
    (tmp_path / "input").mkdir()
    return tmp_path / "input"


@pytest.fixture
def write_file(input_directory):
    def write_file(name, content):
        (input_directory / name).write_bytes(content)
        return input_directory / name

    return write_file


@pytest.fixture
def write_zip(input_directory):
    def write_zip(name, members, method=zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(input_directory / name, "w", method) as archive:
            for member, content in members.items():
                archive.writestr(member, content)
        return input_directory / name

    return write_zip


@pytest.fixture
def register_hash(monkeypatch):
    """Add the hash of `content` to stable-retro's known hashes for `game`."""

    def register_hash(game, content, extension=".md"):
        monkeypatch.setitem(roms.load_known_hashes(), hashlib.sha1(content).hexdigest(), (game, extension))

    return register_hash


def interleave_blocks(content):
    blocks = [content[position : position + 16384] for position in range(0, len(content), 16384)]
    return b"".join(block[1::2] + block[0::2] for block in blocks)


def patch_zip_entry(path, offset, value):
    """Overwrite a field in the zip's entry for its first member."""
    content = bytearray(path.read_bytes())
    position = content.index(b"PK\x01\x02") + offset
    content[position : position + len(value)] = value
    path.write_bytes(content)


def list_games(results):
    return [result.game for result in results]


def read_stored_rom(game):
    rom = roms.find_rom(game)
    return rom.path.read_bytes(), rom.is_verified


def test_find_rom_falls_back_to_stable_retro():
    assert roms.find_rom(AIRSTRIKER) == roms.Rom(AIRSTRIKER, BUNDLED_ROM, is_verified=True)
    assert roms.find_rom("NoSuchGame-Genesis-v0") is None
    assert roms.list_installed_roms() == []


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a.GEN", bytes),
        ("A.68K", bytes),
        ("plain.smd", bytes),
        ("a.SMD", lambda content: bytes(512) + interleave_blocks(content)),
        ("interleaved.bin", lambda content: bytes(512) + interleave_blocks(content)),
        ("headerless.md", interleave_blocks),
        ("header-only.smd", lambda content: bytes(512) + content),
    ],
)
def test_formats_are_recognized_by_content(write_file, tmp_path, name, convert):
    assert list_games(roms.add_roms([write_file(name, convert(BUNDLED_ROM.read_bytes()))])) == [AIRSTRIKER]
    assert roms.list_installed_roms() == [roms.Rom(AIRSTRIKER, tmp_path / "home/roms" / AIRSTRIKER / "rom.md", True)]
    assert read_stored_rom(AIRSTRIKER) == (BUNDLED_ROM.read_bytes(), True)


def test_every_file_is_reported_and_invalid_files_do_not_abort_the_import(
    input_directory, write_file, write_zip, tmp_path
):
    write_file("README.md", b"# Games")
    write_file("broken.zip", b"PK\x03\x04 truncated")
    write_file("empty.bin", b"")
    write_zip("games.ZIP", {"inner.zip": b"PK\x03\x04", "sub/": b"", "../../a.bin": BUNDLED_ROM.read_bytes()})
    write_zip("odd.zip", {"b.md": build_genesis_image()}, zipfile.ZIP_BZIP2)
    patch_zip_entry(write_zip("secret.zip", {"c.md": build_genesis_image()}), 8, b"\x01")
    results = roms.add_roms([input_directory / "missing.md", input_directory])
    expected = {
        "missing.md": "not a file",
        "README.md": "Not a ROM",
        "broken.zip": "corrupt",
        "empty.bin": "Not a ROM",
        "games.ZIP:inner.zip": "inside a zip",
        "games.ZIP:../../a.bin": "Added",
        "odd.zip:b.md": "unsupported compression",
        "secret.zip:c.md": "encrypted",
    }
    assert [result.source for result in results] == [f"{input_directory}/{name}" for name in expected]
    for result, expected_text in zip(results, expected.values()):
        assert expected_text in result.message
        assert result.game == (AIRSTRIKER if expected_text == "Added" else None)
    assert not list(tmp_path.parent.rglob("a.bin"))


def test_member_with_a_false_size_is_corrupt_and_the_next_is_added(write_zip):
    path = write_zip("a.zip", {"false-size.md": bytes(1 << 20), "good.md": BUNDLED_ROM.read_bytes()})
    patch_zip_entry(path, 24, struct.pack("<I", 10))
    results = roms.add_roms([path])
    assert list_games(results) == [None, AIRSTRIKER]
    assert "corrupt" in results[0].message


@pytest.mark.parametrize(("suffix", "megabytes"), [(".md", 32), (".zip", 512)])
def test_oversized_files_and_archives_are_rejected(write_file, write_zip, suffix, megabytes):
    sparse = write_file(f"large{suffix}", b"")
    with sparse.open("wb") as file:
        file.truncate((megabytes << 20) + 1)
    packed = write_zip("packed.zip", {"a.md": b""})
    patch_zip_entry(packed, 24, struct.pack("<I", (megabytes << 20) + 1))
    assert [f"over {megabytes} MB" in result.message for result in roms.add_roms([sparse, packed])] == [True] * 2


def test_duplicate_import_is_reported(write_file):
    path = write_file("a.md", BUNDLED_ROM.read_bytes())
    assert [roms.add_roms([path])[0].message.split()[0] for _ in range(2)] == ["Added", "Already"]


def test_unwritable_library_is_reported(write_file, tmp_path):
    (tmp_path / "home").write_text("not a directory")
    (result,) = roms.add_roms([write_file("a.md", BUNDLED_ROM.read_bytes())])
    assert result.game is None and "cannot be stored" in result.message


def test_nes_hash_excludes_the_header(write_file, register_hash):
    body, header = b"program" * 99, b"NES\x1a".ljust(16, b"\0")
    register_hash("Game-Nes-v0", body, ".nes")
    assert list_games(roms.add_roms([write_file("a.nes", body), write_file("b.NES", header + body)])) == [
        None,
        "Game-Nes-v0",
    ]
    assert roms.find_rom("Game-Nes-v0").path.name == "rom.nes"
    assert read_stored_rom("Game-Nes-v0") == (header + body, True)


def test_unknown_sonic_image_requires_as_and_is_verified_by_content(write_file, register_hash):
    content = synthetic_rom.build_rom("sonic1")
    path = write_file("a.md", content)
    (result,) = roms.add_roms([path])
    assert result.game is None and "--as" in result.message
    assert list_games(roms.add_roms([path, write_file("copy.md", content)], "sonic1")) == [SONIC_1] * 2
    assert read_stored_rom(SONIC_1) == (content, False)
    register_hash(SONIC_1, content)
    assert read_stored_rom(SONIC_1) == (content, True)


def test_as_rejects_an_image_that_ignores_right_and_keeps_the_stored_one(write_file):
    playable_image = synthetic_rom.build_rom("sonic1")
    roms.add_roms([write_file("playable.md", playable_image)], "sonic1")
    cli_result = run_cli("rom", "add", write_file("other.md", synthetic_rom.build_rom("sonic2")), "--as", "sonic1")
    assert (
        cli_result.exit_code == 2
        and "other.md" in cli_result.stderr
        and "holding RIGHT does not move" in cli_result.stderr
    )
    assert [path.read_bytes() for path in (roms.get_library_directory() / SONIC_1).iterdir()] == [playable_image]


def test_as_survives_a_crash_of_the_emulator_process(write_file, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (result,) = roms.add_roms([write_file("a.md", synthetic_rom.build_rom("sonic1"))], "sonic1")
    assert result.game is None and "crashed with exit code -9" in result.message
    assert roms.list_installed_roms() == []


def test_as_survives_a_timeout_of_the_emulator_process(write_file, monkeypatch):
    monkeypatch.setattr(rom_check, "TIMEOUT_SECONDS", 0)
    (result,) = roms.add_roms([write_file("a.md", synthetic_rom.build_rom("sonic1"))], "sonic1")
    assert result.game is None and "did not finish" in result.message


def test_as_rejects_a_misspelled_name_and_multiple_images(input_directory, write_file):
    write_file("a.md", build_genesis_image("A"))
    write_file("b.md", build_genesis_image("B"))
    with pytest.raises(UserError, match="Did you mean 'sonic3k'"):
        roms.add_roms([input_directory], "sonic3kk")
    with pytest.raises(UserError, match=r"2 different images: .*a\.md.*b\.md"):
        roms.add_roms([input_directory], "sonic1")
    assert roms.list_installed_roms() == []


def test_as_does_not_relabel_another_game(input_directory, write_file):
    write_file("a.md", BUNDLED_ROM.read_bytes())
    write_file("b.md", build_genesis_image("SONIC THE HEDGEHOG 2", "GM 00001051-02"))
    write_file("c.md", b"text")
    results = roms.add_roms([input_directory], "sonic1")
    assert list_games(results) == [AIRSTRIKER, None, None]
    assert "--as sonic2" in results[1].message


def test_replaced_images_are_backed_up_and_a_verified_image_takes_precedence(write_file, register_hash):
    first, second, verified_image = (build_playable_image("sonic1", title) for title in ("FIRST", "SECOND", "GOOD"))
    register_hash(SONIC_1, verified_image)
    roms.add_roms([write_file("first.md", first)], "sonic1")
    assert "earlier image is kept" in roms.add_roms([write_file("second.md", second)], "sonic1")[0].message
    results = roms.add_roms(
        [write_file("third.md", build_genesis_image("THIRD")), write_file("good.md", verified_image)], "sonic1"
    )
    assert {Path(result.source).name: result.game for result in results} == {"third.md": None, "good.md": SONIC_1}
    assert read_stored_rom(SONIC_1) == (verified_image, True)
    assert {path.read_bytes() for path in (roms.get_library_directory() / SONIC_1).iterdir()} == {
        first,
        second,
        verified_image,
    }


def test_halves_are_joined_in_the_correct_order(write_file, write_zip, register_hash):
    register_hash(SONIC_3K, KNUCKLES + SONIC_3)
    paths = [write_file("3.smd", bytes(512) + interleave_blocks(SONIC_3)), write_zip("k.zip", {"k.bin": KNUCKLES})]
    assert list_games(roms.add_roms(paths)) == [SONIC_3K] * 2
    assert read_stored_rom(SONIC_3K) == (KNUCKLES + SONIC_3, True)


def test_joined_image_with_an_unknown_hash_requires_as(write_file):
    paths = [write_file("3.md", SONIC_3), write_file("k.md", KNUCKLES)]
    assert [(result.game, "--as sonic3k" in result.message) for result in roms.add_roms(paths)] == [(None, True)] * 2
    assert list_games(roms.add_roms(paths, "sonic1")) == [None] * 2
    assert list_games(roms.add_roms(paths, "sonic3k")) == [SONIC_3K] * 2
    assert read_stored_rom(SONIC_3K) == (KNUCKLES + SONIC_3, False)


@pytest.mark.parametrize(("half", "other"), [(KNUCKLES, "Sonic 3"), (SONIC_3, "Sonic & Knuckles")], ids="k3")
def test_single_half_reports_the_missing_half(write_file, half, other):
    (result,) = roms.add_roms([write_file("half.md", half)], "sonic3k")
    assert result.game is None and f"{other} is needed" in result.message


def test_verified_halves_can_be_added_separately(write_file, register_hash):
    register_hash(roms.KNUCKLES, KNUCKLES)
    register_hash(roms.SONIC_3, SONIC_3)
    register_hash(SONIC_3K, KNUCKLES + SONIC_3)
    assert list_games(roms.add_roms([write_file("3.md", SONIC_3)])) == [roms.SONIC_3]
    assert list_games(roms.add_roms([write_file("k.md", KNUCKLES)])) == [SONIC_3K]
    assert read_stored_rom(SONIC_3K) == (KNUCKLES + SONIC_3, True)


def test_control_characters_are_removed_from_the_title():
    assert rom_images.read_title(build_genesis_image("SONIC\x1b\0  HACK")) == "SONIC HACK"
