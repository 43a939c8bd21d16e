"""What each benchmark's ratio should reach, and how a run's figures stand to that."""

import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Target:
    row: str
    # The ratio is to the fastest of these. The first must have been measured.
    peers: tuple
    least: float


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
MODELS = ("model-gpt2", "model-llama")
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
    "Models": [
        *(Target(f"{name} step", INDUCTOR, 1 / 1.1) for name in MODELS),
        *(Target(f"{name} step", ("eager",), 1) for name in MODELS),
        *(Target(f"{name} over aot_eager", INDUCTOR, 4) for name in MODELS),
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
    targets = [target for group in GROUPS.values() for target in group]
    standings = [(target, standing(target, costs)) for target in targets]
    absent = [target.row for target, found in standings if not found]
    short = [
        f"short: {target.row} is {found[1]:.3f}x {found[0]}, and should be {target.least:.3g}x"
        for target, found in standings
        if found and not found[1] >= target.least
    ]
    reached = len(targets) - len(absent) - len(short)
    return [
        *short,
        *([f"not measured: {', '.join(dict.fromkeys(absent))}"] if absent else []),
        f"{reached} of {len(targets)} targets are reached",
    ]
