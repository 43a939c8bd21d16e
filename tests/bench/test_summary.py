"""How figures are judged and drawn. Those here are made up."""

import json

from tests.bench import charts, targets


def costs_of(tmp_path, rows):
    path = tmp_path / "figures.jsonl"
    path.write_text("".join(json.dumps({"name": n, "ms": ms}) + "\n" for n, ms in rows.items()))
    return targets.read_costs([path])


def test_a_row_is_held_to_its_fastest_peer_and_a_missing_one_is_no_pass(tmp_path):
    rows = {
        "long-alibi forward": {"kcd": 1, "flex": 2, "flex-flash": 0.9},
        "long-alibi both": {"kcd": 1, "flex": 1.2},
        "long-window forward": {"kcd": 1},
        "256-kernels": {"kcd": -0.1, "inductor": 20},
    }
    short, absent, count = targets.verdict(costs_of(tmp_path, rows))
    assert short == "short: long-alibi forward is 0.900x flex-flash, and should be 0.98x"
    assert "long-window forward" in absent and "long-alibi both" not in absent
    assert count.startswith("2 of ")


def test_fused_kernels_that_each_pass_can_miss_together(tmp_path):
    costs = costs_of(tmp_path, {row: {"kcd": 1, "inductor": 1} for row in targets.FUSED})
    assert targets.verdict(costs)[0].startswith("short: geometric mean is 1.000x")


def test_the_mean_of_the_layers_is_to_each_rows_best_peer_and_needs_every_row(tmp_path):
    rows = {f"{name} forward": {"kcd": 1, "inductor": 4, "eager": 1.1} for name in targets.LAYERS}
    short = "short: layers forward is 1.100x peer, and should be 1.15x"
    assert targets.verdict(costs_of(tmp_path, rows))[0] == short
    rows.popitem()
    assert "layers forward" not in costs_of(tmp_path, rows)


def test_a_chart_shows_each_ratio_and_marks_one_that_is_short(tmp_path):
    rows = {
        "long-dense forward": {"kcd": 2, "cudnn": 1.8, "flex": 3},
        "drawn-attention-00 forward": {"kcd": 2, "flex": 3},
        "workers 1": {"kcd": 50},
        "workers 2": {"kcd": 26},
    }
    charts.draw(costs_of(tmp_path, rows), tmp_path)
    drawn = {path.stem: path.read_text() for path in tmp_path.glob("*.svg")}
    libraries = drawn.pop("attention")
    assert ">0.90<" in libraries and charts.SHORT in libraries
    flex = drawn.pop("drawn-attention")
    assert ">1.50<" in flex and charts.SHORT not in flex
    assert [*drawn] == ["compile-rate"]
