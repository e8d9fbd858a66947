"""A compiled model in a process of its own, so that many can compile at once.

A process also keeps each model's caches and peak memory apart, and confines a crash to one model.
"""

import gc
import importlib
import itertools
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from epifuse.bench.layers.workloads import Instance, Workload
from epifuse.bench.timing import cache_variables, set_environment
from epifuse.torch_compat import patch_aot_config

T = TypeVar("T")
Side = Callable[[Instance], Callable[..., Any]]  # speeds a model up, and returns its function
Samples = dict[str, np.ndarray[Any, Any]]  # evenly spaced elements of some tensors, by name

_SAMPLE_SIZE = 2**14
_OUT_OF_MEMORY = re.compile("out.of.memory|ALLOC_FAILED", re.IGNORECASE)
_PATIENCE_SECONDS = 300  # for other processes to free their memory


class FirstStep(NamedTuple):
    """The time of the step that compiles, and samples of its output and of its gradients."""

    seconds: float
    output: Samples
    gradients: Samples


class Step:
    """The forward and backward pass of one workload, with no optimizer."""

    current: "Step"  # the one that this process has built

    def __init__(self, workload: Workload, side: Side, dtype: torch.dtype, device: str) -> None:
        # Inside the block below, an import would put its own tensors on the device.
        for package in workload.packages:
            importlib.import_module(package)
        torch.manual_seed(0)
        with torch.device(device):
            instance = workload.build(workload, dtype)
        self.model, _, self._inputs, self._output_grad = instance
        self.model.train(workload.trains)
        self._function = side(instance)
        self._trains, self._device = workload.trains, torch.get_device_module(device)
        self._autocast = torch.autocast(device, dtype, enabled=workload.autocasts)

    def __call__(self) -> Tensor:
        self.model.zero_grad()
        with self._autocast, torch.set_grad_enabled(self._trains):
            result: Any = self._function(*self._inputs)
        output: Tensor = getattr(result, "loss", result)
        del result  # a trainer does not keep the logits through the backward pass
        if self._trains:
            output.backward(self._output_grad)
        return output

    def seconds(self, repeats: int = 1) -> float:
        """Return the mean time of `repeats` steps."""
        self._device.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            self()
        self._device.synchronize()
        return (time.perf_counter() - start) / repeats

    def peak_bytes(self) -> int:
        """Return the most GPU memory that a step holds, with the weights and their gradients."""
        self.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        self()
        return torch.cuda.max_memory_allocated()

    def free_memory(self) -> None:
        """Give all memory but the weights and the inputs back to the other processes."""
        self.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()

    def first(self) -> FirstStep:
        """Run the step that compiles. If other processes have filled the GPU, run it again."""
        start = time.perf_counter()
        while True:
            try:
                # Otherwise the activations would hold their memory while the backward compiles.
                with patch_aot_config(force_non_lazy_backward_lowering=True):
                    output = {"output": _sample(self())}
                break
            except Exception as error:
                has_waited = time.perf_counter() - start > _PATIENCE_SECONDS
                if has_waited or not _OUT_OF_MEMORY.search(str(error)):
                    raise
            self.free_memory()
            time.sleep(random.SystemRandom().uniform(0.5, 3))
        seconds = time.perf_counter() - start
        gradients = {
            name: _sample(parameter.grad)
            for name, parameter in self.model.named_parameters()
            if parameter.grad is not None
        }
        return FirstStep(seconds, output, gradients)


def _sample(tensor: Tensor) -> np.ndarray[Any, Any]:
    stride = tensor.numel() // _SAMPLE_SIZE | 1  # an odd stride visits every column
    return tensor.detach().flatten()[::stride].float().cpu().numpy()


def relative_error(actual: Samples, expected: Samples) -> float:
    """Return the norm of the difference over all the samples, relative to that of `expected`."""
    ours, theirs = (
        np.concatenate([side[name] for name in expected]) for side in (actual, expected)
    )
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _build(*arguments: Any) -> FirstStep:
    Step.current = Step(*arguments)
    try:
        return Step.current.first()
    finally:
        Step.current.free_memory()


def _apply(function: Callable[..., T], *arguments: Any) -> T:
    return function(Step.current, *arguments)


class Contestant:
    """A process that builds one `Step` with empty caches, and then runs it on request.

    Attributes:
        first_step: The outcome of the build, which starts at once.
    """

    def __init__(
        self,
        workload: Workload,
        side: Side,
        dtype: torch.dtype,
        device: str = "cuda",
        compile_threads: int = 1,
    ) -> None:
        """`compile_threads` is Inductor's setting."""
        self._caches = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        variables = cache_variables(self._caches.name)
        variables["TORCHINDUCTOR_COMPILE_THREADS"] = str(compile_threads)
        spawn = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, spawn, set_environment, (variables,))
        self.first_step = self._pool.submit(_build, workload, side, dtype, device)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Have the process call `function` with its `Step` and `arguments`."""
        return self._pool.submit(_apply, function, *arguments)

    def close(self) -> None:
        """Wait for the process to end, which frees its memory, and delete its caches."""
        self._pool.shutdown()
        self._caches.cleanup()


def side_by_side(
    contestants: Mapping[str, Contestant], rounds: int = 12, lap_seconds: float = 0.1
) -> dict[str, float]:
    """Time `contestants` in alternation, and return their medians in microseconds.

    The first quarter of the rounds only heats the GPU. Nothing else may run on it meanwhile.
    """

    def lap(repeats: int) -> dict[str, float]:
        return {
            name: contestant.submit(Step.seconds, repeats).result()
            for name, contestant in contestants.items()
        }

    lap(1)  # this fills each allocator's cache
    repeats = max(round(lap_seconds / min(lap(1).values())), 2)
    timed = [*map(lap, itertools.repeat(repeats, rounds))][rounds // 4 :]
    return {name: 1e6 * statistics.median(times[name] for times in timed) for name in contestants}
