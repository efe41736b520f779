"""From an ELF object to an image: its sections in a row, with their references resolved.

The code is position-independent and has no variables, so a few kinds of reference are all there is.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from manylane.backends.cpu.toolchain.image import Image

_SYMBOLS, _RELOCATIONS, _IS_LOADED, _X86 = 2, 4, 2, 62
# Eight bytes that jump to the address in the next eight: jmp *2(%rip), or ldr x16, 8 and br x16.
_X86_JUMP, _ARM_JUMP = bytes.fromhex("ff2502000000cccc"), bytes.fromhex("5000005800021fd6")
_DISTANCES = (2, 4, 261)  # x86's PC32 and PLT32, and Arm's PREL32
_ARM_PAGE, _ARM_BRANCHES = 275, (282, 283)
_ARM_IN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""An add, and loads of 1 to 16 bytes, by the bits that they drop from an offset."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    applies_to: int
    alignment: int
    entry_size: int


def relocate(elf: bytes, symbol: str, record: str) -> Image:
    machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
    headers = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    sections = [*map(_Section._make, headers)]
    contents = [elf[each.offset : each.offset + each.size] for each in sections]
    code, starts = bytearray(), {}

    def append(content: bytes, alignment: int) -> int:
        code.extend(bytes(-len(code) % alignment) + content)
        return len(code) - len(content)

    for index, section in enumerate(sections):
        if section.flags & _IS_LOADED:
            starts[index] = append(contents[index], max(section.alignment, 1))
    (symbols,) = [index for index, each in enumerate(sections) if each.kind == _SYMBOLS]
    names, places, imports, entry = contents[sections[symbols].link], [], {}, 0
    for at, home, value in struct.iter_unpack("<I2xHQ8x", contents[symbols]):
        name = names[at : names.index(0, at)].decode()
        if name and not home:
            value = append((_X86_JUMP if machine == _X86 else _ARM_JUMP) + bytes(8), 16)
            imports[name] = value + 8
        places.append(starts.get(home, 0) + value)
        entry = places[-1] if name == symbol else entry
    for section, content in zip(sections, contents, strict=True):
        if section.kind == _RELOCATIONS and section.applies_to in starts:
            for at, kind, target, addend in struct.iter_unpack("<QIIq", content):
                at += starts[section.applies_to]
                (word,) = struct.unpack_from("<I", code, at)
                struct.pack_into("<I", code, at, word | _field(kind, places[target] + addend, at))
    return Image(record, entry, imports, bytes(code))


def _field(kind: int, target: int, at: int) -> int:
    """The bits that make the word at `at` refer to `target`."""
    if kind in _DISTANCES:
        return target - at & 0xFFFFFFFF
    if kind in _ARM_BRANCHES:
        return target - at >> 2 & 0x3FFFFFF
    if kind == _ARM_PAGE:
        pages = (target >> 12) - (at >> 12)
        return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in _ARM_IN_PAGE:
        return (target & 0xFFF) >> _ARM_IN_PAGE[kind] << 10
    raise NotImplementedError(f"a relocation of type {kind}")
