"""Forks while other threads are in libkcd. Each check runs in an interpreter of its own."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import threading
import time
import warnings

import kcd
import numpy as np
import pytest
from kcd import _library

from tests.client.arrays import CuPyArray, install_cupy
from tests.client.user import read_artifact
from tests.support.daemon import kernel


@pytest.fixture
def run(user, schema):
    user.plug_in_gpus()
    user.write_artifact("affine.kcd", read_artifact(schema, "affine"))
    return user.python


def in_a_child(work):
    """Fails if the fork is slow, or if `work` fails or hangs."""
    warnings.filterwarnings("ignore", ".*use of fork")
    start = time.monotonic()
    if (child := os.fork()) == 0:
        signal.alarm(10)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    waited = time.monotonic() - start
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert waited < 10


def launch():
    install_cupy()
    kcd.load("affine.kcd")(x=CuPyArray.of(np.ones(4, np.float32)), a=1.0, b=1)


@contextlib.contextmanager
def stalled_in_the_driver(work, seconds):
    ours, drivers = socket.socketpair()
    with ours, drivers:
        ctypes.CDLL("libcuda.so.1").StandInStall(drivers.fileno(), int(seconds * 1000))
        thread = threading.Thread(target=work)
        thread.start()
        ours.recv(1)
        try:
            yield
        finally:
            ours.send(b"!")
            thread.join()


def fork_while_the_driver_starts(through_a_launch):
    first = launch if through_a_launch else _library.library().kcd_current_device
    with stalled_in_the_driver(first, 0.3):
        in_a_child(launch)


@pytest.mark.parametrize("through_a_launch", [False, True])
def test_a_fork_waits_for_a_thread_that_holds_a_lock(run, through_a_launch):
    run(fork_while_the_driver_starts, through_a_launch)


def fork_during_a_wait_for_the_gpu():
    launch()
    with stalled_in_the_driver(kcd.check, 50):
        in_a_child(launch)


def test_a_fork_does_not_wait_for_the_gpu(run):
    run(fork_during_a_wait_for_the_gpu)


def compile_with_hook(interrupted):
    hooks = _library._Hooks(
        ctypes.sizeof(_library._Hooks), None, _library._Interrupted(interrupted), _library._Warn()
    )
    request, handle = json.dumps(kernel()).encode(), ctypes.c_void_p()
    error = _library.library().kcd_compile(
        _library.client(), request, len(request), ctypes.byref(hooks), ctypes.byref(handle)
    )
    return _library.take_error(error).code


def fork_in_and_beside_a_hook():
    entered, released = threading.Event(), threading.Event()

    def stay(_user):
        entered.set()
        return released.wait()

    def fork(_user):
        in_a_child(launch)
        released.set()
        return 1

    threading.Thread(target=compile_with_hook, args=(stay,), daemon=True).start()
    entered.wait()
    assert compile_with_hook(fork) == "CANCELLED"


def test_a_hook_may_fork_while_another_thread_is_in_one(run, user):
    user.env["KCD_ADDRESS"] = "unix:absent.sock"
    run(fork_in_and_beside_a_hook)


def fork_while_a_thread_polls():
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind("silent.sock")
        silent.listen()
        # One thread connects, and the other waits for it. Both would give up after 10 s.
        futures = [kcd.compile_async(kernel(number)) for number in range(2)]
        with silent.accept()[0]:
            time.sleep(0.1)
            in_a_child(launch)
            assert not any(future.done() for future in futures)


def test_a_fork_does_not_wait_for_the_daemon(run, user):
    user.env["KCD_ADDRESS"] = "unix:silent.sock"
    run(fork_while_a_thread_polls)
