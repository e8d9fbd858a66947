"""Semaphores: counters in global memory that are zero whenever a kernel starts.

A kernel leaves its semaphores as it found them, so launches that cannot overlap share one block:
those on one stream, or those that one stream gives to one CUDA graph. A graph may be replayed on
any stream at any time, so its block is never handed out again, unless a new graph replaces it.

The memory comes from the driver. During a capture, PyTorch's allocator would take it from the
graph's own pool, and only a node of the graph could zero it.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from cuda.bindings import driver

from epifuse.runtime.driver import checked, entered

_SEMAPHORE_BYTES = 4
_MIN_BLOCK_BYTES = 2048
_ARENA_BYTES = 2**20
_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


class _Block(NamedTuple):
    address: int
    size_bytes: int


_NO_BLOCK = _Block(0, 0)
_lock = threading.Lock()
_blocks: dict[tuple[int, int, int], _Block] = {}  # by context, stream and capture
_unused: dict[int, _Block] = {}  # the rest of each device's newest arena


class _Series(threading.local):
    """The CUDA graphs that this thread's captures belong to, if each retires the one before."""

    number: int | None = None


_SERIES = _Series()


@contextlib.contextmanager
def replacing_graph(series: int) -> Iterator[None]:
    """Let a capture reuse the semaphores of the earlier ones in `series`, which never run again."""
    _SERIES.number = series
    try:
        yield
    finally:
        _SERIES.number = None


def zeroed_semaphores(device_index: int, context: int, stream: int, count: int) -> int:
    """Return the address of `count` semaphores for a launch on `stream`, in the current `context`.

    The context tells streams apart, since each green context has its own default stream.
    """
    capture_id = -1
    # This query takes a third of the time of the one that gives the capture's ID.
    if checked(driver.cuStreamIsCapturing(stream)) != _NOT_CAPTURING:
        outcome = driver.cuStreamGetCaptureInfo(stream)
        checked(outcome)
        # The captures of a series share one ID, which is below -1 and so unlike any other.
        capture_id = int(outcome[2]) if _SERIES.number is None else -2 - _SERIES.number
    key = context, stream, capture_id
    block = _blocks.get(key, _NO_BLOCK)
    if block.size_bytes < count * _SEMAPHORE_BYTES:
        size_bytes = max(1 << (count * _SEMAPHORE_BYTES - 1).bit_length(), _MIN_BLOCK_BYTES)
        block = _blocks[key] = _take(device_index, size_bytes)
    return block.address


def _take(device_index: int, size_bytes: int) -> _Block:
    """Cut a block from the device's arena. A new arena is allocated if too little is left."""
    with _lock:
        arena = _unused.get(device_index, _NO_BLOCK)
        if arena.size_bytes < size_bytes:
            with entered(device_index):  # the memory must outlive a green context
                arena = _new_arena(max(size_bytes, _ARENA_BYTES))
        _unused[device_index] = _Block(arena.address + size_bytes, arena.size_bytes - size_bytes)
    return _Block(arena.address, size_bytes)


def _new_arena(size_bytes: int) -> _Block:
    """Allocate device memory, and zero it before returning."""
    # None of this touches a stream that is being captured, so it is safe during a capture.
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        address = checked(driver.cuMemAlloc(size_bytes))
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        checked(driver.cuMemsetD8Async(address, 0, size_bytes, stream))
        checked(driver.cuStreamSynchronize(stream))
        checked(driver.cuStreamDestroy(stream))
    finally:
        checked(driver.cuThreadExchangeStreamCaptureMode(mode))
    return _Block(int(address), size_bytes)
