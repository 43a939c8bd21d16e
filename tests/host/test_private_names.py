"""kcd leans on private parts of PyTorch and transformers. These tests fail when one changes."""

import ast
import functools
import inspect
import pkgutil
from pathlib import Path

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


def test_the_graph_trees_take_what_the_backend_gives_them():
    from torch._inductor import cudagraph_trees as trees

    names = "static_input_idxs device_index is_backward is_inference stack_traces constants"
    names += " placeholders mutated_input_idxs compile_id"
    inspect.signature(trees.cudagraphify).bind("model", "inputs", **dict.fromkeys(names.split()))
    inspect.signature(trees.get_manager).bind(0, create_if_none_exists=False)
    assert callable(trees.CUDAGraphTreeManager.set_to_running_backward)
    assert "self.stream = " in inspect.getsource(trees.CUDAGraphTreeManager.__init__)
    assert "return fn, fn(inputs)" in inspect.getsource(trees.CUDAGraphTreeManager.add_function)


def test_the_graph_trees_keep_a_threads_state_where_the_backend_looks():
    import torch
    from kcd.torch._backend.cuda_graphs import _TREES_OF_THREAD
    from torch._inductor import cudagraph_trees as trees

    assert torch._C._get_obj_in_tls(_TREES_OF_THREAD) is trees.local.tree_manager_containers


def test_aot_autograd_lists_the_static_inputs():
    from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta

    assert "static_input_indices" in ViewAndMutationMeta.__dataclass_fields__


def test_pytorch_warns_of_a_wait_in_the_words_that_the_backend_looks_for():
    import torch
    from kcd.torch._backend.cuda_graphs import _SYNC_WARNING

    if not torch.version.cuda:
        pytest.skip("this PyTorch was built without CUDA")
    library = Path(torch.__file__).parent / "lib/libc10_cuda.so"
    assert _SYNC_WARNING.encode() in library.read_bytes()
