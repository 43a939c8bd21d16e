"""Compiles that take a while. Each check runs in an interpreter of its own."""

import os
import resource
import signal
import threading
import warnings
from pathlib import Path

import kcd
import pytest

from tests.client.user import finish
from tests.support.daemon import kernel, wait_for


@pytest.fixture
def slow(user, stand_in):
    user.env["KCD_NVRTC"] = stand_in.library
    stand_in.order("wait")
    return str(stand_in.folder / "compiles")


def many():
    request = kernel()
    futures = []
    for number in range(200):
        request["pointwise"]["code"] = f"out = x + {number}" if number != 7 else "out = y"
        futures.append(kcd.compile_async(request))
    assert "unknown name `y`" in str(futures.pop(7).exception())
    assert len({future.result().artifact for future in futures}) == 199


def test_each_future_gets_its_own_kernel_or_error_and_they_compile_side_by_side(
    user, stand_in, slow
):
    client = user.start_python(many)
    assert stand_in.wait_for_compile(1) != stand_in.wait_for_compile(2)
    stand_in.order("succeed")
    finish(client)


def abandon(compiles):
    for number in range(200):
        kcd.compile_async(kernel(number))
    wait_for(Path(compiles).read_text)


def test_python_exits_without_waiting_for_futures(user, slow):
    user.python(abandon, slow)


def fork(compiles):
    future = kcd.compile_async(kernel())
    wait_for(Path(compiles).read_text)
    with warnings.catch_warnings():
        # Python 3.12 warns of any fork that has threads.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        os._exit(future.exception().code != "CANCELLED")
    assert os.waitpid(child, 0)[1] == 0
    print(flush=True)
    assert future.result().artifact


def test_a_forked_child_does_not_wait_for_its_parents_futures(user, stand_in, slow):
    client = user.start_python(fork, slow)
    client.stdout.readline()
    stand_in.order("succeed")
    finish(client)


def short_of_threads(compiles):
    futures = [kcd.compile_async(kernel())]
    wait_for(Path(compiles).read_text)
    # No stack is this large, so Python's threads do not start, while the library's still do.
    threading.stack_size(1 << 60)
    futures += [kcd.compile_async(kernel(number)) for number in range(100, 105)]
    assert threading.active_count() == 2
    print(flush=True)
    assert len({future.result(60).artifact for future in futures}) == 6


def test_compiles_go_on_with_the_threads_that_there_are(user, stand_in, slow):
    client = user.start_python(short_of_threads, slow)
    client.stdout.readline()
    stand_in.order("succeed")
    finish(client)


def without_threads():
    _, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (1, hard))
    request = kernel()
    if os.getuid() == 0:
        # The limit does not bind root.
        os.setuid(65534)
    error = kcd.compile_async(request).exception(0)
    assert error.code == "RESOURCE_EXHAUSTED"
    assert "`ulimit -u`, which is 1," in str(error)


def test_with_no_thread_at_all_the_future_fails_and_names_the_limit(user):
    user.python(without_threads)


def impatient():
    kcd._library.PATIENCE = 0.2
    kcd.compile(kernel())


def test_a_long_compile_says_so_until_ctrl_c_ends_it(user, slow):
    client = user.start_python(impatient)
    assert client.stderr.readline().startswith("kcd: still compiling after 0.2 s")
    client.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(client, -signal.SIGINT)
