"""The GPU artifacts in tests/stored, which earlier versions wrote, still give right results."""

import sys

import pytest

from tests.bundle.model import run
from tests.support.stored import STORED

CAUSAL = "q_idx >= kv_idx"


@pytest.fixture(autouse=True)
def no_daemon(torch, kcd, monkeypatch, short_dir):
    """With a daemon, operands that a sample does not take would get a kernel of today's."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the samples are for sm_90a")
    monkeypatch.setenv("KCD_ADDRESS", f"unix:{short_dir}/absent.sock")
    torch.manual_seed(0)
    yield
    kcd.check()


def test_a_pointwise_artifact_of_format_1_runs(torch, kcd):
    x = torch.randint(100, (5, 128), device="cuda").float()
    assert torch.equal(kcd.load(STORED / "pointwise-1.kcd")(x=x).double(), 2 * x.double() + 1)


def test_a_reduction_artifact_of_format_1_runs(torch, kcd):
    x, w = torch.randn(37, 1000, device="cuda"), torch.randn(1000, device="cuda")
    out = kcd.load(STORED / "reduction-1.kcd")(x=x, w=w, eps=0.25)
    x, w = x.double(), w.double()
    exact = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.25) * w
    torch.testing.assert_close(out.double(), exact, rtol=1e-5, atol=1e-6)


def test_an_artifact_of_cuda_source_of_format_1_runs(torch, kcd):
    x, y = torch.randn(1001, device="cuda"), torch.randn(1001, device="cuda")
    exact = y.double() + 0.75 * x.double()
    kcd.load(STORED / "source-1.kcd")(x=x, y=y, a=0.75)
    torch.testing.assert_close(y.double(), exact, rtol=1e-6, atol=1e-6)


def test_attention_artifacts_of_format_1_run_both_passes(torch, kcd, case):
    causal = case(333, 333, mask_mod=CAUSAL)
    out, lse = causal.check_forward(kcd.load(STORED / "attention-1.kcd")(**causal.arguments))
    grad_out = torch.randn_like(out)
    backward = kcd.load(STORED / "backward-1.kcd")
    gradients = backward(**causal.arguments, out=out, lse=lse, grad_out=grad_out)
    causal.check_backward(gradients, (grad_out, torch.zeros_like(lse)))


def test_a_block_mask_artifact_of_format_1_runs(torch, kcd, support):
    from torch.nn.attention.flex_attention import create_block_mask

    expected = create_block_mask(lambda b, h, q, kv: q >= kv, 1, 1, 640, 384, device="cuda")
    built = kcd.load(STORED / "block-mask-1.kcd")(query_length=640, key_length=384)
    names = [name.replace("kv", side) for side in ("kv", "q") for name in support.LISTS]
    for name, actual in zip(names, built, strict=True):
        assert torch.equal(actual, getattr(expected, name)), name


def run_bundles():
    import kcd
    import torch

    from tests.gpu.attention_case import Case, operands_of

    for name in ("kernels-1.kcdb", "imported-1.kcdb"):
        kcd.load_artifacts(STORED / name, only=True)
    case = Case.random(512, 512, mask_mod=CAUSAL)
    request = operands_of(case.arguments) | {"attention": {"mask_mod": CAUSAL}}
    case.check_forward([kcd.compile(request)(**case.arguments)])

    x = torch.randn(50000, device="cuda")
    for factor, configuration in [(3, ""), (3, "runs_per_thread=4"), (5, "")]:
        pointwise = {"code": f"out = x * {factor}", "outputs": ["out"]}
        request = operands_of({"x": x}) | {"pointwise": pointwise, "configuration": configuration}
        assert torch.equal(kcd.compile(request)(x=x), (x.double() * factor).float())


def test_bundles_of_format_1_give_right_results(short_dir):
    code = "from tests.gpu.test_stored import run_bundles; run_bundles()"
    run(short_dir, sys.executable, "-c", code)
