"""The benchmark's layers and models run, at tiny sizes, with aot_eager in Inductor's place.

KCD_TEST_BENCH=all runs every one.
"""

import os
import random
from unittest import mock

import pytest
import torch

from tests.bench import attention_rows, layer_kinds, layers, models, products, sides, targets
from tests.bench.measure import Report

pytest_plugins = ["tests.gpu.backend_support"]
pytestmark = pytest.mark.usefixtures("backend")

EVERYTHING = os.environ.get("KCD_TEST_BENCH") == "all"


def costs_of(suite, name, folder):
    with mock.patch.object(suite, "alone", wraps=suite.alone) as alone:
        suite.run(name, False, Report(folder / "figures"), tiny=True, peer="aot_eager")
    # A workload gets one turn.
    alone.assert_called_once()
    return targets.read_costs([folder / "figures"])


def test_the_targets_name_every_workload():
    kinds = {f"layer-{name}": each.trains for name, each in layer_kinds.LAYERS.items()}
    assert [*kinds] == [*targets.LAYERS] and len(kinds) == 26
    assert [name for name, trains in kinds.items() if not trains] == [*targets.FORWARD_ONLY]
    assert [*models.WORKLOADS] == [*targets.MODELS, targets.SMALL_MODEL]
    rows = {
        x: attention_rows.ROWS[x] for x in attention_rows.ROWS if x.startswith(("long", "shape"))
    }
    assert [*rows] == [*targets.LONG, *targets.SHAPES]
    assert [name for name, row in rows.items() if not row.trains] == [*targets.SERVED]
    with_mods = [name for name, row in rows.items() if row.score_mod or row.dtype == torch.float32]
    assert with_mods == [*targets.WITH_MODS]


@pytest.mark.parametrize(
    "name", layers.WORKLOADS[: None if EVERYTHING else len(targets.LAYERS) + 2]
)
def test_a_layer_is_right_on_both_of_kcds_sides(name, tmp_path):
    costs = costs_of(layers, name, tmp_path)
    assert costs[f"{name} forward"].keys() == {"kcd", "inductor", "eager"}
    assert costs[f"{name} fuse forward host"]["kcd"] > 0


@pytest.mark.parametrize("name", models.WORKLOADS if EVERYTHING else [targets.SMALL_MODEL])
def test_a_model_is_right(name, tmp_path):
    pytest.importorskip("timm" if models.WORKLOADS[name].func is models.vision else "transformers")
    assert costs_of(models, name, tmp_path)[f"{name} step"]["kcd"] > 0


def test_a_linear_loss_is_right_on_both_of_kcds_sides(tmp_path):
    assert [*products.LOSS_SIZES] == [*targets.LINEAR_LOSSES]
    sizes = {"tokens": 9, "width": 16, "classes": 77}
    products.linear_loss("loss", Report(tmp_path / "figures"), sizes, "aot_eager")
    assert {"loss both", "loss fuse both"} <= targets.read_costs([tmp_path / "figures"]).keys()


def test_a_seed_decides_a_drawn_row_and_seeds_differ():
    rows = [
        (kind, x.sizes)
        for seed in (1, *range(40))
        for x, kind in [layers.drawn(random.Random(seed))]
    ]
    assert rows[0] == rows[2] and len({kind for kind, _ in rows}) > 15


def test_a_wrong_result_is_not_timed():
    right = [torch.ones(4)]
    with pytest.raises(AssertionError, match=r"off by 0\.1"):
        sides.require_right("it", [right[0] * 1.1], right, lambda: right)
    with pytest.raises(AssertionError, match="off by nan"):
        sides.require_right("it", [right[0] * torch.nan], right, lambda: right)
