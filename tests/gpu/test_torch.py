"""kcd.torch as a FlexAttention user calls it, outside torch.compile."""

import copy
import functools
import gc
import inspect
import io
import math
import threading
import weakref

import kcd
import pytest
import torch
from kcd.torch import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention
from torch.nn.attention import flex_attention as pytorch
from torch.utils.checkpoint import checkpoint

from tests.gpu.torch_support import (
    DEVICE,
    assert_right,
    causal,
    inputs,
    needs_gpu,
    randn,
    reference,
    with_gradients,
)

pytest_plugins = ["tests.gpu.torch_support"]
pytestmark = pytest.mark.usefixtures("requests")


def mask_for(mask_mod, queries, keys=None, batch=None, **options):
    return create_block_mask(mask_mod, batch, None, queries, keys or queries, DEVICE, **options)


def check(q, k, v, score_mod=None, mask_mod=None, *, scale=None, learned=(), lse=True, **options):
    mask = mask_mod and mask_for(mask_mod, q.shape[2], k.shape[2], q.shape[0], **options)
    results = flex_attention(q, k, v, score_mod, mask, scale, q.shape[1] != k.shape[1], lse)
    return assert_right(results, q, k, v, score_mod, mask_mod, scale, learned)


def test_the_module_has_all_of_pytorchs_names():
    assert set(pytorch.__all__) <= set(kcd.torch.__all__)
    assert kcd.torch.BlockMask is pytorch.BlockMask
    for name in ("flex_attention", "create_block_mask"):
        mine, theirs = (
            [*inspect.signature(getattr(x, name)).parameters] for x in (kcd.torch, pytorch)
        )
        assert mine[: len(theirs)] == theirs


def test_a_float32_window_with_head_dim_16_gives_out_and_lse():
    window = and_masks(causal, lambda b, h, q, kv: q - kv < 128)
    check(*inputs(300, dim=16, dtype=torch.float32), mask_mod=window)


def test_a_mod_without_a_source_file_works_on_many_threads():
    names = {}
    exec("def mod(score, b, h, q, kv): return score * 0.5 + (q - kv) % 3", names)
    q, k, v = inputs(grad=False)
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(flex_attention(q, k, v, names["mod"])))
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len(results) == 4
    for out in results:
        assert_right(out, q, k, v, names["mod"])


@needs_gpu
def test_a_captured_tensor_on_the_cpu_is_named_with_both_devices():
    cell, near = torch.zeros(150, dtype=torch.int64), torch.ones(1, 1, dtype=bool, device=DEVICE)
    with pytest.raises(kcd.Error, match=r'`cell` is on the CPU .* cuda:0; .*\.to\("cuda:0"\)$'):
        flex_attention(*inputs(), lambda score, b, h, q, kv: near[cell[q], cell[kv]])


@needs_gpu
def test_a_score_mod_that_gives_a_bool_warns_once_and_needs_linear_memory():
    length = 204458
    cell = torch.arange(length, device=DEVICE) * 3072 // length
    near = torch.eye(3072, dtype=bool, device=DEVICE)
    x = randn(1, 1, length, 256, dtype=torch.float16)[..., :64].requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.warns(UserWarning, match="mask_mod") as caught:
        out = flex_attention(x, x, x, lambda score, b, h, q, kv: near[cell[q], cell[kv]])
        out.backward(torch.ones_like(out))
    assert sum("mask_mod" in str(each.message) for each in caught) == 1
    assert torch.cuda.max_memory_allocated() - before < 20 * x.numel() * 2
    # Only value has a gradient, and each column of probabilities sums to 1 within 1e-5.
    torch.testing.assert_close(x.grad, torch.ones_like(x), atol=0.02, rtol=0)


def test_a_steep_bias_has_finite_gradients():
    q, k, v = (randn(1, 1, 1025, 64, dtype=torch.bfloat16, grad=True) for _ in range(3))
    check(q, k, v, lambda score, b, h, q, kv: score + (q - kv), causal, lse=False)


def test_negative_differences_floor():
    check(*inputs(), mask_mod=lambda b, h, q, kv: ((q - kv) % 7 < 3) & ((q - kv) // 32 >= -1))


def test_a_mask_for_other_lengths_is_refused():
    with pytest.raises(ValueError, match="128 queries and 256 keys, but there are 2 and 2"):
        flex_attention(*inputs(2), block_mask=mask_for(causal, 128, 256))


@needs_gpu
def test_a_table_as_long_as_an_odd_length_is_not_read_past_its_end():
    document = torch.arange(2046, device=DEVICE) // 300
    check(*inputs(2046), mask_mod=lambda b, h, q, kv: document[q] == document[kv])


@needs_gpu
def test_keys_stored_sequence_major_reach_past_two_to_the_31():
    store = torch.empty(136, 2**24, dtype=torch.bfloat16, device=DEVICE)
    k, v = (
        store[:, start : start + 256].normal_().view(136, 2, 2, 64).permute(1, 2, 0, 3)
        for start in (0, 256)
    )
    check(inputs(136)[0], k.requires_grad_(), v.requires_grad_(), mask_mod=causal)


def test_captured_tensors_get_their_gradients():
    t = torch.tensor(0.7, device=DEVICE, requires_grad=True)
    bias = randn(2, 300, dtype=torch.bfloat16, grad=True)

    def mod(score, b, h, q, kv):
        return score * t + bias[h][q - kv + 150] + (2 * t).tanh() * (kv % 2)

    gradients = check(*inputs(), mod, causal, learned=(t, bias))[-2:]
    assert [each.dtype for each in gradients] == [t.dtype, bias.dtype]


def test_one_query_with_head_dim_96_and_grouped_heads():
    check(*inputs(1, 333, dim=96, heads=(8, 2)), scale=0.2)


def test_new_lengths_closures_and_numbers_stop_costing_compiles(requests):
    for step in range(100 if DEVICE == "cuda" else 12):
        weight, offset = 0.5 + step / 100, step % 5
        q, k, v = inputs(130 + 3 * step, grad=False)

        def score_mod(score, b, h, q, kv, weight=weight):
            return score * weight

        check(q, k, v, score_mod, lambda b, h, q, kv, offset=offset: q + offset >= kv)
        if step == 2:
            settled = len(requests)
    assert len(requests) == settled <= 4


SHIFT = 0


def test_a_changed_capture_is_never_stale(monkeypatch):
    q, k, v = inputs(40, grad=False)
    state = {"table": randn(40), "gain": torch.tensor(1.0), "flip": False, "fill": 0.0}

    def mod(score, b, h, q, kv):
        score = -score if state["flip"] else score
        score = score * state["gain"] + state["table"][(kv + SHIFT) % 40]
        return torch.where(kv == 3, state["fill"], score)

    for change in (
        lambda: None,
        lambda: state["table"].normal_(),
        lambda: state.update(table=randn(80, dtype=torch.float16)[::2]),
        lambda: state["gain"].fill_(0.25),
        lambda: state.update(flip=True),
        lambda: state.update(fill=-math.inf),
        lambda: monkeypatch.setitem(globals(), "SHIFT", 7),
        lambda: monkeypatch.setitem(globals(), "SHIFT", 2**40 + 1),
    ):
        change()
        check(q, k, v, mod)


def test_the_backward_pass_uses_the_numbers_of_its_own_forward_pass():
    q, k, v = inputs()
    mods = [functools.partial(lambda n, score, *_: score * n, n) for n in (0.5, 1.5, 0.1)]
    outs = [flex_attention(q, k, v, mod) for mod in mods]
    for out, mod in zip(outs, mods, strict=True):
        assert_right(out, q, k, v, mod)


def test_the_backward_pass_is_asked_for_with_the_forward_pass(requests):
    q, k, v = inputs()
    out = flex_attention(q, k, v)
    assert [each["attention"].get("backward") for each in requests] == [True, None]
    out.sum().backward()
    assert len(requests) == 2
    torch.testing.assert_close(
        v.grad.float().sum(2), torch.full_like(v[:, :, 0], 150).float(), rtol=0.01, atol=0
    )


def test_forked_dataloader_workers_make_masks_while_their_parent_attends():
    q, k, v = inputs()
    flex_attention(q, k, v)

    def collate(_):
        return pytorch.create_block_mask(causal, None, None, 150, 150, "cpu").as_tuple()[2:6]

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    for lists in torch.utils.data.DataLoader(range(3), collate_fn=collate, **options):
        lists = [each.to(DEVICE) for each in lists]
        mask = BlockMask.from_kv_blocks(*lists, mask_mod=causal, seq_lengths=(150, 150))
        assert_right(flex_attention(q, k, v, None, mask), q, k, v, None, causal)


def test_a_call_keeps_no_captured_tensor_alive():
    table = [randn(150)]
    gone = weakref.ref(table[0])
    gc.disable()
    try:
        for _ in range(2):
            flex_attention(*inputs(grad=False), lambda score, b, h, q, kv: score + table[0][kv])
        table.clear()
        assert gone() is None
    finally:
        gc.enable()


def test_aux_outputs_and_fully_masked_rows():
    q, k, v = inputs()

    def late(b, h, q, kv):
        return (q >= 20) & (q >= kv)

    out, aux = flex_attention(q, k, v, None, mask_for(late, 150), return_aux=AuxRequest(True, True))
    assert not aux.max_scores.requires_grad
    scores = (q.float() @ k.float().mT / 8).masked_fill(
        ~torch.ones(150, 150, device=DEVICE).tril().bool(), -math.inf
    )
    torch.testing.assert_close(
        aux.max_scores[:, :, 20:], scores.amax(3)[:, :, 20:], atol=1e-3, rtol=1e-3
    )
    assert_right((out, aux.lse), q, k, v, None, late)
    _, aux = flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True))
    assert aux.lse is None and aux.max_scores.shape == (2, 2, 150)


@pytest.mark.parametrize("size", [16, 128, (256, 128)])
def test_block_masks_equal_pytorchs(size):
    document = torch.randint(3, (2, 600), device=DEVICE).sort().values

    def mod(b, h, q, kv):
        return (document[b, q] == document[b, kv]) & (q + 40 * h >= kv)

    mine, theirs = (
        create(mod, 2, 3, 500, 600, DEVICE, size)
        for create in (create_block_mask, pytorch.create_block_mask)
    )
    torch.testing.assert_close(mine.as_tuple()[:-1], theirs.as_tuple()[:-1], rtol=0, atol=0)
    assert mine.mask_mod is mod


def test_full_blocks_may_be_listed_with_the_partial_ones():
    apart, merged = (
        mask_for(causal, 150, BLOCK_SIZE=32, separate_full_blocks=each) for each in (True, False)
    )
    assert merged.full_kv_indices is None
    assert torch.equal(merged.to_dense(), apart.to_dense())
    assert merged.q_num_blocks.tolist() == [[[5, 4, 3, 2, 1]]]
    q, k, v = inputs()
    assert_right(flex_attention(q, k, v, None, merged), q, k, v, None, causal)


def test_the_lists_decide_and_are_read_at_every_call():
    q, k, v = inputs(256)
    counts = torch.ones(1, 1, 4, dtype=torch.int32, device=DEVICE)
    indices = torch.arange(4, device=DEVICE).view(1, 1, 4, 1).repeat(1, 1, 1, 4)
    mask = BlockMask.from_kv_blocks(counts, indices.int(), BLOCK_SIZE=64, compute_q_blocks=False)
    assert_right(
        flex_attention(q, k, v, None, mask), q, k, v, None, lambda b, h, q, kv: q // 64 == kv // 64
    )
    mask.kv_indices, mask.mask_mod = indices * 0, causal
    assert_right(
        flex_attention(q, k, v, None, mask),
        q,
        k,
        v,
        None,
        lambda b, h, q, kv: (kv < 64) & (q >= kv),
    )


def test_pytorchs_one_giant_block_is_no_mask():
    q, k, v = inputs()
    assert_right(flex_attention(q, k, v, None, pytorch._create_empty_block_mask(q, k)), q, k, v)


@pytest.mark.parametrize("size", [8, 100, 8208])
def test_other_block_sizes_are_refused(size):
    with pytest.raises(kcd.Error, match="multiples of 16 from 16 to 8192"):
        mask_for(causal, 150, BLOCK_SIZE=size)
    theirs = pytorch.create_block_mask(causal, None, None, 150, 150, DEVICE, size)
    with pytest.raises(kcd.Error, match="multiples of 16 from 16 to 8192"):
        flex_attention(*inputs(), block_mask=theirs)


def test_pytorchs_settings_reach_the_request(requests):
    q, k, v = inputs(dtype=torch.float32, grad=False)
    flex_attention(q, k, v, kernel_options={"num_warps": 4, "anything": 1})
    torch.set_float32_matmul_precision("high")
    try:
        flex_attention(q, k, v, kernel_options={"BLOCK_M": 16})
    finally:
        torch.set_float32_matmul_precision("highest")
    asked = [
        (each["attention"]["allow_tf32"], each["attention"]["batch_invariant"]) for each in requests
    ]
    assert asked == [(False, False), (True, True)]


def test_autocast_lowers_the_inputs_and_raises_their_gradients():
    q, k, v = inputs(dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = flex_attention(q, k, v.bfloat16())
    plain = flex_attention(q.bfloat16(), k.bfloat16(), v.bfloat16())
    torch.testing.assert_close(
        with_gradients([out], [k, v]), with_gradients([plain], [k, v]), rtol=0, atol=0
    )


def test_deterministic_mode_repeats_gradients_or_says_that_it_cannot(requests):
    q, k, v = inputs(2000 if DEVICE == "cuda" else 40)
    t = torch.ones((), device=DEVICE, requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (with_gradients([flex_attention(q, k, v)], [q, k, v]) for _ in range(2))
        with pytest.raises(kcd.Error, match="`t` is summed in no fixed order"):
            flex_attention(q, k, v, lambda score, *_: score * t).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert requests[0]["attention"]["deterministic"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    q, k, v = inputs()
    slopes = randn(2, grad=True)
    attend = functools.partial(
        flex_attention,
        score_mod=lambda score, b, h, q, kv: score + slopes[h] * (kv - q) / 100,
        block_mask=mask_for(causal, 150),
    )
    seed = torch.randn_like(q)
    expected = torch.autograd.grad(attend(q, k, v), (k, v, slopes), seed)
    checkpoint(attend, q, k, v, use_reentrant=reentrant).backward(seed)
    torch.testing.assert_close((k.grad, v.grad, slopes.grad), expected, rtol=1e-3, atol=1e-3)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(randn(2))
        self.attend = flex_attention
        self.mask = mask_for(causal, 150)

    def bias(self, score, b, h, q, kv):
        return score + self.slopes[h] * (kv - q) / 100

    def forward(self, q, k, v):
        return self.attend(q, k, v, self.bias, self.mask)


def test_a_module_survives_deepcopy_and_save():
    layer, (q, k, v) = Layer(), inputs()
    layer(q, k, v)
    file = io.BytesIO()
    torch.save(layer, file)
    for twin in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        twin.slopes.data.neg_()
        assert_right(twin(q, k, v), q, k, v, twin.bias, causal, learned=[twin.slopes])


@needs_gpu
def test_both_passes_replay_in_a_cuda_graph():
    q, k, v = inputs(512)
    slopes, mask, seed = randn(2), mask_for(causal, 512), randn(2, 2, 512, 64, dtype=q.dtype)

    def step():
        out = flex_attention(q, k, v, lambda s, b, h, q, kv: s + slopes[h] * (kv - q) / 99, mask)
        return out.detach(), *torch.autograd.grad(out, (k, v), seed)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for each in (q, slopes):
        each.data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@needs_gpu
def test_it_runs_on_the_current_stream_in_the_querys_stride_order():
    q, k, v = (randn(2, 150, 2, 64, dtype=torch.bfloat16).transpose(1, 2) for _ in range(3))
    flex_attention(q, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        v.mul_(2)
        out = flex_attention(q, k, v)
        torch.testing.assert_close(out, reference(q, k, v)[0].to(out.dtype), atol=0.03, rtol=0)
    assert out.stride() == q.stride()
    torch.cuda.synchronize()


@needs_gpu
def test_the_daemons_errors_name_the_users_line_and_variable():
    def counts(b, h, q, kv):
        return q - kv

    line = counts.__code__.co_firstlineno
    with pytest.raises(kcd.Error, match=f"test_torch.py, line {line}: a mask mod must give a bool"):
        mask_for(counts, 150)
    short = randn(10)
    flex_attention(*inputs(grad=False), lambda score, b, h, q, kv: score + short[kv])
    with pytest.raises(kcd.Error, match="out of range for dimension 0 of `short`"):
        kcd.check()
