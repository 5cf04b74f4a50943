"""The process's one stable-retro emulator, shared between episodes through save states."""

import _ctypes
import contextlib
import ctypes
import gzip
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import stable_retro

from retrodream.envs.retro.genesis import GenesisFrameSkipper
from retrodream.utils.errors import UserError

INTEGRATIONS = stable_retro.data.Integrations.ALL  # `rom add` also accepts experimental and contrib games
GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class RomData:
    """A ROM's content, so that it can be sent to hosts without a shared file system."""

    game: str  # stable-retro's id
    suffix: str
    image: bytes

    def get_file_path(self, name: str) -> str:
        return require_integration_file(self.game, name)

    @property
    def system(self) -> str:
        return stable_retro.get_romfile_system("rom" + self.suffix)

    @property
    def pad(self) -> list[str | None]:
        return stable_retro.get_system_info(self.system)["buttons"]

    def read_level_state(self, level: str) -> bytes:
        return read_state_file(Path(self.get_file_path(f"{level}.state")))


def read_state_file(path: Path) -> bytes:
    """Return the save state in `path`, which may be gzipped or raw."""
    content = path.read_bytes()
    try:
        state = gzip.decompress(content) if content.startswith(GZIP_MAGIC) else content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"The save state {path} is corrupt ({error}). Save it again.") from error
    if not state:
        raise UserError(f"The save state {path} is empty. Save it again, or choose another level.")
    return state


def find_integration_file(game: str, name: str) -> str | None:
    return stable_retro.data.get_file_path(game, name, INTEGRATIONS)


def require_integration_file(game: str, name: str) -> str:
    path = find_integration_file(game, name)
    if path is None:
        raise UserError(f"stable-retro has no {name} for {game}. Choose another game or level.")
    return path


class Emulator:
    def __init__(self, rom: RomData, scenario: str | None, skip_drawing: bool) -> None:
        self.rom = rom
        self._rom_path = Path(tempfile.gettempdir(), f"retrodream-{uuid.uuid4().hex}", "rom" + rom.suffix)
        # stable-retro reloads the Atari 2600 core, and the ROM from its original path, in every `set_state`.
        self._is_rom_reloaded = rom.system == "Atari2600"
        with self._create_rom_file():
            self.core = stable_retro.RetroEmulator(str(self._rom_path))
        self.data = stable_retro.data.GameData()
        self.core.configure_data(self.data)
        self.core.step()
        if not self.data.load(rom.get_file_path("data.json"), scenario and rom.get_file_path(scenario)):
            raise UserError(f"stable-retro cannot load its integration data for {rom.game}.")
        self._frame_skipper = GenesisFrameSkipper.create() if skip_drawing else None
        self.skip_frame = self._frame_skipper.skip_frame if self._frame_skipper else self.core.step
        self._button_count = len(rom.pad)
        self._mask_cache: dict[bytes, np.ndarray] = {}
        self._owner: object = None
        self._suspended_states: WeakKeyDictionary[object, bytes] = WeakKeyDictionary()  # 1 MB each

    def start_episode(self, owner: object, state: bytes) -> None:
        """Start `owner`'s episode as stable-retro's `reset` does: the state, then one idle frame."""
        self._suspended_states[owner] = state
        self.resume_episode(owner)
        self.set_buttons(np.zeros(self._button_count, np.uint8))
        self.core.step()

    def resume_episode(self, owner: object, level: str | None = None) -> None:
        """Switch to `owner`'s episode, and suspend the running one."""
        if owner not in self._suspended_states:
            return
        if self._owner not in (None, owner):
            self._suspended_states[self._owner] = self.core.get_state()
        self._owner = owner
        self.set_state(self._suspended_states.pop(owner))
        if self._frame_skipper and level:
            self._frame_skipper.reuse_tiles(level)

    def set_state(self, state: bytes) -> None:
        """Use this instead of `core.set_state`, which segfaults on the Atari 2600 without the ROM file."""
        with self._create_rom_file() if self._is_rom_reloaded else contextlib.nullcontext():
            if not self.core.set_state(state):
                raise UserError(f"The emulator rejects this save state for {self.rom.game}.")

    def get_screen(self) -> np.ndarray:
        """Return the frame as stable-retro's environment does: cropped by the scenario, then rotated by the core."""
        frame = self.core.get_screen()
        x, y, width, height = self.data.crop_info(0)
        frame = frame[y : y + height if height else None, x : x + width if width else None]
        return np.ascontiguousarray(np.rot90(frame, self.core.get_rotation()))

    def export_state(self) -> bytes:
        """Return a state for storage. stable-retro's `get_state` ends in uninitialized process memory."""
        state = ctypes.create_string_buffer(len(self.core.get_state()))
        library = ctypes.CDLL(stable_retro.get_core_path(self.rom.system))
        library.retro_serialize(state, ctypes.c_size_t(len(state)))
        _ctypes.dlclose(library._handle)  # a second reference would keep the core's globals across a reload
        return state.raw

    def filter_buttons(self, buttons: np.ndarray) -> np.ndarray:
        """Return `buttons` without the combinations that stable-retro forbids, such as LEFT with RIGHT."""
        key = buttons.tobytes()
        if key not in self._mask_cache:
            bits = self.data.filter_action(sum(int(is_pressed) << bit for bit, is_pressed in enumerate(buttons)))
            self._mask_cache[key] = np.array([bits >> bit & 1 for bit in range(self._button_count)], np.uint8)
        return self._mask_cache[key]

    def set_buttons(self, buttons: np.ndarray) -> None:
        """Press exactly `buttons`, uint8 [len(pad)], from the next frame on."""
        self.core.set_button_mask(buttons, 0)

    @contextlib.contextmanager
    def _create_rom_file(self) -> Iterator[None]:
        """The file exists only while the core loads it, so that a killed process leaves no copy of the ROM."""
        self._rom_path.parent.mkdir(mode=0o700)
        try:
            self._rom_path.write_bytes(self.rom.image)
            yield
        finally:
            shutil.rmtree(self._rom_path.parent)
