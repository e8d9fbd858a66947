"""Compiles kernels in background threads, which work in parallel because NVRTC releases the GIL."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from epifuse.codegen.kernel_source import KernelSource
from epifuse.progress import wait_with_progress
from epifuse.runtime.nvrtc import Binary, build

_BACKGROUND_NICENESS = 5  # so that the kernel which a call is waiting for gets a core first
_QUIET_SECONDS = 2.0  # compiling for less time than this shows no progress bar


class CompileQueue:
    """The kernels that are waiting, compiling, or compiled and not yet taken."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every kernel and thread, as a forked process must."""
        self._lock = threading.Lock()
        self._builds: dict[str, Future[Binary]] = {}  # by the kernel's text
        self._taken: set[str] = set()  # the texts of kernels that need no compiling any more
        self._urgent = ThreadPoolExecutor(thread_name_prefix="epifuse-compile")
        self._background: ThreadPoolExecutor | None = None
        # The builds since the queue was last idle, and when the first of them was added.
        self._builds_since_idle: list[Future[Binary]] = []
        self._busy_since_s = 0.0

    def start_now(self, sources: Iterable[KernelSource]) -> None:
        """Compile `sources` side by side, ahead of the kernels that are waiting."""
        with self._lock:
            for source in sources:
                queued = self._builds.get(source.text)
                if source.text not in self._taken and (queued is None or queued.cancel()):
                    self._submit(self._urgent, source)

    def start_later(self, sources: Iterable[KernelSource], threads: int) -> None:
        """Compile `sources` in order and at a low priority. The first call fixes `threads`."""
        with self._lock:
            if self._background is None:
                self._background = ThreadPoolExecutor(threads, "epifuse-ahead", _lower_priority)
            for source in sources:
                if source.text not in self._taken and source.text not in self._builds:
                    self._submit(self._background, source)

    def is_compiled(self, source: KernelSource) -> bool:
        """Whether `take` would return the kernel without waiting for NVRTC."""
        future = self._builds.get(source.text)
        if future is None:
            return source.text in self._taken
        return future.done() and not future.cancelled() and future.exception() is None

    def take(self, source: KernelSource) -> Binary:
        """Return a compiled kernel. This thread compiles it if no other has, and sees any error."""
        with self._lock:
            future = self._builds.pop(source.text, None)
            self._taken.add(source.text)
        if future is None or future.cancel():
            return build(source)
        if wait([future], self._busy_since_s + _QUIET_SECONDS - time.monotonic()).not_done:
            wait_with_progress("epifuse: Compiling kernels", future, [*self._builds_since_idle])
        return build(source) if future.exception() else future.result()

    def _submit(self, pool: ThreadPoolExecutor, source: KernelSource) -> None:
        if all(future.done() for future in reversed(self._builds_since_idle)):
            self._builds_since_idle, self._busy_since_s = [], time.monotonic()
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            self._builds[source.text] = future = pool.submit(_build_unless_exiting, pool, source)
            self._builds_since_idle.append(future)


def _build_unless_exiting(pool: ThreadPoolExecutor, source: KernelSource) -> Binary:
    """Build a kernel, or raise RuntimeError if the interpreter is exiting.

    A pool works through its whole queue before the process can end, which could take minutes. The
    only sign that it gives of the exit is to refuse new work.
    """
    pool.submit(bool)
    return build(source)


def _lower_priority() -> None:
    if sys.platform == "linux":  # where each thread has a priority of its own
        with contextlib.suppress(OSError):
            os.nice(_BACKGROUND_NICENESS)


QUEUE = CompileQueue()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=QUEUE.reset)
