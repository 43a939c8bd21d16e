"""Attention beside FlashAttention 4, FlexAttention and SDPA's backends, on the GPU's time.

The named rows have fixed sizes. Each drawn row follows from its number and $KCD_BENCH_SEED.
"""

import contextlib
import importlib.util
import os
import random
from functools import partial

import kcd.torch
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from tests.bench import targets
from tests.bench.attention_rows import ROWS, drawn
from tests.bench.layers import SEED
from tests.bench.measure import require_close
from tests.bench.sides import Side, give_memory_back, race_apart
from tests.bench.turns import alone
from tests.gpu.attention_case import FUNCTIONS, Case, operands_of

WORKLOADS = (*ROWS, *targets.DRAWN_ATTENTION)
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def as_function(parameters, text, tables):
    names = {name: getattr(torch, name) for name in FUNCTIONS} | tables
    return eval(f"lambda {parameters}: {text}", names) if text else None


def flash4():
    """FlashAttention 4's functions, if it is installed."""
    return importlib.util.find_spec("flash_attn") and importlib.import_module("flash_attn.cute")


def first_of(result):
    return result[0] if isinstance(result, tuple) else result


def row_named(name):
    return ROWS.get(name) or drawn(random.Random(f"{os.environ.get(SEED, 0)} {name}"))


class Request(Side):
    """The two passes from a request, for options that flex_attention does not have."""

    def __init__(self, problem, options, **fields):
        row = problem.row
        tensors = dict(zip(("query", "key", "value"), problem.inputs, strict=True)) | problem.tables
        self.arguments = {name: x.detach() for name, x in tensors.items()}
        attention = {"score_mod": row.score_mod, "mask_mod": row.mask_mod} | options
        request = operands_of(self.arguments) | fields
        self.passes = [
            kcd.compile(request | {"attention": attention | {which: True}})
            for which in ("return_lse", "backward")
        ]
        super().__init__(lambda: self.passes[0](**self.arguments), problem.inputs)

    def both(self):
        out, lse = self.forward()
        return self.passes[1](**self.arguments, out=out, lse=lse, grad_out=self.seed)

    def outcome(self):
        out, _ = self.forward()
        self.draw_seed(out)
        return [out, *self.both()]


class Problem:
    def __init__(self, row):
        self.row, self.tables = row, row.tables(row)

        def tensor(heads, length, dim):
            order = (0, 2, 1, 3) if row.projected else (0, 1, 2, 3)
            x = torch.empty_permuted(
                (row.batch, heads, length, dim), order, dtype=row.dtype, device="cuda"
            )
            return x.normal_().requires_grad_(row.trains)

        self.inputs = [
            tensor(row.heads, row.queries, row.dim),
            tensor(row.key_heads, row.keys, row.dim),
            tensor(row.key_heads, row.keys, row.value_dim),
        ]
        self.leaves = [x for x in (*self.inputs, *self.tables.values()) if x.requires_grad]
        # All sides get this one. masks.py compares it with PyTorch's own.
        mask_mod = as_function("b, h, q_idx, kv_idx", row.mask_mod, self.tables)
        batch = row.batch if "[b," in row.mask_mod else None
        self.for_flex = {
            "score_mod": as_function("score, b, h, q_idx, kv_idx", row.score_mod, self.tables),
            "block_mask": mask_mod
            and kcd.torch.create_block_mask(mask_mod, batch, None, row.queries, row.keys),
            "enable_gqa": row.heads != row.key_heads,
        }

    def sdpa(self, function, backend=None):
        row = self.row
        with sdpa_kernel(backend) if backend else contextlib.nullcontext():
            return function(
                *self.inputs,
                row.attn_mask and row.attn_mask(**self.tables),
                row.dropout,
                row.is_plain and bool(row.mask_mod),
                enable_gqa=row.heads != row.key_heads,
            )

    def flash(self):
        options = self.row.flash or {"causal": bool(self.row.mask_mod)}
        out = flash4().flash_attn_func(*(x.transpose(1, 2) for x in self.inputs), **options)
        return first_of(out).transpose(1, 2)

    def own(self):
        if self.row.options:
            return Request(self, self.row.options)
        if self.row.dropout:
            return Side(partial(self.sdpa, kcd.torch.scaled_dot_product_attention), self.leaves)
        return Side(partial(kcd.torch.flex_attention, *self.inputs, **self.for_flex), self.leaves)

    def peers(self, tuned):
        """Those that can express the row, though some may refuse its sizes."""
        row, functions = self.row, {}
        if "default" in row.peers:
            return {"default": Request(self, {})}

        def flex(mode=None, **options):
            compiled = torch.compile(flex_attention, dynamic=False, mode=mode)
            return partial(compiled, *self.inputs, **self.for_flex, **options)

        if row.is_plain or row.attn_mask:
            theirs = torch.nn.functional.scaled_dot_product_attention
            functions |= {who: partial(self.sdpa, theirs, x) for who, x in BACKENDS.items()}
        if not row.dropout:
            functions["flex"] = flex()
            functions |= {"flex-tuned": flex("max-autotune-no-cudagraphs")} if tuned else {}
        if flash4() and not row.dropout and row.dtype != torch.float32:
            if row.is_plain or row.flash:
                functions["flash4"] = self.flash
            elif len(self.leaves) <= 3:
                functions["flex-flash"] = flex(kernel_options={"BACKEND": "FLASH"})
        wanted = row.peers or functions
        return {who: Side(x, self.leaves) for who, x in functions.items() if who in wanted}

    def check_exactly(self, out):
        """The first and the last queries of the last head, against float64."""
        row, flex = self.row, self.for_flex
        q, k, v = (x.detach()[-1, -1].double() for x in self.inputs)
        b, h = (torch.tensor(size - 1, device="cuda") for size in (row.batch, row.heads))
        keys = torch.arange(row.keys, device="cuda")
        for queries in torch.arange(row.queries, device="cuda").split(200)[
            :: max((row.queries - 1) // 200, 1)
        ]:
            place = b, h, queries[:, None], keys
            scores = q[queries] @ k.T * row.dim**-0.5
            if flex["score_mod"]:
                scores = flex["score_mod"](scores, *place).detach()
            if flex["block_mask"]:
                scores = scores.masked_fill(~flex["block_mask"].mask_mod(*place), -torch.inf)
            require_close("out", out[-1, -1, queries], scores.softmax(1).nan_to_num() @ v, 0.005)

    def check(self, ours, theirs):
        """Against a peer's results and gradients, or with dropout against the same draws."""
        row = self.row
        if row.dropout:
            torch.manual_seed(2)
            case = Case(
                *(x.detach()[:1, :2] for x in self.inputs),
                mask_mod=row.mask_mod,
                captured={"dropout_seed": torch.randint(1 << 62, (1,), device="cuda")},
                options={"dropout": row.dropout},
            )
            actual = [x[:1, :2] for x in ours.outcome()]
            gradients = case.reference(torch.float64, (ours.seed[:1, :2], 0))
            expected = [case.reference(torch.float64)[0], *gradients]
        else:
            actual, expected = ours.outcome(), theirs.outcome()
            self.check_exactly(actual[0])
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            require_close(f"result {at}", *pair, 0.01)


def working(peers):
    """Those that take the problem, each of which has then been compiled."""
    found, refusals = {}, {}
    for who, side in peers.items():
        try:
            side.outcome()
            found[who] = side
        except Exception as error:
            refusals[who] = str(error)[:500]
        give_memory_back()
    assert found, f"no peer takes the row: {refusals}"
    return found


def run(name, tuned, report):
    problem = Problem(row := row_named(name))
    sides = {"kcd": problem.own()}
    sides["kcd"].outcome()
    sides |= (peers := working(problem.peers(tuned)))
    with alone():
        problem.check(sides["kcd"], next(iter(peers.values())))
        line = f"{name:22}"
        for which in ("forward", "both")[: 1 + row.trains]:
            device, host = race_apart({who: getattr(each, which) for who, each in sides.items()})
            report.record(f"{name} {which}", device, "ms")
            report.record(f"{name} {which} host", host, "ms")
            best = min(peers, key=device.get)
            line += (
                f" | {which} {device['kcd']:.3f} ms {device[best] / device['kcd']:.2f}x {best:10}"
            )
        print(line + ("" if name in ROWS else f" {row}"), flush=True)
