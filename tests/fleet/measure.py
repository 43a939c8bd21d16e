"""Prints the figures of docs/daemon.md: python -m tests.fleet.measure"""

import contextlib
import itertools
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.e2e.measure import Bench, seconds
from tests.fleet.servers import BadNetwork, Redis, find_server
from tests.support.daemon import example, kernel, wait_for
from tests.support.stand_in import StandInNvrtc
from tests.support.stock_client import served_from

DAEMONS = 7
MISSES = 8

TRUSTING = "--remote-trust-writers"


class Fleet(Bench):
    def __init__(self, folder):
        super().__init__(folder)
        self.stand_in = StandInNvrtc(folder / "nvrtc")
        self.kernels = itertools.count()

    @contextlib.contextmanager
    def host(self, *flags):
        with self.daemon("--cache-dir", tempfile.mkdtemp(dir=self.folder), *flags) as daemon:
            daemon.wait_until_serving()
            daemon.wait_until_idle(2)
            daemon.compile(kernel(call={"no_cache": True}))
            yield daemon

    def new_kernels(self, count):
        return [self.encode(kernel(next(self.kernels))) for _ in range(count)]


def remote(daemon):
    return daemon.status().remote_cache


def milliseconds(samples):
    if not samples:
        return f"{'':15}"
    return f"{1e3 * statistics.median(samples):7.1f} {1e3 * max(samples):7.1f}"


def added_to_a_miss(fleet, name, spoil):
    """Each miss beside one of a daemon with no Redis, with a compiler that takes no time.

    `spoil` gets a Redis that works, the network to it, and a function that stores the kernels.
    """
    added = {True: [], False: []}
    for _ in range(DAEMONS):
        requests = fleet.new_kernels(MISSES)
        keys = [fleet.folder / "key", fleet.folder / "other"]
        for key in keys:
            key.write_text(key.name * 32)
        with Redis(fleet.folder) as redis, BadNetwork(redis) as network:

            def store(key=keys[1], redis=redis, requests=requests):
                flags = ("--remote-cache", redis.url, "--remote-signing-key-file", key)
                with fleet.host(*fleet.stand_in.flags, *flags) as writer:
                    for request in requests:
                        writer.compile(request)
                    writer.stop()

            url = network.url if name.startswith(("silent", "slow")) else redis.url
            flags = ("--remote-cache", url, "--remote-signing-key-file", keys[0])
            with (
                fleet.host(*fleet.stand_in.flags) as alone,
                fleet.host(*fleet.stand_in.flags, *flags) as host,
            ):
                spoil(redis, network, store)
                for request in requests:
                    closed = remote(host).available
                    start = time.perf_counter()
                    response = host.compile(request)
                    middle = time.perf_counter()
                    right = alone.compile(request)
                    added[closed].append(2 * middle - start - time.perf_counter())
                    assert (served_from(response), response.artifact) == (
                        "compiled",
                        right.artifact,
                    )
    print(f"{name:36} {milliseconds(added[True])}   {milliseconds(added[False])}")


def faults(fleet):
    def restart(redis, *_):
        redis.kill()
        redis.start()

    def damage(redis, _, store):
        store(fleet.folder / "key")
        for name in redis.keys("entry"):
            redis("SETRANGE", name, 200, "damage")

    print(f"{'ms added to a miss, breaker':36} {'closed: median, most':15}  open: median, most")
    for name, spoil in {
        "healthy": lambda *_: None,
        "refusing": lambda redis, *_: redis.kill(),
        "silent": lambda _, network, __: setattr(network, "rewrite", lambda _: b""),
        "slow by 90 ms": lambda _, network, __: setattr(network, "delay", 0.09),
        "slow by 300 ms": lambda _, network, __: setattr(network, "delay", 0.3),
        "full": lambda redis, *_: redis("CONFIG", "SET", "maxmemory", 1),
        "restarted": restart,
        "damaged entries": damage,
        "wrongly signed entries": lambda _, __, store: store(),
    }.items():
        added_to_a_miss(fleet, name, spoil)


def behind_a_burst(fleet):
    print("\nms for a miss 0.2 s behind another client's 400: median, most")
    for name, delay in {"no remote cache": None, "slow by 90 ms": 0.09}.items():
        times = []
        for _ in range(DAEMONS):
            with Redis(fleet.folder) as redis, BadNetwork(redis) as network:
                flags = ("--remote-cache", network.url, TRUSTING) if delay else ()
                with fleet.host(*fleet.stand_in.flags, *flags) as host:
                    network.delay = delay or 0
                    *many, one = fleet.new_kernels(401)
                    other = host.connect()
                    calls = [other.submit(request) for request in many]
                    time.sleep(0.2)
                    times.append(seconds(host.compile, one))
                    for call in calls:
                        call.cancel()
        print(f"{name:36} {milliseconds(times)}")


def burst(hosts, requests):
    calls = [host.client.submit(request) for request in requests for host in hosts]
    for call in calls:
        served_from(call.result())


def compile_seconds(host):
    return sum(span.duration_micros for span in host.client.spans() if "worker" in span.track) / 1e6


def bursts(fleet):
    print("\nms for 50 misses at once, beyond NVRTC's own on 2 workers: median, most")
    cases = {
        "no remote cache": None,
        "healthy": {},
        "silent": {"rewrite": lambda _: b""},
        "slow by 90 ms": {"delay": 0.09},
    }
    times = {name: [] for name in cases}
    for _, (name, fault) in itertools.product(range(DAEMONS), cases.items()):
        with Redis(fleet.folder) as redis, BadNetwork(redis) as network:
            flags = () if fault is None else ("--remote-cache", network.url, TRUSTING)
            with fleet.host(*flags) as host:
                vars(network).update(fault or {})
                before = compile_seconds(host)
                took = seconds(burst, [host], fleet.new_kernels(50))
                times[name].append(took - (compile_seconds(host) - before) / 2)
    for name, samples in times.items():
        print(f"{name:36} {milliseconds(samples)}")

    with Redis(fleet.folder) as redis, contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(fleet.host("--remote-cache", redis.url, TRUSTING)) for _ in range(5)
        ]
        requests = fleet.new_kernels(50)
        for name, some in (("four cold hosts", hosts[:4]), ("a fifth", hosts[4:])):
            commands = redis.counter("total_commands_processed")
            compiles = sum(host.status().compiles for host in some)
            took = seconds(burst, some, requests)
            compiles = sum(host.status().compiles for host in some) - compiles
            commands = redis.counter("total_commands_processed") - commands - 1
            each = commands / len(some) / len(requests)
            print(f"{name:36} {1e3 * took:7.1f}: {compiles} compiles, {each:.1f} commands a module")


def redis_micros(redis, key, count=50_000):
    """Of Redis's CPU for one GET, from 50 clients that do not pipeline."""

    def used():
        times = re.findall(r"used_cpu_(?:sys|user):([\d.]+)", redis("INFO", "cpu").decode())
        return sum(map(float, times))

    before = used()
    command = [find_server("redis-benchmark"), "-h", "127.0.0.1", "-p", str(redis.port), "-q"]
    subprocess.run([*command, "-n", str(count), "GET", key], check=True, capture_output=True)
    return 1e6 * (used() - before) / count


def costs(fleet):
    print("\nWhat one kernel costs")
    with Redis(fleet.folder) as redis:
        flags = ("--remote-cache", redis.url, TRUSTING)
        for name in ("swiglu.json", "causal.json"):
            request = fleet.encode(example(name))
            known = set(redis.keys("entry"))
            with fleet.host(*flags) as first:
                cold = seconds(first.compile, request)
                wait_for(lambda first=first: remote(first).pending_writes == 0)
            sizes = {key: redis("STRLEN", key) for key in set(redis.keys("entry")) - known}
            hits = []
            for _ in range(DAEMONS):
                with fleet.host(*flags) as other:
                    hits.append(seconds(other.compile, request))
                    assert remote(other).hits == len(sizes)
            largest = max(sizes, key=sizes.get)
            print(
                f"{name}: entries of {sorted(sizes.values())} bytes,"
                f" compiled in {1e3 * cold:.0f} ms,"
                f" served from Redis in {1e3 * statistics.median(hits):.1f} ms,"
                f" {redis_micros(redis, largest):.1f} us of Redis's CPU for the largest"
            )
        print(f"a miss or a poll: {redis_micros(redis, 'absent'):.1f} us of Redis's CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kcd-", dir="/tmp") as scratch:
        shared = Fleet(Path(scratch))
        for part in (faults, behind_a_burst, bursts, costs):
            part(shared)
