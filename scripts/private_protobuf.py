"""private_protobuf.py LIBPROTOBUF COPY LIBKCD: gives libkcd a protobuf that nothing else shares.

Protobuf keeps its registry of .proto files and other state in symbols that the loader merges across
a process, even between libraries that were opened privately. Another version, such as that of
grpcio-tools, then uses those objects in another layout, and the same version aborts when it meets
kcd's schema twice. Distributions' static protobuf cannot go into a shared library. So this writes
COPY, which is LIBPROTOBUF with other names for itself and its symbols, and makes LIBKCD use those.
"""

import os
import sys
from pathlib import Path

from elf import NEEDED, SONAME, Library

# The loader's hash of a name is h * 33 + c over its bytes. Adding 1 to a byte and taking 33 from
# the next leaves that as it was, so the libraries' hash tables stay valid.
WORD, PRIVATE_WORD = b"protobuf", b"protocTf"


def rename(library: Library, symbols: set[bytes], tag: int, old: bytes, new: bytes) -> None:
    """Renames `symbols`, and the library `old` where it stands under `tag`."""
    # Names may share their ends, so all are read before any is changed.
    names = {each.name_offset: library.string_at(each.name_offset) for each in library.symbols()}
    edits = {at: name.replace(WORD, PRIVATE_WORD) for at, name in names.items() if name in symbols}
    edits |= {at: new + b"\0" for at in library.name_offsets(tag) if library.string_at(at) == old}
    for at, name in edits.items():
        library.image[at : at + len(name)] = name
    for at, name in (names | edits).items():
        if library.string_at(at) != name.rstrip(b"\0"):
            sys.exit(f"cannot rename protobuf's symbols: {name.decode()} shares bytes with another")


def main(original: Path, copy: Path, user: Path) -> None:
    protobuf, libkcd = Library(original), Library(user)
    (old,) = map(protobuf.string_at, protobuf.name_offsets(SONAME))
    new = os.fsencode(copy.name)
    if len(new) > len(old):
        sys.exit(f"the name {copy.name} must be no longer than {old.decode()}")
    defined = {
        protobuf.string_at(each.name_offset) for each in protobuf.symbols() if each.is_defined
    }
    symbols = {name for name in defined if WORD in name}
    rename(protobuf, symbols, SONAME, old, new)
    rename(libkcd, symbols, NEEDED, old, new)
    copy.parent.mkdir(exist_ok=True)
    # A running program may have the earlier copy mapped.
    copy.unlink(missing_ok=True)
    copy.write_bytes(protobuf.image)
    user.write_bytes(libkcd.image)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
