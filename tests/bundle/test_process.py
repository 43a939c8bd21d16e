"""Processes that save what they used, and others that run from that."""

import json
import os
import sys
import threading

import numpy as np
import pytest

from tests.bundle.model import check_runs_from_its_bundle
from tests.client.user import finish
from tests.support.daemon import BUILD_DIR, SOURCE_DIR

STORED = SOURCE_DIR / "tests/stored"


def scaling(default=2.0, code="out = scale * x", target="host"):
    return {
        "target": target,
        "tensors": [{"name": "x", "dtype": "float32", "shape": [4, 64]}],
        "scalars": [{"name": "scale", "dtype": "float32", "value": default}],
        "pointwise": {"code": code, "outputs": ["out"]},
    }


def python(user, function, *arguments):
    name = function.__name__
    code = f"from tests.bundle.test_process import {name}; {name}(*{arguments!r})"
    return finish(user.start(sys.executable, "-W", "error", "-c", code))


def error_of(function, *arguments, **options):
    import kcd

    with pytest.raises(kcd.Error) as caught:
        function(*arguments, **options)
    return f"{caught.value.code}: {caught.value}"


def use_two_variants(default=2.0, rows=32):
    import kcd

    kernel = kcd.compile(scaling(default))
    x = np.arange(rows * 64, dtype=np.float32).reshape(rows, 64)
    assert (kernel(x=x) == default * x).all()
    assert (kernel(x=x.T) == default * x.T).all()
    return kernel


def save():
    import kcd

    assert "has used no kernel yet" in error_of(kcd.save_artifacts, "used.kcdb")
    use_two_variants()
    use_two_variants()
    assert error_of(kcd.save_artifacts, "no/folder.kcdb").startswith("INVALID_ARGUMENT: no/folder")
    assert kcd.save_artifacts("used.kcdb") == 2


@pytest.fixture
def saved(user):
    """A user with used.kcdb, who has since lost the daemon, the cache and NVRTC."""
    python(user, save)
    user.kill_own_daemons()
    user.env |= {"KCD_CACHE_DIR": user.folder / "empty", "KCD_NVRTC": user.folder / "absent"}
    return user


def train_fused(from_bundle):
    import kcd
    import torch

    def function(x, w):
        return torch.cat([torch.rms_norm(x, w.shape, w), x[:, 3:]], 1)

    if from_bundle:
        kcd.load_artifacts("fused.kcdb", only=True, trust_host_code=True)
    x, w = (torch.randn(*shape, requires_grad=True) for shape in ((5 + from_bundle, 40), (40,)))
    found = (torch.autograd.grad(f(x, w).sum(), [x, w]) for f in (kcd.fuse(function), function))
    torch.testing.assert_close(*found)
    if not from_bundle:
        kcd.save_artifacts("fused.kcdb")


def test_a_fused_function_trains_from_its_bundle_alone_at_another_size(user):
    python(user, train_fused, False)
    user.kill_own_daemons()
    user.env |= {"KCD_CACHE_DIR": user.folder / "empty", "KCD_NVRTC": user.folder / "absent"}
    python(user, train_fused, True)
    assert user.own_daemons() == []


def load_alone():
    import kcd

    refusal = error_of(kcd.load_artifacts, "used.kcdb", only=True)
    assert "FAILED_PRECONDITION: used.kcdb: the bundle holds native code" in refusal
    assert kcd.load_artifacts("used.kcdb", only=True, trust_host_code=True) == 2
    run_alone("runs from its bundles alone")


def run_alone(why):
    import kcd

    threads = [threading.Thread(target=use_two_variants, args=(n, 8 * n)) for n in range(3, 9)]
    for thread in threads:
        thread.start()
    if (child := os.fork()) == 0:
        use_two_variants(-1.5, 100)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    for thread in threads:
        thread.join()

    kernel = use_two_variants()
    out = np.empty((64, 40), np.float32, order="F")
    assert (kernel(x=np.ones((40, 64), np.float32).T, out=out) == 2).all()
    missing = error_of(kernel, x=np.ones((9, 128), np.float32)[:, :64:2])
    assert missing.startswith(
        "NOT_FOUND: the pointwise kernel `out = scale * x` on x float32 [9, 32]"
    )
    assert "a variant there does not serve: it was planned for other sizes or strides" in missing
    missing = error_of(kcd.compile, scaling(code="out = scale + x"))
    assert "used.kcdb" in missing
    assert "no kernel there has this code" in missing
    assert why in missing


def test_a_process_runs_from_a_bundle_with_no_daemon_and_names_what_is_missing(saved):
    python(saved, load_alone)
    saved.env |= {"KCD_BUNDLE": f"{STORED / 'kernels-1.kcdb'}:used.kcdb:", "KCD_TRUST_HOST_CODE": 1}
    python(saved, run_alone, "NVRTC")
    assert saved.own_daemons() == []


def load_and_add():
    import kcd

    kcd.load_artifacts("used.kcdb", trust_host_code=True)
    use_two_variants()
    assert kcd.compile(scaling(code="out = scale + x"))(x=np.ones((1, 1), np.float32)) == 3
    assert kcd.save_artifacts("used.kcdb") == 3


def test_what_a_bundle_lacks_comes_from_the_daemon_and_is_saved_with_the_rest(user):
    python(user, save)
    before = user.status()["requests"]
    python(user, load_and_add)
    assert user.status()["requests"] == before + 1


def load_bad_files():
    import kcd

    good = (STORED / "kernels-1.kcdb").read_bytes()
    cases = {
        b"": "DAMAGED: bad.kcdb: the bundle is cut short",
        good[:-1]: "DAMAGED: bad.kcdb: the bundle is cut short",
        good[:900] + b"\0\1" + good[902:]: "DAMAGED: bad.kcdb: the bundle is damaged",
        good[:8]
        + b"\2"
        + good[9:]: "FAILED_PRECONDITION: bad.kcdb: the bundle has format version 2",
        b"{}": "INVALID_ARGUMENT: bad.kcdb: this is not a kcd bundle",
        (
            STORED / "pointwise-1.kcd"
        ).read_bytes(): "INVALID_ARGUMENT: bad.kcdb: this is one artifact",
    }
    for contents, expected in cases.items():
        with open("bad.kcdb", "wb") as file:
            file.write(contents)
        assert error_of(kcd.load_artifacts, "bad.kcdb", only=True).startswith(expected)
    assert "absent: No such file" in error_of(kcd.load_artifacts, "absent", only=True)
    assert "as a str or a Path" in error_of(kcd.load_artifacts, good)
    assert "pass True or False" in error_of(kcd.load_artifacts, "bad.kcdb", trust_host_code="no")
    use_two_variants()


def test_a_bad_bundle_is_refused_by_name_and_changes_nothing(user):
    python(user, load_bad_files)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"KCD_BUNDLE": "absent.kcdb"}, "KCD_BUNDLE: absent.kcdb: No such file"),
        ({"KCD_BUNDLE_ONLY": "yes"}, "KCD_BUNDLE_ONLY is `yes`; set it to 1 or 0"),
        ({"KCD_BUNDLE_ONLY": "1"}, "no bundle is loaded; name one in KCD_BUNDLE"),
    ],
)
def test_a_mistake_in_the_environment_is_named(user, variables, expected):
    user.env |= variables
    assert expected in user.refusal("run", user.write("scaling.json", scaling()))
    assert user.own_daemons() == []


def correct_the_environment():
    import kcd

    assert "set it to 1 or 0" in error_of(kcd.compile, scaling())
    del os.environ["KCD_BUNDLE_ONLY"]
    use_two_variants()


def test_a_variable_that_a_program_corrects_counts_from_its_next_compile(user):
    user.env["KCD_BUNDLE_ONLY"] = "yes"
    python(user, correct_the_environment)


PROGRAM = r"""
#include <iostream>
#include <kcd/kcd.hpp>

int main(int, char** argv) {
  std::cout << kcd::LoadArtifacts("used.kcdb", {true, true});
  float x[2] = {1, 2};
  float out[2] = {};
  const kcd::Client client;
  client.Compile(argv[1]).Call({kcd::Tensor("x", "float32", x, {1, 2}),
                                kcd::Tensor("out", "float32", out, {1, 2})});
  std::cout << " " << out[1] << " " << kcd::SaveArtifacts("again.kcdb");
  try {
    client.Compile(argv[2]);
  } catch (const kcd::Error& error) {
    std::cout << " " << error.code();
  }
}
"""


def test_a_cpp_program_runs_from_a_bundle_that_python_saved(saved):
    (saved.folder / "main.cc").write_text(PROGRAM)
    library = BUILD_DIR / "lib"
    flags = [f"-I{SOURCE_DIR}/client/cpp/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lkcd"]
    finish(saved.start("c++", "-std=c++17", "main.cc", *flags))
    requests = (json.dumps(each) for each in (scaling(5), scaling(code="out = x")))
    assert finish(saved.start("./a.out", *requests)) == "2 10 1 5"


def test_a_model_trains_in_a_fresh_process_from_its_bundle_alone(package, short_dir):
    contents = check_runs_from_its_bundle("cpu", short_dir)
    assert "the program" in contents
