"""Whatever Redis does, each request is answered, and with the bytes that a compile gives."""

import contextlib
import hashlib
import signal
import socket
import struct

import grpc
import pytest

from tests.fleet.test_remote_cache import publish, remote, write_key
from tests.support.daemon import kernel, wait_for
from tests.support.stock_client import refusal, served_from

HASTY = "--remote-timeout=100ms"


@pytest.fixture
def assert_right(start_daemon, stand_in):
    """Asks a host for some kernels at once, and compares them with a daemon's that has no Redis."""
    alone = start_daemon(*stand_in.flags)

    def check(host, numbers):
        calls = [host.client.submit(kernel(number)) for number in numbers]
        for number, call in zip(numbers, calls, strict=True):
            assert call.result().artifact == alone.compile(kernel(number)).artifact != b""
        return {served_from(call.result()) for call in calls}

    return check


def test_a_redis_that_refuses_costs_one_warning(start_host, assert_right):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = start_host(f"redis://127.0.0.1:{closed.getsockname()[1]}")
        assert assert_right(host, range(20)) == {"compiled"}
        assert not remote(host).available
        assert "Connection refused" in remote(host).problem
        assert host.log.count("warning") == 1
        host.stop()


@pytest.mark.parametrize(
    ("delay", "rewrite", "problem"),
    [
        (0, lambda _: b"", "no answer within 100ms"),
        (0.3, lambda piece: piece, "no answer within 100ms"),
        (0, lambda _: b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak as Redis does"),
        (0, lambda _: b"*2000000000\r\n", "does not speak as Redis does"),
        (0, lambda _: b"-LOADING the dataset\r\n" * 3, None),
    ],
    ids=["silent", "slow", "not-redis", "endless-list", "errors"],
)
def test_the_breaker_opens_on_a_bad_server_and_closes_when_it_mends(
    delay, rewrite, problem, start_host, redis, network, assert_right
):
    publish(start_host(redis.url), kernel(100))
    network.delay, network.rewrite = delay, rewrite
    host = start_host(network.url, HASTY)
    assert assert_right(host, range(40)) == {"compiled"}
    assert not remote(host).available
    assert wait_for(lambda: (problem or "it answers") in remote(host).problem)

    # No call meets the server now.
    def asked():
        return sum(span.track in ("fetching", "claiming") for span in host.client.spans())

    before = asked()
    assert assert_right(host, range(40, 50)) == {"compiled"}
    assert asked() == before

    network.delay, network.rewrite = 0, lambda piece: piece
    wait_for(lambda: remote(host).available and remote(host).pending_writes == 0)
    assert assert_right(start_host(redis.url), range(40, 50)) == {"remote"}
    wait_for(lambda: "works again" in host.log)
    assert_right(host, [100])
    assert asked() > before


def test_a_redis_that_hangs_holds_up_neither_hits_nor_status(start_host, redis, assert_right):
    host = start_host(redis.url)
    publish(host, kernel(0))
    redis.process.send_signal(signal.SIGSTOP)
    held = [host.client.submit(kernel(number)) for number in range(1, 60)]
    wait_for(lambda: [job.phase for job in host.status().jobs] == ["fetching"] * 59)
    assert served_from(host.compile(kernel(0, target="9.0"))) == "memory"
    assert served_from(host.compile(kernel(0, call={"no_cache": True}))) == "compiled"
    assert not any(call.done() for call in held)
    redis.kill()
    assert {served_from(call.result()) for call in held} == {"compiled"}
    assert_right(host, range(60))


@pytest.mark.parametrize(
    ("spoil", "mend", "problem"),
    [
        (("CONFIG", "SET", "maxmemory", 1), ("CONFIG", "SET", "maxmemory", 0), "OOM"),
        (("ACL", "SETUSER", "default", "-set"), ("ACL", "SETUSER", "default", "+set"), "NOPERM"),
    ],
    ids=["full", "forbidden"],
)
def test_a_redis_that_takes_no_writes_is_still_read(
    spoil, mend, problem, start_host, redis, assert_right
):
    publish(start_host(redis.url), kernel(100))
    redis(*spoil)
    host = start_host(redis.url)
    assert assert_right(host, range(10)) == {"compiled"}
    wait_for(lambda: remote(host).dropped_writes == 10)
    assert problem in remote(host).problem
    assert assert_right(host, [100]) == {"remote"}
    assert host.log.count("warning") == 1
    redis(*mend)
    publish(host, kernel(101))
    assert (remote(host).writes, remote(host).problem) == (1, "")


def test_a_daemon_connects_anew_once_its_server_has_become_a_replica(start_host, redis):
    host = start_host(redis.url)
    publish(host, kernel(0))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        redis("REPLICAOF", *closed.getsockname())
        publish(host, kernel(1))
        assert "READONLY" in remote(host).problem
        # This command's own.
        wait_for(lambda: redis.counter("connected_clients") == 1)
        redis("REPLICAOF", "NO", "ONE")
    publish(host, kernel(2))
    assert (len(redis.keys("entry")), remote(host).problem) == (2, "")


def test_a_redis_that_restarts_under_load_is_used_again(start_host, redis, assert_right):
    hosts = [start_host(redis.url) for _ in range(2)]
    for turn in range(3):
        numbers = range(40 * turn, 40 * turn + 40)
        calls = [host.client.submit(kernel(number)) for number in numbers for host in hosts]
        calls[10].result()
        redis.kill()
        redis.start()
        assert {served_from(call.result()) for call in calls} <= {"compiled", "remote"}
        for host in hosts:
            assert_right(host, numbers)
        wait_for(lambda: all(remote(host).available for host in hosts))
    publish(hosts[0], kernel(1000))
    assert assert_right(hosts[1], [1000]) == {"remote"}


def test_published_tuning_reaches_other_hosts_and_an_outage_loses_none(
    start_host, redis, network, schema
):
    def publish_record(host, letter):
        record = {"key": letter * 64, "device": "a GPU", "configuration": letter}
        request = schema.StoreTuningRecordsRequest(records=[record], publish=True)
        host.client.call("kcd.v1.TuningService/StoreTuningRecords", request.SerializeToString())

    def known_to_a_new_host():
        listed = start_host(redis.url).client.call("kcd.v1.TuningService/ListTuningRecords")
        records = schema.ListTuningRecordsResponse.FromString(listed).records
        return sorted(record.configuration for record in records)

    publish_record(start_host(redis.url), "a")
    network.rewrite = lambda _: b""
    cut_off = start_host(network.url, "--remote-timeout=500ms")
    assert "does not answer" in refusal("FAILED_PRECONDITION", publish_record, cut_off, "b")
    assert known_to_a_new_host() == ["a"]
    network.rewrite = lambda piece: piece

    def publishes():
        with contextlib.suppress(grpc.RpcError):
            publish_record(cut_off, "c")
            return True

    # The replies that were lost have put its connection out of step.
    redis("CLIENT", "KILL", "TYPE", "normal")
    wait_for(publishes)
    assert known_to_a_new_host() == ["a", "b", "c"]


def sound_entry(name, value):
    """An unsigned entry, as cache/remote_entry.h has it, of a value of under 256 bytes."""
    frame = b"\x28\xb5\x2f\xfd\x20" + bytes([len(value)])
    frame += (len(value) << 3 | 1).to_bytes(3, "little") + value
    checked = bytes.fromhex(name[-64:]) + struct.pack("<Q", len(value)) + frame
    inner = b"\x89KCE\r\n\x1a\n\1\0\0\0" + hashlib.sha256(checked).digest() + checked
    return b"\x89KCR\r\n\x1a\n\1\0\0\0" + bytes(32) + inner


def test_damaged_entries_are_compiled_again_and_replaced(start_host, redis, assert_right):
    first = start_host(redis.url)
    for number in range(8):
        publish(first, kernel(number))
    names = redis.keys("entry")
    entries = [redis("GET", name) for name in names]
    damaged = [
        b"",
        entries[1][:-1],
        entries[2][:-9] + bytes([entries[2][-9] ^ 1]) + entries[2][-8:],
        entries[3][:8] + b"\2" + entries[3][9:],
        entries[0],
        sound_entry(names[5], b"\xff no module"),
        sound_entry(names[6], b""),
    ]
    for name, entry in zip(names, damaged, strict=False):
        redis("SET", name, entry)
    redis("DEL", names[7])
    redis("RPUSH", names[7], "a list")

    second = start_host(redis.url)
    assert assert_right(second, range(8)) == {"compiled"}
    assert (remote(second).hits, remote(second).errors) == (0, 0)
    assert remote(second).rejected >= 8
    assert second.log.count("was rejected") == 1
    wait_for(lambda: [redis("TYPE", name) for name in names] == [b"string"] * 8)
    wait_for(lambda: [redis("GET", name) for name in names] == entries)


def test_an_entry_that_is_too_long_is_not_read_to_its_end(start_host, redis, assert_right):
    publish(start_host(redis.url), kernel(0))
    (name,) = redis.keys("entry")
    redis("SETRANGE", name, 40 << 20, "x")
    assert assert_right(start_host(redis.url), [0]) == {"compiled"}
    wait_for(lambda: redis("STRLEN", name) < 1 << 20)


def test_an_entry_that_is_not_signed_with_the_key_is_never_served(
    start_host, redis, schema, short_dir, assert_right
):
    key, other = write_key(short_dir / "key", "k"), write_key(short_dir / "other", "o")
    publish(start_host(redis.url, *key), kernel(0))
    (name,) = redis.keys("entry")
    signed = redis("GET", name)
    forged = sound_entry(name, schema.Module(image=b"other code").SerializeToString())
    redis("SET", name, forged)
    # It is sound in all else.
    assert b"other code" in start_host(redis.url).compile(kernel(0)).artifact
    publish(start_host(redis.url, *other), kernel(0))

    for entry, reason in [
        (redis("GET", name), "another key"),
        (forged, "not signed"),
        (signed[:44] + forged[44:], "another key"),
    ]:
        redis("SET", name, entry)
        host = start_host(redis.url, *key)
        assert assert_right(host, [0]) == {"compiled"}
        assert reason in host.log
        wait_for(lambda: redis("GET", name) == signed)
