"""Contexts and loaded kernels."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from epifuse.codegen.kernel_source import KernelSource
from epifuse.runtime.nvrtc import build


def checked(outcome: tuple[Any, ...]) -> Any:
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
    """A thread may have another device's context, or none. It gets that back afterwards."""
    checked(driver.cuCtxPushCurrent(primary_context(device_index)))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


def launch_config(source: KernelSource, clusters: int, cluster_ctas: int) -> Any:
    """`cluster_ctas` is 0 for a kernel that has no clusters."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = clusters * (cluster_ctas or 1), 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = source.threads, 1, 1
    config.sharedMemBytes = source.shared_bytes
    attributes = [_cluster(cluster_ctas)] * bool(cluster_ctas) + [
        _early_start()
    ] * source.starts_early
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
    key = source.text, device_index
    if key not in _loaded:
        cubin = build(source).cubin
        with entered(device_index):
            module = checked(driver.cuModuleLoadData(cubin))
            function = checked(driver.cuModuleGetFunction(module, source.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, source.shared_bytes))
            _loaded[key] = function
    return _loaded[key]


@functools.lru_cache(maxsize=1024)
def resident_clusters(source: KernelSource, device_index: int, cluster_ctas: int) -> int:
    """How many run at once."""
    function, config = load(source, device_index), launch_config(source, 1, cluster_ctas or 1)
    with entered(device_index):
        return int(checked(driver.cuOccupancyMaxActiveClusters(function, config)))
