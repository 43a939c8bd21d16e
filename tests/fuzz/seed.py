"""python -m tests.fuzz.seed FOLDER: gives each fuzz target a folder of inputs to start from."""

import json
import re
import struct
import sys
import tempfile
from pathlib import Path

from tests.support.daemon import SOURCE_DIR, Daemon, example
from tests.support.stock_client import Schema

EXPRESSIONS = [
    "t = x * grid; out = where(t > 0, t, table[n]) // 3",
    "out = clamp(cast(x, float32), min=0.5) ** 2 + index(0)  # a comment",
    "y = cat([softmax(x, 1), slice(grid, 1, 3, None, 2)], -1); out = grad(sum(y * y), grid)",
    "out = cross_entropy(reshape(layer_norm(pad(x, [2, -2]), 64), [64, -1]), table % size(x, 0))",
    "tanh(score / 20) * 20 + grid[h][kv_idx % 64]",
    "q_idx >= kv_idx and not table[q_idx >> 2] != n or -b & 1 == 0",
]


def seeds(scratch):
    manual = "".join((SOURCE_DIR / f"docs/{x}.md").read_text() for x in ("expressions", "programs"))
    for text in EXPRESSIONS + [f"out = {name}(x)" for name in re.findall(r"`(\w+)", manual)]:
        yield "expression", text.encode()

    schema = Schema(scratch)
    daemon = Daemon(schema, scratch, 0, [])
    try:
        daemon.wait_until_serving()
        for file in sorted((SOURCE_DIR / "examples").glob("*.json")):
            artifact = schema.artifact(daemon.compile(example(file.name)))
            for module in artifact.modules:
                yield "frames", module.log
                module.image = b"image"
                module.ClearField("log")
                module.ClearField("inputs")
                # A Report whose `compiled` is the module's first bytes.
                report = b"\x2a\x10" + module.SerializeToString()[:16]
                yield "frames", 2 * (struct.pack("<I", len(report)) + report)
            yield "artifact", artifact.SerializeToString()
            for text in json.loads(file.read_text()).get("attention", {}).values():
                yield "expression", str(text).encode()
    finally:
        daemon.kill()

    entry = (SOURCE_DIR / "tests/stored/cache-1.entry").read_bytes()
    yield "cache_entry", entry
    yield "cache_entry", entry[76:]
    for file in (SOURCE_DIR / "tests/stored").glob("*.kcdb"):
        yield "bundle", file.read_bytes()
        yield "bundle", file.read_bytes()[52:]


def main():
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        for number, (target, contents) in enumerate(seeds(Path(scratch))):
            folder = Path(sys.argv[1], target)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"seed-{number}").write_bytes(contents)


if __name__ == "__main__":
    main()
