"""Kernels that compile in the background, while another route stands in for them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

import torch

from epifuse.codegen.kernel_source import KernelSource
from epifuse.routes.bind.report import Runner
from epifuse.routes.torch_matmul import is_capturing


class Warming:
    current: ClassVar["Warming | None"] = None  # for all threads, since autograd has its own

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor()  # NVRTC releases the GIL
        self.builds: dict[str, Future[Any]] = {}

    def standing_in(
        self, sources: Sequence[KernelSource], stand_in: Runner, bind: Callable[[], Runner]
    ) -> Runner:
        """Another thread may keep the result past the end, and it then runs what `bind` gives."""
        from epifuse.runtime.nvrtc import build  # cuda-bindings is absent where CUDA is

        for source in sources:
            if source.text not in self.builds:
                with contextlib.suppress(RuntimeError):  # the pool has just been shut down
                    self.builds[source.text] = self.pool.submit(build, source)
        bound = functools.cache(bind)

        def run(tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
            if Warming.current is not self:
                return bound()(tensors, numbers)
            if is_capturing(tensors[0]):
                raise RuntimeError(
                    "Within ef.warm_up, a CUDA graph would capture the slow route. Capture it "
                    "after the block."
                )
            stand_in(tensors, numbers)

        return run
