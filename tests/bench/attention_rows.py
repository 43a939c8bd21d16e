"""The attention problems that the benchmarks time: those with names, and those from a seed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from tests.bench.sides import DEVICE

CAUSAL = "q_idx >= kv_idx"


@dataclass
class Row:
    """Its mods are texts that both kcd and Python read."""

    batch: int
    heads: int
    queries: int
    dim: int
    # Unless they are given, these are as the queries'.
    keys: int = 0
    key_heads: int = 0
    value_dim: int = 0
    dtype: torch.dtype = torch.bfloat16
    mask_mod: str = ""
    score_mod: str = ""
    # Given the row, what its mods read. Those that require a gradient are learned.
    tables: Callable = lambda _row: {}
    # Given the tables, SDPA's `attn_mask` for the same problem.
    attn_mask: Callable | None = None
    # FlashAttention 4's arguments for the same problem.
    flash: dict | None = None
    dropout: float = 0
    trains: bool = True
    # Whether the heads of one position lie together, as they do after a projection.
    projected: bool = True
    # Fields of the request that flex_attention does not have, and the peers that then count.
    options: dict = field(default_factory=dict)
    peers: tuple = ()

    def __post_init__(self):
        self.keys, self.key_heads = self.keys or self.queries, self.key_heads or self.heads
        self.value_dim = self.value_dim or self.dim

    @property
    def is_plain(self):
        return not self.score_mod and self.mask_mod in ("", CAUSAL)

    def __str__(self):
        sizes = self.batch, (self.heads, self.key_heads), (self.queries, self.keys)
        shape = "x".join(str(x).replace(", ", "/") for x in (*sizes, (self.dim, self.value_dim)))
        parts = shape, str(self.dtype).removeprefix("torch."), self.mask_mod, self.score_mod
        return " ".join(filter(None, parts))


def causal(row):
    return replace(row, mask_mod=CAUSAL)


def window(row, size):
    flash = {"causal": True, "window_size": (size - 1, 0)}
    return replace(row, mask_mod=f"({CAUSAL}) & (q_idx - kv_idx < {size})", flash=flash)


def softcap(row, cap):
    flash = (row.flash or {"causal": bool(row.mask_mod)}) | {"softcap": float(cap)}
    return replace(row, score_mod=f"{cap} * tanh(score / {cap})", flash=flash)


def alibi(row):
    def tables(row):
        return {
            "slopes": torch.exp2(-8 / row.heads * torch.arange(1, row.heads + 1, device=DEVICE))
        }

    return replace(causal(row), score_mod="score + slopes[h] * (kv_idx - q_idx)", tables=tables)


def documents(row, mean=None):
    """Eight of fixed lengths, unless they have a mean length."""

    def tables(row):
        if mean:
            return {"doc": (torch.rand(row.keys, device=DEVICE) < 1 / mean).cumsum(0).int()}
        cuts = torch.tensor([4, 17, 22, 45, 51, 70, 93], device=DEVICE) * row.keys / 100
        return {"doc": torch.bucketize(torch.arange(row.keys, device=DEVICE), cuts).int()}

    return replace(row, mask_mod=f"({CAUSAL}) & (doc[q_idx] == doc[kv_idx])", tables=tables)


def padded(row):
    def tables(row):
        lengths = torch.randint(row.keys // 4, row.keys + 1, (row.batch, 1), device=DEVICE)
        return {"real": torch.arange(row.keys, device=DEVICE) < lengths}

    return replace(
        row, mask_mod="real[b, kv_idx]", tables=tables, attn_mask=lambda real: real[:, None, None]
    )


def biased(row, learned):
    """One that is learned is shared by the batch."""

    def tables(row):
        shape = 1 if learned else row.batch, row.heads, row.queries, row.keys
        return {"bias": torch.randn(shape, device=DEVICE, dtype=row.dtype, requires_grad=learned)}

    text = f"score + bias[{0 if learned else 'b'}, h, q_idx, kv_idx]"
    return replace(row, score_mod=text, tables=tables, attn_mask=lambda bias: bias)


def relative(row):
    def tables(row):
        return {"bias": torch.randn(row.heads, 2 * row.keys, device=DEVICE, requires_grad=True)}

    return replace(row, score_mod=f"score + bias[h, q_idx - kv_idx + {row.keys}]", tables=tables)


def neighbours(row, reach=6):
    """On a square image."""
    side = math.isqrt(row.keys)
    near = "(abs(clamp(q_idx {0} {1}, {2}, {3}) - kv_idx {0} {1}) <= {2})"
    texts = (near.format(how, side, reach, side - 1 - reach) for how in ("//", "%"))
    return replace(row, mask_mod=" & ".join(texts))


def mesh_tables(row):
    """Cells on a 48 x 64 torus, each near itself and its 8 neighbours, and each token's cell."""
    cells = torch.arange(48 * 64, device=DEVICE)

    def adjacent(place, size):
        return (place[:, None] - place[None, :] + 1) % size <= 2

    return {
        "cell": torch.arange(row.keys, device=DEVICE) * len(cells) // row.keys,
        "near": adjacent(cells // 64, 48) & adjacent(cells % 64, 64),
    }


def serving(batch, queries, keys, heads=32, key_heads=8, dim=128):
    return Row(batch, heads, queries, dim, keys, key_heads, trains=False)


HALF, SINGLE = torch.float16, torch.float32
LONG = Row(4, 16, 8192, 128, projected=False)
BERT, GPT2 = Row(256, 12, 128, 64, dtype=HALF), causal(Row(12, 12, 1024, 64))
MESH = Row(
    1, 1, 204458, 64, dtype=HALF, mask_mod="near[cell[q_idx], cell[kv_idx]]", tables=mesh_tables
)
ROWS = {
    "long-dense": LONG,
    "long-causal": causal(LONG),
    "long-window": window(LONG, 1024),
    "long-alibi": alibi(LONG),
    "long-softcap": softcap(causal(LONG), 30),
    "long-documents": documents(LONG),
    "long-decode": replace(serving(16, 1, 16384), projected=False),
    "shape-vit-197": Row(128, 12, 197, 64),
    "shape-vit-577": Row(32, 16, 577, 64),
    "shape-siglip": Row(16, 16, 729, 72),
    "shape-bert-padded": padded(Row(64, 12, 512, 64, dtype=HALF)),
    "shape-bert-128": BERT,
    "shape-swin": biased(Row(2048, 6, 49, 32), learned=True),
    "shape-pair-bias": biased(Row(256, 4, 256, 32), learned=True),
    "shape-full-bias": biased(Row(4, 16, 2048, 64), learned=False),
    "shape-t5": relative(Row(16, 12, 1024, 64)),
    "shape-cross-77": Row(8, 8, 4096, 40, keys=77, dtype=HALF),
    "shape-cross-64": Row(16, 16, 64, 64, keys=4096),
    "shape-flux": Row(1, 24, 4608, 128),
    "shape-video": Row(1, 12, 32760, 128),
    "shape-llama-512": causal(Row(1, 32, 512, 128, key_heads=8)),
    "shape-llama-2k": causal(Row(1, 32, 2048, 128, key_heads=8)),
    "shape-gpt2": GPT2,
    "shape-d96": causal(Row(2, 32, 4096, 96)),
    "shape-d32": Row(4, 16, 4096, 32),
    "shape-mla": causal(Row(2, 32, 4096, 192, value_dim=128)),
    "shape-d256": causal(Row(2, 8, 4096, 256, key_heads=4)),
    "shape-gemma": softcap(window(Row(2, 8, 8192, 256, key_heads=4), 1024), 50),
    "shape-window-128": window(Row(2, 64, 4096, 64, key_heads=8), 128),
    "shape-documents": documents(Row(1, 16, 16384, 128), mean=300),
    "shape-neighbours": neighbours(Row(2, 8, 9216, 64)),
    "shape-float32": causal(Row(8, 8, 1024, 64, dtype=SINGLE)),
    "shape-float32-d16": window(Row(1, 1, 4096, 16, dtype=SINGLE), 128),
    "shape-chunk": serving(1, 128, 32768),
    "shape-draft-32": serving(4, 32, 16384),
    "shape-draft-4": serving(16, 4, 8192),
    "shape-decode-1k": serving(1, 1, 1024),
    "shape-decode-64x2k": serving(64, 1, 2048),
    "shape-decode-256": serving(256, 1, 256, 12, 12, 64),
    "shape-decode-mqa": serving(32, 1, 8192, 64, 1),
    "dropout-bert": replace(BERT, dropout=0.1),
    "dropout-gpt2": replace(GPT2, dropout=0.1),
    "dropout-4k": causal(Row(4, 16, 4096, 128, dropout=0.1, projected=False)),
    "deterministic": replace(causal(LONG), options={"deterministic": True}, peers=("default",)),
    "portable-dense": replace(LONG, options={"portable": True}, peers=("flash2",)),
    "portable-causal": replace(causal(LONG), options={"portable": True}, peers=("flash2",)),
    "mesh": replace(MESH, peers=("flex",)),
}

# From the configurations of public models: heads, heads of keys, and head dim.
DECODERS = [
    *((32, 8, 128), (28, 4, 128), (24, 8, 128), (14, 2, 64), (32, 8, 64), (32, 32, 96)),
    *((16, 8, 256), (8, 1, 256), (64, 8, 64), (40, 40, 128), (32, 32, 80), (16, 16, 64)),
]
ENCODERS = [(6, 6, 64), (12, 12, 64), (16, 16, 64), (16, 16, 72), (16, 16, 80), (24, 24, 128)]


def drawn(rng):
    """A row of up to about two million rows of queries or keys."""
    kind = rng.choice(["decoder", "decoder", "encoder", "encoder", "serving"])
    heads, key_heads, dim = rng.choice(ENCODERS if kind == "encoder" else DECODERS)
    if kind == "serving":
        keys = rng.choice([700, 2048, 5000, 16384, 40000])
        batch = rng.choice([x for x in (1, 3, 8, 32, 64) if x * keys * key_heads < 1 << 21])
        return serving(batch, rng.choice([1, 1, 5, 24, 100, 256]), keys, heads, key_heads, dim)
    lengths = (
        [50, 128, 197, 257, 512, 1025, 1500, 4096]
        if kind == "encoder"
        else [300, 1024, 2048, 3001, 8192]
    )
    length = rng.choice(lengths)
    batch = rng.choice([x for x in (1, 2, 5, 16, 64) if x == 1 or x * length * heads < 1 << 19])
    row = Row(batch, heads, length, dim, key_heads=key_heads, projected=rng.random() < 0.7)
    row.dtype = rng.choice([torch.bfloat16, torch.bfloat16, HALF])
    forms = {
        "encoder": [
            *[lambda: row] * 3,
            lambda: padded(row),
            lambda: biased(row, learned=batch * length > 4096 or rng.random() < 0.5),
            lambda: replace(row, keys=rng.choice([77, 256, 1500])),
        ],
        "decoder": [
            *[lambda: causal(row)] * 3,
            lambda: window(row, rng.choice([128, 512, 4096])),
            lambda: softcap(causal(row), 50),
            lambda: documents(row, mean=rng.choice([200, 1000])),
            lambda: alibi(row),
        ],
    }
    return rng.choice(forms[kind])()
