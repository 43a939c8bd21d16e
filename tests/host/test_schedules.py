"""The host's schedules at the edges of their vectors, runs and tasks, on each level of CPU.

The numbers are small and whole, so every sum is exact in any order. Each array ends where its
memory does, so a vector that reaches past it ends the test.
"""

import ctypes
import itertools
import math
import mmap
import platform

import numpy as np
import pytest

from tests.host.test_target import request

LENGTHS = (1, 3, 15, 16, 17, 31, 32, 33, 63, 65, 127, 128, 129, 511, 513, 2047, 2049)


@pytest.fixture(params=["host", "host_x86_64_v3", "host_x86_64_v2"])
def target(request, torch):
    if request.param != "host" and platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 CPU")
    if "v3" in request.param and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU lacks AVX2")
    return request.param


def fenced(*shape, dtype=np.float32):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), 1, 0) == 0
    array = memory[end - size : end].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(size).integers(-40, 40, shape)
    return array


def test_short_rows_that_share_a_task_keep_their_own_folds(kcd, target):
    code = "out = x * w - sum(x) + 3 * amin(x * w) + argmax(x)"
    folds = kcd.compile(request(code, [1], target, x=fenced(35, 65), w=fenced(35, 1)))
    for rows, length in itertools.product((1, 15, 17, 35), LENGTHS):
        x, w, out = fenced(rows, length), fenced(rows, 1), fenced(rows, length)
        folds(x=x, w=w, out=out)
        each = 3 * (x * w).min(1) - x.sum(1) + x.argmax(1)
        np.testing.assert_array_equal(out, x * w + each[:, None], f"{rows} by {length}")


def test_a_costly_value_that_two_passes_use_is_right_whether_or_not_it_fits(kcd, target):
    code = "e = exp(x / 16); out = e / sum(e)"
    share = kcd.compile(request(code, [1], target, x=fenced(19, 33)))
    for length in (33, 100, 700, 32767, 32768, 32769):
        x = fenced(19, length)
        exact = np.exp(x.astype(np.float64) / 16)
        np.testing.assert_allclose(share(x=x), exact / exact.sum(1, keepdims=True), rtol=1e-6)


def test_a_long_column_loses_no_step_and_no_small_term(kcd, target):
    total = kcd.compile(request("out = sum(x)", [0], target, x=fenced(33, 17)))
    for steps, width in itertools.product((1, 15, 16, 17, 33, 9001), (8, 17, 513)):
        x = fenced(steps, width)
        np.testing.assert_array_equal(total(x=x).ravel(), x.sum(0), f"{steps} by {width}")
    x = np.full((200_000, 8), 0.1, np.float32)
    np.testing.assert_allclose(total(x=x).ravel(), x.sum(0, np.float64), rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.float64])
def test_a_change_in_place_touches_each_element_once_and_nothing_between(kcd, target, dtype):
    x = fenced(5, 65, dtype=dtype)
    change = request("x += y", None, target, x=x, y=x)
    change["pointwise"]["outputs"] = ["x"]
    add = kcd.compile(change)
    for stride, length in itertools.product((1, 2, 5), LENGTHS):
        whole, y = (fenced(rows, (length - 1) * stride + 1, dtype=dtype) for rows in (5, 1))
        expected = whole.copy()
        expected[:, ::stride] += y[:, ::stride]
        add(x=whole[:, ::stride], y=np.broadcast_to(y[:, ::stride], (5, length)))
        np.testing.assert_array_equal(whole, expected, f"{length} at a stride of {stride}")


def test_pairs_and_gathered_rows_reach_their_own_places(kcd, target):
    code = """
        row = table[ids]
        a = select(row, 2, 0); b = select(row, 2, 1)
        out = stack([a - b, a * b], 2)
    """
    for length in (3, 17, 64, 513):
        table, ids = fenced(80, length, 2), fenced(37, dtype=np.int64)
        ids[-1] = 79
        described = request("", None, target, table=table, ids=ids)
        del described["pointwise"]
        program = {"code": "\n".join(map(str.strip, code.splitlines())), "outputs": ["out"]}
        a, b = np.moveaxis(table[ids], 2, 0)
        got = kcd.compile(described | {"program": program})(table=table, ids=ids)
        np.testing.assert_array_equal(got, np.stack([a - b, a * b], 2))
