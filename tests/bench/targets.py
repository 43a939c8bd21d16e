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
    # The ratio is to the fastest of these. The first must have been measured.
    peers: tuple
    least: float
    # Whether the workload may have no such row, as a drawn layer that does not train.
    optional: bool = False


def both_passes(names, peers, forward, backward=None):
    return [
        Target(f"{name} {which}", peers, least)
        for name in names
        for which, least in (("forward", forward), ("backward", backward or forward))
    ]


INDUCTOR = ("inductor",)
FLEX = ("flex", "flex-tuned")
DROPOUT = ("dropout-bert", "dropout-gpt2", "dropout-4k")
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
LAYERS = (*(f"layer-{name}" for name in _TRAINED.split()), *FORWARD_ONLY)
DRAWN = tuple(f"drawn-{number:02}" for number in range(16))
MODELS = tuple(f"model-{name}" for name in ("resnet18", "convnext", "vit", "bert", "t5", "qwen3"))
SMALL_MODEL = "model-qwen3-8-tokens"
_PASSES = ("forward", "both", "fuse forward", "fuse both")
# Each is the geometric mean of one measure over some workloads, against the fastest of some peers.
MEANS = {
    **{f"layers {which}": (LAYERS, which, PYTORCH) for which in _PASSES},
    **{f"drawn {which}": (DRAWN, which, PYTORCH) for which in _PASSES},
    "models step": (MODELS, "step", PYTORCH),
    "models host": (MODELS, "host", INDUCTOR),
}


def layer_targets(names, mean, frontend=""):
    rows = [
        Target(f"{name} {frontend}{which}", PYTORCH, LEVEL, optional=(name in DRAWN and both))
        for name in names
        for both, which in enumerate(("forward", "both")[: 1 + (name not in FORWARD_ONLY)])
    ]
    return rows + [Target(f"{mean} {frontend}{x}", ("peer",), 1.15) for x in ("forward", "both")]


SOONER = {
    "first-forward-cold": 3,
    "new-alibi-forward": 2,
    "new-softcap-forward": 2,
    "new-alibi-training": 3.5,
    "new-softcap-training": 3.5,
    "first-forward-warm-cache": 20,
    "new-pointwise": 5,
    "256-kernels": 4,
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
    "Attention beside FlexAttention": [
        *both_passes(["dense", "causal", "dense-d64", "causal-d64"], FLEX, 1),
        *both_passes(["window", "alibi", "softcap", "documents"], FLEX, 1.25, 1.2),
        *both_passes(["causal-1k", "causal-2k", "causal-gqa"], FLEX, 1.1),
        *both_passes(["causal-d256", "mesh"], FLEX, 1),
        *both_passes(["causal-blocks64"], ("flex-tuned",), 1),
        *(Target(f"decode-{name}", FLEX, 1) for name in ("16x16k", "1x128k", "paged")),
    ],
    "Attention beside libraries": [
        *both_passes(["dense", "causal"], ("cudnn",), 0.97, 0.95),
        *both_passes(["portable-dense", "portable-causal"], ("flash2",), 0.85),
        *both_passes(DROPOUT, ("cudnn", "flash2", "efficient"), 1),
        *(Target(f"decode-{name}", ("sdpa",), 0.95) for name in ("16x16k", "1x128k")),
    ],
    "Pointwise and reductions": [
        *(Target(row, INDUCTOR, 0.97) for row in FUSED),
        Target(FUSED_MEAN, INDUCTOR, 1.05),
    ],
    "Layers": layer_targets(LAYERS, "layers"),
    "Layers through fuse": layer_targets(LAYERS, "layers", "fuse "),
    "Drawn layers": layer_targets(DRAWN, "drawn") + layer_targets(DRAWN, "drawn", "fuse "),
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
            ratios = (min(each[who] for who in peers) / each["kcd"] for each in found)
            costs[mean] = {"kcd": 1, "peer": statistics.geometric_mean(ratios)}
    return costs


def standing(target, costs):
    """The fastest peer and kcd's ratio to it, or None if that was not measured."""
    found = costs.get(target.row, {})
    if target.peers[0] not in found:
        return None
    peer = min((who for who in target.peers if who in found), key=found.get)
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
