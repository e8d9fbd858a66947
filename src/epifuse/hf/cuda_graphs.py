"""Captures short-lived CUDA graphs cheaply, and finds out first whether code can be captured."""

import contextlib
import itertools
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from epifuse.runtime.semaphores import replacing_graph

T = TypeVar("T")

_SYNCHRONIZED = "called a synchronizing CUDA operation"  # how PyTorch's warning starts
_watching_lock = threading.RLock()  # the debug mode and the warnings' filters are for all threads


class GraphSlot:
    """Holds one CUDA graph at a time, and gives each the memory of the one before.

    PyTorch returns a dropped graph's memory to the device only in `empty_cache`. Without this, the
    memory of a graph for each call would pile up.
    """

    _numbers = itertools.count()

    def __init__(self, device: torch.device) -> None:
        self._device, self._number = device, next(self._numbers)
        self._stream = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def capture(self, function: Callable[[], T]) -> T:
        """Record the kernels of `function` without running them, and return its result."""
        graph, pool = torch.cuda.CUDAGraph(), self._graph.pool() if self._graph else None
        # A generator's first graph allocates tensors that every later capture writes to, perhaps
        # outside inference mode.
        with torch.inference_mode(False):
            graph.register_generator_state(torch.cuda.default_generators[self._device.index])
        # `torch.cuda.graph` would also wait for the device, and empty the allocator's cache.
        with torch.cuda.stream(self._stream), replacing_graph(self._number):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        self._graph = graph
        return result

    def replay(self) -> None:
        """Run the last capture's kernels on the current stream."""
        assert self._graph
        self._graph.replay()


_idle_slots: defaultdict[tuple[torch.device, int], list[GraphSlot]] = defaultdict(list)


def borrow_slot(device: torch.device) -> tuple[GraphSlot, Callable[[], None]]:
    """Return a slot for graphs that replay on the current stream, and a function that frees it."""
    # The stream orders the last borrower's replays before the next one's.
    idle = _idle_slots[device, torch.cuda.current_stream(device).cuda_stream]
    try:
        slot = idle.pop()
    except IndexError:
        slot = GraphSlot(device)
    return slot, lambda: idle.append(slot)


@contextlib.contextmanager
def noting_synchronizations() -> Iterator[list[str]]:
    """Collect the source lines at which this thread waits for a GPU.

    A capture of such code would fail, and leave PyTorch's allocator and generator unusable.
    """
    places: list[str] = []
    thread = threading.get_ident()
    with _watching_lock, warnings.catch_warnings():
        show_others, mode = warnings.showwarning, torch.cuda.get_sync_debug_mode()

        def show(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
            if not str(message).startswith(_SYNCHRONIZED):
                show_others(message, category, filename, lineno, *rest)
            elif threading.get_ident() == thread:
                places.append(f"{filename}:{lineno}")

        warnings.showwarning = show  # type: ignore[assignment]
        warnings.filterwarnings("always", _SYNCHRONIZED)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(mode)
