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
from epifuse.torch_compat import current_device, current_raw_stream


class Launch:
    """A loaded kernel with its parameter struct, which is filled once except for the `Slot`s."""

    def __init__(
        self,
        source: KernelSource,
        device_index: int,
        clusters: int,
        cluster_ctas: int,
        arguments: Mapping[str, Argument],
        is_exclusive: bool = False,
    ) -> None:
        """Load the kernel. A persistent kernel gets no more clusters than can run at once.

        If the launch `is_exclusive`, no two of its CTAs share an SM.
        """
        self._device_index = device_index
        self._primary_context = int(primary_context(device_index))
        self._function = load(source, device_index)
        if source.persistent:
            resident = resident_clusters(source, device_index, cluster_ctas) or 1
            if resident < source.waiting_clusters:
                raise RuntimeError(
                    f"{source.name} needs {source.waiting_clusters} clusters to run at once, and "
                    f"the GPU holds {resident}. Set Config.max_sms to the SMs that are available."
                )
            clusters = min(clusters, resident - resident % source.waiting_clusters)
        self._config = launch_config(source, clusters, cluster_ctas)
        if is_exclusive:
            self._config.sharedMemBytes = source.exclusive_shared_bytes
        self._stream: int | None = None
        # The driver copies the parameters during the launch, so the lock covers the launch too.
        self._lock = threading.Lock()

        host_type = source.params.host_type
        # The padding aligns the start, and covers the device struct's own rounded-up size.
        memory = ctypes.create_string_buffer(ctypes.sizeof(host_type) + 2 * TENSOR_MAP_BYTES)
        self._params = host_type.from_buffer(memory, -ctypes.addressof(memory) % TENSOR_MAP_BYTES)
        self._pointer = ctypes.c_void_p(ctypes.addressof(self._params))
        self._pointer_address = ctypes.addressof(self._pointer)

        fields_by_map: dict[Map, list[Any]] = {}
        self._slots: list[tuple[str, int, int]] = []
        self._semaphores: list[tuple[str, int]] = []
        for param in source.params.params:
            argument = arguments[param.name]
            if isinstance(argument, Map):
                fields_by_map.setdefault(argument, []).append(getattr(self._params, param.name))
            elif isinstance(argument, Slot):
                self._slots.append((param.name, *argument))
            elif isinstance(argument, Semaphores):
                if argument.length:
                    self._semaphores.append((param.name, argument.length))
            else:
                setattr(self._params, param.name, argument)
        self._maps = [TensorMap(layout, fields) for layout, fields in fields_by_map.items()]

    def run(self, values: Sequence[Any]) -> None:
        """Launch on PyTorch's current stream. `values` is the list that the slots index."""
        context = int(driver.cuCtxGetCurrent()[1])
        # Another context of the same device is a green context, where PyTorch's kernels run too.
        if context != self._primary_context and current_device_index() != self._device_index:
            self._enter_context_and_launch(values, has_context=bool(context))
            return
        stream, params = current_raw_stream(self._device_index), self._params
        with self._lock:
            for tensor_map in self._maps:
                if values[tensor_map.slot] != tensor_map.address:
                    tensor_map.point_at(values[tensor_map.slot])
            for name, slot, offset in self._slots:
                # Adding 0 would turn -0.0 into 0.0.
                setattr(params, name, values[slot] + offset if offset else values[slot])
            for name, count in self._semaphores:
                setattr(params, name, zeroed_semaphores(self._device_index, context, stream, count))
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            outcome = driver.cuLaunchKernelEx(
                self._config, self._function, self._pointer_address, 0
            )
        if outcome[0]:
            checked(outcome)

    def _enter_context_and_launch(self, values: Sequence[Any], has_context: bool) -> None:
        """Launch from a thread whose context is missing, or is that of another device.

        A new thread, such as autograd's, has no context. If PyTorch's current device is the
        kernel's, the thread keeps that device's context, as after any call of the CUDA runtime.
        """
        if not has_context and current_device() == self._device_index:
            checked(driver.cuCtxSetCurrent(primary_context(self._device_index)))
            return self.run(values)
        with entered(self._device_index):
            return self.run(values)
