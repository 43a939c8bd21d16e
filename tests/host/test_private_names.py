"""kcd leans on private parts of PyTorch and transformers. These tests fail when one changes."""

import ast
import functools
import pkgutil

import pytest

from tests.support.daemon import SOURCE_DIR

PACKAGE = SOURCE_DIR / "client/python/kcd"
LIBRARIES = ("torch", "transformers")


def is_private(name):
    return any(part[0] == "_" and not part.endswith("__") for part in name.split("."))


def names_in(source):
    """The dotted names, from a library's top, that the source imports or reaches by attributes."""
    tree = ast.parse(source)
    # The modules that import no library are handed theirs under these names.
    imported = {"torch": "torch", "self._torch": "torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
    found = set(imported.values())
    for node in ast.walk(tree):
        text = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
        if text.replace(".", "").isidentifier():
            found |= {
                whole + text.removeprefix(short)
                for short, whole in imported.items()
                if text.startswith(short + ".")
            }
    return {name for name in found if name.partition(".")[0] in LIBRARIES and is_private(name)}


@functools.cache
def private_names():
    return sorted(set().union(*(names_in(path.read_text()) for path in PACKAGE.rglob("*.py"))))


def test_the_search_finds_imports_attributes_and_aliases():
    source = "from torch._a import b as c\nimport torch.d as e\nc.f; e._g; e.h; torch._C.i()"
    expected = {"torch._a.b", "torch._a.b.f", "torch.d._g", "torch._C", "torch._C.i"}
    assert names_in(source) == expected
    assert "torch._C._len_torch_dispatch_stack" in private_names()


@pytest.mark.parametrize("name", private_names())
def test_each_private_name_in_the_source_exists(name):
    pkgutil.resolve_name(name)
