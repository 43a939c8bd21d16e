"""Users' own CUDA source, with the real NVRTC."""

import os
import re
import time

import pytest

from tests.support.daemon import WITHOUT_LANDLOCK, example, kernel, source
from tests.support.stock_client import failure_kind, refusal, served_from

STORE = 'extern "C" __global__ void store(int* x) { *x = VALUE; }'


@pytest.fixture
def confined(daemon):
    if "landlock" not in daemon.status().sandbox:
        pytest.skip("this kernel has no Landlock")
    return daemon


def ptx_of(daemon, code, **fields):
    (module,) = daemon.schema.artifact(daemon.compile(source(code, ptx=True, **fields))).modules
    return module.image.decode()


def with_files(*files):
    return source(STORE, tree={"files": files})


def launching(parameters, *arguments, code="", **launch):
    return {
        "tensors": [
            {"name": "x", "dtype": "float32", "shape": [8, 4]},
            {"name": "h", "dtype": "bfloat16", "shape": [8]},
        ],
        "scalars": [{"name": "a", "dtype": "float32"}, {"name": "n", "dtype": "int32"}],
        **source(
            f"{code}\n__global__ void k({parameters}) {{}}",
            launch={"kernel": "k", "arguments": arguments, "grid": ["1"], "block": ["1"], **launch},
        ),
    }


def test_name_expressions_are_instantiated_and_their_symbols_given(daemon, schema):
    request = example("saxpy.json")
    request["source"]["code"] += "__device__ int table[4];"
    request["source"]["name_expressions"].append("&table")
    artifact = schema.artifact(daemon.compile(request))
    (module,) = artifact.modules
    symbols = {name.expression: name.symbol for name in module.lowered_names}
    assert symbols == {
        "saxpy<float>": "_Z5saxpyIfEviT_PKS0_PS0_",
        "saxpy<double>": "_Z5saxpyIdEviT_PKS0_PS0_",
        "&table": "table",
    }
    assert {k.symbol for k in module.kernels} == set(symbols.values()) - {"table"}
    assert artifact.plan.steps[0].launch.symbol == symbols["saxpy<float>"]


def test_every_input_reaches_the_compiler_and_the_key(daemon, schema):
    code = '#include "v.h"\ntemplate <int> __global__ void f() {}\n' + STORE.replace("*x", "x[I]")
    base = {"headers": [{"name": "v.h", "text": "#define VALUE 12345"}], "options": ["-DI=0"]}
    for change, expected in [
        ({}, "12345"),
        ({"headers": [{"name": "v.h", "text": "#define VALUE 54321"}]}, "54321"),
        ({"options": ["-DI=1000"]}, "+4000]"),
        ({"name_expressions": ["f<7>"]}, "_Z1fILi7EEvv"),
    ]:
        assert expected in ptx_of(daemon, code, **base | change)
    cubin = schema.artifact(daemon.compile(source(code, **base)))
    assert cubin.modules[0].image.startswith(b"\x7fELF")
    assert daemon.status().compiles == 5


@pytest.mark.parametrize("version", ["newest", "oldest"])
def test_the_bytes_depend_on_no_worker_folder_or_time(start_daemon, request, version):
    flags = ("--nvrtc", request.getfixturevalue("old_nvrtc")) if version == "oldest" else ()
    request = source(
        "namespace { __global__ void hidden() {} }  // __TIME__",
        name_expressions=["hidden"],
        options=["-lineinfo"],
    ) | {"call": {"no_cache": True}}
    first = start_daemon(*flags, "--workers=1").compile(request)
    time.sleep(1)
    second = start_daemon(*flags, "--workers=1").compile(request)
    assert first.artifact
    assert served_from(first) == "compiled"
    assert first.artifact == second.artifact


def test_ptx_is_refused_to_a_driver_that_could_load_a_cubin(start_daemon, old_nvrtc, schema):
    daemon = start_daemon("--nvrtc", old_nvrtc)
    request = example("saxpy.json", call={"driver_version": 12020})
    assert served_from(daemon.compile(request)) == "compiled"
    request["source"]["ptx"] = True
    assert "leave out `ptx`" in refusal("FAILED_PRECONDITION", daemon.compile, request)
    artifact = schema.artifact(daemon.compile(request | {"call": {}}))
    assert artifact.provenance.compiler.min_driver_version == 12040


def test_errors_and_warnings_give_the_users_file_and_line(daemon):
    response = daemon.compile(source("\n__global__ void k() { nope(); }", name="mine.cu"))
    assert failure_kind(response) == "rejected"
    assert 'mine.cu(2): error: identifier "nope" is undefined' in response.failure.message
    for _ in range(2):
        (warning,) = daemon.compile(source("__global__ void k() { int idle; }")).warnings
        assert re.match(r'kernel.cu\(1\): warning .*"idle"', warning)


def test_the_toolkits_headers_can_be_included(daemon):
    if not daemon.status().header_folders:
        pytest.skip("there are no headers beside this NVRTC")
    code = "#include <cuda_fp16.h>\n__global__ void k(__half* x) { *x = __hadd(*x, *x); }"
    assert "add.f16" in ptx_of(daemon, code)


def test_a_toolkit_header_that_changes_never_gets_an_old_binary(start_daemon, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/outer.h").write_text('#include "value.h"')
    daemon = start_daemon("--cuda-headers", tmp_path)
    for value in ("11111", "22222", "11111"):
        (tmp_path / "inner/value.h").write_text(f"#define VALUE {value}")
        assert value in ptx_of(daemon, "#include <inner/outer.h>\n" + STORE)
        time.sleep(0.02)  # Past the grain of the file system's clock.
    assert daemon.status().compiles == 2


def test_a_compile_during_which_a_header_changed_is_not_kept(start_daemon, stand_in, tmp_path):
    daemon = start_daemon(*stand_in.flags, "--cuda-headers", tmp_path)
    stand_in.order("wait")
    call = daemon.client.submit(source("#include <new.h>"))
    stand_in.wait_for_compile(1)
    (tmp_path / "new.h").touch()
    stand_in.order("succeed")
    assert served_from(call.result()) == "compiled"
    assert daemon.module_files() == []


def test_source_cannot_read_a_file_of_the_host(confined, tmp_path):
    secret = tmp_path / "secret.h"
    secret.write_text("swordfish swordfish")
    for code in (
        f'#include "{secret}"',
        f"#include <{'../' * 9}{secret}>",
        f'#define FILE "{secret}"\n#include FILE',
        f'#line 1 "{secret}"\nnope',
    ):
        response = confined.compile(source(code))
        assert failure_kind(response) == "rejected"
        assert b"swordfish" not in response.SerializeToString()


def by_tcp(daemon):
    """A client of whom the daemon cannot tell that it is its own user."""
    return daemon.connect(re.search(r"127\.0\.0\.1:\d+", daemon.log)[0])


def test_without_landlock_source_is_only_for_the_daemons_own_user(start_daemon, short_dir):
    socket = short_dir / "open.sock"
    flags = ("--listen", f"unix:{socket}", "--listen", "127.0.0.1:0")
    request = source(STORE, options=["-DVALUE=1"])
    daemon = start_daemon(*flags, launcher=WITHOUT_LANDLOCK, socket=socket)
    assert daemon.status().sandbox == "seccomp"
    assert served_from(daemon.compile(request)) == "compiled"
    stranger = by_tcp(daemon)
    assert "--allow-unconfined-source" in refusal("PERMISSION_DENIED", stranger.compile, request)
    assert served_from(stranger.compile(kernel())) == "compiled"
    daemon.stop()

    daemon = start_daemon(*flags, "--allow-unconfined-source", launcher=WITHOUT_LANDLOCK)
    assert served_from(by_tcp(daemon).compile(request)) == "disk"


@pytest.mark.parametrize("launcher", [[], WITHOUT_LANDLOCK], ids=["landlock", "none"])
def test_no_file_outside_the_header_folders_exists_for_source(start_daemon, tmp_path, launcher):
    toolkit, secret = tmp_path / "toolkit", tmp_path / "secret.h"
    toolkit.mkdir()
    secret.touch()
    daemon = start_daemon("--cuda-headers", toolkit, launcher=launcher)
    for name in (secret, secret.relative_to("/"), "../secret.h", toolkit / "../secret.h"):
        response = daemon.compile(
            source(f'#if __has_include("{name}")\n#error found\n#endif\n#include "{name}"')
        )
        assert "cannot open source file" in response.failure.message
        assert b"found" not in response.SerializeToString()


def test_where_the_toolkit_lies_changes_no_byte(start_daemon, tmp_path):
    request = source("#include <k.h>", options=["-lineinfo"]) | {"call": {"no_cache": True}}
    artifacts = set()
    for age, folder in enumerate((tmp_path / "here", tmp_path / "there")):
        folder.mkdir()
        (folder / "k.h").write_text("__global__ void k(const char** x) { *x = __FILE__; }")
        os.utime(folder / "k.h", (age, age))
        response = start_daemon("--cuda-headers", folder).compile(request)
        assert served_from(response) == "compiled"
        artifacts.add(response.artifact)
    assert len(artifacts) == 1


def test_a_tree_is_searched_as_a_disk_and_is_in_the_key(daemon, schema):
    code = '#include <a.h>\n#include "alias/a.h"\n' + STORE
    for value in ("11111", "22222"):
        files = [
            {"path": "lib/a.h", "text": '#pragma once\n#include "../v.h"\nstruct Once {};'},
            {"path": "alias", "link": "lib"},
            {"path": "v.h", "text": f"#define VALUE {value}"},
        ]
        for order in (files, files[::-1]):
            tree = {"files": order, "include_folders": ["lib"]}
            (module,) = schema.artifact(daemon.compile(source(code, tree=tree, ptx=True))).modules
            assert value in module.image.decode()
            assert not module.inputs.toolkit_headers
    assert daemon.status().compiles == 2


def test_a_header_is_in_the_key_however_it_is_included(start_daemon, tmp_path):
    daemon = start_daemon("--cuda-headers", tmp_path)
    for value in ("11111", "22222"):
        (tmp_path / "v.h").write_text(f"#define VALUE {value}")
        for directive in ("#include_next", "%:include", "#inc\\\nlude"):
            assert value in ptx_of(daemon, f'{directive} "{tmp_path}/v.h"\n{STORE}')
        time.sleep(0.02)  # Past the grain of the file system's clock.


def test_wrong_source_requests_are_refused_with_the_place_and_the_cure(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    header = {"name": "a.h"}
    for request, expected in [
        (source(STORE) | {"target": "host"}, "name a GPU"),
        (source(" \n"), "source.code: it is empty"),
        (source("int a;\0 int b;"), "line 1, column 7"),
        (with_files({"path": "a/./b.h"}), "files[0]: `a/./b.h` must be a path such as"),
        (with_files({"path": "a"}, {"path": "a"}), "files[1]: the path `a` is used twice"),
        (with_files({"path": "a"}, {"path": "a/b"}), "is also the folder of another file"),
        (with_files({"path": "a", "text": "b", "link": "c"}), "both a `link` and a `text`"),
        (with_files({"path": "a", "text": "\u0100", "latin1": True}), "leave out `latin1`"),
        (source("\u0100", tree={"latin1_code": True}), "leave out `latin1_code`"),
        (source(STORE, tree={"include_folders": [""]}), "include_folders[0]: it is empty"),
        (source(STORE, name="../k.cu"), "plain file name"),
        (source(STORE, headers=[header, header]), "headers[1]: the name `a.h` is used twice"),
        (source(STORE, name_expressions=["k\n#include </x>"]), "must be one line"),
        (source(STORE, options=["-DA=1\n#include </x>"]), "must be one line"),
        (source(STORE, options=["-I/etc"]), "send the files in `headers`"),
        (source(STORE, options=["--pre-include=/x"]), "send the files in `headers`"),
        (source(STORE, options=["-arch=sm_80"]), "set `target`"),
        (source(STORE, options=["-w", "--time=/x"]), "options[1]: the option `--time` is not"),
        (source(STORE, options=["-Xptxas=-o/x"]), "is not allowed"),
        (source(STORE, options=["--maxrregcount=32 -o /x"]), "write --maxrregcount=N"),
        (source(STORE, options=["--fmad"]), "write --fmad=true|false"),
        (source(STORE, options=["--use-fast-math"]), "did you mean `--use_fast_math`"),
        (kernel(pointwise=None, source={"code": STORE}), "add `launch`"),
        (launching("", "x", outputs=["h"]), "never given `h`"),
        (launching("", outputs=["a"]), "`a` is not a tensor"),
        (launching("", grid=[]), "grid: give one to three"),
        (launching("", grid=["x // 2"]), "`x` is a tensor; write numel(x)"),
        (launching("", grid=["n / 2"]), "grid[0], line 1, column 3"),
        (launching("", grid=["m = 2; m"]), "a formula has only"),
        (
            launching("", arguments=["1" + "+1" * 5000] * 100),
            "[9]: the launch's formulas have over",
        ),
        (launching("", "2 * a"), "`a` is a float"),
        (launching("", "1.5"), "pass any other number as a scalar"),
        (launching("", "size(x, 2)"), "`x` has 2 dimensions"),
        (launching("", "size(x, n)"), "`x` has 2 dimensions"),
        (launching("", "cast(n, float32)"), "only to int32 or int64"),
        (launching("", "weights"), "neither a tensor nor a scalar"),
    ]:
        assert expected in refusal("INVALID_ARGUMENT", daemon.compile, request)
    assert stand_in.compiles() == []


def test_arguments_must_have_the_types_of_the_kernels_parameters(daemon):
    for request, expected in [
        (launching("int", "a"), "arguments[0] is a scalar of float32"),
        (launching("int, double", "n", "a"), "arguments[1] is a scalar of float32"),
        (launching("float", "n"), "arguments[0] is a scalar of int32"),
        (launching("size_t", "numel(x)"), "unless it is cast(..., int64)"),
        (launching("const int*", "x"), "is a tensor of float32"),
        (launching("float*", "h"), "is a tensor of bfloat16"),
        (launching("long long", "x"), "is a tensor of float32"),
        (launching("const float* __restrict__", "x", outputs=["x"]), "pointer is to const"),
        (launching("int, int", "n"), "there are 1 arguments"),
        (launching("", "n"), "there are 1 arguments"),
    ]:
        assert expected in daemon.compile(request).failure.message

    request = launching(
        "const float* __restrict__, volatile float* const, void*, float4*, unsigned short*, "
        "const float, unsigned, Mode, size_t",
        *("x", "x", "x", "x", "h", "a", "n", "n + 1", "cast(numel(x), int64)"),
        code="#define T 1\nenum class Mode { kOne };",
    )
    for standard in ("c++11", "c++20"):
        request["source"]["options"] = [f"--std={standard}"]
        assert served_from(daemon.compile(request)) == "compiled"


def test_the_two_kinds_of_16_bit_float_are_told_apart(daemon):
    if not daemon.status().header_folders:
        pytest.skip("there are no headers beside this NVRTC")
    code = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>"
    assert served_from(daemon.compile(launching("__nv_bfloat16*", "h", code=code))) == "compiled"
    response = daemon.compile(launching("__half*", "h", code=code))
    assert "is a tensor of bfloat16" in response.failure.message


def test_a_tree_is_searched_through_its_include_folders_and_links(daemon):
    files = [
        {"path": "lib/tile.h", "text": '#include "../config.h"'},
        {"path": "config.h", "text": "#define TILE 64"},
        {"path": "alias", "link": "lib"},
    ]
    tree = {"files": files, "include_folders": ["lib"]}
    code = '#include <tile.h>\n#include "alias/tile.h"\nstatic_assert(TILE == 64);'
    assert served_from(daemon.compile(source(code, tree=tree))) == "compiled"
