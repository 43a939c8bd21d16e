"""A fused function or a mod is not traced again while all that it can see stays the same."""

import dataclasses
import enum
import functools
import gc
import itertools
import random
import sys
import types
import weakref
from collections import OrderedDict, namedtuple
from fractions import Fraction

import kcd
import pytest
import torch
from kcd._tracing import mods, replays, trace
from kcd.torch import and_masks, flash_attn_func, scaled_dot_product_attention
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.gpu.torch_support import DEVICE, requests  # noqa: F401

pytestmark = pytest.mark.usefixtures("requests")
randn = functools.partial(torch.randn, device=DEVICE)
OFFSET = 1
settings = types.ModuleType("settings")


@pytest.fixture
def traces(monkeypatch):
    """Lists the traces that have begun."""
    found, init = [], trace.Trace.__init__
    listed = lambda *args: found.append(1) or init(*args)  # noqa: E731
    # A recording must take it for the tracer's own code.
    own = types.FunctionType(listed.__code__, vars(trace), closure=listed.__closure__)
    monkeypatch.setattr(trace.Trace, "__init__", own)
    return found


@pytest.fixture
def settles(traces):
    """Checks that each call is right, and says whether the last one went untraced."""

    def check(ours, eager, *args, calls=6, **kwargs):
        for _ in range(calls):
            traces.clear()
            assert_close(ours(*args, **kwargs), eager(*args, **kwargs), equal_nan=True)
        return not traces

    return check


@pytest.fixture
def watching(settles):
    """Gives what `settles` a function, under kcd.fuse."""
    return lambda function: functools.partial(settles, kcd.fuse(function), function)


def test_numbers_and_tensors_in_arguments_cells_globals_and_defaults(watching, monkeypatch):
    gain = 2.0

    def function(x, y, z=1.0, *, shift=0):
        return torch.copysign(x * gain + OFFSET, z) - y / x.shape[0] + shift

    check, x, y = watching(function), randn(4), randn(4)
    assert check(x, x) and check(x, y) and check(y, x, calls=1) and check(x, x, calls=1)
    assert check(y=x, x=y) and check(x=y, y=x)
    assert check(x[:2], y[:2]) and check(x.long(), y) and check(x, 3)
    assert check(x, y, 0.0) and check(x, y, -0.0)
    gain = 3.0
    assert check(x, y)
    monkeypatch.setitem(globals(), "OFFSET", 5)
    assert check(x, y)
    function.__defaults__ = (-1.0,)
    assert check(x, y)
    function.__kwdefaults__["shift"] = 2
    assert check(x, y)
    gain = randn(4)
    assert check(x, y)
    gain = randn(4)
    assert check(x, y, calls=1)
    gain = x
    assert check(x, y)
    # On a GPU these are traced at every call, which puts off the next recording.
    for scalar in (2.0, 7.0):
        check(x, torch.tensor(scalar))


def test_lists_dicts_and_named_tuples(watching):
    pair = namedtuple("Pair", "gain shift")
    table = {"scale": [1.0, 2.0]}

    def function(xs, given):
        return [x * given.gain * table["scale"][-1] + given[1] for x in reversed(xs)]

    check, shift = watching(function), randn(4)
    for count, gain in ((2, 2.0), (3, 2.0), (3, 3.0)):
        assert check([randn(4) for _ in range(count)], pair(gain, shift))
    args = [randn(4), randn(4)], pair(2.0, shift)
    assert check(*args, calls=1)
    table["scale"].append(5.0)
    assert check(*args)
    table["scale"] = [7.0, 8.0, 9.0]
    assert check(*args)


class Norm(nn.Module):
    power = 2

    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(randn(8)), 1e-6

    @property
    def gain(self):
        return 1 + self.weight.float()

    def normalised(self, x):
        return x * torch.rsqrt(x.abs().pow(self.power).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.normalised(x) * self.gain


def test_a_modules_attributes_methods_and_parameters(watching, monkeypatch):
    check, norm, x = watching(Norm.forward), Norm(), randn(4, 8)
    assert check(norm, x) and check(Norm(), x, calls=1)
    with torch.no_grad():
        norm.weight.mul_(2)
    assert check(norm, x, calls=1)
    norm.weight = nn.Parameter(randn(8))
    assert check(norm, x, calls=1)
    for change in (
        lambda: setattr(norm, "eps", 1.0),
        lambda: monkeypatch.setattr(Norm, "power", 4),
        lambda: setattr(norm, "power", 3),
        lambda: monkeypatch.setattr(Norm, "gain", property(lambda self: self.weight * 3)),
        lambda: setattr(norm, "normalised", torch.tanh),
        lambda: norm.weight.requires_grad_(False),
        lambda: norm.double(),
    ):
        change()
        assert check(norm, x)


def test_what_pytorch_computes_from_parameters_gets_its_gradient(settles):
    norm, x, fused = Norm(), randn(4, 8).requires_grad_(), kcd.fuse(Norm.forward)

    def gradients(forward):
        return torch.autograd.grad(forward(norm, x).sin().sum(), (x, norm.weight))

    for _ in range(2):
        assert settles(lambda: gradients(fused), lambda: gradients(Norm.forward))
        norm.weight.data.add_(1)


def test_called_modules_with_their_hooks_and_children(watching):
    layers = nn.Sequential(nn.LayerNorm(8, device=DEVICE), nn.GELU())
    check, x = watching(layers), randn(4, 8)
    assert check(x)
    layers[1].approximate = "tanh"
    assert check(x)
    layers.append(Norm())
    assert check(x)
    for register in (
        layers[0].register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda module, args, result: result * 2):
            assert not check(x)
        assert check(x, calls=1)


def test_helpers_partials_and_objects_that_python_calls_unnamed(watching, monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Scales:
        first: float

        def __getitem__(self, at):
            return self.first + at + settings.step

    def shifted(x, by):
        return x + by

    monkeypatch.setattr(settings, "step", 1, raising=False)
    scales, helper, double = (
        Scales(1.0),
        functools.partial(shifted, by=1),
        kcd.fuse(lambda x: 2 * x),
    )
    check, x = watching(lambda x: double(helper(x)) * scales[2]), randn(4)
    assert check(x)
    scales.first = 5.0
    assert check(x)
    settings.step = 3
    assert check(x)
    helper.keywords["by"] = 4
    assert check(x)
    shifted.__code__ = (lambda x, by: x - by).__code__
    assert check(x)


def test_a_branch_that_is_taken_later_is_followed_too(watching):
    gain = 2.0

    def rarely(x):
        return x * gain

    check, x = watching(lambda x, is_rare: rarely(x) if is_rare else x + 1), randn(4)
    assert check(x, False) and check(x, True)
    gain = 3.0
    assert check(x, True) and check(x, False)


def test_objects_that_become_one_or_two(watching):
    first = second = types.SimpleNamespace(gain=1.0)
    check, x = watching(lambda x: x * second.gain + (first is second)), randn(4)
    assert check(x)
    second = types.SimpleNamespace(gain=1.0)
    assert check(x)
    first = second
    assert check(x, calls=1)


def test_tensors_that_a_function_moves_about_move_at_every_call():
    def rotating(tensors):
        return lambda x: (tensors.append(tensors.pop(0)), x * tensors[0])[1]

    def copying(table):
        def function(x):
            table["last"] = table["next"]
            return x + 1

        return function

    tensors, x = [randn(4) for _ in range(3)], randn(4)
    ours, eager = kcd.fuse(rotating([*tensors])), rotating([*tensors])
    for _ in range(8):
        assert_close(ours(x), eager(x))
    ours = kcd.fuse(copying(table := {}))
    for _ in range(8):
        table |= {"last": randn(4), "next": randn(4)}
        ours(x)
        assert table["last"] is table["next"]


def test_objects_of_pytorchs_and_pythons_own_classes(watching):
    given, x = None, randn(4)
    check = watching(lambda x: given(x))
    for given in (torch.ops.aten.sin, torch.ops.aten.cos, torch.ops.aten.exp.default):  # noqa: B007
        check(x)
    check = watching(lambda x: x * float(given))
    for given in (Fraction(1, 2), Fraction(1, 3)):  # noqa: B007
        check(x)
    transform = torch.distributions.AffineTransform(1.0, 2.0)
    check = watching(transform)
    for transform.scale in (2.0, 3.0):
        check(x)


def test_an_attribute_that_comes_to_hide_another(watching):
    class Base(nn.Module):
        def forward(self, x):
            return x * self.table.gain + self.shift

    class Layer(Base):
        pass

    class Defaults:
        def __getattr__(self, name):
            return {"gain": 2.0}[name]

    layer = Layer()
    layer.table, layer.shift = Defaults(), 1.0
    check, x = watching(lambda x: layer(x)), randn(4)
    assert check(x)
    for change in (
        lambda: setattr(Defaults, "gain", 3.0),
        lambda: setattr(layer.table, "gain", 4.0),
        lambda: setattr(Layer, "shift", property(lambda self: 5.0)),
        lambda: setattr(Layer, "__call__", lambda self, x: x.sin()),
    ):
        change()
        assert check(x)


def test_a_function_of_pytorchs_that_is_patched(watching, monkeypatch):
    local = functional
    checks = [*map(watching, (lambda x: torch.nn.functional.gelu(x), lambda x: local.gelu(x)))]
    assert all(check(randn(4)) for check in checks)
    monkeypatch.setattr(functional, "gelu", torch.tanh)
    assert all(check(randn(4)) for check in checks)


def test_attributes_with_the_names_of_pytorchs_own_are_no_obstacle(watching):
    given = types.SimpleNamespace(mode=1.0, load=2.0, rand=3.0)
    assert watching(lambda x: torch.exp(x) * given.mode + given.load * given.rand)(randn(4))


@pytest.mark.parametrize(
    "holder", [functools.partial(abs), OrderedDict(), enum.Enum("Kind", "ONE").ONE, lambda: None]
)
def test_attributes_of_objects_that_seldom_have_any(holder, watching):
    check = watching(lambda x: x * holder.gain)
    for holder.gain in (2.0, 3.0):
        check(randn(4))


def test_an_object_that_raises_when_it_is_looked_at(watching):
    class Table:
        def __getattr__(self, name):
            return {"gain": 2.0}[name]

        def __call__(self):
            pass

    table, gone = Table(), weakref.proxy(Table())
    watching(lambda x: x * table.gain if x.ndim else gone.gain)(randn(4))


def test_a_mod_follows_a_function_mode_and_the_default_device(traces):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.tanh:
                return 2 * args[0]
            return function(*args, **kwargs or {})

    def score(score, b, h, q, kv):
        return torch.tanh(score) + torch.arange(8)[h]

    trace_it = functools.partial(mods.trace_mods, None, score, torch.device("cpu"))
    assert all("tanh" in trace_it().texts[1] for _ in range(6))
    with Doubling():
        assert "tanh" not in trace_it().texts[1]
    with torch.device("cpu"):
        traces.clear()
        trace_it()
        assert traces


READS_OF_ELEMENTS = {
    "item": lambda x, t: x * t.item(),
    "branch": lambda x, t: x + 1 if t > 1 else x - 1,
    "range": lambda x, t: sum(x for _ in range(t)) + x,
    "bound": lambda x, t: x[:t] + 1,
    "dimension": lambda x, t: torch.softmax(x, t - 1),
    "scalar": lambda x, t: x * t,
    "shape": lambda x, t: x * torch.arange(t).shape[0],
}


@pytest.mark.parametrize("name", READS_OF_ELEMENTS)
def test_a_captured_tensors_elements_are_read_afresh(name, watching):
    count, function = torch.tensor(1), READS_OF_ELEMENTS[name]
    check, x = watching(lambda x: function(x, count)), randn(4, 3)
    for value in (1, 2, 1):
        count.fill_(value)
        check(x)


def test_a_tensors_own_attribute_is_read_afresh(watching):
    weight = randn(4)
    check = watching(lambda x: x * weight * weight.boost)
    for weight.boost in (1.0, 2.0):
        check(randn(4))


def test_effects_happen_at_every_call():
    log, counts, state, steps = [], {"calls": 0}, types.SimpleNamespace(calls=0), torch.zeros(())
    queue = [1.0] * 8

    def set_item():
        counts["calls"] += 1

    def set_attribute():
        state.calls += 1

    for effect in (
        lambda: log.append(1),
        set_item,
        set_attribute,
        lambda: steps.add_(1),
        queue.pop,
    ):
        fused = kcd.fuse(lambda x, effect=effect: (effect(), x + 1)[1])
        for _ in range(8):
            fused(randn(4))
    assert len(log) == counts["calls"] == state.calls == steps == 8 and not queue


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: random.uniform(0, 1),
        lambda: torch.rand(4, device=DEVICE),
        lambda: functional.dropout(torch.ones(4, device=DEVICE) * torch.arange(4, device=DEVICE)),
        functools.partial(next, itertools.count()),
    ],
)
def test_what_is_drawn_is_drawn_afresh(draw):
    random.seed(0)
    fused, x = kcd.fuse(lambda x: x + draw()), torch.zeros(4, device=DEVICE)
    results = [fused(x).sum().item() for _ in range(16)]
    assert len({*results[8:]}) > 1


def test_a_debugger_keeps_its_place():
    seen, before = [], sys.gettrace()
    function = lambda x: x + 1  # noqa: E731
    fused = kcd.fuse(function)
    sys.settrace(lambda frame, *_: seen.append(frame.f_code))
    try:
        for _ in range(4):
            fused(randn(4))
    finally:
        sys.settrace(before)
    assert seen.count(function.__code__) == 4


def test_no_tensor_or_object_is_kept_alive(settles):
    fused, norm, x = kcd.fuse(Norm.forward), Norm(), randn(4, 8)
    assert settles(fused, Norm.forward, norm, x)
    references = [*map(weakref.ref, (norm, norm.weight, x))]
    del norm, x
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_a_class_that_holds_a_module_is_not_kept_alive(settles):
    function = lambda layer, x: x * layer.eps  # noqa: E731
    fused, norm = kcd.fuse(function), Norm()
    parametrize.register_parametrization(norm, "weight", nn.Tanh())
    assert settles(fused, function, norm, randn(4))
    reference = weakref.ref(norm)
    del norm
    gc.collect()
    assert reference() is None


def test_mods_made_anew_for_each_call_share_a_trace_and_keep_their_own_captures(settles):
    q, k, v = randn(3, 1, 2, 32, 16)
    rows, columns = torch.arange(32, device=DEVICE)[:, None], torch.arange(32, device=DEVICE)

    def ours(layer, documents, window):
        mask = and_masks(
            lambda b, h, q, kv: documents[q] == documents[kv],
            lambda b, h, q, kv: (q - kv).abs() < window,
        )
        score = lambda score, b, h, q, kv: score + layer.slopes.exp()[h] * (kv - q)  # noqa: E731
        return scaled_dot_product_attention(q, k, v, score_mod=score, mask_mod=mask)

    def eager(layer, documents, window):
        bias = layer.slopes.exp()[:, None, None] * (columns - rows)
        keep = (documents[rows] == documents[columns]) & ((rows - columns).abs() < window)
        return functional.scaled_dot_product_attention(q, k, v, bias.where(keep, -torch.inf))

    def layer():
        return types.SimpleNamespace(slopes=randn(2) - 3)

    assert settles(ours, eager, layer(), columns // 8, 5)
    assert settles(ours, eager, layer(), columns // 16, 5, calls=1)
    assert settles(ours, eager, layer(), columns // 16, 9)


def test_flash_attentions_own_mods_are_not_traced_again(settles):
    q, k, v = randn(3, 1, 32, 2, 16)
    ours = functools.partial(
        flash_attn_func, q, k, v, 0.0, None, True, (8, 0), 30.0, randn(2).abs()
    )
    expected = ours()
    assert settles(ours, lambda: expected)


@pytest.fixture
def recordings(monkeypatch):
    found, real = [], replays.Recording
    monkeypatch.setattr(replays, "Recording", lambda: found.append(1) or real())
    return found


def test_calls_that_always_see_new_kinds_of_object_are_seldom_recorded(recordings):
    fused, x = kcd.fuse(lambda x, given: x * given.gain), randn(4)
    for _ in range(200):
        assert_close(fused(x, type("Given", (), {"gain": 2.0})()), x * 2)
    assert len(recordings) < 25


def test_mods_whose_numbers_do_not_last_are_seldom_recorded(recordings):
    for token, _layer in itertools.product(range(100), range(12)):
        mask = lambda b, h, q, kv: q + token >= kv  # noqa: B023, E731
        assert mods.trace_mods(mask, None, torch.device(DEVICE)).numbers == [token]
    assert len(recordings) == 5


def test_a_checkpoint_is_right_though_other_calls_come_between_its_runs():
    def function(x, table, at):
        return (x * table.T)[at:].sin()

    fused, x, table = kcd.fuse(function), randn(12, 12).requires_grad_(), randn(12, 12)
    for _ in range(2):
        result = checkpoint(fused, x, table, 0, use_reentrant=False)
        # So many slices make it leave its views to PyTorch.
        for at in range(1, 11):
            fused(x, table, at)
        expected = function(x, table, 0)
        assert_close(*(torch.autograd.grad(each.sum(), x) for each in (result, expected)))


def test_a_mod_that_computes_its_table_can_be_checkpointed_from_its_first_call():
    q, k, v = randn(3, 1, 2, 32, 16)
    left, right = randn(2, 3).requires_grad_(), randn(3, 32).requires_grad_()

    def ours():
        score = lambda score, b, h, q, kv: score + (left @ right)[h, kv]  # noqa: E731
        return scaled_dot_product_attention(q, k, v, score_mod=score)

    eager = (q @ k.mT / 4 + (left @ right)[:, None]).softmax(-1) @ v
    results = checkpoint(ours, use_reentrant=False), eager
    found = (torch.autograd.grad(each.sin().sum(), (left, right)) for each in results)
    assert_close(*found, rtol=1e-4, atol=1e-4)
