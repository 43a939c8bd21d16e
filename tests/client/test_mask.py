"""kcdctl mask, beside masks that NumPy evaluates at every position."""

import numpy as np
import pytest

from tests.support.daemon import SOURCE_DIR, example, kernel

DOCUMENT = np.repeat(np.arange(4), [70, 200, 33, 197])
MASKS = {
    "q_idx >= kv_idx": lambda q, kv: q >= kv,
    "(q_idx - kv_idx) // 50 % 4 == h": lambda q, kv: (q - kv) // 50 % 4 == 1,
    "doc[q_idx] == doc[kv_idx]": lambda q, kv: DOCUMENT[q] == DOCUMENT[kv],
    "q_idx * 7 + b == kv_idx * 9 + n": lambda q, kv: q * 7 + 2 == kv * 9 + 300,
    "sqrt(q_idx * kv_idx) < 99.5": lambda q, kv: np.sqrt(q * kv) < 99.5,
}


def builder(mask_mod, shape=(3, 2, 500, 410), block_size=(32, 16)):
    return {
        "tensors": [{"name": "doc", "dtype": "int32", "shape": [500]}],
        "scalars": [{"name": "n", "dtype": "int32"}],
        "build_block_mask": {"mask_mod": mask_mod, "shape": shape, "block_size": block_size},
    }


@pytest.mark.parametrize("mask_mod", MASKS)
def test_the_drawing_and_its_sparsity_are_exact(user, mask_mod):
    np.save(user.folder / "doc.npy", DOCUMENT)
    flags = ["--in", "doc=doc.npy", "--scalar", "n=300", "--batch", "2", "--head", "1"]
    _, *drawing, legend = user.kcdctl(
        "mask", user.write("m.json", builder(mask_mod)), *flags
    ).splitlines()

    kept = MASKS[mask_mod](*np.ogrid[:500, :410])
    blocks = [[kept[q : q + 32, k : k + 16] for k in range(0, 410, 16)] for q in range(0, 500, 32)]
    cells = [["██" if x.all() else "░░" if x.any() else " ·" for x in row] for row in blocks]
    assert drawing == ["".join(row) for row in cells]
    assert legend.endswith(f"sparsity {100 * np.mean(np.array(cells) == ' ·'):.1f}%")
    assert user.own_daemons() == []


def test_the_manuals_drawing_is_that_of_an_attention_request(user):
    request = example("causal.json")
    request["attention"]["mask_mod"] = "0 <= q_idx - kv_idx < 384"
    for tensor in request["tensors"]:
        tensor["shape"][2] = 1024
    drawn = user.kcdctl("mask", user.write("m.json", request))
    assert f"```\n{drawn}```" in (SOURCE_DIR / "docs/attention.md").read_text()


def test_a_huge_mask_is_sampled_and_says_so(user):
    request = builder("q_idx >= kv_idx", (1, 1, 10**9, 10**9), [128])
    lines = user.kcdctl("mask", user.write("m.json", request)).splitlines()
    assert len(lines) == 34
    assert lines[-1].endswith("(from a sample)")
    assert float(lines[-1].split("sparsity ")[1].split("%")[0]) == pytest.approx(50, abs=1)


def test_what_cannot_be_drawn_is_refused_with_the_cure(user):
    np.save(user.folder / "doc.npy", DOCUMENT[:100])
    for request, flags, message in [
        (kernel(), [], "this request has no mask"),
        (builder("doc[q_idx] > 0"), [], "pass --in doc=FILE.npy"),
        (builder("q_idx > n"), [], "pass --scalar n=VALUE"),
        (builder("q_idx - kv_idx"), [], "a mask mod must give a bool"),
        (builder("q_idx > kv_indx"), [], "did you mean `kv_idx`?"),
        (builder("True"), ["--head", "2"], "no --batch 0 --head 2 in a batch of 3 with 2 heads"),
        (builder("True", (1, 1, 0, 5)), [], "there are 0 queries"),
        (builder("True", block_size=[100]), [], "multiples of 16"),
        (builder("doc[q_idx] > 0"), ["--in", "doc=doc.npy"], "out of range for dimension 0"),
    ]:
        assert message in user.refusal("mask", user.write("m.json", request), *flags)
