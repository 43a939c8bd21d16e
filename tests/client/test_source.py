"""CUDA source from files, and its launches on the stand-in driver."""

import json
import shutil

import kcd
import numpy as np
import pytest

from tests.client.arrays import CuPyArray, install_cupy, take_log
from tests.client.user import finish
from tests.support.daemon import BUILD_DIR, SOURCE_DIR, WITHOUT_LANDLOCK, example, source
from tests.support.users import needs_root

PROJECT = {
    "src/main.cu": """#include "a/one.h"
# include /* why not */ "b/two.h"
#include <lib/deep.h>
// #include "unused.h"
static_assert(sizeof(R"(
#include "unused.h"
)") == 1'0 + 12, "");
template <int n> __global__ void k(int* x) { *x = kOne + kTwo + kShared + kDeep + n + EXTRA; }
""",
    "src/unused.h": "",
    "src/a/one.h": '#include "value.h"\n#include "../../shared.h"',
    "src/a/value.h": "constexpr int kOne = 100000;",
    "src/b/two.h": '#if __has_include("value.h")\n#include "value.h"\n#endif\n'
    '#include "../a/one.h"',
    "src/b/value.h": "// café\nconstexpr int kTwo = 20000;",
    "shared.h": "constexpr int kShared = 3000;",
    "third party/lib/deep.h": '#include "./deeper.h"',
    "third party/lib/deeper.h": '#include "deep.h"\nconstexpr int kDeep = 400;',
}


def compile_project(user, name, encoding, newline):
    for path, text in PROJECT.items():
        file = user.folder / name / path
        file.parent.mkdir(parents=True, exist_ok=True)
        guard = "#pragma once\n" if path.endswith(".h") else ""
        file.write_text(guard + text, encoding, newline=newline)
    printed = user.kcdctl(
        *("compile", f"{name}/src/main.cu", "--target=9.0", "-I", f"{name}/third party", "--ptx"),
        *("--name", "k<50>", "--option=-DEXTRA=6", "-o", "k.kcd", "--json"),
    )
    return json.loads(printed)["sha256"]


def test_a_files_includes_are_gathered_as_a_compiler_would_find_them(user):
    first = compile_project(user, "here", "utf-8", "\n")
    assert "k<50> is _Z1kILi50EEvPi" in user.kcdctl("inspect", "k.kcd", "--dump", "dump")
    assert "123456" in (user.folder / "dump/source.ptx").read_text()
    assert not (user.folder / "dump/source.include/unused.h").exists()
    for encoding in ("utf-16", "utf-8-sig"):
        assert compile_project(user, encoding, encoding, "\r\n") == first
    assert compile_project(user, "mac", "utf-8", "\r") == first
    assert user.status()["compiles"] == 1


def test_a_request_file_gets_the_files_that_its_code_includes(user):
    user.plug_in_gpus()
    request = example("saxpy.json")
    (user.folder / "saxpy.cu").write_text(request["source"]["code"])
    request["source"]["code"] = '#include "../saxpy.cu"'
    assert user.kcdctl("run", user.write("in/k.json", request)).startswith("y: float32 [100000]")
    (user.folder / "in/kernel.cu").write_text('#include "../saxpy.cu"')
    request["source"]["code"] = '#include "kernel.cu"'
    request["source"].pop("name", None)
    assert user.kcdctl("run", user.write("in/k.json", request)).startswith("y: float32 [100000]")
    assert "give its request a `source.launch`" in user.refusal("run", "saxpy.cu")
    swiglu = SOURCE_DIR / "examples/swiglu.json"
    assert "only for CUDA source" in user.refusal("compile", swiglu, "--ptx")


@needs_root
def test_another_user_may_neither_prune_nor_without_landlock_send_source(user, start_daemon):
    daemon = start_daemon("--shared", launcher=WITHOUT_LANDLOCK)
    user.folder.chmod(0o755)
    daemon.socket.chmod(0o666)
    user.env["KCD_ADDRESS"] = daemon.address
    kcdctl = shutil.copy(BUILD_DIR / "bin/kcdctl", user.folder)
    compiling = ("compile", user.write("k.json", source("__global__ void k() {}")))
    for command, cure in [(compiling, "your own"), (("cache", "prune", "--max-size=0"), "root")]:
        user.kcdctl(*command)
        assert cure in finish(user.start(kcdctl, *command, user=65534), 1)


def launches_with_the_callers_numbers():
    install_cupy()
    request = {
        "tensors": [{"name": name, "dtype": "float32", "shape": [2, 2]} for name in "xy"],
        "scalars": [{"name": "threads", "dtype": "int32", "value": 32}],
        "source": {
            "code": 'extern "C" __global__ void k(const float*, int, float*, int) {}',
            "launch": {
                "kernel": "k",
                "arguments": ["x", "stride(x, 0)", "y", "threads * 1000"],
                "outputs": ["y"],
                "grid": ["cdiv(size(y, -1), threads)", "size(y, 0)"],
                "block": ["threads"],
                "shared_bytes": "4 * threads",
            },
        },
    }
    k = kcd.compile(request)
    x, y = (CuPyArray.of(np.zeros(shape, np.float32)) for shape in ((9, 3), (3, 100)))
    x = CuPyArray.of(x.array.T)
    for given, expected in [
        ({}, "4,3,1 block=32,1,1 shared=128"),
        ({"threads": 100}, "1,3,1 block=100,1,1 shared=400"),
        ({"threads": 7}, "15,3,1 block=7,1,1 shared=28"),
    ]:
        assert k(x=x, y=y, **given) is y
        assert take_log()[-1].endswith(f"grid={expected}")
    for operands, expected in [
        ({"x": y, "y": x}, "`y` is not contiguous"),
        ({"threads": 0}, "grid.0., line 1, column 1: this divides by zero"),
        ({"threads": -1}, "is negative"),
        ({"threads": 2000}, "from 1 to 1024"),
        ({"threads": 3_000_000}, "arguments.3. does not fit an int32"),
    ]:
        with pytest.raises(kcd.Error, match=expected):
            k(**{"x": x, "y": y, **operands})
    assert not any(line.startswith("launch") for line in take_log())


def test_a_launch_takes_the_callers_grid_and_refuses_what_the_kernel_would_misread(user):
    user.plug_in_gpus()
    user.python(launches_with_the_callers_numbers)
    assert user.status()["compiles"] == 1
