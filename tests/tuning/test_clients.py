"""Tuning from Python and kcdctl, on the stand-in GPU, where only launches move the clock."""

import json
import re
import warnings

import pytest

from tests.support.daemon import example
from tests.tuning.support import REQUEST, Gpu, call, go_between


def records(user):
    return [json.loads(line) for line in user.kcdctl("tune", "--list", "--json").splitlines()]


def test_a_second_process_gets_the_winner_with_no_timing(tuner, daemon):
    assert tuner.run(call) == "1 False"
    assert tuner.run(call, REQUEST, True) == "4 True"
    compiles = daemon.status().compiles
    assert tuner.run(call, REQUEST, True, 2) == tuner.run(call) == "4 False"
    assert daemon.status().compiles == compiles
    (record,) = records(tuner)
    assert (record["device"], record["configuration"]) == ("Stand-in H100", "runs_per_thread=4")
    assert (record["seconds"], record["default_seconds"]) == pytest.approx((8e-4, 1e-3), 1e-3)

    assert tuner.run(call, REQUEST | {"configuration": ""}, True) == "1 False"
    assert tuner.run(call, REQUEST | {"configuration": "runs_per_thread=2"}) == "2 False"
    tuner.env["KCD_NO_TUNING"] = "1"
    assert tuner.run(call, REQUEST, True) == "1 False"


def prepare(request):
    from kcd._kernel import prepare_tuning

    prepare_tuning(request).result()


def test_preparing_compiles_the_candidates_that_tuning_would_and_no_others(tuner, daemon):
    tuner.run(prepare, REQUEST | {"configuration": ""})
    assert daemon.status().compiles == 0
    tuner.run(prepare, REQUEST)
    prepared = daemon.compiled_kernels()
    assert records(tuner) == []
    assert tuner.run(call, REQUEST, True) == "4 True"
    # The one more compares their results.
    assert daemon.compiled_kernels() == prepared + 1 > 2


def test_a_default_that_wins_is_not_timed_again(tuner):
    assert tuner.run(call, REQUEST, True, 1) == "1 True"
    assert tuner.run(call, REQUEST, True) == "1 False"


def tune_beside_an_untuned_kernel():
    import kcd

    gpu = Gpu()
    earlier, tuned = kcd.compile(REQUEST), kcd.compile(REQUEST, tune=True)
    gpu.stream.ptr = 77
    assert gpu.call(tuned) == (4, True)
    assert {word for line in gpu.log for word in line.split() if "stream" in word} == {"stream=77"}
    assert gpu.call(tuned, 40960) == (4, False)
    assert gpu.call(earlier) == (1, False)
    later = kcd.compile(REQUEST)
    assert [gpu.call(later, count) for count in (40960, 1 << 17)] == [(4, False), (1, False)]
    assert gpu.call(tuned, 1 << 17)[1]


def test_a_record_serves_its_class_of_shape_and_no_kernel_from_before_it(tuner):
    tuner.run(tune_beside_an_untuned_kernel)


def outlast_another_process(kcdctl):
    import subprocess

    import kcd

    gpu = Gpu()
    assert gpu.call(kcd.compile(REQUEST)) == (4, False)
    subprocess.run([kcdctl, "tune", "--forget", "all"], check=True)
    assert gpu.call(kcd.compile(REQUEST)) == (4, False)


def test_a_running_process_keeps_the_choice_that_it_began_with(tuner, bin_dir):
    tuner.run(call, REQUEST, True)
    tuner.run(outlast_another_process, str(bin_dir / "kcdctl"))
    assert tuner.run(call) == "1 False"


def tune_on_threads():
    from concurrent.futures import ThreadPoolExecutor

    import kcd

    from tests.tuning.test_host import show_log

    show_log()
    gpu = Gpu()
    kernels = [kcd.compile(REQUEST, tune=True) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda kernel: kernel(x=gpu.array()), kernels))


def test_threads_that_meet_one_class_at_once_time_it_once_and_agree(tuner):
    log = tuner.run(tune_on_threads)
    assert (log.count(" timed "), log.count("runs a kernel as runs_per_thread=4")) == (1, 4)


def tune_in_a_forked_process():
    import os

    import kcd

    gpu, kernel = Gpu(), kcd.compile(REQUEST, tune=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        with pytest.warns(UserWarning, match="runs untuned: a process that was forked"):
            assert gpu.call(kernel) == (1, False)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_a_forked_process_says_that_it_cannot_tune_and_runs(tuner):
    tuner.run(tune_in_a_forked_process)


def tune_and_save():
    import kcd

    call(REQUEST, True)
    assert kcd.save_artifacts("tuned.kcdb") == 2


def tune_two_classes():
    import kcd

    gpu, kernel = Gpu(), kcd.compile(REQUEST, tune=True)
    assert [gpu.call(kernel), gpu.call(kernel, 1 << 17)] == [(4, False), (1, False)]


def test_a_bundle_carries_a_winner_and_alone_it_asks_no_daemon_to_tune_more(tuner):
    tuner.run(tune_and_save)
    del tuner.env["KCD_ADDRESS"]
    tuner.env |= {"KCD_BUNDLE": "tuned.kcdb", "KCD_BUNDLE_ONLY": 1}
    assert tuner.run(call) == "4 False"
    tuner.run(tune_two_classes)
    refused = tuner.refusal("tune", tuner.write("a.json", REQUEST), "--again")
    assert "since this process runs from its bundles alone" in refused
    assert tuner.own_daemons() == []


def test_a_winner_moves_to_another_daemon_in_an_exported_cache(tuner, start_daemon):
    tuner.run(call, REQUEST, True)
    assert "and 1 tuning record " in tuner.kcdctl("bundle", "export", "all.kcdb")
    other = start_daemon("--cache-dir", tuner.folder / "other")
    tuner.env["KCD_ADDRESS"] = other.address
    tuner.kcdctl("bundle", "import", "all.kcdb", "--publish")
    assert [each["published"] for each in records(tuner)] == [True]
    assert tuner.run(call) == "4 False"
    assert other.status().compiles == 0


def tune_in_a_capture():
    import kcd

    gpu = Gpu()
    kernel = kcd.compile(REQUEST, tune=True)
    gpu.driver.StandInSetCapturing(1)
    assert gpu.call(kernel) == (1, False)
    assert [line.split()[0] for line in gpu.log] == ["load", "launch"]


def test_nothing_is_timed_during_a_capture(tuner):
    tuner.run(tune_in_a_capture)
    assert records(tuner) == []


def test_a_record_serves_only_its_model_of_device(tuner, daemon, schema):
    tuner.run(call, REQUEST, True)
    (record,) = records(tuner)
    tuner.kcdctl("tune", "--forget", record["key"][:8].upper())
    store(daemon, schema, record, device="Stand-in H200")
    assert tuner.run(call) == "1 False"


def store(daemon, schema, record, **changes):
    request = schema.StoreTuningRecordsRequest(records=[record | changes])
    daemon.client.call("kcd.v1.TuningService/StoreTuningRecords", request.SerializeToString())


@pytest.mark.parametrize("stale", ["warps=4", "runs_per_thread=3", "?"])
def test_a_record_that_no_longer_fits_gives_the_default_until_it_is_tuned_again(
    tuner, daemon, schema, stale
):
    tuner.run(call, REQUEST, True)
    store(daemon, schema, *records(tuner), configuration=stale)
    assert tuner.run(call) == "1 False"
    assert tuner.run(call, REQUEST, True) == "4 True"
    assert tuner.run(call) == "4 False"


def respecialise_to_a_variant_without_the_knob():
    import kcd

    from tests.client import arrays

    gpu = Gpu()
    tensors = [{"name": name, "dtype": "float32", "shape": [256, 256]} for name in "xy"]
    pointwise = {"code": "out = x + y", "outputs": ["out"]}
    kernel = kcd.compile(
        {"tensors": tensors, "pointwise": pointwise, "configuration": "runs_per_thread=4"}
    )
    x = gpu.array().reshape(256, 256)
    for y in (x, x.T):
        kernel(x=arrays.CuPyArray.of(x), y=arrays.CuPyArray.of(y))
        print(re.search(r"grid=\d+", arrays.take_log()[-1])[0])


def test_a_configured_kernel_takes_operands_that_need_a_variant_without_its_knobs(tuner, daemon):
    # The second has a block for each tile of 32 x 32.
    assert tuner.run(respecialise_to_a_variant_without_the_knob).split() == ["grid=16", "grid=64"]
    assert daemon.compiled_kernels() == 2


def compile_twice_and_then_tune():
    import kcd

    gpu = Gpu()
    for factor in (5, 6):
        pointwise = {"code": f"out = x * {factor}", "outputs": ["out"]}
        assert gpu.call(kcd.compile(REQUEST | {"pointwise": pointwise})) == (1, False)
    with pytest.warns(UserWarning, match="runs untuned: the daemon is older than tuning"):
        assert gpu.call(kcd.compile(REQUEST, tune=True)) == (1, False)


def test_an_older_daemon_is_asked_for_records_once_and_sent_no_new_field(tuner, daemon, schema):
    import grpc

    def as_released(method, request, context, ask):
        if method != "CompileKernel":
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
        assert not schema.CompileKernelRequest.FromString(request).HasField("configuration")
        return ask()

    with go_between(daemon, tuner.folder, as_released) as (tuner.env["KCD_ADDRESS"], methods):
        tuner.run(compile_twice_and_then_tune)
        calls = [method for method in methods if method != "GetStatus"]
        assert calls[:4] == ["CompileKernel", "ListTuningRecords", *["CompileKernel"] * 2]
        assert "older than tuning" in tuner.refusal("tune", tuner.write("a.json", REQUEST))


def test_kcdctl_tunes_once_and_lists_publishes_and_forgets(tuner):
    file = tuner.write("a.json", REQUEST)
    first = json.loads(tuner.kcdctl("tune", file, "--json"))
    assert [each["configuration"] for each in first["candidates"]] == [
        "",
        *(f"runs_per_thread={count}" for count in (2, 4)),
    ]
    assert "nothing is clearly faster than the default (tuned before" in tuner.kcdctl("tune", file)
    assert "1.00x  runs_per_thread=4" in tuner.kcdctl("tune", file, "--again")
    assert "pointwise: x float32[65536]" in tuner.kcdctl("tune", "--list")
    assert tuner.run(call, REQUEST, True) == "1 False"

    assert tuner.kcdctl("tune", "--publish").endswith("1 record published\n")
    assert [each["published"] for each in records(tuner)] == [False, True]
    tuner.kcdctl("tune", "--forget", "all")
    assert tuner.run(call, REQUEST, True) == "1 False"
    assert "add --publish" in tuner.refusal("tune", "--forget", first["key"])
    tuner.kcdctl("tune", "--forget", first["key"], "--publish")
    assert records(tuner) == []
    assert "is required" in tuner.refusal("tune", status=2)
    assert "excludes" in tuner.refusal("tune", file, "--list", status=2)


@pytest.mark.parametrize("option", ["deterministic", "batch_invariant"])
def test_attention_that_promises_its_bits_is_not_tuned(tuner, option):
    tensors = [
        {"name": name, "dtype": "bfloat16", "shape": [1, 1, 8, 16]}
        for name in ("query", "key", "value")
    ]
    request = example("causal.json", tensors=tensors, attention={option: True})
    assert f"since it is `{option}`" in tuner.refusal("tune", tuner.write("a.json", request))
