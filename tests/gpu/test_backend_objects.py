"""Calls on opaque objects, between the kernels of torch.compile(backend="kcd")."""

import shutil
import subprocess
from pathlib import Path

import kcd.torch
import pytest
import torch
from torch._library import opaque_object
from torch._library.effects import EffectType

from tests.gpu.backend_support import assert_same, compiled, kernels
from tests.gpu.torch_support import randn

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")

COUNTER = """
#include <ATen/ops/mul.h>
#include <torch/custom_class.h>
#include <torch/library.h>

namespace {

struct Counter : torch::CustomClassHolder {
  at::Tensor Scale(const at::Tensor& x) { return at::mul(x, at::Scalar(++calls)); }
  std::tuple<at::Tensor, at::Tensor> Twice(const at::Tensor& x) { return {Scale(x), Scale(x)}; }
  std::tuple<std::tuple<std::string, bool>> Flatten() { return {{"unused", false}}; }

  int64_t calls = 0;
};

}  // namespace

TORCH_LIBRARY(kcd_bound, library) {
  library.class_<Counter>("Counter")
      .def(torch::init<>())
      .def("scale", &Counter::Scale)
      .def("twice", &Counter::Twice)
      .def("__obj_flatten__", &Counter::Flatten);
}
"""


# Later versions of PyTorch have renamed all three.
if hasattr(opaque_object, "OpaqueBase"):
    Base, register, KIND = opaque_object.OpaqueBase, opaque_object.register_opaque_type, "reference"
else:
    Base, register = opaque_object.CustomClassBase, opaque_object.register_custom_class
    KIND = "symbolic"


class Ledger(Base):
    def __init__(self):
        self.entries = []


register(Ledger, typ=KIND)
LEDGER = opaque_object.get_opaque_type_name(Ledger)


@torch.library.custom_op(
    "kcd_tests::enter", mutates_args=(), schema=f"({LEDGER} ledger, Tensor x) -> Tensor"
)
def enter(ledger, x):
    ledger.entries.append(x.clone())
    return x * len(ledger.entries)


@torch.library.custom_op(
    "kcd_tests::ends", mutates_args=(), schema=f"({LEDGER} ledger, Tensor x) -> (Tensor, Tensor)"
)
def ends(ledger, x):
    return ledger.entries[0] - x, ledger.entries[-1] * x


enter.register_fake(lambda ledger, x: torch.empty_like(x))
ends.register_fake(lambda ledger, x: (torch.empty_like(x), torch.empty_like(x)))
for each in (enter, ends):
    each.register_effect(EffectType.ORDERED)


def test_additions_alternate_with_calls_on_an_opaque_object():
    def function(ledger, x):
        y = enter(ledger, x + 1) + x
        enter(ledger, y + 2)
        first, last = ends(ledger, x + 3)
        return enter(ledger, first + last) + y

    fast, x, mine, theirs = compiled(function), randn(4, 3), Ledger(), Ledger()
    for _ in range(2):
        assert_same((fast(mine, x), mine.entries), (function(theirs, x), theirs.entries))
    assert len(kernels(kcd.torch.explain(fast, mine, x))) == 5


class FakeCounter:
    unused = False

    @classmethod
    def __obj_unflatten__(cls, _):
        return cls()

    def scale(self, x):
        return torch.empty_like(x)

    def twice(self, x):
        return torch.empty_like(x), torch.empty_like(x)


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_a_torchbind_method_may_return_a_tuple(tmp_path):
    root, library = Path(torch.__file__).parent, tmp_path / "counter.so"
    flags = [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-o", library]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", *flags]
    subprocess.run(command, input=COUNTER, text=True, check=True)
    torch.classes.load_library(library)
    torch._library.register_fake_class("kcd_bound::Counter", FakeCounter)

    def function(counter, x):
        y = counter.scale(x + 1) + x
        counter.scale(y)
        first, second = counter.twice(y + 2)
        return counter.scale(first + y) + second

    fast, x = compiled(function), randn(4, 3)
    mine, theirs = (torch.classes.kcd_bound.Counter() for _ in range(2))
    for _ in range(2):
        assert_same(fast(mine, x), function(theirs, x))
    assert len(kernels(kcd.torch.explain(fast, mine, x))) == 5
