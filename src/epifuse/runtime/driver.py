"""Contexts and loaded kernels."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from cuda.bindings import driver

from epifuse.codegen.source import KernelSource
from epifuse.runtime.compiler import build


def checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise RuntimeError(f"The CUDA driver failed with {outcome[0].name}.")
    return outcome[-1]


@functools.cache
def primary_context(device_index: int) -> Any:
    """The context that PyTorch uses for the device."""
    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))


@contextlib.contextmanager
def entered(device_index: int) -> Iterator[None]:
    """A thread may have another device's context, or none. It gets that back afterwards."""
    checked(driver.cuCtxPushCurrent(primary_context(device_index)))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


def launch_config(source: KernelSource, ctas: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = ctas, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = source.threads, 1, 1
    config.sharedMemBytes = source.shared_bytes
    return config


class Loaded(NamedTuple):
    function: Any
    resident_clusters: int  # how many run at once, or 0 for a kernel that is not persistent


# A kernel is never unloaded, since a CUDA graph may hold it.
_loaded: dict[tuple[str, int], Loaded] = {}


def load(source: KernelSource, device_index: int) -> Loaded:
    key = source.text, device_index
    if key not in _loaded:
        cubin = build(source).cubin
        with entered(device_index):
            module = checked(driver.cuModuleLoadData(cubin))
            function = checked(driver.cuModuleGetFunction(module, source.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, source.shared_bytes))
            _loaded[key] = Loaded(
                function, _resident_clusters(source, function) if source.persistent else 0
            )
    return _loaded[key]


def _resident_clusters(source: KernelSource, function: Any) -> int:
    config = launch_config(source, source.cluster)
    shape = driver.CUlaunchAttribute()
    shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    dimensions = shape.value.clusterDim
    dimensions.x, dimensions.y, dimensions.z = source.cluster, 1, 1
    config.attrs, config.numAttrs = [shape], 1
    return int(checked(driver.cuOccupancyMaxActiveClusters(function, config)))
