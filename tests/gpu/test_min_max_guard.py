"""Code that ptxas gets wrong unless it is guarded (daemon/worker/min_max_guard.h)."""

import pytest

from tests.gpu.fused_case import eager

FUSED = [
    "maximum(maximum(x, -y), z)",
    "minimum(minimum(0 - x, y), z)",
    "where(relu(minimum(x, y)) == y, z, 7)",
    "where(relu(clamp(x, max=5)) == 5, y, z)",
    "where(where(x > -y, x, -y) > z, where(x > -y, x, -y), z)",
]
MODS = [
    {"mask_mod": "maximum(maximum(q_idx - kv_idx, -shift[h]), kv_idx - q_idx) < 9"},
    {"score_mod": "score + maximum(maximum(shift[h], -kv_idx), q_idx - 999) / 64"},
    {"score_mod": "where(relu(minimum(q_idx - kv_idx, shift[h])) == shift[h], score, 0)"},
]


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
@pytest.mark.parametrize("expression", FUSED)
def test_integer_minima_and_maxima_are_eagers(torch, runner, expression, dtype):
    values = torch.arange(-8, 9, dtype=getattr(torch, dtype))
    x, y, z = torch.cartesian_prod(values, values, values).t().contiguous()
    tensors = {"x": x, "y": y, "z": z}
    (result,) = runner.run([expression], **tensors)
    assert torch.equal(result, eager(torch, expression, **tensors))


@pytest.mark.parametrize("mods", MODS, ids=range(len(MODS)))
def test_a_mod_with_them_is_right(torch, case, mods):
    shift = torch.tensor([-4, 3], dtype=torch.int32, device="cuda")
    case(333, 401, captured={"shift": shift}, **mods).check()
