"""Compiles kernels in the background, while a fallback route runs their calls."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

import torch

from epifuse.codegen.kernel_source import KernelSource
from epifuse.routes.bind.report import Runner
from epifuse.routes.torch_matmul import is_capturing


class WarmUpState:
    """The state of one `ef.warm_up` block: its thread pool, and its builds by kernel text."""

    current: ClassVar["WarmUpState | None"] = None  # global, so that autograd's threads see it too

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor()  # NVRTC releases the GIL
        self.builds: dict[str, Future[Any]] = {}

    def with_fallback(
        self, sources: Sequence[KernelSource], fallback: Runner, bind: Callable[[], Runner]
    ) -> Runner:
        """Start compiling `sources`, and return a runner that uses `fallback` within the block.

        Another thread may keep that runner after the block ends. It then runs what `bind` returns.
        """
        from epifuse.runtime.nvrtc import build  # cuda-bindings is absent where CUDA is

        for source in sources:
            if source.text not in self.builds:
                with contextlib.suppress(RuntimeError):  # the pool has just been shut down
                    self.builds[source.text] = self.pool.submit(build, source)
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
