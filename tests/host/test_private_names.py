"""kcd leans on private parts of PyTorch and transformers. These tests fail when one changes."""

import ast
import functools
import pkgutil

import pytest
import torch
from kcd import _torch_shortcuts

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


def test_the_shortcuts_of_a_warm_call_are_still_there():
    """Without them a call would be right, and slower."""
    x = torch.ones(4, 4)
    recognise = _torch_shortcuts.recogniser(torch, {"x": x, "a": 1.0})
    assert recognise({"x": x, "a": 2.0}) == [x.data_ptr(), 2.0]
    for other in (x.T, x[:2], x.double(), x._neg_view()):
        assert recognise({"x": other, "a": 2.0}) is None

    empty, _ = _torch_shortcuts.quick_empty(torch, x.device)
    assert empty((2, 3), (1, 2), torch.int8).stride() == (1, 2)
    assert _torch_shortcuts.quick_empty(torch, torch.device("cuda"))
    assert callable(torch._C._cuda_getCurrentRawStream)
