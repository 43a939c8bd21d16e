"""What a pointwise kernel or a reduction writes where it meets a fault."""

import math

import pytest

from tests.gpu.fused_case import FLOATS


def run_faulty(torch, kcd, runner, expressions, shapes, dtype, dims=None, **tensors):
    """The outputs are passed in, since on the host the faulty call itself raises."""
    tensors = {name: runner.place(tensor) for name, tensor in tensors.items()}
    outputs = {
        f"out{at}": torch.zeros(shape, dtype=dtype, device=runner.device)
        for at, shape in enumerate(shapes)
    }
    code = "\n".join(f"{name} = {text}" for name, text in zip(outputs, expressions, strict=True))
    kernel = runner.compile(code, tensors | outputs, list(outputs), dims)
    with pytest.raises(kcd.Error) as caught:
        kernel(**tensors, **outputs)
        kcd.check()
    assert caught.value.code == "FAULT"
    return [each.cpu().double() for each in outputs.values()]


@pytest.mark.parametrize("dtype", [*FLOATS, "float8_e4m3fn"])
def test_the_floats_that_a_fault_reaches_are_nan_and_no_others(torch, kcd, runner, dtype):
    table, ids, n = torch.tensor([1.0, 2, 3]), torch.tensor([0, 3, 2]), torch.tensor([2, 0, 4])
    nan = math.nan
    cases = {
        "table[ids]": [1, nan, 3],
        "clamp(table[ids], 0, 2)": [1, nan, 2],
        "where(table[ids] > 2, 5.0, 6.0)": [6, nan, 5],
        "isnan(table[ids])": [0, nan, 0],
        "table[ids] ** 0": [1, nan, 1],
        "8 // n": [4, nan, 2],
        "table[8 % n]": [1, nan, 1],
        "where(ids < 3, table[ids], 7)": [1, 7, 3],
        "ids * 2.0": [0, 6, 4],
    }
    shapes, tensors = [[3]] * len(cases), {"table": table, "ids": ids, "n": n}
    results = run_faulty(torch, kcd, runner, cases, shapes, getattr(torch, dtype), **tensors)
    want = {text: torch.tensor(values).double() for text, values in cases.items()}
    torch.testing.assert_close(dict(zip(cases, results, strict=True)), want, equal_nan=True)


@pytest.mark.parametrize(("length", "dim"), [(5, 1), (300_000, 1), (3000, 0)])
def test_a_fault_makes_its_whole_row_nan_through_any_reduction(torch, kcd, runner, length, dim):
    ids = torch.zeros(9, length, dtype=torch.int64)
    ids[4, length // 2] = -3
    ids = ids if dim else ids.T.contiguous()
    names = ["sum", "amax", "amin", "argmax", "any", "std"]
    expressions = [f"{name}(table[ids])" for name in names] + ["ids + sum(table[ids] > 0)"]
    shapes = [[9]] * len(names) + [ids.shape]
    tensors = {"table": torch.ones(2), "ids": ids}
    *reduced, whole = run_faulty(
        torch, kcd, runner, expressions, shapes, torch.float32, [dim], **tensors
    )
    faulty = torch.arange(9) == 4
    for name, got in zip(names, reduced, strict=True):
        assert torch.equal(got.isnan(), faulty), name
    assert torch.equal(whole.isnan(), faulty.unsqueeze(dim).expand_as(ids))


@pytest.mark.parametrize(
    "call",
    ["threshold(x, {}, 1)", "threshold(x, 1, {})", "hardtanh(x, 0, {})", "add(x, x, alpha={})"],
)
def test_a_parameter_that_does_not_fit_an_integer_dtype_is_an_error(torch, kcd, runner, call):
    x = runner.place(torch.tensor([-3, 50], dtype=torch.int8))
    with pytest.raises(kcd.Error, match="does not fit int8"):
        runner.compile(f"out = {call.format(300)}", {"x": x})
    scalars = [{"name": "n", "dtype": "int64"}]
    by_scalar = runner.compile(f"out = {call.format('n')}", {"x": x}, scalars=scalars)
    z = torch.tensor(2, device=runner.device)
    by_tensor = runner.compile(f"out = {call.format('z')}", {"x": x, "z": z})
    want = eval(call.format(2), vars(torch) | vars(torch.nn.functional) | {"x": x})
    assert torch.equal(by_scalar(x=x, n=2), want) and torch.equal(by_tensor(x=x, z=z), want)
    for launch in (lambda: by_scalar(x=x, n=300), lambda: by_tensor(x=x, z=z + 298)):
        with pytest.raises(kcd.Error, match="does not fit int8"):
            launch()
            kcd.check()
