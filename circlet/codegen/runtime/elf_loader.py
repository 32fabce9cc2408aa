"""Loads a position-independent x86-64 ELF object on Linux, so that cached code runs without loading LLVM.

The System V ABI and its AMD64 supplement define the structures and the relocations.
"""

import ctypes
import mmap
import struct
import weakref
from functools import cache
from typing import NamedTuple

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit, little-endian
_EM_X86_64 = 62
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_RELA = 1, 2, 4
_SHF_WRITE, _SHF_ALLOC = 1, 2
_SHN_UNDEF = 0
_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"  # jmp *0(%rip): the stub of a C library function
_PC_RELATIVE_TYPES = (2, 4)  # R_X86_64_PC32, and R_X86_64_PLT32, which goes through a stub if necessary


class _Section(NamedTuple):
    type: int
    flags: int
    contents: bytes
    link: int
    info: int
    alignment: int


class _Image(NamedTuple):
    """Position-independent code and read-only data."""

    contents: bytes
    symbol_offsets: dict[str, int]


def _read_sections(object_file: bytes) -> list[_Section]:
    table_offset, entry_bytes, count = struct.unpack_from("<Q10xHH", object_file, 40)
    headers = struct.iter_unpack(
        "<4xIQ8xQQIIQ8x", object_file[table_offset : table_offset + entry_bytes * count]
    )
    return [
        _Section(type, flags, object_file[offset : offset + size], link, info, max(alignment, 1))
        for type, flags, offset, size, link, info, alignment in headers
    ]


def _build_image(sections: list[_Section]) -> _Image | None:
    """Concatenate and relocate the sections. Return None if they need more than relative relocations."""
    image, section_offsets = bytearray(), {}
    for index, section in enumerate(sections):
        if section.flags & _SHF_ALLOC:
            if section.type != _SHT_PROGBITS or section.flags & _SHF_WRITE:
                return None
            image += bytes(-len(image) % section.alignment)
            section_offsets[index] = len(image)
            image += section.contents
    [symbol_table] = [section for section in sections if section.type == _SHT_SYMTAB]
    names = sections[symbol_table.link].contents
    symbol_offsets, offsets_by_name = {}, {}
    for index, (name_offset, section_index, value) in enumerate(
        struct.iter_unpack("<I2xHQ8x", symbol_table.contents)
    ):
        name = names[name_offset : names.index(0, name_offset)].decode()
        if section_index in section_offsets:
            symbol_offsets[index] = offsets_by_name[name] = section_offsets[section_index] + value
        elif section_index == _SHN_UNDEF and name and (function := getattr(_load_libc(), name, None)):
            symbol_offsets[index] = len(image)
            image += _JUMP_TO_NEXT_WORD + bytes(ctypes.cast(function, ctypes.c_void_p))
    for section in sections:
        if section.type == _SHT_RELA and section.info in section_offsets:
            for offset, type, symbol_index, addend in struct.iter_unpack("<QIIq", section.contents):
                if type not in _PC_RELATIVE_TYPES or symbol_index not in symbol_offsets:
                    return None
                location = section_offsets[section.info] + offset
                struct.pack_into("<i", image, location, symbol_offsets[symbol_index] + addend - location)
    return _Image(bytes(image), offsets_by_name)


@cache
def _load_libc() -> ctypes.CDLL:
    libc, pointer, size, integer = (
        ctypes.CDLL(None, use_errno=True),
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
    )
    libc.mmap.argtypes, libc.mmap.restype = (pointer, size, integer, integer, integer, size), ctypes.c_ssize_t
    libc.mprotect.argtypes, libc.munmap.argtypes = (pointer, size, integer), (pointer, size)
    return libc


class ElfLibrary:
    """Executable memory, which is unmapped when this object is collected."""

    def __init__(self, image: _Image) -> None:
        libc, byte_count = _load_libc(), len(image.contents)
        self._symbol_offsets = image.symbol_offsets
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._address: int = libc.mmap(None, byte_count, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if self._address == -1:
            raise MemoryError
        # Daemon threads may still run the code while Python exits.
        weakref.finalize(self, libc.munmap, self._address, byte_count).atexit = False
        ctypes.memmove(self._address, image.contents, byte_count)
        if libc.mprotect(self._address, byte_count, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "cannot make generated code executable")

    def __getitem__(self, symbol: str) -> int:
        return self._address + self._symbol_offsets[symbol]


def load_elf_object(object_file: bytes) -> ElfLibrary | None:
    """Load `object_file`, or return None if it needs a full linker."""
    if not object_file.startswith(_MAGIC) or object_file[18] != _EM_X86_64:
        return None
    image = _build_image(_read_sections(object_file))
    return image and ElfLibrary(image)


def check_executable_memory() -> None:
    """Raise an OSError if a security policy forbids generated code."""
    ElfLibrary(_Image(b"\0", {}))
