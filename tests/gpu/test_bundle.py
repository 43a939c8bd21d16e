import sys

import pytest

from tests.bundle.model import check_runs_from_its_bundle, run
from tests.support.daemon import SOURCE_DIR


def test_a_model_with_flex_attention_trains_from_its_bundle_alone(kcd, short_dir):
    contents = check_runs_from_its_bundle("cuda", short_dir)
    for kind in ("attention with", "attention's backward pass", "the pointwise", "the reduction"):
        assert kind in contents


def run_stored_kernels():
    import kcd
    import torch

    from tests.gpu.attention_case import Case, operands_of

    kcd.load_artifacts(SOURCE_DIR / "tests/stored/kernels-1.kcdb", only=True)
    case = Case.random(512, 512, mask_mod="q_idx >= kv_idx")
    request = operands_of(case.arguments) | {"attention": {"mask_mod": case.mask_mod}}
    case.check_forward([kcd.compile(request)(**case.arguments)])

    x = torch.randn(50000, device="cuda")
    request = operands_of({"x": x}) | {"pointwise": {"code": "out = x * 3", "outputs": ["out"]}}
    for configuration in ("", "runs_per_thread=4"):
        assert torch.equal(kcd.compile(request | {"configuration": configuration})(x=x), x * 3)


def test_a_bundle_of_format_1_gives_right_results(torch, kcd, short_dir):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the sample is for sm_90a")
    run(
        short_dir, sys.executable, "-c", "from tests.gpu.test_bundle import *; run_stored_kernels()"
    )
