"""Finds the dynamic symbols and libraries' names in a 64-bit little-endian ELF file."""

import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_DYNAMIC_SECTION, _DYNAMIC_SYMBOLS = 6, 11
NEEDED, SONAME = 1, 14


class Symbol(NamedTuple):
    name_offset: int
    is_defined: bool


class Library:
    """Offsets count from the start of `image`, which callers edit in place."""

    def __init__(self, path: Path) -> None:
        self.image = bytearray(path.read_bytes())
        if not self.image.startswith(b"\x7fELF\x02\x01"):
            sys.exit(f"{path} is not a 64-bit little-endian ELF file")

    def string_at(self, offset: int) -> bytes:
        return bytes(self.image[offset : self.image.index(0, offset)])

    def symbols(self) -> Iterator[Symbol]:
        for entry, strings in self._entries(_DYNAMIC_SYMBOLS):
            name, section = struct.unpack_from("<I2xH", self.image, entry)
            yield Symbol(strings + name, section != 0)

    def name_offsets(self, tag: int) -> Iterator[int]:
        """Where the names of the NEEDED libraries are, or the SONAME."""
        for entry, strings in self._entries(_DYNAMIC_SECTION):
            found, name = struct.unpack_from("<qQ", self.image, entry)
            if found == tag:
                yield strings + name

    def _entries(self, wanted: int) -> Iterator[tuple[int, int]]:
        """The offset of each entry in the sections of one type, and that of its string table."""
        table, header_bytes, count = struct.unpack_from("<Q10xHH", self.image, 0x28)
        headers = [
            struct.unpack_from("<4xI16xQQI12xQ", self.image, table + index * header_bytes)
            for index in range(count)
        ]
        for kind, start, size, link, entry_bytes in headers:
            if kind == wanted:
                _, strings, *_ = headers[link]
                for entry in range(start, start + size, entry_bytes):
                    yield entry, strings
