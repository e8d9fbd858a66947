"""Decides which calls have their layer's other kernels compiled ahead, and starts that work.

Which kernel a call runs never depends on this module, so neither does any result.
"""

from collections import defaultdict
from typing import ClassVar

import torch

from epifuse.caching import Memo
from epifuse.codegen.kernel_source import KernelSource
from epifuse.routes.bind.report import Route
from epifuse.routes.other_lengths import Layer, layer_of
from epifuse.runtime.compile_threads import thread_count

_EVERY_LENGTH = -1


class Ahead:
    """What kind of program this process runs, and what has been compiled ahead for it."""

    # The process trains, has module weights or has graphs with symbolic sizes. A script of one-off
    # calls has none of them, and should not compile a dozen kernels for each call.
    runs_a_model: ClassVar[bool] = False
    # For each layer, the only length seen so far, or `_EVERY_LENGTH` once its kernels are listed.
    lengths: ClassVar[Memo[int]] = Memo(4096)
    unloaded: ClassVar[defaultdict[int, list[KernelSource]]] = defaultdict(list)  # by device


def expects_new_lengths(layer: Layer) -> bool:
    """Whether the layer is part of a model, or has run at another length already."""
    if Ahead.runs_a_model and layer.is_likely_to_vary:
        return True
    return Ahead.lengths.get(layer.key, layer.length) != layer.length


def compile_ahead(route: Route, device: torch.device) -> None:
    """Start compiling the route's kernels, and then those of its layer's other lengths."""
    if (needed := route.sources) and thread_count():
        from epifuse.runtime.compile_queue import QUEUE  # cuda-bindings is absent where CUDA is

        QUEUE.start_now(needed)
        if layer := layer_of(route):
            compile_other_lengths(layer, device)


def compile_other_lengths(layer: Layer, device: torch.device) -> None:
    """Start compiling all of a layer's kernels in the background, if it expects new lengths.

    This thread plans those kernels while it would be waiting for NVRTC anyway. A background thread
    would have to take the GIL from the calls that follow.
    """
    if Ahead.lengths.get(layer.key) == _EVERY_LENGTH or not (threads := thread_count()):
        return
    if not expects_new_lengths(layer):
        Ahead.lengths.put(layer.key, layer.length)
        return
    from epifuse.runtime.compile_queue import QUEUE

    Ahead.lengths.put(layer.key, _EVERY_LENGTH)
    sources = [*dict.fromkeys(layer.list_sources())]
    QUEUE.start_later(sources, threads)
    if device.type == "cuda":
        Ahead.unloaded[device.index] += sources
        _load_compiled(device.index)


def _load_compiled(device_index: int) -> None:
    """Load the kernels that have finished compiling, so that a later step need not.

    No background thread loads a kernel. Loading may wait for the running kernels, and one of those
    may be waiting for a launch that this thread has yet to make, as in a pipeline of ranks.
    """
    from epifuse.runtime.compile_queue import QUEUE
    from epifuse.runtime.driver import load

    for source in Ahead.unloaded.pop(device_index, []):
        if QUEUE.is_compiled(source):
            load(source, device_index)
        else:
            Ahead.unloaded[device_index].append(source)
