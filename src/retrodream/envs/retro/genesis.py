"""Frame skipping through Genesis Plus GX internals, whose symbols stable-retro's Linux build retains."""

import ctypes
import re
import sys
from pathlib import Path

import numpy as np
import stable_retro
from elftools.elf.elffile import ELFFile

SYMBOLS = (
    *("retro_run", "system_frame_gen", "audio_update", "YM_Update", "YM2612Read", "fm_buffer"),
    *("vram", "bg_pattern_cache", "bg_name_dirty", "bg_name_list", "bg_list_index", "update_bg_pattern_cache_m5"),
)
FM_BUFFER_BYTES = 1080 * 2 * 4
TILE_COUNT, TILE_BYTES, UNPACKED_TILE_BYTES = 2048, 32, 256


class GenesisFrameSkipper:
    """Construction disables the loaded game's FM chip.

    A game can read only two timers from that chip. Airstriker and the Sonic levels leave both stopped.
    """

    def __init__(self, addresses: dict[str, int]) -> None:
        # Any function without side effects can replace the synthesizer. Loading a game restores the original.
        ctypes.c_void_p.from_address(addresses["YM_Update"]).value = addresses["YM2612Read"]
        ctypes.memset(addresses["fm_buffer"], 0, FM_BUFFER_BYTES)
        self._run_frame = ctypes.CFUNCTYPE(None, ctypes.c_int)(addresses["system_frame_gen"])
        self._drain_audio = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(addresses["audio_update"])
        self._audio_buffer = ctypes.create_string_buffer(1 << 16)
        self._unpack_tiles = ctypes.CFUNCTYPE(None, ctypes.c_int)(addresses["update_bg_pattern_cache_m5"])
        self._tiles = _map_array(addresses["vram"], TILE_COUNT * TILE_BYTES, np.uint32)
        self._unpacked_tiles = _map_array(addresses["bg_pattern_cache"], TILE_COUNT * UNPACKED_TILE_BYTES, np.uint8)
        self._stale_rows = _map_array(addresses["bg_name_dirty"], TILE_COUNT, np.uint8)  # a bit for each row of a tile
        self._stale_list = _map_array(addresses["bg_name_list"], 2 * TILE_COUNT, np.uint16)
        self._stale_count = ctypes.c_uint16.from_address(addresses["bg_list_index"])
        self._tile_cache: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    @classmethod
    def create(cls) -> "GenesisFrameSkipper | None":
        """Return None if the core lacks the required symbols."""
        path = stable_retro.get_core_path("Genesis")
        offsets = _read_symbol_offsets(path) if sys.platform == "linux" else {}
        if len(offsets) < len(SYMBOLS):
            return None
        base = (ctypes.cast(ctypes.CDLL(path).retro_run, ctypes.c_void_p).value or 0) - offsets["retro_run"]
        return cls({name: base + offset for name, offset in offsets.items()})

    def skip_frame(self) -> None:
        """Run a frame without rendering it."""
        self._run_frame(1)
        self._drain_audio(self._audio_buffer)

    def reuse_tiles(self, level: str) -> None:
        """Loading a state invalidates every unpacked tile. Restore those that equal `level`'s cached tiles."""
        if self._stale_count.value != TILE_COUNT:  # an older video mode
            return
        if level not in self._tile_cache:
            self._unpack_tiles(TILE_COUNT)
            self._tile_cache[level] = self._tiles.copy(), self._unpacked_tiles.copy()
        tiles, self._unpacked_tiles[:] = self._tile_cache[level]
        self._stale_rows[:] = np.packbits(self._tiles != tiles, bitorder="little")  # a row is one 32-bit word
        stale_indices = np.flatnonzero(self._stale_rows)
        self._stale_list[: len(stale_indices)], self._stale_count.value = stale_indices, len(stale_indices)


def _map_array(address: int, size: int, dtype: type) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype)


def _read_symbol_offsets(path: str) -> dict[str, int]:
    """Return the offsets of `SYMBOLS`. Searching by name is slow in pyelftools, so NumPy finds the row."""
    with Path(path).open("rb") as file:
        table = ELFFile(file).get_section_by_name(".symtab")
        if table is None:
            return {}
        strings = table.stringtable.data()  # type: ignore[attr-defined]
        name_offsets = np.frombuffer(table.data(), np.uint32).reshape(-1, table["sh_entsize"] // 4)[:, 0]
        return {
            name: table.get_symbol(int(row))["st_value"]  # type: ignore[attr-defined]
            for name in SYMBOLS
            for match in re.finditer(f"{name}\0".encode(), strings)  # a name may be stored as the end of a longer one
            for row in np.flatnonzero(name_offsets == match.start())[:1]
        }
