"""For the sweeps over PyTorch's own OpInfo samples. KCD_TEST_OPINFO=all runs every one.

Tests import this before pytest loads it as a plugin, hence: PYTEST_DONT_REWRITE
"""

import os
import random
from typing import Any, NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.torch_support import DEVICE

OPERATIONS = """
    add sub rsub mul div true_divide floor_divide remainder fmod pow neg abs sign sgn copysign
    square reciprocal lerp clone minimum maximum clamp clamp_min clamp_max floor ceil trunc round
    frac sqrt rsqrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp erf erfc sin cos tan asin
    acos atan atan2 sinh cosh tanh asinh acosh atanh sigmoid eq ne lt le gt ge isnan isinf isfinite
    signbit where logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_not bitwise_left_shift bitwise_right_shift addcmul addcdiv masked_fill cat float long
    bool sum prod mean var std var_mean std_mean amax amin argmax argmin any all max min logsumexp
    softmax log_softmax full_like flip roll repeat stack gather index_select cumsum scatter_add
    index_add unfold tril triu linalg.vector_norm
"""
LAYERS = """
    logsigmoid silu gelu mish relu relu6 leaky_relu prelu elu celu selu softplus softsign hardtanh
    hardsigmoid hardswish threshold hardshrink softshrink tanhshrink layer_norm rms_norm nll_loss
    cross_entropy pad embedding pixel_shuffle pixel_unshuffle group_norm batch_norm instance_norm
    normalize glu mse_loss l1_loss binary_cross_entropy_with_logits huber_loss smooth_l1_loss kl_div
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d
"""
NAMES = OPERATIONS.split() + [f"nn.functional.{name}" for name in LAYERS.split()]
EVERYTHING = os.environ.get("KCD_TEST_OPINFO") == "all"


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    # Importing PyTorch's test helpers would freeze its global settings for all later tests.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


class Sample(NamedTuple):
    """`function(*args, **kwargs)` is one call of an operation."""

    function: Any
    args: tuple
    kwargs: dict

    def __call__(self):
        return self.function(*self.args, **self.kwargs)

    def tensors(self):
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]

    def mapped(self, change):
        return Sample(self.function, *tree_map_only(torch.Tensor, change, (self.args, self.kwargs)))

    def in_float64(self):
        def widened(x):
            if not x.is_floating_point():
                return x
            return x.detach().double().requires_grad_(x.requires_grad)

        wide = self.mapped(widened)
        # A `dtype` that only repeats the input's would narrow it again.
        dtype = self.kwargs.get("dtype")
        if dtype and dtype.is_floating_point and dtype in [x.dtype for x in self.tensors()[:1]]:
            return wide._replace(kwargs=wide.kwargs | {"dtype": torch.float64})
        return wide

    def __str__(self):
        _, args, kwargs = self.mapped(lambda x: f"{x.dtype}{list(x.shape)}")
        return f"{getattr(self.function, '__name__', self.function)} of {args}, {kwargs}"


def samples_of(op_db, name, dtype, most=None, grad=False):
    """Up to `most` of an operation's samples, always the same ones, or all with EVERYTHING.

    Of a few, none is empty or a single element while others are left, since those prove little.
    With `grad`, the inputs require one wherever PyTorch can differentiate the operation.
    """
    named = [op for op in op_db if op.name == name]
    assert named, f"PyTorch has no OpInfo for {name}"
    samples = [
        Sample(op.op, (sample.input, *sample.args), sample.kwargs)
        for op in named
        if op.supports_dtype(dtype, DEVICE)
        for differentiable in [
            op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE)
        ]
        for sample in op.sample_inputs(DEVICE, dtype, requires_grad=grad and differentiable)
    ]
    if name.endswith(("batch_norm", "instance_norm")):
        # They share running statistics, which some of them change.
        samples = [x.mapped(lambda t: t if t.requires_grad else t.clone()) for x in samples]
    if EVERYTHING or most is None:
        return samples
    random.Random(f"{name} {dtype}").shuffle(samples)
    sizes = [[x.numel() for x in each.tensors()] for each in samples]
    order = sorted(range(len(samples)), key=lambda at: 0 in sizes[at] or sum(sizes[at]) < 4)
    return [samples[at] for at in order[:most]]


def assert_agrees(actual, expected, precise, where):
    """At PyTorch's default tolerances, each element is eager's or is `precise`, float64's.

    Only a 16-bit result has that choice, since eager rounds some of those more than once.
    """
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
    if expected.dtype in (torch.float16, torch.bfloat16):
        precise = precise.to(expected.dtype)
        is_nearer = (actual.double() - precise).abs() < (actual.double() - expected).abs()
        is_same = (actual == precise) | (actual.isnan() & precise.isnan())
        expected = torch.where(is_nearer | is_same, precise, expected)
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m: f"{where}: {m}")


def run(samples):
    """One graph for them all, so that their kernels compile side by side."""
    return [function(*args, **kwargs) for function, args, kwargs in samples]


def outcomes(function, samples):
    """For each sample, its results and the gradients of its inputs."""
    results = [tree_leaves(each) for each in function([tuple(each) for each in samples])]
    leaves = [[x for x in each.tensors() if x.requires_grad] for each in samples]
    ends = [x for each in results for x in each if x.requires_grad]
    if not ends:
        return [(each, []) for each in results]
    # Sixteenths are the same numbers in every dtype.
    seeds = [
        (torch.arange(x.numel(), device=x.device) % 7 / 8 - 0.3125).view(x.shape).to(x.dtype)
        for x in ends
    ]
    found = iter(torch.autograd.grad(ends, tree_leaves(leaves), seeds, materialize_grads=True))
    return [(each, [next(found) for _ in its]) for each, its in zip(results, leaves, strict=True)]


def assert_gradient_agrees(actual, expected, precise, where):
    """It may instead be about as near float64's as eager's is, over the whole tensor.

    A gradient's formula can magnify the last bit of a result, in which kcd and eager may differ,
    and the sum that undoes a broadcast can cancel.
    """
    if actual.numel() and (actual.dtype, actual.shape) == (expected.dtype, expected.shape):
        mine, theirs = ((each - precise).abs().max() for each in (actual, expected))
        # The second term counts only in float32, and is PyTorch's own tolerance for it.
        if theirs.isfinite() and mine <= max(2 * theirs, 1.3e-6 * precise.abs().max()):
            return
    assert_agrees(actual, expected, precise, where)


def assert_outcomes_agree(actual, samples):
    expected = outcomes(run, samples)
    precise = outcomes(run, [each.in_float64() for each in samples])
    for sample, *found in zip(samples, actual, expected, precise, strict=True):
        assert [x.requires_grad for x in found[0][0]] == [x.requires_grad for x in found[1][0]], (
            sample
        )
        for at, each in enumerate(zip(*(results for results, _ in found), strict=True)):
            assert_agrees(*each, f"result {at} of {sample}")
        for at, each in enumerate(zip(*(gradients for _, gradients in found), strict=True)):
            assert_gradient_agrees(*each, f"gradient {at} of {sample}")
