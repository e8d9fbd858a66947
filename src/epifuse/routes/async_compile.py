"""Compiles kernels in the background, while a fallback route runs their calls."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

import torch

from epifuse.routes.bind.report import Route, Runner
from epifuse.routes.compile_ahead import compile_ahead, expects_new_lengths, thread_count
from epifuse.routes.other_lengths import layer_of
from epifuse.routes.torch_matmul import is_capturing


class WarmUpState:
    """The state of one `ef.warm_up` block: its thread pool, and its builds by kernel text."""

    current: ClassVar["WarmUpState | None"] = None  # global, so that autograd's threads see it too

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor()  # NVRTC releases the GIL
        self.builds: dict[str, Future[Any]] = {}
        self._layers: set[Hashable] = set()  # whose kernels for other lengths are among the builds

    def compile(self, route: Route) -> None:
        """Start compiling the route's kernels and, in a model, those for its other lengths."""
        from epifuse.runtime.nvrtc import build  # cuda-bindings is absent where CUDA is

        sources, layer = [*route.sources], layer_of(route)
        if (
            layer
            and layer.key not in self._layers
            and thread_count()
            and expects_new_lengths(layer)
        ):
            self._layers.add(layer.key)
            sources += layer.list_sources()
        for source in sources:
            if source.text not in self.builds:
                with contextlib.suppress(RuntimeError):  # the pool has just been shut down
                    self.builds[source.text] = self.pool.submit(build, source)

    def with_fallback(self, route: Route, fallback: Runner, bind: Callable[[], Runner]) -> Runner:
        """Start compiling the route, and return a runner that uses `fallback` within the block.

        Another thread may keep that runner after the block ends. It then runs what `bind` returns.
        """
        self.compile(route)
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


def foresee(route: Route, device: torch.device) -> None:
    """Start compiling the kernels of a call that has not been made, but is likely to be."""
    if not route.sources:
        return
    if warming := WarmUpState.current:
        warming.compile(route)
    else:
        compile_ahead(route, device)
