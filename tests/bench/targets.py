"""What each benchmark's ratio should reach, and how a run's figures stand to that."""

import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

_MOST_NAMED = 40


@dataclass
class Target:
    row: str
    # The ratio is to the fastest of these. The first must have been measured, unless it is "*".
    peers: tuple
    least: float
    # Whether the workload may have no such row, as a drawn layer that does not train.
    optional: bool = False


def both_passes(names, peers, least):
    return [Target(f"{name} {x}", peers, least) for name in names for x in ("forward", "both")]


INDUCTOR = ("inductor",)
SDPA = ("cudnn", "flash2", "efficient")
# Any of these may be absent, since no peer takes every row.
ATTENTION = ("*", "flash4", "flex-flash", "flex", "flex-tuned", *SDPA)
_LONG = "dense causal window alibi softcap documents decode"
_TRAINED_SHAPES = """
    vit-197 vit-577 siglip bert-padded bert-128 swin pair-bias full-bias t5 cross-77 cross-64 flux
    video llama-512 llama-2k gpt2 d96 d32 mla d256 gemma window-128 documents neighbours float32
    float32-d16
"""
_SERVED_SHAPES = "chunk draft-32 draft-4 decode-1k decode-64x2k decode-256 decode-mqa"
_WITH_MODS = "swin pair-bias full-bias t5 gemma float32 float32-d16"
LONG = tuple(f"long-{name}" for name in _LONG.split())
SHAPES = tuple(f"shape-{name}" for name in (_TRAINED_SHAPES + _SERVED_SHAPES).split())
# Those with a score mod, or in float32.
WITH_MODS = ("long-alibi", "long-softcap", *(f"shape-{name}" for name in _WITH_MODS.split()))
DRAWN_ATTENTION = tuple(f"drawn-attention-{number:02}" for number in range(16))
FUSED = (
    *("swiglu", "bias-gelu", "add-transposed", "sin-cos-unaligned"),
    *("permuted-dot", "rmsnorm", "softmax", "column-sum"),
)
FUSED_MEAN = "geometric mean"
PYTORCH = ("inductor", "eager")
LEVEL = 0.98
_TRAINED = """
    layernorm add-rmsnorm qk-norm cross-entropy smoothed-cross-entropy linear-cross-entropy swiglu
    rope-halves rope-pairs adaln groupnorm-silu batchnorm-relu dropout-add-layernorm
    embedding-layernorm window-softmax log-prob upsample-cat pad-roll relu-maxpool mse
    pairwise-distance cumsum
"""
FORWARD_ONLY = ("layer-float8-groups", "layer-foreach-adam", "layer-small-rmsnorm", "layer-argmax")
SERVED = ("long-decode", *(f"shape-{name}" for name in _SERVED_SHAPES.split()))
LAYERS = (*(f"layer-{name}" for name in _TRAINED.split()), *FORWARD_ONLY)
DRAWN = tuple(f"drawn-layer-{number:02}" for number in range(16))
LAYOUTS = ("forward", "input", "weight")
_WIDTHS = (768, 2048, 4096)
PRODUCTS = tuple(f"product-{which}-{width}" for which in LAYOUTS for width in _WIDTHS)
DRAWN_PRODUCTS = tuple(f"drawn-product-{number:02}" for number in range(8))
LINEARS = tuple(f"linear-{kind}-{x}" for kind in ("swiglu", "gelu", "residual") for x in _WIDTHS)
LINEAR_LOSSES = ("linear-loss-llama", "linear-loss-gpt2")
MODELS = tuple(f"model-{name}" for name in ("resnet18", "convnext", "vit", "bert", "t5", "qwen3"))
SMALL_MODEL = "model-qwen3-8-tokens"
_PASSES = ("forward", "both", "fuse forward", "fuse both")
# Each is the geometric mean of one measure over some workloads, against the fastest of some peers.
MEANS = {
    **{f"layers {which}": (LAYERS, which, PYTORCH) for which in _PASSES},
    **{f"drawn {which}": (DRAWN, which, PYTORCH) for which in _PASSES},
    **{
        f"{mean} {which}": (names, which, ATTENTION)
        for mean, names in (
            ("long", LONG),
            ("shapes", SHAPES),
            ("mods", WITH_MODS),
            ("drawn attention", DRAWN_ATTENTION),
        )
        for which in _PASSES[:2]
    },
    "products": (PRODUCTS, "time", ("cublas",)),
    "drawn products": (DRAWN_PRODUCTS, "time", ("cublas",)),
    **{f"linears {which}": (LINEARS, which, INDUCTOR) for which in _PASSES[:2]},
    "models step": (MODELS, "step", PYTORCH),
    "models host": (MODELS, "host", INDUCTOR),
}


def level_rows(names, peers, frontend=""):
    return [
        Target(
            f"{name} {frontend}{which}", peers, LEVEL, optional=name.startswith("drawn") and both
        )
        for name in names
        for both, which in enumerate(_PASSES[: 1 + (name not in FORWARD_ONLY + SERVED)])
    ]


def layer_targets(names, mean, frontend=""):
    means = both_passes([f"{mean} {frontend}".strip()], ("peer",), 1.15)
    return level_rows(names, PYTORCH, frontend) + means


SOONER = {
    "first-forward-cold": 15,
    "new-mask": 10,
    **{f"new-{name}-forward": 3.5 for name in ("score-mod", "alibi", "softcap")},
    **{f"new-{name}-training": 9 for name in ("score-mod", "alibi", "softcap")},
    "first-forward-warm-cache": 40,
    "new-pointwise": 16,
    "new-softmax": 12,
    "256-kernels": 9,
    "pool-memory": 1 / 0.4,
    "host-attention": 1 / 0.6,
    "host-pointwise": 1 / 0.4,
    "mesh-mask cold": 10,
    "mesh-mask warm": 1,
    "tuning-causal": 5,
}
GROUPS = {
    "Time to a result": [
        *(Target(row, INDUCTOR, least) for row, least in SOONER.items()),
        Target("memory-hit", ("health",), 1 / 4),
    ],
    "Warm calls": [
        *(Target(row, ("sdpa",), LEVEL) for row in ("host-attention", "host-attention-both")),
        Target("host-fuse", ("operator",), LEVEL),
        Target("host-fuse-module", INDUCTOR, LEVEL),
        Target("host-generate", ("sdpa",), 1.05),
    ],
    "Attention": [
        *level_rows([*LONG, *SHAPES, "mesh"], ATTENTION),
        *both_passes(["long"], ("peer",), 1.2),
        *both_passes(["shapes"], ("peer",), 1.15),
        *both_passes(["mods"], ("peer",), 1.3),
    ],
    "Drawn attention": [
        *level_rows(DRAWN_ATTENTION, ATTENTION),
        *both_passes(["drawn attention"], ("peer",), 1.15),
    ],
    "Attention's other forms": [
        *both_passes(["packed-short", "packed-long"], ("flash4", "flash2"), LEVEL),
        *(Target(f"paged-mixed-{pool}", ("flash2", "flash4"), 0.95) for pool in ("262k", "1m")),
        *(Target(f"decode-{name}", ("sdpa",), 0.95) for name in ("1x128k", "paged")),
        *(Target(f"decode-{name}", ("flex", "flex-tuned"), 1) for name in ("1x128k", "paged")),
        *both_passes(["dropout-bert", "dropout-gpt2", "dropout-4k"], SDPA, 1),
        *both_passes(["wide-512"], ("sdpa",), 2),
        *(Target(f"float8-{name}", ("kcd bfloat16",), 1.45) for name in ("dense", "causal")),
        Target("float8-cache", ("kcd bfloat16",), 1.7),
        # That is 0.9 for a backward pass that takes three quarters of the time.
        Target("deterministic both", ("default",), 0.925),
        *both_passes(["portable-dense", "portable-causal"], ("flash2",), LEVEL),
    ],
    "Pointwise and reductions": [
        *(Target(row, INDUCTOR, 0.97) for row in FUSED),
        Target(FUSED_MEAN, INDUCTOR, 1.05),
    ],
    "Layers": layer_targets(LAYERS, "layers"),
    "Layers through fuse": layer_targets(LAYERS, "layers", "fuse "),
    "Drawn layers": layer_targets(DRAWN, "drawn") + layer_targets(DRAWN, "drawn", "fuse "),
    "Matrix products": [
        *(Target(f"{name} time", ("cublas",), 0.9) for name in PRODUCTS + DRAWN_PRODUCTS),
        *(Target(mean, ("peer",), 0.97) for mean in ("products", "drawn products")),
        *level_rows(LINEARS, INDUCTOR),
        *both_passes(["linears"], ("peer",), 1.08),
        *(
            Target(f"{name} {frontend}{measure}", INDUCTOR, least)
            for name in LINEAR_LOSSES
            for frontend in ("", "fuse ")
            for measure, least in (("both", 1.1), ("peak", 3))
        ),
    ],
    "Models": [
        *(Target(f"{name} step", PYTORCH, LEVEL) for name in MODELS),
        Target("models step", ("peer",), 1.05),
        *(Target(f"{name} peak", INDUCTOR, LEVEL) for name in MODELS),
        Target("models host", ("peer",), 1.3),
        *(Target(f"{SMALL_MODEL} {x}", ("inductor-graphs",), LEVEL) for x in ("step", "host")),
    ],
}


def read_costs(paths):
    """Each row's cost for kcd and its peers, from Report's files. The last of a name counts."""
    rows = [json.loads(line) for path in paths for line in Path(path).read_text().splitlines()]
    costs = {row["name"]: row.get("ms") or row["costs"] for row in rows}
    if all(row in costs for row in FUSED):
        costs[FUSED_MEAN] = {
            who: statistics.geometric_mean(costs[row][who] for row in FUSED)
            for who in ("kcd", *INDUCTOR)
        }
    for mean, (names, measure, peers) in MEANS.items():
        first = measure.replace("both", "forward")
        found = [costs[row] for name in names if (row := f"{name} {measure}") in costs]
        if found and all(f"{name} {first}" in costs for name in names):
            ratios = (
                min(each[who] for who in peers if who in each) / each["kcd"] for each in found
            )
            costs[mean] = {"kcd": 1, "peer": statistics.geometric_mean(ratios)}
    return costs


def standing(target, costs):
    """The fastest peer and kcd's ratio to it, or None if that was not measured."""
    found = costs.get(target.row, {})
    measured = [who for who in target.peers if who in found]
    if not measured or target.peers[0] not in ("*", measured[0]):
        return None
    peer = min(measured, key=found.get)
    # A difference of two times can be 0 or less.
    return peer, found[peer] / found["kcd"] if found["kcd"] > 0 else math.inf


def verdict(costs):
    """Lines that name each target that is missed, and those that were not measured."""
    targets = [x for group in GROUPS.values() for x in group if x.row in costs or not x.optional]
    standings = [(target, standing(target, costs)) for target in targets]
    absent = [target.row for target, found in standings if not found]
    short = [
        f"short: {target.row} is {found[1]:.3f}x {found[0]}, and should be {target.least:.3g}x"
        for target, found in standings
        if found and not found[1] >= target.least
    ]
    reached = len(targets) - len(absent) - len(short)
    names = [*dict.fromkeys(absent)]
    names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"] * (len(names) > _MOST_NAMED)
    return [
        *short,
        *(
            f"{mean}: {costs[mean]['peer']:.3f}x in geometric mean"
            for mean in MEANS
            if mean in costs
        ),
        *([f"not measured: {', '.join(names)}"] if absent else []),
        f"{reached} of {len(targets)} targets are reached",
    ]
