"""The host target's compiler is a program of its own, and is held as a worker is."""

import re
import socket
from pathlib import Path

import pytest

from tests.support.daemon import is_running, kernel, wait_for
from tests.support.stock_client import failure_kind


def sleeper_of(daemon):
    """The `sleep` that the worker's compiler has started."""
    pattern = rf"\d+ \(sleep\) . \d+ {wait_for(lambda: daemon.status().jobs)[0].worker_pid} "

    def find():
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if re.match(pattern, (process / "stat").read_text()):
                    return int(process.name)
            except OSError:
                continue

    return wait_for(find)


def test_it_writes_only_in_its_scratch_folder_and_reaches_no_file_or_socket(start_with, short_dir):
    secret = short_dir / "secret"
    secret.write_text("swordfish")
    with socket.create_server(("127.0.0.1", 0)) as server:
        daemon = start_with(
            f"echo a >here && echo did-scratch; cat {secret} && echo did-read\n"
            f"echo a >{secret} && echo did-write; echo a >{short_dir}/new && echo did-create\n"
            f"echo a >/dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo did-connect"
        )
        if daemon.status().sandbox != "landlock+seccomp":
            pytest.skip("this kernel lacks part of the sandbox")
        (module,) = daemon.schema.artifact(daemon.compile(kernel(target="host"))).modules
    assert re.findall(rb"did-\w+", module.log) == [b"did-scratch"]
    assert module.image.startswith(b"\x7fELF")


def test_its_memory_counts_towards_the_limit(start_with):
    daemon = start_with("(yes | head -c 300M; sleep 600) | tail -c 300M", "--worker-memory=100M")
    assert failure_kind(daemon.compile(kernel(target="host"))) == "out_of_memory"


@pytest.mark.parametrize("end", ["time limit", "killed daemon"])
def test_it_is_never_left_running(end, start_with):
    daemon = start_with("sleep 600", *(["--compile-timeout=2s"] if end == "time limit" else []))
    daemon.wait_until_idle(1)
    call = daemon.client.submit(kernel(target="host"))
    sleeper = sleeper_of(daemon)
    if end == "time limit":
        assert failure_kind(call.result()) == "timed_out"
    else:
        daemon.kill()
    wait_for(lambda: not is_running(sleeper))
