"""Masks that keep a band of diagonals are parameters of one kernel. These are bands, or nearly."""

import pytest

MASKS = [
    "q_idx > kv_idx",
    "q_idx == kv_idx - 70",
    "~(kv_idx - 5 > q_idx)",
    "~((q_idx < kv_idx) | (q_idx - kv_idx >= 130))",
    "abs(q_idx - kv_idx) <= 64",
    "abs(kv_idx - q_idx + 9) < width",
    "(q_idx - kv_idx < width) & (kv_idx <= q_idx)",
    "(q_idx > kv_idx) & (q_idx < kv_idx)",
    "q_idx + 5000000000 >= kv_idx",
    "q_idx - 5000000000 >= kv_idx",
    "abs(q_idx - kv_idx) > 64",
    "q_idx + kv_idx < 200",
    "q_idx != kv_idx",
]


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_a_band_keeps_what_its_mask_does(case, mask, portable):
    for width in (-3, 1, 100, 2**62) if "width" in mask else [None]:
        captured = {} if width is None else {"width": width}
        for queries in (3, 333):
            options = {"portable": portable}
            case(queries, 401, mask_mod=mask, captured=captured, options=options).check()
