"""The manual's Python, as it stands. Without a GPU it runs on the CPU, and on smaller tensors."""

import doctest
import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.gpu.fused_case import EXAMPLES, described
from tests.gpu.torch_support import DEVICE, causal, needs_gpu, randn, reference
from tests.support import manual

pytest_plugins = ["tests.gpu.torch_support", "tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("requests")

LENGTH = 4096 if DEVICE == "cuda" else 128
TARGET = {} if DEVICE == "cuda" else {"target": "host"}


@pytest.fixture
def run(package, monkeypatch):
    """Runs an example among these names, and gives all the names that there are then."""
    real = package.compile
    monkeypatch.setattr(package, "compile", lambda request: real(TARGET | request))

    def run_example(text, **names):
        names |= {"kcd": package, "torch": torch}
        text = text.replace('"cuda"', f'"{DEVICE}"').replace("4096", str(LENGTH))
        exec(text, names)
        return names

    return run_example


def assert_attends(out, q, k, v, score_mod):
    exact = reference(*(x[:1, :1] for x in (q, k, v)), score_mod, causal)[0]
    assert_close(out[:1, :1].double(), exact, rtol=0, atol=0.03)


@pytest.fixture
def mask_on_device(monkeypatch):
    """The examples leave the mask's device to its default, which is the GPU."""
    import kcd.torch

    real = kcd.torch.create_block_mask
    monkeypatch.setattr(kcd.torch, "create_block_mask", lambda *given: real(*given, DEVICE))


def test_the_readmes_attention(run, mask_on_device):
    names = run(manual.example("README.md", "flex_attention"))
    inputs = (names[name] for name in ("out", "q", "k", "v"))
    assert_attends(*inputs, lambda score, *_: 30 * torch.tanh(score / 30))


def test_alibi(run, mask_on_device):
    q, k, v = randn(3, 1, 2, LENGTH, 64, dtype=torch.bfloat16)
    given = {"query": q, "key": k, "value": v, "slopes": randn(2).abs()}
    names = run(manual.example("pytorch.md", "def alibi"), **given)
    assert_attends(names["out"], q, k, v, names["alibi"])


def test_sdpa_and_flash_attention(run, seeds):
    q, k, v = randn(3, 1, 2, 300, 64, dtype=torch.bfloat16)
    names = run(manual.example("pytorch.md", "flash_attn_func("), query=q, key=k, value=v)
    exact = reference(q, k, v, None, causal, dropout=(seeds[0], 0.1))[0]
    assert_close(names["dropped"].double(), exact, rtol=0, atol=0.04)
    exact = reference(q, k, v, None, lambda b, h, i, j: (i >= j) & (i - j <= 255) & (j % 4 != 3))[0]
    assert_close(names["local"].transpose(1, 2).double(), exact, rtol=0, atol=0.04)


def test_packed_batches_and_caches(run):
    q, k, v = randn(3, 100, 2, 64, dtype=torch.bfloat16)
    names = run(manual.example("pytorch.md", "flash_attn_varlen_func("), q=q, k=k, v=v)
    for name, rows, mask_mod in (("packed", slice(80, 100), causal), ("step", slice(99), None)):
        out, *inputs = (x[None, rows].transpose(1, 2) for x in (names[name], q, k, v))
        assert_close(out.double(), reference(*inputs, None, mask_mod)[0], rtol=0, atol=0.04)


def test_a_mod_that_branches_is_refused_as_shown(package):
    import kcd.torch

    mod = eval(compile("\n" * 11 + "lambda s, b, h, i, j: s if i > j else -s", "model.py", "eval"))
    with pytest.raises(package.Error) as caught:
        kcd.torch.flex_attention(*randn(3, 1, 2, 128, 64, dtype=torch.bfloat16), mod)
    assert str(caught.value).split() == manual.output("pytorch.md", "cannot branch").split()


def test_a_pretrained_model(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    original = transformers.LlamaForCausalLM(config).to(DEVICE)
    original.save_pretrained(tmp_path)
    model = run(manual.example("pytorch.md", "from_pretrained"), name=tmp_path)["model"]
    tokens = torch.randint(99, (1, 30), device=DEVICE)
    assert model.config._attn_implementation == "kcd"
    assert_close(model(tokens).logits, original(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_fused_function(run):
    x, residual, weight = randn(9, 200), randn(9, 200), randn(200)
    fused = run(manual.example("pytorch.md", "@kcd.fuse"))["add_and_norm"]
    expected = x + residual, torch.rms_norm(x + residual, [200], weight, 1e-6)
    assert_close(fused(x, residual, weight), expected)


def test_a_program(run):
    x, w, dy = (randn(*shape, dtype=torch.bfloat16) for shape in ((9, 768), (768,), (9, 768)))
    names = run(manual.example("programs.md", "layer_norm("), x=x, w=w, dy=dy)
    exact = [each.double().requires_grad_() for each in (x, w)]
    y = torch.layer_norm(exact[0], [768], exact[1])
    expected = [each.bfloat16() for each in (y, *torch.autograd.grad(y, exact, dy.double()))]
    assert_close([names[name] for name in ("y", "dx", "dw")], expected)


def test_the_backend(run, backend):
    model, x = torch.nn.LayerNorm(8, device=DEVICE), randn(3, 8)
    for text in (
        manual.example("pytorch.md", 'model, backend="kcd")'),
        manual.example("pytorch.md", "options={"),
    ):
        assert_close(run(text, model=model)["model"](x), model(x))


def test_explain(package, backend):
    text = manual.example("pytorch.md", ">>>")
    test = doctest.DocTestParser().get_doctest(text, {}, "", "", 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test) == (0, 2)


def test_a_first_kernel(run):
    names = run(manual.example("clients.md", "import kcd, torch"))
    assert_close(names["y"], torch.nn.functional.silu(names["x"]))


def test_a_comparison_rounds_a_value_for_all_its_uses(package):
    x, bias = 5 * randn(9, 80, dtype=torch.bfloat16), randn(80, dtype=torch.bfloat16)
    code = "t = x + bias; out = silu(clamp(t, max=limit)); clipped = t > limit"
    request = {
        "tensors": described({"x": x, "bias": bias}),
        "scalars": [{"name": "limit", "dtype": "float32", "value": 7}],
        "pointwise": {"code": code, "outputs": ["out", "clipped"]},
    }
    out, clipped = package.compile(TARGET | request)(x=x, bias=bias)
    assert_close(out, torch.nn.functional.silu((x + bias).clamp(max=7)))
    assert_close(clipped, x + bias > 7)


def test_a_reduction(run):
    x, w = randn(9, 80, dtype=torch.bfloat16), randn(80, dtype=torch.bfloat16)
    names = run(manual.example("programs.md", '"reduction"'), x=x, w=w)
    assert_close(names["out"], torch.rms_norm(x.float(), [80], w.float(), 1e-6).bfloat16())
    assert names["scale"].shape == (9,)


def test_a_host_kernel_takes_numpy_arrays_of_other_sizes(package):
    code = "e = exp(x - amax(x)); out = e / sum(e)"
    request = {
        "target": "host",
        "tensors": [{"name": "x", "dtype": "float32", "shape": [512, 1000]}],
        "reduction": {"code": code, "dims": [-1], "outputs": ["out"]},
    }
    out = package.compile(request)(x=np.ones((8, 50), np.float32))
    assert out.shape == (8, 50) and out == pytest.approx(1 / 50)


def evaluate(package, code, dims=None, **tensors):
    fields = {"code": code, "outputs": ["out"]}
    kind = {"reduction": fields | {"dims": dims}} if dims else {"pointwise": fields}
    return package.compile(TARGET | {"tensors": described(tensors)} | kind)(**tensors)


def test_the_fragments_of_fused_code(package):
    x, table, ids = randn(5, 8), randn(7, 8), torch.tensor([3, 0, 6, 6, 1], device=DEVICE)
    code = "t = x + bias\nout = t * sigmoid(1.702 * t)"
    total = x + table[0]
    assert_close(evaluate(package, code, x=x, bias=table[0]), total * (1.702 * total).sigmoid())
    code = manual.example("programs.md", "embedding[")
    assert_close(evaluate(package, code, x=x, embedding=table, ids=ids[:, None]), x + table[ids])
    code = "out = log(sum(exp(x - amax(x)))) + amax(x) - x[index(0), target[index(0)]]"
    expected = torch.nn.functional.cross_entropy(x, ids, reduction="none")
    assert_close(evaluate(package, code, [1], x=x, target=ids), expected)


@needs_gpu
def test_an_attention_request_and_a_score_mod(package):
    request = json.loads((EXAMPLES / "alibi.json").read_text())
    q, k, v = randn(3, 1, 2, 300, 128, dtype=torch.bfloat16)
    slopes = randn(2).abs()
    operands = {"query": q, "key": k, "value": v, "slopes": slopes}
    out, _ = package.compile(request)(**operands)
    assert_attends(out, q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i))
    request["attention"]["score_mod"] = manual.example("expressions.md", "A score mod")
    out, _ = package.compile(request)(**operands)
    assert_attends(out, q, k, v, lambda s, b, h, i, j: s - slopes[h] * (i - j) * (i - j > 4))


@needs_gpu
def test_block_lists(run):
    names = run(manual.example("attention.md", "build_block_mask"))
    assert names["kv_num_blocks"].flatten().tolist() == [1] * 32
    assert names["full_kv_num_blocks"].flatten().tolist() == [*range(32)]


@needs_gpu
def test_cuda_source(run):
    x, y = randn(1000), randn(1000)
    expected = y + 2 * x
    run(manual.example("cuda-source.md", "saxpy"), x=x, y=y)
    assert_close(y, expected)
