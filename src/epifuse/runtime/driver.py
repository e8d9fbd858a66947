"""CUDA contexts, loaded kernels and launch configurations, through the driver API."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from epifuse.codegen.kernel_source import KernelSource
from epifuse.runtime.compile_queue import QUEUE


def checked(outcome: tuple[Any, ...]) -> Any:
    """Return the last value of a driver call's result, or raise if the call failed."""
    if outcome[0]:
        meaning = driver.cuGetErrorString(outcome[0])[1].decode()
        raise RuntimeError(f"The CUDA driver failed with {outcome[0].name}: {meaning}.")
    return outcome[-1]


@functools.cache
def primary_context(device_index: int) -> Any:
    """The context that PyTorch uses for the device."""
    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))


def current_device_index() -> int | None:
    """The device of this thread's context, or None if the thread has no context."""
    status, device = driver.cuCtxGetDevice()
    return None if status else int(device)


@contextlib.contextmanager
def entered(device_index: int) -> Iterator[None]:
    """Make the device's primary context current, and then restore the thread's own, if any."""
    checked(driver.cuCtxPushCurrent(primary_context(device_index)))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


def launch_config(source: KernelSource, clusters: int, cluster_ctas: int) -> Any:
    """Return a `CUlaunchConfig`. If `cluster_ctas` is 0, `clusters` counts plain CTAs."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = clusters * (cluster_ctas or 1), 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = source.threads, 1, 1
    config.sharedMemBytes = source.shared_bytes
    attributes = [_cluster(cluster_ctas)] if cluster_ctas else []
    if source.starts_early:
        attributes.append(_early_start())
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _cluster(ctas: int) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    dimensions = attribute.value.clusterDim
    dimensions.x, dimensions.y, dimensions.z = ctas, 1, 1
    return attribute


def _early_start() -> Any:
    """Programmatic dependent launch: the prologue overlaps the end of the kernel before."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


# A kernel is never unloaded, since a CUDA graph may hold it.
_loaded: dict[tuple[str, int], Any] = {}


def load(source: KernelSource, device_index: int) -> Any:
    """Return the kernel's `CUfunction` on a device, compiling and loading it on first use."""
    key = source.text, device_index
    if key not in _loaded:
        cubin = QUEUE.take(source).cubin
        with entered(device_index):
            module = checked(driver.cuModuleLoadData(cubin))
            function = checked(driver.cuModuleGetFunction(module, source.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            most_bytes = max(source.shared_bytes, source.exclusive_shared_bytes)
            checked(driver.cuFuncSetAttribute(function, limit, most_bytes))
            _loaded[key] = function
    return _loaded[key]


@functools.lru_cache(maxsize=1024)
def resident_clusters(source: KernelSource, device_index: int, cluster_ctas: int) -> int:
    """Return how many of the kernel's clusters the device can run at once."""
    function, config = load(source, device_index), launch_config(source, 1, cluster_ctas or 1)
    with entered(device_index):
        return int(checked(driver.cuOccupancyMaxActiveClusters(function, config)))
