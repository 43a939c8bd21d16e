from tests.repro.support import code_in, files_in, fused
from tests.repro.test_levels import go_wrong_at_the_third_launch
from tests.support import manual

TRAIN = f"""
import kcd, numpy as np
kcd.compile({fused("out = erf(x) + 1", shape=[1])})(x=np.ones(1, np.float32))
"""
SPILLING = """__global__ void __launch_bounds__(1024, 2) k(volatile float* x) {
  float v[90]; _Pragma("unroll") for (int i = 0; i < 90; ++i) v[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 90; ++i) x[i] = v[i];
}
"""


def test_a_failed_compile_names_its_repro_as_shown(user):
    first, _, last = manual.output("repros.md", "A repro was written").splitlines()
    (user.folder / "k.cu").write_text("__global__ void k() { x = 1; }\n")
    lines = user.refusal("compile", "k.cu", "--target", "sm_90a").splitlines()
    assert lines[0] == first
    without_digest = last.replace("/home/me", str(user.folder)).rpartition("-")[0]
    assert lines[-1].rpartition("-")[0] == without_digest


def test_a_wrong_result_is_reported_as_shown(user):
    user.break_the_compiler()
    user.env.update(KCD_REPRO_LEVEL=4, KCD_REPRO_SHRINK_TIME=0)
    assert manual.output("repros.md", "should be") in user.python(go_wrong_at_the_third_launch)


def test_a_script_leaves_a_repro_that_replays_and_shrinks(user):
    replay, minify, train = manual.example("repros.md", "python train.py").splitlines()
    user.break_the_compiler()
    user.env["KCD_REPRO_SHRINK_TIME"] = 0
    (user.folder / "train.py").write_text(TRAIN)
    (repro,) = files_in(user.shell(train, 1))
    repro.rename(user.folder / "REPRO")
    assert "it fails as it was recorded" in user.shell(replay, 1)
    user.shell(minify)
    assert code_in(user.folder / "small.repro") == "out = erf(x)"


def test_a_kernel_shrinks_to_what_spills(user):
    (user.folder / "big.cu").write_text(SPILLING + "__global__ void other(int* y) { *y = 1; }\n")
    user.shell(manual.example("repros.md", "grep -q spills"))
    assert (user.folder / "small.cu").read_text() == SPILLING
