"""Threads that wait for the daemon. A ThreadPoolExecutor would make Python's exit wait too."""

from __future__ import annotations

import collections
import os
import resource
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ._library import Error

T = TypeVar("T")

# Enough to keep every worker of a large host busy.
_MOST_THREADS = 128


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.queue: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self.unfinished: set[Future[Any]] = set()
        self.threads = 0

    def serve(self) -> None:
        while True:
            with self.lock:
                if not self.queue:
                    self.threads -= 1
                    return
                future, job = self.queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
            self.unfinished.discard(future)


_pool = _Pool()


def _no_thread(cause: RuntimeError) -> Error:
    most, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    shown = "unlimited" if most == resource.RLIM_INFINITY else most
    return Error(
        f"no thread can be started to wait for this compile ({cause}); raise `ulimit -u`, which is "
        f"{shown}, or else the cgroup's pids.max or `ulimit -v`",
        "RESOURCE_EXHAUSTED",
    )


def submit(job: Callable[[], T]) -> Future[T]:
    """If no thread can be started, the job waits for one that runs, or with none it fails."""
    future: Future[T] = Future()
    with _pool.lock:
        if _pool.threads < _MOST_THREADS:
            try:
                threading.Thread(target=_pool.serve, name="kcd", daemon=True).start()
                _pool.threads += 1
            except RuntimeError as error:
                if _pool.threads < 1:
                    future.set_exception(_no_thread(error))
                    return future
        # No thread can leave while the lock is held, so one is sure to find the job.
        _pool.unfinished.add(future)
        _pool.queue.append((future, job))
    return future


def _start_afresh() -> None:
    """A forked child has none of the threads, so it would wait for their futures for ever."""
    global _pool
    orphans, _pool = _pool.unfinished, _Pool()
    for future in orphans:
        # A vanished thread may hold the old lock.
        future._condition = threading.Condition()
        future._done_callbacks = []  # type: ignore[attr-defined]
        if not future.done():
            future.set_exception(
                Error("this compile began before a fork; compile it again here", "CANCELLED")
            )


os.register_at_fork(after_in_child=_start_afresh)
