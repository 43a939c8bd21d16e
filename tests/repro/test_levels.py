import ctypes
import os
import re
import signal

import numpy as np
import pytest

from tests.client.arrays import CuPyArray, install_cupy
from tests.repro.support import code_in, files_in, fused
from tests.support.daemon import SOURCE_DIR, kernel, source


def test_level_0_and_a_refusal_write_nothing(user):
    user.write("refused.json", fused("out = y"))
    user.write("bad.json", source("oops"))
    assert "repro" not in user.refusal("compile", "refused.json")
    user.env["KCD_REPRO_LEVEL"] = 0
    assert "repro" not in user.refusal("compile", "bad.json")
    assert not user.repros.exists()


@pytest.mark.parametrize(
    ("name", "value"),
    [("LEVEL", "5"), ("LEVEL", "all"), ("DIR_SIZE", "big"), ("SHRINK_TIME", "-1")],
)
def test_a_bad_setting_is_named(user, name, value):
    user.env[f"KCD_REPRO_{name}"] = value
    assert f"KCD_REPRO_{name}: " in user.refusal("run", user.write("k.json", fused("out = x")))


def fail_in_a_forked_process():
    import kcd

    kcd.compile(kernel())
    if os.fork() == 0:
        with pytest.raises(kcd.Error, match="oops") as caught:
            kcd.compile(source("__device__ int f() { return oops; }"))
        print(caught.value, flush=True)
        os._exit(0)
    os.wait()


def test_pythons_error_has_the_command_for_any_folder_even_after_a_fork(user):
    user.env["KCD_REPRO_DIR"] = "it's $HOME"
    (repro,) = files_in(user.python(fail_in_a_forked_process))
    assert repro.parent == user.folder / "it's $HOME"
    assert repro.parent.stat().st_mode & 0o777 == 0o700
    assert "daemon_settings" in repro.read_text()


def test_a_folder_that_cannot_be_written_keeps_the_error(user):
    user.env["KCD_REPRO_DIR"] = user.write("bad.json", source("oops"))
    message = user.refusal("compile", "bad.json")
    assert "error: " in message
    assert "No repro was written: " in message


def test_the_folder_keeps_to_its_size_and_spares_failures_and_other_files(user):
    user.env |= {"KCD_REPRO_LEVEL": 3, "KCD_REPRO_SHRINK_TIME": 0, "KCD_REPRO_DIR_SIZE": "16K"}
    (failure,) = files_in(user.refusal("compile", user.write("bad.json", source("oops"))))
    (user.repros / "mine.repro").write_text("x" * 100_000)
    user.kcdctl("compile", *(user.write(f"{n}.json", kernel(n)) for n in range(20)))
    assert 8 << 10 < sum(file.stat().st_size for file in user.stored()) <= 16 << 10
    assert failure.exists() and (user.repros / "mine.repro").exists()
    assert (user.repros / "latest.repro").resolve() in user.stored("before-compile")


def test_a_smaller_repro_never_takes_the_place_of_the_whole_one(user):
    user.write("bad.json", source("oops"))
    (whole,) = files_in(user.refusal("compile", "bad.json"))
    user.env |= {"KCD_REPRO_LEVEL": 2, "KCD_REPRO_DIR_SIZE": whole.stat().st_size * 3 // 2}
    message = user.refusal("compile", "bad.json")
    assert "No smaller repro was written: it needs " in message
    assert user.stored() == files_in(message)


def test_what_a_dead_writer_left_is_removed(user):
    user.repros.mkdir(parents=True)
    old, new, mine = (user.repros / f".tmp-{name}" for name in ("a" * 16, "b" * 16, "mine"))
    for file in (old, new, mine):
        file.touch()
        if file is not new:
            os.utime(file, (0, 0))
    user.refusal("compile", user.write("bad.json", source("oops")))
    assert [file.exists() for file in (old, new, mine)] == [False, True, True]


def launch_and_crash():
    import kcd

    x = np.ones((6, 50), np.float32)
    good = kcd.compile(fused("out = x + 1"))
    for rows in (6, 6, 6, 3):
        good(x=x[:rows] * rows)
    kcd.compile(fused("out = sinh(x)"))(x=x)


def test_level_3_writes_before_each_compile_and_first_launch_and_so_outlives_a_crash(user):
    user.break_the_compiler()
    user.env["KCD_REPRO_LEVEL"] = 3
    user.python(launch_and_crash, status=-signal.SIGILL)
    assert (len(user.stored("before-compile")), len(user.stored("before-launch"))) == (2, 3)
    message = user.refusal("replay", user.repros / "latest.repro")
    assert "it fails: the process that ran the kernel died of SIGILL" in message


def go_wrong_at_the_third_launch():
    import kcd

    request = fused("t = x * s; out = floor(t + 0.5) + y", names="xy")
    rounded = kcd.compile({**request, "scalars": [{"name": "s", "dtype": "float32"}]})
    x, y = np.ones((2, 50, 6), np.float32).transpose(0, 2, 1)
    for _ in range(2):
        rounded(x=x, y=y, s=2.0)
    x[4, 37] = 1000
    with pytest.raises(kcd.Error) as caught:
        rounded(x=x, y=y, s=2.0, out=x)
    print(caught.value)


def test_level_4_checks_every_launch_and_keeps_its_inputs_and_its_artifact(user):
    user.break_the_compiler()
    user.env["KCD_REPRO_LEVEL"] = 4
    message = user.python(go_wrong_at_the_third_launch)
    finding = "1 of the 300 elements checked are wrong: out[4, 37] is 2001.5, and should be 2001\n"
    assert finding in message
    whole, small = files_in(message)
    assert code_in(small).count("floor(") == 1 and "y" not in code_in(small)
    assert "it fails as it was recorded" in user.refusal("replay", small)
    user.move_to_another_machine()
    assert finding in user.refusal("replay", whole, "--trust-host-code")


def go_wrong_in_one_of_many(code, dims):
    import kcd

    x = np.ones((900, 1500), np.float32).T
    x[777, 333] = 1000.5
    try:
        kcd.compile(fused(code, dims=dims, shape=x.shape))(x=x)
    except kcd.Error as error:
        print(error)


def test_level_4_samples_a_large_launch_but_finds_any_nan_and_can_check_it_all(user):
    user.break_the_compiler()
    user.env |= {"KCD_REPRO_LEVEL": 4, "KCD_REPRO_SHRINK_TIME": 0}
    padding = " + x * 0" * 40
    for code, dims, finding in (
        ("out = ceil(x)" + padding, None, "out[777, 333] is nan"),
        (f"out = sum(ceil(x){padding})", [0], "out[333] is nan"),
    ):
        message = user.python(go_wrong_in_one_of_many, code, dims)
        assert finding in message.replace("-nan", "nan")
        assert int(re.search(r"1 of the (\d+) ", message)[1]) < (900 if dims else 900 * 1500) / 2
    user.env["KCD_REPRO_CHECK_ALL"] = 1
    message = user.python(go_wrong_in_one_of_many, "out = floor(x) + x * 0", None)
    assert "1 of the 1350000 elements checked are wrong: out[777, 333] is 1000.5" in message


def test_level_4_can_ignore_outputs_that_are_not_floats(user):
    user.break_the_compiler()
    user.env |= {"KCD_REPRO_LEVEL": 4, "KCD_REPRO_SHRINK_TIME": 0}
    code = "out = amax(x); place = sum(cast(erf(x) * 1000, int64))"
    user.write("k.json", fused(code, ["out", "place"], dims=[1]))
    assert "`place` differs" in user.refusal("run", "k.json")
    user.env["KCD_REPRO_IGNORE_NON_FLOAT"] = 1
    assert "place: int64 [6]" in user.kcdctl("run", "k.json")
    assert "`out` differs" in user.refusal("run", user.write("k.json", fused("out = erf(x)")))


def test_level_4_says_when_it_cannot_check(user):
    user.plug_in_gpus()
    user.env["KCD_REPRO_LEVEL"] = 4
    _, warning = user.start_kcdctl("run", SOURCE_DIR / "examples/saxpy.json").communicate()
    assert "warning: the result is not checked, since a kernel of this kind has no" in warning


def compile_a_model():
    import kcd
    import torch
    from kcd.torch import _backend

    def model(x):
        return torch.erf(x * 2) + 1

    compiled = torch.compile(model, backend=_backend.backend)
    with pytest.raises(kcd.Error) as caught:
        compiled(torch.linspace(-1, 1, 100))
    print(caught.value)


def test_level_4_reaches_the_torch_compile_backend(user):
    user.break_the_compiler()
    user.env |= {"KCD_REPRO_LEVEL": 4, "KCD_REPRO_SHRINK_TIME": 0}
    (repro,) = files_in(user.python(compile_a_model))
    assert "it fails as it was recorded" in user.refusal("replay", repro)


def launch_in_a_capture():
    import kcd

    install_cupy()
    scale = kcd.compile(kernel())
    x, out = (CuPyArray.of(np.ones(1024, np.float32)) for _ in range(2))
    driver = ctypes.CDLL("libcuda.so.1")
    driver.StandInSetCapturing(1)
    scale(x=x, out=out)
    driver.StandInSetCapturing(0)
    # The stand-in's kernels do nothing.
    with pytest.raises(kcd.Error, match=r"out\[0\] is 1, and should be 2.5\n"):
        scale(x=x, out=out)


def test_a_launch_in_a_graphs_capture_is_recorded_but_not_waited_for(user):
    user.plug_in_gpus()
    user.env |= {"KCD_REPRO_LEVEL": 4, "KCD_REPRO_SHRINK_TIME": 0}
    user.python(launch_in_a_capture)
    (repro,) = user.stored("before-launch")
    assert "attachment: input" not in repro.read_text()
    message = user.refusal("replay", *user.stored("wrong-result"))
    assert "it fails as it was recorded" in message
