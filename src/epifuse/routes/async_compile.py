"""Compiles kernels in the background, while a fallback route runs their calls."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

import torch

from epifuse.codegen.kernel_source import KernelSource
from epifuse.routes.bind.report import Route, Runner
from epifuse.routes.compile_ahead import compile_other_lengths, expects_new_lengths
from epifuse.routes.other_lengths import Layer, layer_of
from epifuse.routes.torch_matmul import is_capturing
from epifuse.runtime.compile_threads import thread_count


class WarmUpState:
    """The state of one `ef.warm_up` block: its thread pool, and its builds by kernel text."""

    current: ClassVar["WarmUpState | None"] = None  # global, so that autograd's threads see it too

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor()  # NVRTC releases the GIL
        self.builds: dict[str, Future[Any]] = {}
        self._layers: set[Hashable] = set()  # whose kernels for other lengths are among the builds

    def compile(self, sources: Iterable[KernelSource]) -> None:
        from epifuse.runtime.nvrtc import build  # cuda-bindings is absent where CUDA is

        for source in sources:
            if source.text not in self.builds:
                with contextlib.suppress(RuntimeError):  # the pool has just been shut down
                    self.builds[source.text] = self.pool.submit(build, source)

    def compile_other_lengths(self, layer: Layer) -> None:
        if layer.key not in self._layers and thread_count() and expects_new_lengths(layer):
            self._layers.add(layer.key)
            self.compile(layer.list_sources())

    def with_fallback(self, route: Route, fallback: Runner, bind: Callable[[], Runner]) -> Runner:
        """Start compiling the route, and return a runner that uses `fallback` within the block.

        Another thread may keep that runner after the block ends. It then runs what `bind` returns.
        """
        self.compile(route.sources)
        if layer := layer_of(route):
            self.compile_other_lengths(layer)
        bound = functools.cache(bind)

        def run(tensors: list[torch.Tensor], scalars: Sequence[Any]) -> None:
            if WarmUpState.current is not self:
                return bound()(tensors, scalars)
            if is_capturing(tensors[0]):
                raise RuntimeError(
                    "Within ef.warm_up, a CUDA graph would capture the slow route. Capture it "
                    "after the block."
                )
            fallback(tensors, scalars)

        return run


def foresee(layer: Layer, device: torch.device) -> None:
    """Start compiling a layer's kernels for every length. `ef.warm_up` would wait for them."""
    if warming := WarmUpState.current:
        warming.compile_other_lengths(layer)
    else:
        compile_other_lengths(layer, device)
