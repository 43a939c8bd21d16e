"""For the sweeps over PyTorch's own OpInfo samples. KCD_TEST_OPINFO=all runs every one.

Tests import this before pytest loads it as a plugin, hence: PYTEST_DONT_REWRITE
"""

import os

import pytest
import torch

OPERATIONS = """
    add sub rsub mul div true_divide floor_divide remainder fmod pow neg abs sign sgn copysign
    square reciprocal lerp clone minimum maximum clamp clamp_min clamp_max floor ceil trunc round
    frac sqrt rsqrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp erf erfc sin cos tan asin
    acos atan atan2 sinh cosh tanh asinh acosh atanh sigmoid eq ne lt le gt ge isnan isinf isfinite
    signbit where logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_not bitwise_left_shift bitwise_right_shift addcmul addcdiv masked_fill cat float long
    bool sum prod mean var std var_mean std_mean amax amin argmax argmin any all max min logsumexp
    softmax log_softmax full_like
"""
LAYERS = """
    logsigmoid silu gelu mish relu relu6 leaky_relu prelu elu celu selu softplus softsign hardtanh
    hardsigmoid hardswish threshold hardshrink softshrink tanhshrink layer_norm rms_norm nll_loss
    cross_entropy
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
