"""The backend's modes that capture CUDA graphs. Without a GPU they run on graph_stand_in.py."""

import copy
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import kcd.torch
import pytest
import torch
from kcd.torch._backend import capturable, launch
from torch._inductor import cudagraph_trees
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.gpu import graph_stand_in
from tests.gpu.torch_support import DEVICE, assert_right, inputs, needs_gpu, randn

pytest_plugins = ["tests.gpu.backend_support", "tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("backend", "requests")

# One call runs outside PyTorch's trees, one warms up in them, and one records.
BEFORE_REPLAYS = 3
CALLS = BEFORE_REPLAYS + 2


@pytest.fixture
def replays(monkeypatch):
    """Gains an item whenever a graph that an earlier call recorded is replayed."""
    found, real = [], cudagraph_trees.CUDAGraphNode.run_graph

    def run_graph(node):
        found.append(None)
        real(node)

    monkeypatch.setattr(cudagraph_trees.CUDAGraphNode, "run_graph", run_graph)
    if DEVICE == "cpu":
        graph_stand_in.install(monkeypatch, found)
    yield found
    torch.compiler.reset()


def graphed(function, **settings):
    settings = {"fullgraph": True, "mode": "reduce-overhead"} | settings
    return torch.compile(function, backend="kcd", **settings)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def reasons(fast, *args):
    """By pass, why one more call replays no graph."""
    graphs = kcd.torch.explain(fast, *args)["cuda_graphs"]
    assert all(each["replayed"] == (each["reason"] is None) for each in graphs)
    return {each["pass"]: each["reason"] for each in graphs}


def layer(x):
    return (x.sin() @ x.t()).softmax(-1) + 1


@pytest.mark.parametrize(
    ("mode", "captures"),
    [
        ("reduce-overhead", True),
        ("max-autotune", True),
        ("max-autotune-no-cudagraphs", False),
        ("default", False),
    ],
)
def test_a_replay_reads_new_inputs_in_the_modes_that_capture(replays, mode, captures):
    def function(x):
        return (x @ x.t()).sin() + 1

    fast = graphed(function, mode=mode)
    for _ in range(CALLS):
        x = randn(8, 16)
        assert_close(fast(x), function(x))
    assert len(replays) == 2 * captures
    explanation = kcd.torch.explain(fast, x)
    assert explanation["kernels"] and explanation["tuning"] == ("autotune" in mode)
    replayed = {"pass": "forward", "replayed": True, "reason": None}
    assert explanation["cuda_graphs"] == [replayed] * captures


def test_the_default_mode_may_be_named():
    backend, x = torch._dynamo.lookup_backend("kcd"), randn(8, 16)
    fast = torch.compile(layer, backend=lambda *given: backend(*given, mode="default"))
    assert_close(fast(x), layer(x))
    assert reasons(fast, x) == {}


def test_a_graph_on_the_cpu_runs_as_in_any_mode():
    fast, given = graphed(layer), [torch.randn(8, 16) for _ in range(CALLS)]
    assert_close([*map(fast, given)], [*map(layer, given)])
    assert reasons(fast, given[0]) == {"forward": "it uses no GPU"}


def test_an_input_may_start_anywhere(replays):
    fast = graphed(layer)
    for offset in (0, 1, 3, 0, 1):
        x = randn(128 + offset)[offset:].view(8, 16)
        assert_close(fast(x), layer(x))
    assert len(replays) == 2


def test_each_size_and_integer_has_its_own_graph(replays):
    def function(x, count):
        return x.sin() * count + x.shape[0]

    fast = graphed(function, dynamic=True)
    for _ in range(CALLS):
        for rows, count in ((5, 3), (7, 3), (7, 4)):
            x = randn(rows, 16)
            assert_close(fast(x, count), function(x, count))
    assert len(replays) == 6
    assert reasons(fast, x, 9) == {"forward": "it is warming up"}


def test_a_replay_sees_parameters_that_were_changed_or_replaced(replays):
    model = torch.nn.LayerNorm(16, device=DEVICE).requires_grad_(False)
    fast = graphed(model)
    for turn in range(2 * CALLS):
        model.weight.normal_()
        if turn == CALLS:
            model.bias.data = randn(16)
        x = randn(8, 16)
        assert_close(fast(x), model(x))
    assert len(replays) >= CALLS


@pytest.mark.parametrize("is_static", [True, False])
def test_an_input_is_changed_by_a_graph_only_if_it_is_static(replays, is_static):
    def function(cache, at, x):
        cache.index_copy_(0, at, x.cos())
        at.add_(1)
        return cache.sum(0)

    mine = torch.zeros(8, 16, device=DEVICE), torch.zeros(1, dtype=torch.long, device=DEVICE)
    fast, theirs = graphed(function), copy.deepcopy(mine)
    for each in mine if is_static else ():
        torch._dynamo.mark_static_address(each)
    for _ in range(CALLS):
        x = randn(1, 16)
        assert_close((fast(*mine, x), mine), (function(*theirs, x), theirs))
    assert len(replays) == 2 * is_static
    reason = reasons(fast, *mine, x)["forward"]
    assert reason is None if is_static else "changes an input that is not static" in reason


def small_model():
    nn = torch.nn
    layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(), nn.Linear(32, 4)
    return nn.Sequential(*layers).to(DEVICE)


@pytest.mark.parametrize("batches", [1, 2], ids=["plain", "accumulating"])
def test_training_follows_eager(replays, batches):
    def train(model, call):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for _ in range(CALLS):
            optimizer.zero_grad()
            for _ in range(batches):
                loss = call(randn(8, 16)).square().mean()
                loss.backward()
                losses.append(loss.item())
            optimizer.step()
        return losses, model.state_dict()

    mine = small_model()
    theirs, fast = copy.deepcopy(mine), graphed(mine)
    assert_close(train(mine, fast), train(theirs, theirs))
    assert len(replays) == 2 * (CALLS * batches - BEFORE_REPLAYS)
    assert reasons(fast, randn(8, 16)) == {"forward": None, "backward": None}


def test_no_weight_is_copied_for_either_pass(replays, monkeypatch):
    model, copied, real = small_model(), [], cudagraph_trees.cudagraphify
    weights = {x.untyped_storage().data_ptr() for x in model.state_dict().values()}

    def cudagraphify(function, given, **settings):
        found = {
            at
            for at, x in enumerate(given)
            if torch.is_tensor(x) and x.untyped_storage().data_ptr() in weights
        }
        assert found
        copied.append(found - set(settings["static_input_idxs"]))
        return real(function, given, **settings)

    monkeypatch.setattr(cudagraph_trees, "cudagraphify", cudagraphify)
    fast = graphed(model)
    for _ in range(CALLS):
        fast(randn(8, 16)).sum().backward()
    assert copied == [set(), set()] and len(replays) == 4


def test_the_graphs_around_a_break_are_all_replayed(replays):
    def function(x):
        y = x.sin() * 2
        torch._dynamo.graph_break()
        return (y.cos() + x).sum()

    fast = graphed(function, fullgraph=False)
    for _ in range(CALLS):
        x = randn(8, 16, grad=True)
        assert_close(*(torch.autograd.grad(each(x), x) for each in (fast, function)))
    assert len(replays) == 8


@needs_gpu
def test_a_checkpoint_drops_the_same_elements_in_both_passes(replays):
    fast = graphed(lambda x: checkpoint(lambda x: F.dropout(x.exp()), x, use_reentrant=False))
    x, masks = randn(8, 16, grad=True), set()
    for _ in range(CALLS):
        out = fast(x)
        assert_close(torch.autograd.grad(out.sum(), x)[0], out)
        masks.add(tuple(out.flatten().bool().tolist()))
    assert len(masks) == CALLS and len(replays) == 4


def test_a_replay_sees_what_a_mod_captures(replays):
    holder = [randn(2)]

    def alibi(score, b, h, q_idx, kv_idx):
        return score + holder[0][h] * (kv_idx - q_idx) / 64

    fast = graphed(lambda *qkv: flex_attention.flex_attention(*qkv, alibi))
    for turn in range(CALLS + 1):
        holder[0] = holder[0].normal_() if turn % 2 else randn(2)
        qkv = inputs(64, grad=False)
        assert_right(fast(*qkv), *qkv, alibi)
    assert len(replays) == 3


def test_attention_draws_its_dropout_at_each_replay(replays):
    def function(*qkv):
        return kcd.torch.flex_attention(*qkv, dropout_p=0.5)

    def train(call):
        torch.manual_seed(1)
        for _ in range(CALLS):
            out = call(*qkv)
            yield out.detach().clone(), torch.autograd.grad(out, qkv, seed)

    qkv = inputs(64)
    seed = torch.randn_like(qkv[0])
    found = [*train(graphed(function))]
    torch.testing.assert_close(found, [*train(function)], rtol=0.02, atol=0.02)
    assert not torch.equal(found[-1][0], found[-2][0])
    assert len(replays) == 4


def test_kcd_keeps_no_tensor_of_a_call(replays, monkeypatch):
    seen, real = [], launch.Sized.run

    def run(sized, tensors, numbers):
        outputs = real(sized, tensors, numbers)
        seen.extend(weakref.ref(x) for x in (*tensors, *outputs))
        return outputs

    monkeypatch.setattr(launch.Sized, "run", run)
    fast = graphed(lambda q, k, v: kcd.torch.flex_attention(q.sin(), k, v).cos())
    for _ in range(2):
        fast(*inputs(64, grad=False))
    gc.collect()
    assert seen and not any(each() is not None for each in seen)
    # The trees check their pool as they record.
    for _ in range(2):
        fast(*inputs(64, grad=False))
    assert len(replays) == 1


@torch.library.custom_op("graphs_test::waiting", mutates_args=())
def waiting(x: torch.Tensor) -> torch.Tensor:
    if DEVICE == "cpu":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    return x * x.max().item()


@torch.library.custom_op("graphs_test::unsafe", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x + 1


for operator in (waiting, unsafe):
    operator.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore:called a synchronizing")
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: waiting(x.sin()), "an operator waits for the GPU"),
        (lambda x: unsafe(x.sin()), "unsafe to capture"),
        (lambda x: x[x > 0].sum(), "waits for the GPU"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "decide on the host"),
        (lambda x: x.as_strided((4,), (2,), 1).sin(), "the memory around an input"),
        pytest.param(lambda x: x.sin().histc(1), "waits for the GPU", marks=needs_gpu),
        pytest.param(lambda x: x.sin().cpu() + 1, "a tensor on cpu", marks=needs_gpu),
    ],
)
def test_a_pass_that_cannot_be_captured_runs_and_says_why(replays, function, words):
    fast = graphed(function)
    for _ in range(CALLS):
        x = randn(8, 16)
        assert_close(fast(x), function(x))
    assert words in reasons(fast, x)["forward"]
    assert not replays


@needs_gpu
def test_a_number_in_a_tensor_on_the_cpu_is_never_frozen(replays):
    fast, x = graphed(lambda x, scale: x.sin() * scale), randn(8, 16)
    for turn in range(CALLS):
        scale = torch.tensor(float(turn))
        assert_close(fast(x, scale), x.sin() * turn)
    assert "a tensor on cpu, from an input" in reasons(fast, x, scale)["forward"]
    assert not replays


def test_a_backward_pass_is_not_captured_without_its_forward_pass(replays):
    fast = graphed(lambda x, y: x.sin() * unsafe(y))
    for _ in range(CALLS):
        x, y = randn(8, grad=True), randn(8)
        assert_close(torch.autograd.grad(fast(x, y).sum(), x)[0], x.cos() * (y + 1))
    assert reasons(fast, x, y)["backward"] == "its forward pass was not captured"
    assert not replays


class UnsafeBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return unsafe(grad)


def test_a_forward_pass_is_replayed_though_its_backward_pass_is_not(replays):
    fast = graphed(lambda x: UnsafeBackward.apply(x.sin()))
    for _ in range(CALLS):
        x = randn(8, grad=True)
        # It is still alive at the next call, which the trees must take for a new step.
        out = fast(x)
        assert_close((out, torch.autograd.grad(out.sum(), x)[0]), (x.sin() * 2, x.cos() * 2))
    assert len(replays) == 2
    assert "unsafe to capture" in reasons(fast, x)["backward"]


@needs_gpu
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_pytorchs_efficient_attention_trains_in_graphs_unless_it_drops(replays, dropout):
    def function(*qkv):
        return F.scaled_dot_product_attention(*qkv, dropout_p=dropout).sin().sum()

    def gradients(call):
        torch.manual_seed(turn)
        return torch.autograd.grad(call(*qkv), qkv)

    fast = graphed(function)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        for turn in range(CALLS + 1):  # noqa: B007
            qkv, before = inputs(64, dtype=torch.float32), len(replays)
            assert_close(gradients(fast), gradients(function))
    assert len(replays) - before == (0 if dropout else 2)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, cpu: x.sin() * torch.full((), 2.0).exp(), None),
        (lambda x, cpu: x.sin() * torch.rand(()), "a tensor on cpu, from aten.rand"),
        (lambda x, cpu: x.sin() * cpu, "a tensor on cpu, from an input"),
        (lambda x, cpu: x.sin() * x.sum().cpu(), "a tensor on cpu, from aten._to_copy"),
        (lambda x, cpu: torch.ops.aten.t.default(x), "it launches nothing"),
        pytest.param(
            lambda x, cpu: torch.ops.aten._to_copy.default(x, device=torch.device("cuda:1")),
            "it uses several GPUs",
            marks=pytest.mark.skipif(torch.cuda.device_count() == 1, reason="there is one GPU"),
        ),
    ],
)
def test_a_pass_may_use_one_gpu_and_constants_on_the_cpu(function, words):
    with FakeTensorMode():
        module = make_fx(function)(torch.empty(4, 4, device="cuda:0"), torch.empty(()))
    if not (cpu := module.graph.find_nodes(op="placeholder")[1]).users:
        module.graph.erase_node(cpu)
    reason = capturable.obstacle_in(module, (), False)
    assert words in reason if words else reason is None


def test_a_dispatch_mode_sees_a_backward_pass_that_has_a_graph(replays):
    fast, x = graphed(layer), randn(8, 16, grad=True)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), x)
    for _ in range(CALLS):
        torch.autograd.grad(fast(x).square().sum(), x)
    loss = fast(x).square().sum()
    with FlopCounterMode(display=False) as counter:
        assert_close(torch.autograd.grad(loss, x)[0], expected)
    assert counter.get_total_flops() > 0 and len(replays) == 5
    assert_close(torch.autograd.grad(fast(x).square().sum(), x)[0], expected)
    assert len(replays) == 7


def test_deterministic_mode_is_asked_at_each_backward_pass(replays):
    table, index = randn(4, 16, grad=True), torch.randint(4, (4096,), device=DEVICE)
    fast, seed = graphed(lambda table: F.embedding(index, table)), randn(4096, 16)

    def gradient(is_deterministic):
        torch.use_deterministic_algorithms(True)
        try:
            out = fast(table)
            torch.use_deterministic_algorithms(is_deterministic)
            return torch.autograd.grad(out, table, seed)[0]
        finally:
            torch.use_deterministic_algorithms(False)

    loose = [gradient(False) for _ in range(CALLS)]
    replays.clear()
    exact = [gradient(True)]
    assert len(replays) == 1
    exact += [gradient(True) for _ in range(CALLS - 1)]
    assert len(replays) == CALLS + 2
    assert all(torch.equal(each, exact[0]) for each in exact)
    torch.testing.assert_close(exact, loose, rtol=1e-3, atol=1e-3)


def test_pytorch_takes_over_a_kernel_that_fails_while_the_trees_warm_up(replays, monkeypatch):
    def fail(*_):
        raise launch.NotLaunched(kcd.Error("no room for it", "RESOURCE_EXHAUSTED"))

    fast = graphed(layer)
    fast(randn(8, 16))
    monkeypatch.setattr(launch.Sized, "run", fail)
    with pytest.warns(UserWarning, match="no room for it"):
        for _ in range(1 + CALLS):
            x = randn(8, 16)
            assert_close(fast(x), layer(x))
    assert len(replays) == 2 and not kcd.torch.explain(fast, x)["kernels"]


def test_another_thread_replays_nothing(replays):
    fast, x = graphed(layer), randn(8, 16)
    for _ in range(CALLS):
        fast(x)
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(fast, -x).result(), layer(-x))
        assert "another thread" in pool.submit(reasons, fast, x).result()["forward"]
    assert len(replays) == 2


@needs_gpu
def test_it_runs_inside_the_callers_own_graph(replays):
    fast, x, graph = graphed(lambda x: x.sin() + 1), randn(8, 16), torch.cuda.CUDAGraph()
    for _ in range(CALLS):
        fast(x)
    with torch.cuda.graph(graph):
        out = fast(x)
    x.normal_()
    graph.replay()
    assert_close(out, x.sin() + 1)
    assert len(replays) == 2


@needs_gpu
@pytest.mark.parametrize("calls", [BEFORE_REPLAYS - 2, CALLS], ids=["warming up", "replaying"])
def test_a_fault_is_raised_by_the_next_call(replays, calls):
    fast, table = graphed(lambda table, index: F.embedding(index, table) * 2), randn(8, 16)
    good, bad = (torch.tensor([1, last], device=DEVICE) for last in (7, 8))
    for _ in range(calls):
        fast(table, good)
    assert fast(table, bad).isnan().any().item()
    assert len(replays) == (3 if calls == CALLS else 0)
    with pytest.raises(kcd.Error, match="out of range") as caught:
        fast(table, good)
    assert caught.value.code == "FAULT"
    replays.clear()
    for _ in range(2):
        assert_close(fast(table, good), table[good] * 2)
    fast(table, bad)
    with pytest.raises(kcd.Error, match="out of range"):
        kcd.check()
    assert len(replays) >= 2


@needs_gpu
def test_a_fault_that_arrives_as_a_graph_is_recorded_does_not_spoil_it(replays):
    def function(table, index):
        return F.embedding(index, table) * 2

    fast, other, table = graphed(lambda x: x.sin()), graphed(function, mode=None), randn(8, 16)
    good, bad = (torch.tensor([1, last], device=DEVICE) for last in (7, 8))
    other(table, good)
    for _ in range(BEFORE_REPLAYS - 1):
        fast(table)
    torch.cuda._sleep(1 << 28)
    other(table, bad)
    with pytest.raises(kcd.Error, match="out of range"):
        fast(table)
    for _ in range(2):
        assert_close(fast(table.normal_()), table.sin())
    assert replays


@pytest.mark.parametrize("attention", ["sdpa", "kcd"])
def test_transformers_generates_with_a_static_cache(replays, attention):
    transformers = pytest.importorskip("transformers")
    from tests.gpu import transformers_support as support

    mine, eager = support.pair("llama", num_hidden_layers=1)
    mine.set_attn_implementation(attention)
    config = transformers.CompileConfig(backend="kcd")
    config._compile_all_devices = True
    for _ in range(2):
        replays.clear()
        prompt = {"input_ids": support.tokens(2), "attention_mask": support.padding()[:2]}
        options = {"disable_compile": False, "compile_config": config}
        found = support.generated(mine, prompt, "static", 8, **options)
        support.assert_same(found, support.generated(eager, prompt, "static", 8))
        assert len(replays) >= 3
