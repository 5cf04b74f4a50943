"""A synthetic Sonic ROM. It runs in the real emulator with the real level states and reward.

It is a test double: no score from it is a Sonic result.

LEFT and RIGHT move 4 pixels a frame. A new press of A, B or C jumps for 41 frames, 105 pixels high.
The obstacle course repeats along x. White walls block until jumped, and a black pit costs a life. The
red gate is too high to jump: it turns magenta when bumped, and opens once the player has backed up.

To write the three images: python tests/synthetic_rom.py DIR [--obstacles]
"""

import argparse
import re
import struct
from pathlib import Path

X_ADDRESS = {"sonic1": 0xFFD008, "sonic2": 0xFFB008, "sonic3k": 0xFFB010}

# Left edges, in pixels. Every level starts on open ground, with a wall as its first obstacle.
PERIOD = 4096
WALLS = (416, 768, 976, 1712, 2336, 2656, 3456)
PITS = (1328, 3776)
GATE = 3072
WALL_WIDTH, WALL_HEIGHT, PIT_WIDTH, GATE_WIDTH, BACKTRACK_DISTANCE = 32, 48, 64, 32, 48
PLAYER_SIZE, PLAYER_SCREEN_X, GROUND_Y = 32, 112, 184

# What the player's center meets in each 8-pixel column.
FLAT, WALL, PIT, BARRIER, OPENER, CLOSER = range(6)
CLOSED, BUMPED, OPEN = range(3)

# Tile n is a square of color n. Colors are 0x0BGR.
SKY, GRASS, DARK_GRASS, STONE, HOLE, PLAYER, DOOR, LINTEL = range(8)
BLUE, RED, MAGENTA, GREEN = 0xC62, 0x00E, 0xE0E, 0x0E0
PALETTE = (BLUE, 0x282, 0x062, 0xEEE, 0x000, 0x0EE, RED, RED)
GATE_COLORS = (RED, RED, MAGENTA, MAGENTA, BLUE, GREEN)  # door and lintel, for each state
ROW_COUNT, VISIBLE_COLUMN_COUNT = 28, 42
MAP_COLUMN_COUNT = PERIOD // 8 + VISIBLE_COLUMN_COUNT

PLANE, SPRITES, SCROLL = 0xC000, 0xF800, 0xFC00
VDP_REGISTERS = {
    0: 0x04,
    1: 0x44,  # display on, no interrupts
    2: PLANE >> 10,
    4: PLANE >> 13,  # both planes show the same map, so the level's leftovers need no clearing
    5: SPRITES >> 9,
    7: SKY,
    11: 0x00,  # scroll the screen as a whole
    12: 0x81,  # 320 pixels wide
    13: SCROLL >> 10,
    15: 2,
    16: 0x01,  # planes of 64 by 32 tiles
    17: 0,  # no window
    18: 0,
}

# Level states restore their ROM's mirroring, so only the first 512 KB is sure to be mapped.
ORIGIN = 0x70000
ROM_SIZE = 4 << 20
TRAP = b"\x4e\x40"

# Heights are in half pixels. a1 and a2 hold the video chip's data and control ports.
SOURCE = """
start:  move.w  #0x2700,sr          ; a level state resumes on some TRAP, which leads here
        lea     0xC00000,a1
        lea     0xC00004,a2
        move.w  (a2),d0             ; drops any half-written command
        lea     video_setup,a0
        move.w  (a0)+,d1
command:
        move.l  (a0)+,(a2)
        move.w  (a0)+,d0
        bra     next_long
long:   move.l  (a0)+,(a1)
next_long:
        dbra    d0,long
        dbra    d1,command
        move.b  #0x40,0xA10009
        move.w  #0,height
        move.w  #0,speed
        move.w  #0,pressed
        move.w  #0,airborne
        move.w  #0,dead
        move.w  #CLOSED,gate

draw:   lea     gate_colors,a0
        move.w  gate,d0
        lsl.w   #2,d0
        adda.w  d0,a0
        move.l  #GATE_COLORS_COMMAND,(a2)
        move.l  (a0),(a1)
        move.w  height,d1
        asr.w   #1,d1
        move.w  #SPRITE_Y,d0
        sub.w   d1,d0
        move.l  #SPRITES_COMMAND,(a2)
        move.w  d0,(a1)
        move.w  x,d1
        and.w   #7,d1
        move.w  #0,d0
        sub.w   d1,d0
        move.l  #SCROLL_COMMAND,(a2)
        move.w  d0,(a1)
        move.w  d0,(a1)
        move.w  x,d0
        and.w   #PERIOD_MASK,d0
        asr.w   #3,d0
        lsl.w   #1,d0
        lea     tile_map,a0
        adda.w  d0,a0
        move.l  #PLANE_COMMAND,d1
        move.w  #LAST_ROW,d0
row:    move.l  d1,(a2)
        {copy_row}
        adda.w  #MAP_ROW_REST,a0
        add.l   #0x800000,d1        ; the plane's next row
        dbra    d0,row

in_blank:
        move.w  (a2),d0
        and.w   #8,d0
        bne     in_blank
in_display:
        move.w  (a2),d0
        and.w   #8,d0
        beq     in_display
        tst.w   dead
        bne     draw

        move.b  #0x00,0xA10003
        move.b  0xA10003,d0
        move.b  #0x40,0xA10003
        move.b  0xA10003,d7
        lsl.w   #2,d0
        and.w   #0x40,d0
        and.w   #0x3F,d7
        or.w    d0,d7
        not.w   d7                  ; pressed: A 0x40, C 0x20, B 0x10, RIGHT 8, LEFT 4

        move.w  pressed,d0
        move.w  d7,pressed
        not.w   d0
        and.w   d7,d0
        and.w   #0x70,d0
        beq     walk
        tst.w   airborne
        bne     walk
        move.w  #20,speed

walk:   move.w  d7,d0
        and.w   #8,d0
        asr.w   #1,d0
        and.w   #4,d7
        sub.w   d7,d0
        add.w   x,d0
        bmi     fall
        move.w  d0,d6
        {terrain_at_d0}
        cmp.w   #WALL,d0
        bne     at_gate
        move.w  height,d1
        cmp.w   #WALL_TOP,d1
        blt     fall
at_gate:
        cmp.w   #BARRIER,d0
        bne     advance
        move.w  gate,d1
        cmp.w   #OPEN,d1
        beq     advance
        move.w  #BUMPED,gate
        bra     fall
advance:
        move.w  d6,x

fall:   move.w  x,d0
        {terrain_at_d0}
        cmp.w   #CLOSER,d0
        bne     at_opener
        move.w  #CLOSED,gate
at_opener:
        cmp.w   #OPENER,d0
        bne     find_floor
        move.w  gate,d1
        cmp.w   #BUMPED,d1
        bne     find_floor
        move.w  #OPEN,gate
find_floor:
        move.w  #0,d2
        cmp.w   #WALL,d0
        bne     gravity
        move.w  #WALL_TOP,d2
gravity:
        move.w  height,d1
        add.w   speed,d1
        move.w  d1,height
        subq.w  #1,speed
        move.w  #1,airborne
        cmp.w   d2,d1
        bgt     draw
        move.w  d2,height
        move.w  #0,speed
        move.w  #0,airborne
        cmp.w   #PIT,d0
        bne     draw
        subq.b  #1,lives
        move.w  #-64,height
        move.w  #1,dead
        bra     draw
""".format(
    copy_row="move.l (a0)+,(a1)\n" * (VISIBLE_COLUMN_COUNT // 2),  # unrolled to fit in the vertical blank
    terrain_at_d0="""
        and.w   #PERIOD_MASK,d0
        asr.w   #3,d0
        lea     terrain,a0
        adda.w  d0,a0
        move.b  (a0),d0
        and.w   #0xFF,d0
    """,
)

BRANCHES = {"bra": 0x6000, "bne": 0x6600, "beq": 0x6700, "bmi": 0x6B00, "blt": 0x6D00, "bgt": 0x6E00}
INTO_DATA_REGISTER = {"or": 0x8000, "sub": 0x9000, "cmp": 0xB000, "and": 0xC000, "add": 0xD000}
INTO_ADDRESS_REGISTER = {"lea": 0x41C0, "adda": 0xD0C0}
ONE_OPERAND = {"not": 0x4600, "tst": 0x4A00}
SHIFTS = {"asr": 0xE000, "lsl": 0xE108}
REGISTER_MODES = (r"d(\d)", r"a(\d)", r"\(a(\d)\)", r"\(a(\d)\)\+")


def pack_words(*values):
    return struct.pack(f">{len(values)}H", *(value & 0xFFFF for value in values))


def pack_long(value):
    return pack_words(value >> 16, value)


def encode_instruction(mnemonic, operands, address, resolve_symbol):
    """Encode one 68000 instruction. `resolve_symbol` turns a number or a symbol into an integer."""
    name, _, suffix = mnemonic.partition(".")
    size = "bwl".index(suffix or "w")

    def encode_operand(text):
        """Return the six bits of mode and register, and the words that follow the opcode."""
        for mode, pattern in enumerate(REGISTER_MODES):
            if match := re.fullmatch(pattern, text):
                return mode << 3 | int(match[1]), b""
        if text.startswith("#"):
            return 0o74, (pack_long if suffix == "l" else pack_words)(resolve_symbol(text[1:]))
        return 0o71, pack_long(resolve_symbol(text))

    if name in BRANCHES:
        return pack_words(BRANCHES[name], resolve_symbol(operands[0]) - address - 2)
    source, source_words = encode_operand(operands[0])
    if name in ONE_OPERAND:
        return pack_words(ONE_OPERAND[name] | size << 6 | source) + source_words
    if name == "dbra":
        return pack_words(0x51C8 | source, resolve_symbol(operands[1]) - address - 2)
    if operands[1] == "sr":
        return pack_words(0x46C0 | source) + source_words
    target, target_words = encode_operand(operands[1])
    register = (target & 7) << 9
    if name == "move":
        opcode = (0x1000, 0x3000, 0x2000)[size] | register | (target >> 3) << 6 | source
        return pack_words(opcode) + source_words + target_words
    if name in INTO_DATA_REGISTER and target < 8:
        return pack_words(INTO_DATA_REGISTER[name] | register | size << 6 | source) + source_words
    if name in INTO_ADDRESS_REGISTER:
        return pack_words(INTO_ADDRESS_REGISTER[name] | register | source) + source_words
    if name in SHIFTS or name == "subq":
        count = resolve_symbol(operands[0][1:]) % 8
        return pack_words(SHIFTS.get(name, 0x5100) | count << 9 | size << 6 | target) + target_words
    raise ValueError(f"Cannot assemble {mnemonic} {','.join(operands)}")


def assemble_program(source, data, symbols):
    """Return the code at ORIGIN, followed by the named blocks of `data`."""
    symbols = symbols | dict.fromkeys([*re.findall(r"^(\w+):", source, re.MULTILINE), *data], 0)

    def resolve_symbol(text):
        return symbols[text] if text.isidentifier() else int(text, 0)

    for _ in range(2):  # no length depends on a label, so the first pass resolves them all
        code = b""
        for line in source.splitlines():
            label, _, instruction = line.partition(";")[0].rpartition(":")
            if label:
                symbols[label] = ORIGIN + len(code)
            if instruction.strip():
                mnemonic, operands = instruction.split()
                code += encode_instruction(mnemonic, operands.split(","), ORIGIN + len(code), resolve_symbol)
        for label, block in data.items():
            symbols[label] = ORIGIN + len(code)
            code += block
    return code


def is_within(x, edges, width, margin=0):
    return any(edge - margin <= x < edge + width + margin for edge in edges)


def get_terrain(x):
    half_size = PLAYER_SIZE // 2
    if is_within(x, WALLS, WALL_WIDTH, half_size):
        return WALL
    if is_within(x, PITS, PIT_WIDTH):
        return PIT
    if is_within(x, [GATE], GATE_WIDTH, half_size):
        return BARRIER
    # The gate closes for the next lap once it is off the screen.
    return {GATE - half_size - BACKTRACK_DISTANCE - 8: OPENER, GATE + 256: CLOSER}.get(x, FLAT)


def get_tile(x, y, has_obstacles):
    if y >= GROUND_Y:
        return HOLE if has_obstacles and is_within(x, PITS, PIT_WIDTH) else (GRASS, DARK_GRASS)[x // 64 % 2]
    if has_obstacles and is_within(x, [GATE], GATE_WIDTH):
        return LINTEL if y < 48 else DOOR
    return STONE if has_obstacles and is_within(x, WALLS, WALL_WIDTH) and y >= GROUND_Y - WALL_HEIGHT else SKY


def make_vram_command(address):
    return 0x40000000 | (address & 0x3FFF) << 16 | address >> 14


def make_palette_command(color):
    return 0xC0000000 | 2 * color << 16


def build_video_setup():
    """Return a count, then commands for the video chip, each with the data that follows it."""
    tiles = [*range(len(PALETTE)), *[PLAYER] * 16]
    player = pack_words(0, 0x0F00, len(PALETTE), 128 + PLAYER_SCREEN_X - PLAYER_SIZE // 2)  # 4 by 4 tiles
    commands = [((0x8000 | number << 8 | value) * 0x10001, b"") for number, value in VDP_REGISTERS.items()]
    commands += [
        (make_palette_command(0), pack_words(*PALETTE)),
        (0x40000010, pack_words(0, 0)),  # no vertical scroll
        (make_vram_command(SPRITES), player),
        (make_vram_command(0), b"".join(bytes([0x11 * color]) * 32 for color in tiles)),
    ]
    body = b"".join(pack_long(command) + pack_words(len(data) // 4) + data for command, data in commands)
    return pack_words(len(commands) - 1) + body


def build_rom(game: str, has_obstacles: bool = False) -> bytes:
    """Return the ROM image for "sonic1", "sonic2" or "sonic3k"."""
    variables = ("height", "speed", "pressed", "airborne", "dead", "gate")
    symbols = {name: 0xFF0000 + 2 * index for index, name in enumerate(variables)} | {
        "x": X_ADDRESS[game],
        "lives": 0xFFFE12,
        **{"WALL": WALL, "PIT": PIT, "BARRIER": BARRIER, "OPENER": OPENER, "CLOSER": CLOSER},
        **{"CLOSED": CLOSED, "BUMPED": BUMPED, "OPEN": OPEN},
        "WALL_TOP": 2 * WALL_HEIGHT,
        "PERIOD_MASK": PERIOD - 1,
        "SPRITE_Y": 128 + GROUND_Y - PLAYER_SIZE,
        "LAST_ROW": ROW_COUNT - 1,
        "MAP_ROW_REST": 2 * (MAP_COLUMN_COUNT - VISIBLE_COLUMN_COUNT),
        "GATE_COLORS_COMMAND": make_palette_command(DOOR),
        "SPRITES_COMMAND": make_vram_command(SPRITES),
        "SCROLL_COMMAND": make_vram_command(SCROLL),
        "PLANE_COMMAND": make_vram_command(PLANE),
    }
    columns = [(8 * column - PLAYER_SCREEN_X) % PERIOD for column in range(MAP_COLUMN_COUNT)]
    data = {
        "video_setup": build_video_setup(),
        "gate_colors": pack_words(*GATE_COLORS),
        "terrain": bytes(get_terrain(x) if has_obstacles else FLAT for x in range(0, PERIOD, 8)),
        "tile_map": pack_words(*(get_tile(x, 8 * row, has_obstacles) for row in range(ROW_COUNT) for x in columns)),
    }
    title = f"STAND-IN FOR {game.upper()}".ljust(48)
    header = f"{'SEGA MEGA DRIVE':32}{title}{title}{'':16}{'J':96}{'U':16}".encode()
    vectors = pack_long(0xFFFE00) + pack_long(ORIGIN) * 63
    image = bytearray(TRAP * (ROM_SIZE // 2))
    for address, content in ((0, vectors + header), (ORIGIN, assemble_program(SOURCE, data, symbols))):
        image[address : address + len(content)] = content
    return bytes(image)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the synthetic ROMs.")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--obstacles", dest="has_obstacles", action="store_true", help="add walls, pits and a gate")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for game in X_ADDRESS:
        (arguments.output_directory / f"{game}.md").write_bytes(build_rom(game, arguments.has_obstacles))
