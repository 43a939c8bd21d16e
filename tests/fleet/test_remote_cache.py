"""Daemons that share a Redis which works."""

import json
import os
import signal
import socket
import urllib.request
from pathlib import Path

import pytest

from tests.client.user import finish
from tests.fleet.servers import Redis
from tests.support.daemon import BUILD_DIR, example, kernel, source, wait_for
from tests.support.stock_client import failure_kind, served_from


def remote(daemon):
    return daemon.status().remote_cache


def publish(daemon, request):
    """Compiles a request, and returns its artifact once the write behind has ended."""
    response = daemon.compile(request)
    assert served_from(response) == "compiled"
    wait_for(lambda: remote(daemon).pending_writes == 0)
    return response.artifact


def phases(daemon):
    return sorted(job.phase for job in daemon.status().jobs)


def write_key(path, letter):
    path.write_text(letter * 32 + "\n")
    return ("--remote-signing-key-file", path)


def test_four_hosts_that_miss_together_compile_each_kernel_once_and_a_fifth_none(start_host, redis):
    hosts = [start_host(redis.url, real=True) for _ in range(4)]
    calls = [[host.client.submit(kernel(number)) for host in hosts] for number in range(50)]
    artifacts = []
    for same in calls:
        assert sorted(served_from(call.result()) for call in same) == ["compiled"] + ["remote"] * 3
        (artifact,) = {call.result().artifact for call in same}
        artifacts.append(artifact)
    assert sum(host.status().compiles for host in hosts) == 50
    assert len(set(artifacts)) == len(redis.keys("entry")) == 50
    wait_for(lambda: not redis.keys("lease"))

    fifth = start_host(redis.url, real=True)
    late = [fifth.client.submit(kernel(number)) for number in range(50)]
    assert [call.result().artifact for call in late] == artifacts
    assert (fifth.status().compiles, remote(fifth).hits, len(fifth.module_files())) == (0, 50, 50)


def test_an_artifact_is_served_from_the_costliest_place_of_any_module(start_host, redis, schema):
    first, second = start_host(redis.url), start_host(redis.url, "--memory-cache-size=0")
    request = example("softcap_backward.json")
    artifact = publish(first, request)
    assert served_from(second.compile(request)) == "remote"
    one, _, *_ = schema.artifact(second.compile(request)).modules
    (file,) = (x for x in second.module_files() if x.parent.name + x.name == one.key)
    file.unlink()
    response = second.compile(request)
    assert (served_from(response), response.artifact) == ("remote", artifact)
    assert served_from(second.compile(request)) == "disk"


def test_a_hit_waits_for_no_worker_and_a_wait_for_another_host_takes_none(
    start_host, redis, stand_in
):
    holder, waiter = (start_host(redis.url, "--workers=1") for _ in range(2))
    publish(holder, kernel(0))
    stand_in.order("wait")
    calls = [holder.client.submit(kernel(1))]
    stand_in.wait_for_compile(2)
    calls += [waiter.client.submit(kernel(1)) for _ in range(2)]
    wait_for(lambda: [(j.phase, j.callers) for j in waiter.status().jobs] == [("waiting", 2)])
    calls.append(waiter.client.submit(kernel(2)))
    wait_for(lambda: phases(waiter) == ["compiling", "waiting"])
    assert served_from(waiter.compile(kernel(0))) == "remote"
    stand_in.order("succeed")
    sources = [served_from(call.result()) for call in calls]
    assert sources == ["compiled", "remote", "remote", "compiled"]


def test_a_job_in_one_hosts_queue_is_not_kept_from_another(start_host, redis, stand_in):
    busy, free = (start_host(redis.url, "--workers=1") for _ in range(2))
    stand_in.order("wait")
    calls = []
    # More than a host ever claims ahead.
    for number in range(7):
        calls.append(busy.client.submit(kernel(number)))
        wait_for(lambda: phases(busy) == ["compiling"] + ["queued"] * (len(calls) - 1))
    stand_in.order("succeed", free.wait_until_idle(1)[0])
    publish(free, kernel(6))
    stand_in.order("succeed")
    assert [served_from(call.result()) for call in calls] == ["compiled"] * 6 + ["remote"]


def test_a_live_look_up_goes_before_those_in_the_background(start_host, redis, network):
    publish(start_host(redis.url), kernel(99))
    host = start_host(network.url)
    publish(host, kernel(100))
    before = redis.counter("keyspace_hits")
    network.flowing.clear()
    calls = []
    for number in range(100):
        calls.append(host.client.submit(kernel(number, call={"background": True})))
        wait_for(lambda: len(host.status().jobs) == len(calls))
    live = host.client.submit(kernel(99))
    # No answer has come back, and yet Redis is asked.
    wait_for(lambda: redis.counter("keyspace_hits") > before)
    network.flowing.set()
    assert served_from(live.result()) == "remote"
    assert [served_from(call.result()) for call in calls] == ["compiled"] * 99 + ["remote"]


def test_a_burst_of_look_ups_keeps_no_job_from_its_turn(start_host, redis, network, stand_in):
    publish(start_host(redis.url), kernel(99))
    host = start_host(network.url, "--workers=1")
    publish(host, kernel(100))
    network.flowing.clear()
    stand_in.order("wait")
    calls = []
    for number in range(100):
        calls.append(host.client.submit(kernel(number)))
        wait_for(lambda: len(host.status().jobs) == len(calls))
    assert phases(host) == ["claiming"] + ["fetching"] * 64 + ["queued"] * 35
    wait_for(lambda: redis.keys("lease"))
    network.flowing.set()
    # A hit at the back of the queue still waits for no worker.
    assert served_from(calls[99].result()) == "remote"
    stand_in.order("succeed")
    assert {served_from(call.result()) for call in calls[:99]} == {"compiled"}


@pytest.mark.parametrize("background", [False, True])
def test_only_live_jobs_take_their_leases_early_from_a_distant_redis(
    background, start_host, redis, network, stand_in
):
    network.delay = 0.1
    host = start_host(network.url, "--workers=1")
    publish(host, kernel(100))
    stand_in.order("wait")
    calls = [host.client.submit(kernel(n, call={"background": background})) for n in range(3)]
    wait_for(lambda: phases(host) == ["compiling", "queued", "queued"])
    assert len(redis.keys("lease")) == (1 if background else 3)
    stand_in.order("succeed")
    assert [served_from(call.result()) for call in calls] == ["compiled"] * 3


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lease_lasts_while_its_holder_lives_and_a_dead_one_only_delays(
    end, start_host, redis, stand_in
):
    holder, waiter = (start_host(redis.url, "--remote-lease=1500ms") for _ in range(2))
    stand_in.order("wait")
    lost = holder.client.submit(kernel())
    stand_in.wait_for_compile(1)
    (lease,) = redis.keys("lease")
    first_end = redis("PEXPIRETIME", lease)
    call = waiter.client.submit(kernel())
    wait_for(lambda: phases(waiter) == ["waiting"] and redis("PEXPIRETIME", lease) > first_end)
    assert len(stand_in.compiles()) == 1
    holder.process.send_signal(end)
    stand_in.wait_for_compile(2)
    stand_in.order("succeed")
    assert served_from(call.result()) == "compiled"
    lost.cancel()


def test_a_lease_that_never_ends_is_not_waited_for_for_ever(start_host, redis):
    publish(start_host(redis.url), kernel())
    (entry,) = redis.keys("entry")
    redis("RENAME", entry, entry.replace("entry", "lease"))
    host = start_host(redis.url, "--compile-timeout=1s")
    assert publish(host, kernel())
    assert (redis.keys("entry"), remote(host).waits) == ([entry], 1)


def test_a_lease_lasts_until_its_entry_is_written(start_host, redis, network):
    host = start_host(network.url, "--remote-lease=1500ms")
    wait_for(lambda: redis.counter("keyspace_misses") > 0)
    # Writes have a connection of their own.
    network.accepting.clear()
    host.compile(kernel())
    (lease,) = redis.keys("lease")
    for _ in range(2):
        end = redis("PEXPIRETIME", lease)
        wait_for(lambda end=end: redis("PEXPIRETIME", lease) > end)
    network.accepting.set()
    wait_for(lambda: redis.keys("entry") and not redis.keys("lease"))


def test_a_compile_that_fails_frees_its_lease_and_each_host_gets_the_error(
    start_host, redis, stand_in
):
    hosts = [start_host(redis.url, "--remote-lease=1h") for _ in range(4)]
    stand_in.order("reject")
    calls = [host.client.submit(kernel()) for host in hosts]
    assert [failure_kind(call.result()) for call in calls] == ["rejected"] * 4
    wait_for(lambda: redis("DBSIZE") == 0)


def test_a_caller_who_leaves_ends_the_wait_and_waits_count_towards_the_queues_limit(
    start_host, redis, stand_in
):
    holder, waiter = start_host(redis.url), start_host(redis.url, "--max-queue=1")
    stand_in.order("wait")
    kept = holder.client.submit(kernel())
    stand_in.wait_for_compile(1)
    call = waiter.client.submit(kernel())
    wait_for(lambda: phases(waiter) == ["waiting"])
    assert waiter.client.submit(kernel(1)).exception().code().name == "RESOURCE_EXHAUSTED"
    call.cancel()
    wait_for(lambda: phases(waiter) == [])
    stand_in.order("succeed")
    assert [served_from(r) for r in (kept.result(), waiter.compile(kernel(1)))] == ["compiled"] * 2


def test_a_daemon_that_stops_writes_what_it_has_compiled(start_host, redis):
    host = start_host(redis.url)
    for number in range(5):
        host.compile(kernel(number))
    host.stop()
    assert (len(redis.keys("entry")), redis.keys("lease")) == (5, [])


def test_prefixes_databases_read_only_hosts_and_no_cache_keep_apart(start_host, redis):
    writer = start_host(redis.url, "--remote-prefix=a b:", "--remote-ttl=1h")
    artifact = publish(writer, kernel())
    (entry,) = redis.keys("entry")
    assert entry.startswith("a b:v1:entry:") and 0 < redis("TTL", entry) <= 3600
    assert len(redis("GET", entry)) < len(artifact) / 2

    changes = redis.counter("rdb_changes_since_last_save")
    reader = start_host(redis.url, "--remote-prefix=a b:", "--remote-read-only")
    assert served_from(reader.compile(kernel(call={"no_cache": True}))) == "compiled"
    assert served_from(reader.compile(kernel())) == "remote"
    publish(reader, kernel(1))
    publish(writer, kernel(2, call={"no_cache": True}))
    assert redis.counter("rdb_changes_since_last_save") == changes

    publish(start_host(redis.url + "/3", "--remote-prefix=a b:"), kernel())
    publish(start_host(redis.url, "--remote-ttl=0"), kernel())
    assert [redis("TTL", name) for name in redis.keys("entry") if name != entry] == [-1]


def test_the_password_comes_from_the_url_or_a_file_and_shows_nowhere(
    start_host, redis, user, short_dir
):
    password = "s3c/r@t:%zebra"
    redis("ACL", "SETUSER", "kcd", "on", f">{password}", "~*", "+@all")
    (short_dir / "password").write_bytes(f"\ufeff{password}\r\n".encode())
    place = redis.url.removeprefix("redis://")
    in_url = start_host(f"redis://kcd:{password.replace('%', '%25')}@{place}")
    in_file = start_host(f"redis://kcd:@{place}", "--remote-password-file", short_dir / "password")
    wrong = start_host(f"redis://kcd:wrong-zebra@{place}")

    publish(in_url, kernel())
    assert served_from(in_file.compile(kernel())) == "remote"
    assert redis("CLIENT", "LIST").count(b"user=kcd") == 3
    # The default user would let it in.
    assert served_from(wrong.compile(kernel())) == "compiled"
    assert "refuses the log-in" in remote(wrong).problem
    assert "refuses the log-in" in wrong.log
    for host in (in_url, in_file, wrong):
        shown = [user.kcdctl("--address", host.address, "status", *f) for f in ([], ["--json"])]
        assert f"redis://kcd:...@{place}" in shown[0]
        assert "zebra" not in "".join(shown) + host.log
        assert b"zebra" not in host.client.call("kcd.v1.DaemonService/GetTrace")


@pytest.mark.parametrize("secret", ["zebra" * 8, "/zebra", "a/zebra+" * 40, "-----\nzebra\n-----"])
def test_a_secret_in_place_of_its_path_is_not_repeated(secret, start_daemon, user, pki):
    settings = {"KCD_REMOTE_CACHE": "rediss://127.0.0.1:1"}
    for flag in ("remote-signing-key-file", "remote-password-file", "remote-cert", "tls-key"):
        flags = (f"--{flag}={secret}", "--tls-cert", pki.server, "--tls-client-ca", pki.farm_ca)
        daemon = start_daemon(*flags, env=settings, wait=False)
        assert daemon.exit_code() == 2
        assert f"--{flag}: there is no such file" in daemon.log and "zebra" not in daemon.log
    user.env |= {"KCD_SERVER_CA": pki.farm_ca, "KCD_CLIENT_CERT": pki.client}
    user.env |= {"KCD_CLIENT_KEY": secret, "KCD_ADDRESS": "tls:127.0.0.1:1"}
    message = user.refusal("status")
    assert "KCD_CLIENT_KEY: there is no such file" in message and "zebra" not in message


def test_a_worker_has_neither_the_password_nor_a_connection(start_host, redis):
    host = start_host(redis.url.replace("//", "//default:zebra@"), "--worker-compiles=1")
    publish(host, kernel())
    for pid in host.wait_until_idle(2):
        assert b"zebra" not in Path(f"/proc/{pid}/environ").read_bytes()
        assert b"zebra" not in Path(f"/proc/{pid}/cmdline").read_bytes()
        held = {os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()}
        tcp = Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]
        assert not held & {f"socket:[{line.split()[9]}]" for line in tcp}


def test_signing_keys_can_be_rotated_and_a_host_without_one_still_reads(
    start_host, redis, short_dir
):
    old, new = write_key(short_dir / "old", "o"), write_key(short_dir / "new", "n")
    publish(start_host(redis.url, *old), kernel(0))
    both = start_host(redis.url, *new, *old)
    assert served_from(both.compile(kernel(0))) == "remote"
    publish(both, kernel(1))
    assert served_from(start_host(redis.url).compile(kernel(1))) == "remote"
    rotated = start_host(redis.url, *new)
    assert [served_from(rotated.compile(kernel(n))) for n in (0, 1)] == ["compiled", "remote"]


def test_native_code_is_shared_only_if_it_is_signed_or_trusted(start_host, redis, short_dir):
    request = kernel(target="host")
    key = write_key(short_dir / "key", "k")
    publish(start_host(redis.url), request)
    assert redis("DBSIZE") == 0
    publish(start_host(redis.url, *key), request)
    for flags, expected in [
        ((), "compiled"),
        (key, "remote"),
        (["--remote-trust-host-code"], "remote"),
    ]:
        assert served_from(start_host(redis.url, *flags).compile(request)) == expected


def test_users_source_is_shared_with_its_warnings(start_host, redis):
    request = source('extern "C" __global__ void k() { int unused; }')
    first = start_host(redis.url, real=True).compile(request)
    wait_for(lambda: redis.keys("entry"))
    second = start_host(redis.url, real=True).compile(request)
    assert (served_from(second), second.artifact) == ("remote", first.artifact)
    assert second.warnings == first.warnings != []


def test_over_tls_the_server_must_have_a_certificate_for_its_name(start_host, short_dir, pki):
    flags = ("--remote-ca", pki.farm_ca, "--remote-cert", pki.client)
    with Redis(short_dir, tls=(pki.server, pki.clients_ca)) as redis:
        publish(start_host(redis.url, *flags), kernel())
        assert served_from(start_host(redis.url, *flags).compile(kernel())) == "remote"
        by_the_systems_authorities = start_host(redis.url, *flags[2:])
        wait_for(lambda: "certificate verify failed" in remote(by_the_systems_authorities).problem)
    for certificate in (pki.misnamed, pki.stranger):
        with Redis(short_dir, tls=(certificate, pki.clients_ca)) as redis:
            host = start_host(redis.url, *flags)
            assert served_from(host.compile(kernel())) == "compiled"
            assert "certificate verify failed" in remote(host).problem


def test_a_users_own_daemon_takes_the_url_from_the_environment_and_kcdctl_reports_it(
    start_host, redis, user
):
    publish(start_host(redis.url, real=True), kernel())
    with socket.create_server(("127.0.0.1", 0)) as free:
        metrics = f"127.0.0.1:{free.getsockname()[1]}"
    user.env.update(KCD_REMOTE_CACHE=redis.url, KCD_REMOTE_TIMEOUT="30s", KCD_METRICS=metrics)
    user.env["KCD_REMOTE_TRUST_WRITERS"] = 1
    line = json.loads(user.kcdctl("compile", user.write("k.json", kernel()), "--json"))
    assert line["served_from"] == "remote"
    assert f"remote cache  {redis.url}; 1 hits" in user.kcdctl("status")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{metrics}/metrics") as page:
        lines = page.read().decode().splitlines()
    assert 'kcd_calls_total{result="remote"} 1' in lines
    assert 'kcd_remote_reads_total{result="hit"} 1' in lines
    assert 'kcd_cache_failing{tier="remote"} 0' in lines
    assert "--remote-signing-key-file" in user.kcdctl("doctor")
    redis.kill()
    doctor = user.start_kcdctl("doctor")
    assert "FAIL  remote" in doctor.communicate()[0]
    assert doctor.returncode == 1


def test_doctor_waits_for_the_write_and_notes_a_variable_that_came_too_late(
    start_host, start_daemon, redis, network, user, stand_in
):
    redis("CONFIG", "SET", "maxmemory", 1)
    network.delay = 0.2
    doctor = user.start_kcdctl("--address", start_host(network.url).address, "doctor")
    assert "cannot write: it answers: OOM" in doctor.communicate()[0]

    user.env["KCD_REMOTE_CACHE"] = redis.url
    report = user.kcdctl("--address", start_daemon(*stand_in.flags).address, "doctor")
    assert "started without KCD_REMOTE_CACHE" in report


def test_the_threads_of_two_hosts_share_a_redis_that_restarts(redis, user):
    """`scripts/stress threads` runs this under ThreadSanitizer."""
    user.env.update(KCD_REMOTE_CACHE=redis.url, KCD_REMOTE_TRUST_WRITERS=1)
    hosts = [user.start(BUILD_DIR / "tests/daemon_test", "[threads]") for _ in range(2)]
    wait_for(lambda: redis("DBSIZE") > 0)
    redis.kill()
    redis.start()
    for host in hosts:
        finish(host)
