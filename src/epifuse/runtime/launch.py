"""A prepared kernel launch. Each call only patches in its addresses and scalars, and launches."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver

from epifuse.codegen.kernel_source import TENSOR_MAP_BYTES, KernelSource
from epifuse.runtime.arguments import Argument, Map, Semaphores, Slot
from epifuse.runtime.driver import (
    checked,
    current_device_index,
    entered,
    launch_config,
    load,
    primary_context,
    resident_clusters,
)
from epifuse.runtime.semaphores import zeroed_semaphores
from epifuse.runtime.tensor_map import TensorMap
from epifuse.torch_compat import current_raw_stream


class Launch:
    """A loaded kernel with its parameter struct, which is filled once except for the `Slot`s.

    Call it with the list of values that the slots index. It launches on PyTorch's current stream.
    """

    def __init__(
        self,
        source: KernelSource,
        device_index: int,
        clusters: int,
        cluster_ctas: int,
        arguments: Mapping[str, Argument],
    ) -> None:
        """Load the kernel. A persistent kernel gets no more clusters than can run at once."""
        self._device_index = device_index
        self._primary_context = int(primary_context(device_index))
        self._function = load(source, device_index)
        if source.persistent:
            clusters = min(clusters, resident_clusters(source, device_index, cluster_ctas) or 1)
        self._config = launch_config(source, clusters, cluster_ctas)
        self._stream: int | None = None
        # The driver copies the parameters during the launch, so the lock covers the launch too.
        self._lock = threading.Lock()

        host_type = source.params.host_type
        # The padding aligns the start, and covers the device struct's own rounded-up size.
        memory = ctypes.create_string_buffer(ctypes.sizeof(host_type) + 2 * TENSOR_MAP_BYTES)
        self._params = host_type.from_buffer(memory, -ctypes.addressof(memory) % TENSOR_MAP_BYTES)
        start = ctypes.addressof(self._params)
        self._pointer = ctypes.c_void_p(start)
        self._pointer_address = ctypes.addressof(self._pointer)

        self._maps: list[TensorMap] = []
        self._slots: list[tuple[str, int, int]] = []
        self._semaphores: list[tuple[str, int]] = []
        for param in source.params.params:
            argument = arguments[param.name]
            if isinstance(argument, Map):
                self._maps.append(
                    TensorMap(argument, start + getattr(host_type, param.name).offset)
                )
            elif isinstance(argument, Slot):
                self._slots.append((param.name, *argument))
            elif isinstance(argument, Semaphores):
                if argument.length:
                    self._semaphores.append((param.name, argument.length))
            else:
                setattr(self._params, param.name, argument)

    def __call__(self, values: Sequence[Any]) -> None:
        context = int(driver.cuCtxGetCurrent()[1])
        # Another context of the same device is a green context, where PyTorch's kernels run too.
        if context != self._primary_context and current_device_index() != self._device_index:
            with entered(self._device_index):
                return self(values)
        stream = current_raw_stream(self._device_index)
        with self._lock:
            for tensor_map in self._maps:
                if values[tensor_map.slot] != tensor_map.address:
                    tensor_map.point_at(values[tensor_map.slot])
            for name, slot, offset in self._slots:
                # Adding 0 would turn -0.0 into 0.0.
                setattr(self._params, name, values[slot] + offset if offset else values[slot])
            for name, count in self._semaphores:
                address = zeroed_semaphores(self._device_index, context, stream, count)
                setattr(self._params, name, address)
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            checked(driver.cuLaunchKernelEx(self._config, self._function, self._pointer_address, 0))
