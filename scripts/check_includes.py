"""check_includes.py ROOT TARGETS: holds the C++ source to the structure that CMake declares.

It fails if the includes of some folders form a circle, or if a file includes from a folder whose
targets its own do not link. TARGETS has a line for each target: its name, its source files and the
libraries that it links, parted by tabs, with semicolons inside the two lists.
"""

import graphlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PARTS = ("base", "proto", "kernels", "cache", "daemon", "client")


class Include(NamedTuple):
    file: Path
    header: Path


def find_includes(root: Path) -> Iterator[Include]:
    """Those of another folder's header. Generated headers belong to no folder."""
    for file in sorted(path for part in PARTS for path in (root / part).rglob("*")):
        if file.suffix not in (".cc", ".h", ".cuh"):
            continue
        for name in re.findall(r'^#include "(.+)"', file.read_text("utf-8"), re.MULTILINE):
            # Device code names its headers from kernels/.
            for header in (root / name, root / "kernels" / name):
                if header.is_file() and header.parent != file.parent:
                    yield Include(file.relative_to(root), header.relative_to(root))


def find_circle(includes: list[Include]) -> list[str]:
    examples: dict[Path, dict[Path, Include]] = defaultdict(dict)
    for include in includes:
        examples[include.file.parent].setdefault(include.header.parent, include)
    try:
        graphlib.TopologicalSorter(examples).prepare()
    except graphlib.CycleError as error:
        steps = [examples[user][used] for used, user in itertools.pairwise(error.args[1])]
        return ["folders include each other:", *(f"  {a} includes {b}" for a, b in steps)]
    return []


class Targets:
    def __init__(self, root: Path, description: str) -> None:
        self._by_folder: dict[Path, set[str]] = defaultdict(set)
        self._links: dict[str, list[str]] = {}
        for line in description.splitlines():
            name, sources, libraries = line.split("\t")
            self._links[name] = libraries.split(";")
            for source in map(Path, sources.split(";")):
                if source.is_relative_to(root):
                    self._by_folder[source.relative_to(root).parent].add(name)

    def of(self, file: Path) -> set[str]:
        """The targets with sources in its folder, or else in the nearest one above."""
        return next(filter(None, map(self._by_folder.get, file.parents)), set())

    def reached_from(self, names: set[str]) -> set[str]:
        more = {used for name in names for used in self._links.get(name, ())} - names
        return self.reached_from(names | more) if more else names


def find_unlinked(includes: list[Include], targets: Targets) -> Iterator[str]:
    for file, header in includes:
        users, owners = targets.of(file), targets.of(header)
        if users and owners and not owners & targets.reached_from(users):
            yield f"{file} includes {header}, but {min(users)} does not link {min(owners)}"


def main(root: Path, description: Path) -> None:
    includes = list(find_includes(root))
    targets = Targets(root, description.read_text("utf-8"))
    if faults := [*find_circle(includes), *find_unlinked(includes, targets)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
