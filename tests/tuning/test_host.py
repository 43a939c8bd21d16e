"""Tuning kernels that really run, on the CPU."""

import json
import logging
import sys

import numpy as np
import pytest

from tests.tuning.support import go_between


def request_for(code, dtype="float32"):
    return {
        "target": "host",
        "tensors": [{"name": "x", "dtype": dtype, "shape": [100000]}],
        "pointwise": {"code": code, "outputs": ["out"]},
    }


@pytest.mark.parametrize(
    ("dtype", "right", "rounded", "wrong"),
    [
        (
            "float32",
            "log(x) * 2",
            "log(x) * 2.0000005",
            [
                "log(x) * 2.001",
                "where(index(0) == 99999, 7.0, log(x) * 2)",
                "where(x < 0, 0.0, log(x) * 2)",
                "where(index(0) == 5, inf, log(x) * 2)",
            ],
        ),
        ("int32", "x * 100000", "x * 100000 + 0", ["x * 100000 + cast(index(0) == 777, int32)"]),
    ],
)
def test_a_candidate_is_dropped_if_it_differs_by_more_than_rounding(
    tuner, daemon, schema, dtype, right, rounded, wrong
):
    def with_impostors(method, _request, _context, ask):
        if method != "CompileCandidates":
            return ask()
        response = schema.CompileCandidatesResponse.FromString(ask())
        del response.candidates[2:]
        for at, code in enumerate([rounded, *wrong]):
            artifact = daemon.compile(request_for(f"out = {code}", dtype)).artifact
            name = response.candidates[1].configuration if at == 0 else code
            response.candidates.add(configuration=name, artifact=artifact)
        response.candidates.add(configuration="failed", failure="the compiler crashed")
        response.candidates.add(configuration="cut", artifact=artifact[:99])
        return response.SerializeToString()

    with go_between(daemon, tuner.folder, with_impostors) as (tuner.env["KCD_ADDRESS"], _):
        file = tuner.write("a.json", request_for(f"out = {right}", dtype))
        candidates = json.loads(tuner.kcdctl("tune", file, "--json"))["candidates"]
    dropped = {each["configuration"]: each["dropped"] for each in candidates if "dropped" in each}
    assert list(dropped) == [*wrong, "failed", "cut"]
    assert all("its `out` is" in dropped[code] for code in wrong)


def show_log():
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("kcd.tuning").setLevel(logging.INFO)


def tune_in_place():
    import kcd

    show_log()
    tensors = [{"name": name, "dtype": "float32", "shape": [300, 1000]} for name in ("x", "out")]
    reduction = {"code": "x = x + 1; out = x / sum(x)", "outputs": ["x", "out"], "dims": [1]}
    kernel = kcd.compile({"target": "host", "tensors": tensors, "reduction": reduction}, tune=True)
    x, around = np.ones((300, 1000), np.float32), np.full((300, 1008), 7, np.float32)
    kernel(x=x, out=around[:, :1000])
    assert (x == 2).all() and (around[:, 1000:] == 7).all()
    np.testing.assert_allclose(around[:, :1000], 1e-3, 1e-6)
    with pytest.raises(kcd.Error, match="compiled for float32"):
        kernel(x=x.astype(np.float64))


def test_tuning_writes_to_none_of_the_callers_tensors(tuner):
    assert " timed " in tuner.run(tune_in_place)


def tune_on_another_order():
    import kcd

    show_log()
    x = np.arange(6 * 8 * 80, dtype=np.float32).reshape(6, 8, 80)[:, :7, :64]
    request = request_for("out = x + 1")
    request["tensors"][0] |= {"shape": x.shape, "strides": [640, 80, 1]}
    for each in (x.transpose(1, 0, 2), x[:1, :1]):
        kernel = kcd.compile(request, tune=True)
        assert (kernel(x=each) == each + 1).all()


def test_a_kernel_is_tuned_on_operands_in_another_order_than_its_example(tuner):
    assert tuner.run(tune_on_another_order).count(" timed ") == 2


def tune_with_a_bad_index():
    import kcd

    request = request_for("out = x[x]", "int32")
    with pytest.raises(kcd.Error, match="out of range") as caught:
        kcd.compile(request, tune=True)(x=np.full(100000, 100000, np.int32))
    assert caught.value.code == "FAULT"


def test_a_fault_while_tuning_is_the_calls_own_and_leaves_no_record(tuner):
    tuner.run(tune_with_a_bad_index)
    assert tuner.kcdctl("tune", "--list", "--json") == ""


def train(bundle):
    """Gives the lines of kcd's log, in deterministic mode and then outside it."""
    import os

    import kcd.torch
    import torch
    from kcd.torch._backend import backend

    def model(x):
        return (x.sin() * 2).softmax(-1)

    show_log()
    if loads := os.path.exists(bundle):
        kcd.load_artifacts(bundle, trust_host_code=True)
    for deterministic in (True, False):
        torch.use_deterministic_algorithms(deterministic)
        x = torch.randn(64, 2000, requires_grad=True)
        compiled = torch.compile(model, backend=backend, mode="max-autotune")
        found, expected = ([y := f(x), *torch.autograd.grad(y, x, x)] for f in (compiled, model))
        torch.testing.assert_close(found, expected)
        assert kcd.torch.explain(compiled, x)["tuning"]
        print("deterministic" if deterministic else "done")
    if not loads:
        kcd.save_artifacts(bundle)


def test_max_autotune_tunes_both_passes_unless_deterministic_and_a_bundle_carries_that(
    tuner, daemon
):
    del tuner.env["LD_LIBRARY_PATH"]
    first = tuner.run(train, "model.bundle").splitlines()
    assert first[0] == "deterministic"
    assert sum(" timed " in line for line in first) >= 2
    daemon.stop()
    second = tuner.run(train, "model.bundle").splitlines()
    assert second == [line for line in first if " timed " not in line]
