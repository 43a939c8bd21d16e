"""Whole models under torch.compile(backend="kcd"), beside eager PyTorch."""

import copy
import io

import kcd.torch
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.gpu.backend_support import compiled, kernels, left
from tests.gpu.torch_support import DEVICE, randn

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")


def assert_near(name, actual, expected, tolerance):
    error = (actual.double() - expected.double()).norm()
    assert error <= tolerance * expected.double().norm() + 1e-7, name


def assert_same_state(model, reference, tolerance):
    pairs = zip(reference.named_parameters(), model.parameters(), strict=True)
    for (name, expected), actual in pairs:
        assert_near(name, actual.grad, expected.grad, tolerance)
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))


def language_model(family):
    transformers = pytest.importorskip("transformers")
    if family == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
        dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        config = transformers.GPT2Config(vocab_size=99, **sizes, **dropout)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=99, **sizes, **heads)
    config.use_cache = False
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)


@pytest.mark.parametrize(
    ("family", "dtype", "dynamic"),
    [
        ("gpt2", torch.float32, False),
        ("llama", torch.float32, DEVICE == "cuda"),
        *[(name, torch.bfloat16, False) for name in ("gpt2", "llama") if DEVICE == "cuda"],
    ],
)
def test_a_language_model_matches_eager(family, dtype, dynamic):
    reference = language_model(family).to(dtype)
    model = copy.deepcopy(reference)
    fast = compiled(model, fullgraph=False, dynamic=dynamic)
    tolerance = 1e-4 if dtype == torch.float32 else 4e-2
    for length in (24, 37 if dynamic else 24):
        ids = torch.randint(99, (3, length), device=DEVICE)
        actual, expected = (each(ids, labels=ids) for each in (fast, reference))
        (actual.loss + expected.loss).backward()
        assert_near("logits", actual.logits, expected.logits, tolerance)
        assert_near("loss", actual.loss, expected.loss, tolerance)
        assert_same_state(model, reference, tolerance)
    explanation = kcd.torch.explain(fast, ids, labels=ids)
    assert kernels(explanation) and kernels(explanation, "backward")
    for word in ("norm", "softmax", "nll", "silu", "tanh", "mul", "sum", "slice_backward"):
        assert not [name for name in left(explanation) if word in name and "cumsum" not in name]


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *convolution(before, after, 3, stride), nn.ReLU(True), *convolution(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*convolution(before, after, 1, stride) if stride > 1 else ())

    def forward(self, x):
        out = self.body(x)
        out += self.skip(x)
        return out.relu_()


def convolution(before, after, size, stride):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


def test_resnet_18_matches_eager():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    reference = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)
    # In float32, one rounding that flips a ReLU moves every gradient before it.
    reference.to(DEVICE, torch.float64, memory_format=torch.channels_last)
    model = copy.deepcopy(reference)
    images = randn(2, 3, 64, 64, dtype=torch.float64)
    actual, expected = compiled(model)(images), reference(images)
    (actual.square().sum() + expected.square().sum()).backward()
    assert_near("logits", actual, expected, 1e-9)
    assert_same_state(model, reference, 1e-9)


class Perceptron(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.layers = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16))
        self.to(DEVICE)

    def forward(self, x):
        return x + self.layers(self.norm(x))


def test_a_compiled_module_is_saved_and_loaded():
    fast, x, file = compiled(Perceptron()), randn(8, 16), io.BytesIO()
    expected = fast(x)
    torch.save(fast, file)
    torch.compiler.reset()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(x), expected)
    explanation = kcd.torch.explain(loaded, x)
    assert explanation["options"] == {"strict": True} and kernels(explanation)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", store=store, rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


def test_a_dtensor_is_computed_on_its_local_part(one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    x, fast = randn(4, 6), compiled(lambda x: x.chunk(2, -1)[1] * 2)
    shared = distribute_tensor(x, dist.init_device_mesh(DEVICE, (1,)), [Shard(0)])
    assert torch.equal(fast(shared).full_tensor(), x[:, 3:] * 2)
    assert kernels(kcd.torch.explain(fast, shared))


def assert_trains_alike(fast, reference):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (fast, reference)]
    for _ in range(4):
        x, y = randn(8, 16), randn(8, 16)
        losses = [(each(x) - y).square().mean() for each in (fast, reference)]
        sum(losses).backward()
        torch.testing.assert_close(*losses)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    explanation = kcd.torch.explain(fast, x)
    assert kernels(explanation) and kernels(explanation, "backward")


def test_a_model_trains_under_ddp(one_rank):
    # Each weight fills a bucket, so Dynamo cuts the graph.
    reference = Perceptron(2**14)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference), bucket_cap_mb=1)
    assert_trains_alike(compiled(model, fullgraph=False), reference)


def test_a_model_trains_under_fsdp2_which_frees_its_storage_between_calls(one_rank):
    from torch.distributed.fsdp import fully_shard

    reference = nn.Sequential(Perceptron(), Perceptron())
    model, seen = copy.deepcopy(reference), []
    mesh = dist.init_device_mesh(DEVICE, (1,))
    for block in model:
        block.compile(backend="kcd", options={"strict": True})
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(model, mesh=mesh)
    model[0].register_forward_pre_hook(
        torch.compiler.disable(lambda block, _: seen.append(block.norm.weight))
    )
    assert_trains_alike(model, reference)
    model[0].reshard()
    assert seen[0].untyped_storage().size() == 0
