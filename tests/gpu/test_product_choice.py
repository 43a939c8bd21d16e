"""Which matrix products the backend and kcd.fuse compute themselves."""

import pytest

from tests.support.backend import register

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])


@pytest.fixture
def torch(request, device, package, monkeypatch):
    """On the CPU every product of 16 bits is made to seem a gain, at sizes that suit the host."""
    if device == "cuda" and not request.getfixturevalue("hopper"):
        pytest.skip("there is no Hopper GPU")
    import torch
    from kcd._tracing import fusion, product_cost
    from kcd.torch._backend import products

    def obstacle(product, *work):
        return "" if product.dtype.itemsize == 2 else product_cost.obstacle(product, *work)

    for module in (fusion, products) if device == "cpu" else ():
        monkeypatch.setattr(module, "obstacle", obstacle)
    register()
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch


@pytest.fixture
def hopper():
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def inputs(torch, device, dtype):
    rows, width, hidden = (4096, 2048, 4096) if device == "cuda" else (8, 16, 32)
    shapes = (2, rows, width), (hidden, width), (hidden, width), (width, hidden), (hidden,)
    made = (torch.randn(shape, device=device) * shape[-1] ** -0.25 for shape in shapes)
    return [x.to(dtype).requires_grad_() for x in made]


def layers(torch):
    f = torch.nn.functional
    return {
        "gelu": lambda x, w, v, u, b: f.linear(f.gelu(f.linear(x, w, b)), u),
        "swiglu": lambda x, w, v, u, b: f.linear(f.silu(f.linear(x, w)) * f.linear(x, v), u),
        "norm": lambda x, w, v, u, b: f.layer_norm(f.linear(x, w) + b, b.shape),
    }


# The products that kcd takes in the forward pass and in the backward pass.
@pytest.mark.parametrize(
    ("name", "taken"), [("gelu", (1, 0)), ("swiglu", (2, 1)), ("norm", (0, 0))]
)
def test_the_backend_takes_the_products_that_hide_work(torch, device, name, taken):
    import kcd.torch

    function, given = layers(torch)[name], inputs(torch, device, torch.bfloat16)
    compiled = torch.compile(function, backend="kcd", options={"strict": True})
    seed = torch.randn_like(function(*given))

    def outcome(function, given):
        y = function(*given)
        gradients = torch.autograd.grad(y, given, seed.to(y.dtype), allow_unused=True)
        return [x.detach().double() for x in (y, *gradients) if x is not None]

    exact = outcome(function, [x.detach().double().requires_grad_() for x in given])
    for mine, plain, truth in zip(
        outcome(compiled, given), outcome(function, given), exact, strict=True
    ):
        assert (mine - truth).norm() <= 1.5 * (plain - truth).norm()
    account = kcd.torch.explain(compiled, *given)
    for which, count in zip(("forward", "backward"), taken, strict=True):
        code = "".join(x["code"] for x in account["kernels"] if x["pass"] == which)
        assert code.count("matmul(") == count
    reasons = [x["reason"] for x in account["left_to_pytorch"] if "mm." in x["operator"]]
    assert any("no short pointwise work follows it" in reason for reason in reasons)


def test_float32_stays_with_pytorch_and_explain_says_why(torch, device):
    import kcd.torch

    compiled = torch.compile(layers(torch)["gelu"], backend="kcd", options={"strict": True})
    account = kcd.torch.explain(compiled, *inputs(torch, device, torch.float32))
    assert not any("matmul(" in each["code"] for each in account["kernels"])
    assert "kcd multiplies only float16 and bfloat16" in str(account["left_to_pytorch"])


@pytest.mark.parametrize("name", ["gelu", "swiglu"])
def test_a_fused_function_takes_products_that_need_no_gradient(torch, device, package, name):
    function, given = layers(torch)[name], inputs(torch, device, torch.bfloat16)
    with torch.no_grad():
        exact = function(*(x.double() for x in given))
        fused, plain = package.fuse(function), function(*given)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            actual = fused(*given)
    assert (actual - exact).norm() <= 1.5 * (plain - exact).norm()
    # At most the last, after which no work follows.
    assert sum(event.name == "aten::linear" for event in profile.events()) <= 1
