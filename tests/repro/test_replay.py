import re
import socket

import pytest

from tests.repro.support import edited, files_in, fused
from tests.support.daemon import SOURCE_DIR, source

BAD = """// Ünï "q" \\ \t.
#include "mine.h"
__global__ void k(int* out) {
  *out = kMine + oops;
}
"""
SLOW = """
template <int N> struct Sum { static constexpr int value = N; };
template <int Depth, int N> __device__ int f(int x) {
  if constexpr (Depth == 0) return x + Sum<N>::value;
  else return f<Depth - 1, 2 * N>(x) * f<Depth - 1, 2 * N + 1>(x);
}
__global__ void k(int* out) { *out = f<10, 0>(*out); }
"""


@pytest.fixture
def repro(user):
    (user.folder / "mine.h").write_text("constexpr int kMine = 1;\n")
    (user.folder / "bad.cu").write_text(BAD)
    (file,) = files_in(user.refusal("compile", "bad.cu", "--target", "sm_90a"))
    return file


def test_a_failed_compile_leaves_one_readable_file_that_fails_alike_elsewhere(user, repro):
    assert user.stored() == [repro]
    text = repro.read_text()
    assert '\n      "  *out = kMine + oops;\\n"\n' in text
    assert "Ünï" in text
    assert re.search(r'name: "nvrtc"\s+version: "1\d\.\d"\s+fingerprint: "\w+"', text)
    assert re.search(r'name: "workers"\s+value: "2"', text)
    for name in ("mine.h", "bad.cu"):
        (user.folder / name).unlink()
    user.move_to_another_machine()
    message = user.refusal("replay", repro)
    assert "it fails as it was recorded" in message
    assert 'bad.cu(4): error: identifier "oops" is undefined' in message
    assert user.stored() == [repro]


@pytest.mark.parametrize(
    ("variable", "value", "error"),
    [("KCD_COMPILE_TIMEOUT", "150ms", "time limit"), ("KCD_WORKER_MEMORY", "30M", "memory limit")],
)
def test_a_failure_that_needs_a_variable_replays_without_it(user, variable, value, error):
    user.write("slow.json", source(SLOW))
    user.env[variable] = value
    message = user.refusal("compile", "slow.json")
    assert error in message
    user.move_to_another_machine()
    # It compiles here, and is now in the cache.
    user.kcdctl("compile", "slow.json")
    message = user.refusal("replay", *files_in(message))
    assert f"it fails as it was recorded: the compile passed the {error}" in message
    assert len(user.own_daemons()) == 1


def test_a_wrong_result_that_needs_a_variable_replays_without_it(user):
    user.break_the_compiler()
    user.write("k.json", fused("out = trunc(x)"))
    user.env |= {"KCD_REPRO_LEVEL": 4, "KCD_REPRO_SHRINK_TIME": 0, "OMP_NUM_THREADS": 3}
    (repro,) = files_in(user.refusal("run", "k.json"))
    del user.env["OMP_NUM_THREADS"]
    assert "its results match the reference" in user.kcdctl("replay", "k.json")
    message = user.refusal("replay", repro)
    assert "with OMP_NUM_THREADS=3, as it was recorded" in message
    assert "it fails as it was recorded" in message


def test_the_settings_are_those_of_the_daemon_that_compiled(user, start_daemon):
    start_daemon("--cxx", "no-such-compiler", socket=user.env["KCD_SYSTEM_SOCKET"])
    user.break_the_compiler()
    (repro,) = files_in(user.refusal("compile", user.write("k.json", fused("out = cosh(x)"))))
    assert re.search(
        rf'name: "cxx"\s+value: "{re.escape(str(user.env["KCD_CXX"]))}"', repro.read_text()
    )


@pytest.mark.parametrize("included", ["site.h", "mine.h"])
def test_headers_that_a_variable_led_to_are_in_the_repro(user, included):
    (user.folder / "include").mkdir()
    (user.folder / "include/site.h").write_text('static_assert(sizeof(int) == 2, "too wide");\n')
    headers = [{"name": "mine.h", "text": "#include <site.h>\n"}]
    user.write("k.json", source(f"#include <{included}>\n", headers=headers))
    user.env["KCD_CUDA_HEADERS"] = user.folder / "include"
    (repro,) = files_in(user.refusal("compile", "k.json"))
    (user.folder / "include/site.h").unlink()
    user.move_to_another_machine()
    assert "too wide" not in user.refusal("replay", "k.json")
    assert re.search("it fails as it was recorded.*too wide", user.refusal("replay", repro))


def test_the_compilers_own_variables_never_reach_a_compile(user):
    user.write("gpu.json", source("#if __has_include(<trap.h>)\n#error\n#endif\n"))
    user.write("cpu.json", fused("out = x + 1"))
    hashes = user.kcdctl("compile", "gpu.json", "cpu.json", "--json")
    user.move_to_another_machine()
    for name in ("trap.h", "cstdint", "stdint.h"):
        (user.folder / name).write_text("#error\n")
    user.env |= dict.fromkeys(["CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX"], user.folder)
    user.env |= dict.fromkeys(["NVRTC_APPEND_FLAGS", "NVCC_APPEND_FLAGS"], "--no-such-option")
    assert user.kcdctl("compile", "gpu.json", "cpu.json", "--json") == hashes


@pytest.fixture
def closed():
    """A port of this test's own, at which nothing answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port


def test_no_secret_is_recorded(user, closed):
    user.env["KCD_REMOTE_CACHE"] = f"redis://me:swordfish@127.0.0.1:{closed.getsockname()[1]}"
    user.env["KCD_REMOTE_TRUST_WRITERS"] = 1
    user.env |= dict.fromkeys(["CUDA_TOKEN", "KCD_TOKEN", "KCD_CLIENT_KEY"], "swordfish")
    (user.folder / "secret").write_text("swordfish")
    (user.folder / "include").mkdir()
    user.env["KCD_CUDA_HEADERS"] = user.folder / "include"
    headers = [{"name": "a.h", "text": "#include <../secret>\n"}]
    user.write("k.json", source('#include "a.h"\n', headers=headers))
    (repro,) = files_in(user.refusal("compile", "k.json"))
    assert "swordfish" not in repro.read_text()


def test_a_strangers_file_cannot_choose_a_program_a_path_or_a_higher_limit(user):
    trap = user.folder / "trap"
    trap.write_text(f"#!/bin/sh\ntouch {user.folder}/sprung\n")
    trap.chmod(0o755)
    settings = [
        *(("environment", name, trap) for name in ("KCD_CXX", "LD_PRELOAD", "OMP_NUM_THREADS")),
        ("environment", "KCD_TRUST_HOST_CODE", 1),
        *(("daemon_settings", name, trap) for name in ("cxx", "nvrtc", "config")),
        ("daemon_settings", "cache-dir", user.folder / "sprung"),
        ("daemon_settings", "worker-memory", "900G"),
        ("daemon_settings", "compile-timeout", "100s"),
    ]
    (user.folder / "k.repro").write_text(
        "# kcd repro, format 1\n# checksum: edited\norigin {}\n"
        'request { target: "host" tensors { name: "x" dtype: "float32" shape: 4 }\n'
        '  pointwise { code: "out = -x" outputs: "out" } }\n'
        + "".join(f'{field} {{ name: "{n}" value: "{v}" }}\n' for field, n, v in settings)
        + "# attachment: ../sprung\n#|AAAA\n# end\n"
    )
    out, notes = user.start_kcdctl("replay", "k.repro").communicate()
    assert "its results match the reference" in out
    assert re.findall(r": with (.*), as it was", notes) == [
        "a daemon of its own that has --compile-timeout=100s"
    ]
    assert "--worker-memory `900G`, which this daemon does not have" in notes
    assert not list(user.folder.parent.glob("sprung")) + list(user.folder.rglob("sprung"))


def test_a_file_that_would_take_all_memory_is_refused_at_once(user):
    with (user.folder / "model.pt").open("w") as checkpoint:
        checkpoint.truncate(8 << 30)
    assert "model.pt: longer than the limit" in user.refusal("replay", "model.pt")
    request = fused("out = x + y", names="xy", shape=(1, 100_000))
    request["tensors"][1]["shape"] = [100_000, 1]
    finding = user.kcdctl("replay", user.write("k.json", request))
    assert "not launched: its outputs and workspace would pass the limit of 4 GiB" in finding


def test_a_cut_damaged_or_newer_file_is_refused_by_name_and_changes_nothing(user, repro):
    text = repro.read_text()
    cases = {
        **{text[:length]: "damaged" for length in (0, 9, 30, 100, len(text) // 2, len(text) - 3)},
        text.replace("oops", "oopz"): "its checksum does not match",
        text.replace("# kcd", "# kcb"): "damaged",
        text.replace("oops", "\0"): "damaged",
        text.replace("format 1", "format 2"): "format `2`, and this kcd reads 1; upgrade kcd",
        edited(text).replace("origin {", "origins {"): r"line \d+: .*origins",
    }
    user.kill_own_daemons()
    for bad, complaint in cases.items():
        (user.folder / "bad.repro").write_text(bad)
        for command in (["replay"], ["minify", "-o", "small.repro"]):
            assert re.match(
                f"kcdctl: bad.repro: .*{complaint}", user.refusal(*command, "bad.repro")
            )
    assert not (user.folder / "small.repro").exists()
    assert user.own_daemons() == []


def test_a_file_that_was_mailed_or_pasted_reads_the_same(user, repro):
    text = repro.read_text()
    pasted = "\n" + "".join(f"    {line}  \n\n" for line in text.splitlines())
    for content in (text.replace("\n", "\r\n").encode("utf-16"), pasted.encode("utf-8-sig")):
        (user.folder / "saved.txt").write_bytes(content)
        assert "it fails as it was recorded" in user.refusal("replay", "saved.txt")


def test_an_edited_file_tells_whether_the_failure_is_gone_or_another(user, repro):
    text = edited(repro.read_text())
    repro.write_text(text.replace('+ oops;\\n"\n      "}', '+ 1;\\n"\n      "}'))
    assert "the failure does not happen here: it compiles" in user.kcdctl("replay", repro)
    repro.write_text(text.replace('+ oops;\\n"\n      "}', '+ ;\\n"\n      "}'))
    assert "it fails, but not as it was recorded" in user.refusal("replay", repro)


def test_a_plain_request_is_a_repro_too(user):
    swiglu = SOURCE_DIR / "examples/swiglu.json"
    assert "or pass --target" in user.refusal("replay", swiglu)
    assert "it compiles, and was not launched" in user.kcdctl("replay", swiglu, "--target", "sm_80")
    user.write("k.json", fused("out = x // (x - x)", dtype="int32"))
    assert "an integer is divided by zero" in user.refusal("replay", "k.json")
