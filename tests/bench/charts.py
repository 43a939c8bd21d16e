"""Draws the benchmarks' figures, and judges them. It needs no GPU."""

import argparse
import math
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tests.bench.targets import GROUPS, read_costs, standing, verdict

REACHED, SHORT = "#2a6f97", "#c8553d"
PEERS = {
    "inductor": "torch.compile",
    "flex": "FlexAttention",
    "flex-tuned": "FlexAttention, tuned",
    "cudnn": "cuDNN",
    "flash2": "FlashAttention 2",
    "flash4": "FlashAttention 4",
    "flex-flash": "FlexAttention, FLASH",
    "efficient": "SDPA, memory-efficient",
    "default": "kcd's default",
    "sdpa": "SDPA",
    "operator": "one eager operator",
    "inductor-graphs": "torch.compile with CUDA graphs",
    "peer": "the best peer",
    "health": "a health check",
}


def new_axes(title, height):
    axes = Figure(figsize=(8, height), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def ratio_chart(title, rows):
    """Each row is a target, a peer and a ratio. Bars start at 1, where the two are level."""
    axes = new_axes(title, 1 + 0.24 * len(rows))
    finite = [x for target, _, ratio in rows for x in (1, target.least, ratio) if x < math.inf]
    low, high = min(finite), max(finite)
    margin = max(high / low, 1.2) ** 0.08
    for place, (target, _, ratio) in enumerate(rows):
        end = min(ratio, high)
        axes.barh(place, end - 1, 0.7, 1, color=REACHED if ratio >= target.least else SHORT)
        axes.annotate(f"{ratio:.2f}", (1, place), xycoords=("axes fraction", "data"), va="center")
    targets = [target.least for target, _, _ in rows]
    axes.scatter(targets, range(len(rows)), marker="|", color="black", zorder=3)
    axes.axvline(1, color="gray", linewidth=0.8)
    labels = [f"{target.row}, to {PEERS.get(peer, peer)}" for target, peer, _ in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=9)
    axes.set(xscale="log", xlim=(low / margin, high * margin), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5)) if high / low > 4 else MaxNLocator(7, steps=(1, 2, 5))
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("The peer's cost over kcd's. A tick marks the target.")
    return axes.figure


def workers_chart(rates):
    axes = new_axes("Compile rate", 3)
    counts = [*rates]
    axes.plot(counts, [rates[1] * n for n in counts], ":", color="gray", label="In step")
    axes.plot(counts, [*rates.values()], "o-", color=REACHED, label="Measured")
    axes.set(xlabel="Workers", ylabel="Pointwise kernels a second", xticks=counts, ylim=0)
    axes.legend(frameon=False)
    return axes.figure


def draw(costs, folder):
    """Writes a chart for each group of which something was measured."""
    figures = {}
    for title, targets in GROUPS.items():
        if rows := [(each, *found) for each in targets if (found := standing(each, costs))]:
            figures[title] = ratio_chart(title, rows)
    if "workers 1" in costs:
        rows = [row for row in costs if row.startswith("workers ")]
        rates = {int(row.split()[1]): 1e3 / costs[row]["kcd"] for row in rows}
        figures["Compile rate"] = workers_chart(rates)
    Path(folder).mkdir(parents=True, exist_ok=True)
    # Equal figures give equal files.
    with matplotlib.rc_context({"svg.hashsalt": "kcd", "svg.fonttype": "none"}):
        for title, figure in figures.items():
            path = Path(folder) / f"{re.sub('[^a-z]+', '-', title.lower())}.svg"
            figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.bench.charts", description=__doc__)
    parser.add_argument("folder", help="where the charts go")
    parser.add_argument("files", nargs="+", help="from scripts/gpu bench --json")
    arguments = parser.parse_args()
    figures = read_costs(arguments.files)
    draw(figures, arguments.folder)
    print(*verdict(figures), sep="\n")
