"""kcdctl bundle, between real daemons."""

import hashlib
import json
import random
import shutil
import struct

import pytest

from tests.client.user import finish
from tests.support import manual
from tests.support.daemon import SOURCE_DIR, example, kernel, source, wait_for
from tests.support.stock_client import refusal, served_from

STORED = SOURCE_DIR / "tests/stored"
EMPTY_KERNEL = "__global__ void f() {}\n"


def untargeted(request):
    return {name: value for name, value in request.items() if name != "target"}


def sized(request, *shape):
    return request | {"tensors": [tensor | {"shape": shape} for tensor in request["tensors"]]}


def artifacts_in(user, name):
    return [
        entry["artifact"] for entry in json.loads(user.kcdctl("inspect", "--json", name))["entries"]
    ]


def targets_in(user, name):
    return sorted(artifact["target"] for artifact in artifacts_in(user, name))


def bundle(user, daemon, *arguments):
    return user.kcdctl("--address", daemon.address, "bundle", *arguments)


def test_an_imported_cache_serves_the_same_requests_with_no_compile(user, start_daemon):
    first = start_daemon("--prefetch", user.folder / user.write("ahead.json", kernel(1)))
    first.wait_for_prefetch()
    long_source = source(EMPTY_KERNEL + "// filler\n" * 5000)
    requests = [kernel(), kernel(target="sm_80"), kernel(target="host"), long_source]
    requests += [example("causal.json"), sized(kernel(), 4096)]
    artifacts = [first.compile(request).artifact for request in requests]
    first.compile(kernel(2, call={"no_cache": True}))
    first.stop()
    restarted = start_daemon()
    assert bundle(user, restarted, "export", "all.kcdb").startswith("all.kcdb: 6 artifacts and 0")
    assert restarted.status().compiles == 0

    other = start_daemon("--cache-dir", user.folder / "other")
    refused = user.refusal("--address", other.address, "bundle", "import", "all.kcdb")
    assert "all.kcdb: the bundle holds native code" in refused
    assert other.status().disk_cache.entries == 0
    for _ in range(2):
        imported = bundle(user, other, "import", "all.kcdb", "--trust-host-code")
        assert imported.startswith("all.kcdb: imported 6 artifacts")
    other.stop()
    other = start_daemon("--cache-dir", user.folder / "other")
    assert [other.compile(request).artifact for request in requests] == artifacts
    assert served_from(other.compile(kernel(1))) == "disk"
    assert other.status().compiles == 0

    bundle(user, other, "export", "again.kcdb")
    assert (user.folder / "again.kcdb").read_bytes() == (user.folder / "all.kcdb").read_bytes()
    user.kcdctl("--address", other.address, "cache", "prune", "--max-size", 0)
    refused = user.refusal("--address", other.address, "bundle", "export", "again.kcdb")
    assert "there is no kernel to export" in refused
    assert served_from(other.compile(kernel())) == "compiled"


def test_an_import_serves_after_the_compiler_has_changed(user, start_daemon, stand_in, schema):
    first = start_daemon()
    made = schema.artifact(first.compile(kernel()))
    bundle(user, first, "export", "old.kcdb")

    other = start_daemon("--cache-dir", user.folder / "other", *stand_in.flags)
    bundle(user, other, "import", "old.kcdb")
    served = schema.artifact(other.compile(sized(kernel(), 96)))
    assert served.modules == made.modules
    assert served.provenance.request.tensors[0].shape == [96]
    assert other.status().compiles == 0

    unaligned = kernel()
    unaligned["tensors"][0]["alignment"] = 4
    for request in (unaligned, kernel(target="sm_80"), kernel(call={"no_cache": True})):
        assert served_from(other.compile(request)) == "compiled"


def test_a_later_import_replaces_an_earlier_ones_artifact(user, start_daemon, stand_in, schema):
    daemon = start_daemon()
    artifact = schema.artifact(daemon.compile(kernel()))
    other = start_daemon("--cache-dir", user.folder / "other", *stand_in.flags)
    for version in ("1", "2", "3", "1"):
        artifact.provenance.compiler.version = version
        user.kcdctl("bundle", "export", "x.kcdb", user.write_artifact("x.kcd", artifact))
        bundle(user, other, "import", "x.kcdb")
        assert schema.artifact(other.compile(kernel())) == artifact


def mend_source(artifact):
    artifact.modules[0].inputs.source.text += "// a fault that is mended since"


def mend_plan(artifact):
    artifact.plan.steps[0].launch.symbol = "older"
    artifact.plan.steps.append(artifact.plan.steps[0])


def mend_version(artifact):
    artifact.provenance.kcd_version = "0.0.1"


@pytest.mark.parametrize("make_older", [mend_source, mend_plan, mend_version])
def test_another_kcds_artifact_serves_only_where_there_is_no_compiler(
    make_older, user, start_daemon, stand_in, schema
):
    first = start_daemon()
    # The stand-in knows only the first of these GPUs.
    requests = [kernel(), kernel(target="sm_86")]
    older = [schema.artifact(first.compile(request)) for request in requests]
    for artifact in older:
        make_older(artifact)
    files = [user.write_artifact(f"{n}.kcd", artifact) for n, artifact in enumerate(older)]
    user.kcdctl("bundle", "export", "old.kcdb", *files)
    other = start_daemon("--cache-dir", user.folder / "other", *stand_in.flags)
    bundle(user, other, "import", "old.kcdb")

    assert served_from(other.compile(requests[0])) == "compiled"
    response = other.compile(requests[1])
    assert schema.artifact(response) == older[1]
    assert "lacks any later fix" in response.warnings[0]

    export = ("--address", other.address, "bundle", "export", "new.kcdb")
    refused = user.refusal(*export, "--target", "sm_86", "--target", "sm_90a", "--target", "sm_89")
    assert "the cache, for sm_89: the pointwise kernel `out = x * 2.5`" in refused
    assert not (user.folder / "new.kcdb").exists()
    user.kcdctl(*export)
    assert targets_in(user, "new.kcdb") == ["sm_86", "sm_90a"]


def noisy_source(number):
    return source(
        f"__global__ void f{number}() {{}} // {random.Random(number).randbytes(30_000).hex()}"
    )


@pytest.mark.parametrize(("count", "all_fit"), [(10, True), (40, False)])
def test_an_export_has_every_kernel_that_is_cached(count, all_fit, user, start_daemon):
    daemon = start_daemon("--cache-size=1M")
    for number in range(count):
        daemon.compile(noisy_source(number))
    bundle(user, daemon, "export", "all.kcdb")
    exported = len(artifacts_in(user, "all.kcdb"))
    assert exported == len(daemon.module_files())
    assert (exported == count) == all_fit

    small = start_daemon("--cache-size=100K", "--cache-dir", user.folder / "small")
    refused = user.refusal("--address", small.address, "bundle", "import", "all.kcdb")
    assert "--cache-size" in refused


def test_an_export_names_a_module_whose_request_is_lost(user, daemon):
    daemon.compile(source('extern "C" __global__ void forgotten() {}'))
    shutil.rmtree(daemon.cache_dir / "requests-v1")
    daemon.compile(kernel())
    refused = user.refusal("--address", daemon.address, "bundle", "export", "all.kcdb")
    assert "forgotten has lost its request" in refused
    assert "pass --partial" in refused
    assert "1 artifact and" in bundle(user, daemon, "export", "all.kcdb", "--partial")

    user.kcdctl("--address", daemon.address, "cache", "prune", "--max-size", 0)
    assert not list(daemon.cache_dir.glob("requests-v1/*/*"))


def test_a_compile_whose_caller_left_is_exported_too(user, start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags)
    stand_in.order("wait")
    call = daemon.client.submit(kernel())
    stand_in.wait_for_compile(1)
    call.cancel()
    wait_for(lambda: daemon.status().jobs[0].callers == 0)
    stand_in.order("succeed")
    wait_for(lambda: not daemon.status().jobs)
    assert "1 artifact and" in bundle(user, daemon, "export", "all.kcdb")


def test_only_an_operator_may_export_or_import(user, start_daemon):
    daemon = start_daemon("--listen", "127.0.0.1:0")
    address = daemon.log.split(" listens on ")[1].split()[0]
    for arguments in (["export", "out.kcdb"], ["import", STORED / "kernels-1.kcdb"]):
        refused = user.refusal("--address", address, "bundle", *arguments)
        assert "only the daemon's own user or root, through a unix socket" in refused
    assert not list(daemon.cache_dir.glob("[mrt]*-v1/*/*"))


def test_the_daemon_stores_no_module_under_a_key_that_is_not_its_own(
    start_daemon, short_dir, schema
):
    first = start_daemon()
    artifact, victim = (schema.artifact(first.compile(kernel(n))) for n in (0, 1))
    artifact.modules[0].key = victim.modules[0].key
    message = artifact.SerializeToString()
    checksum = hashlib.sha256(message).digest()
    file = struct.pack("<8sIQ32s", b"\x89KCD\r\n\x1a\n", 1, len(message), checksum) + message

    def call(*files):
        # Any message whose first field is bytes has this form.
        fields = (schema.CompileKernelResponse(artifact=each).SerializeToString() for each in files)
        other.client.call("kcd.v1.BundleService/ImportArtifacts", b"".join(fields))

    other = start_daemon("--cache-dir", short_dir / "other")
    assert "cut short" in refusal("DATA_LOSS", call, file, file[:-1])
    assert other.status().disk_cache.entries == 0
    call(file)
    assert schema.artifact(other.compile(kernel(1))) == victim


def test_an_import_that_the_cache_cannot_hold_says_so(user, start_daemon):
    (user.folder / "file").touch()
    daemon = start_daemon("--cache-dir", user.folder / "file")
    importing = ("--address", daemon.address, "bundle", "import", "--trust-host-code")
    assert "cache cannot store it" in user.refusal(*importing, STORED / "host-1.kcdb")
    assert "tuning-v1: Not a directory" in user.refusal(*importing, STORED / "kernels-1.kcdb")


def test_a_bundle_is_built_and_rebuilt_for_other_targets_with_no_gpu(user):
    files = [
        user.write("a.json", untargeted(kernel())),
        user.write("b.json", source(EMPTY_KERNEL)),
    ]
    assert "a.json: the request names no target" in user.refusal(
        "bundle", "export", "x.kcdb", *files
    )
    user.kcdctl("bundle", "export", "x.kcdb", *files, "--target", "9.0", "--target", "host_x86_64")
    assert targets_in(user, "x.kcdb") == ["host_x86_64", "sm_90a", "sm_90a"]
    user.kcdctl("bundle", "export", "--target", "sm_80", "--target", "sm_89", "y.kcdb", "x.kcdb")
    assert targets_in(user, "y.kcdb") == ["host_x86_64", "sm_80", "sm_80", "sm_89", "sm_89"]

    user.kill_own_daemons()
    user.kcdctl("bundle", "export", "x.kcdb", "x.kcdb", "y.kcdb", STORED / "attention-1.kcd")
    assert len(targets_in(user, "x.kcdb")) == 8
    user.plug_in_gpus()
    user.env |= {"KCD_BUNDLE": "x.kcdb", "KCD_BUNDLE_ONLY": 1, "KCD_TRUST_HOST_CODE": 1}
    assert user.kcdctl("run", "a.json").startswith("out: float32 [1024]")
    assert user.own_daemons() == []


def test_an_export_that_fails_leaves_its_files_alone(user):
    good, bad = user.write("good.json", kernel()), user.write("bad.json", source("oops"))
    (user.folder / "x.kcdb").write_text("old")
    assert "bad.json, for sm_90a" in user.refusal("bundle", "export", "x.kcdb", good, bad)
    assert "--target: unknown target" in user.refusal(
        "bundle", "export", "x.kcdb", "--target", "h100"
    )
    assert "x.kcdb: this is not a kcd bundle" in user.refusal(
        "bundle", "export", "y.kcdb", "x.kcdb"
    )
    assert (user.folder / "x.kcdb").read_text() == "old"
    assert "name it first" in user.refusal("bundle", "export", good, bad)
    assert json.loads((user.folder / good).read_text()) == kernel()


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda good: good[: len(good) // 2], "is cut short"),
        (lambda good: good[:-5] + b"\0\1\2\3\4", "is damaged"),
        (lambda good: good[:8] + b"\2" + good[9:], "has format version 2"),
    ],
)
def test_a_bad_bundle_is_refused_before_any_daemon_hears_of_it(user, spoil, expected):
    (user.folder / "bad.kcdb").write_bytes(spoil((STORED / "kernels-1.kcdb").read_bytes()))
    for command in (["bundle", "import"], ["bundle", "export", "x"], ["inspect", "--dump", "x"]):
        assert f"bad.kcdb: the bundle {expected}" in user.refusal(*command, "bad.kcdb")
    assert [path.name for path in user.folder.iterdir()] == ["bad.kcdb"]


def test_no_name_inside_a_bundle_places_a_file(user, daemon, schema):
    artifact = schema.artifact(daemon.compile(source(EMPTY_KERNEL)))
    inputs = artifact.modules[0].inputs
    inputs.source.name = artifact.provenance.request.source.name = "../../escaped.cu"
    for name in ("../../escaped.h", str(user.folder / "escaped.h")):
        inputs.headers.add(name=name)
    user.kcdctl("bundle", "export", "x.kcdb", user.write_artifact("x.kcd", artifact))
    bundle(user, daemon, "import", "x.kcdb")
    user.kcdctl("inspect", "x.kcdb", "--dump", "a/b")
    assert [path.name for path in (user.folder / "a").rglob("*")] == ["b", "0.kcd"]
    assert (user.folder / "a/b/0.kcd").read_bytes() == (user.folder / "x.kcd").read_bytes()
    assert list(user.folder.rglob("escaped*")) == []


def test_the_manuals_commands_build_and_join_bundles(user, bin_dir):
    for number in (0, 1):
        user.write(f"requests/{number}.json", untargeted(kernel(number)))
    user.kcdctl("bundle", "export", "model.kcdb", user.write("a.json", kernel()))
    user.env["PATH"] = f"{bin_dir}:{user.env['PATH']}"
    finish(
        user.start("bash", "-ec", manual.example("tuning-and-bundles.md", "kcdctl bundle export"))
    )
    assert targets_in(user, "kernels.kcdb") == ["sm_80", "sm_80", "sm_90a", "sm_90a"]
    assert targets_in(user, "both.kcdb") == ["sm_80", "sm_90a"]
