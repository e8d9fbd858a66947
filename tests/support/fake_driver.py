"""A CUDA driver that only records launches, so that the host's path runs on CPU tensors."""

import ctypes
import threading
from typing import NamedTuple

import pytest
import torch

from epifuse.arch import Gpu
from epifuse.codegen.kernel_source import Need
from epifuse.dispatch.args.subclass_operands import unwrapped
from epifuse.dispatch.run import call_cache
from epifuse.routes import select

driver = pytest.importorskip("cuda.bindings.driver", reason="needs cuda-bindings")

PRIMARY_CONTEXT = 1
_MAPS = (Need.STAGED_MAP, Need.OPERAND_MAP, Need.EDGE_MAP)
_SUCCESS = driver.CUresult.CUDA_SUCCESS


class Launched(NamedTuple):
    """One launch. `addresses` has the pointers and TMA descriptors, and `others` the rest."""

    text: str
    addresses: dict[str, int]
    others: dict[str, bytes]
    stream: int
    context: int


class FakeDriver:
    """Within a `with` block, calls are planned for an H100, and compile and compute nothing.

    Attributes:
        launches: Each launch so far, with the parameters that the kernel would have received.
        allocated: The storage of each result and workspace. Keeping them keeps addresses distinct.
        stream: What PyTorch's current stream is taken to be.
        thread: Its `context` is the current one of the thread that reads it.
    """

    def __init__(self):
        self.launches, self.allocated, self.stream, self.thread = [], [], 0, threading.local()
        self.thread.context, self._patch = PRIMARY_CONTEXT, pytest.MonkeyPatch()

    def __enter__(self):
        from epifuse.runtime import launch

        def allocate(*args, empty_strided=torch.empty_strided, **kwargs):
            tensor = empty_strided(*args, **kwargs)
            self.allocated.append(tensor.untyped_storage())
            return tensor

        patch = self._patch
        patch.setattr(torch, "empty_strided", allocate)
        patch.setattr(select, "gpu_of", lambda device: Gpu.named("sm_90"))
        patch.setattr(select, "tuned_config_key", lambda *call: "")
        patch.setattr(launch, "load", lambda source, device_index: source)
        patch.setattr(launch, "resident_clusters", lambda *_: 132)
        patch.setattr(launch, "primary_context", lambda device_index: PRIMARY_CONTEXT)
        patch.setattr(launch, "current_device", lambda: None)  # the index of the CPU
        patch.setattr(launch, "current_device_index", lambda: None if self._context() else -1)
        patch.setattr(launch, "current_raw_stream", lambda device_index: self.stream)
        patch.setattr(launch, "zeroed_semaphores", lambda *_: 0)
        patch.setattr(driver, "cuCtxGetCurrent", lambda: (_SUCCESS, self._context()))
        patch.setattr(driver, "cuCtxSetCurrent", self._set_context)
        patch.setattr(driver, "cuTensorMapEncodeTiled", _encode)
        patch.setattr(driver, "cuTensorMapEncodeIm2col", _encode)
        patch.setattr(driver, "cuTensorMapReplaceAddress", _replace_address)
        patch.setattr(driver, "cuLaunchKernelEx", self._launch)
        call_cache.forget_all()
        return self

    def __exit__(self, *_):
        self._patch.undo()
        call_cache.forget_all()

    def _context(self):
        return getattr(self.thread, "context", 0)

    def _set_context(self, context):
        self.thread.context = context
        return (_SUCCESS,)

    def _launch(self, config, source, pointers, _):
        start, host_type = ctypes.c_void_p.from_address(pointers).value, source.params.host_type
        addresses, others = {}, {}
        for param in source.params.params:
            field = getattr(host_type, param.name)
            content = ctypes.string_at(start + field.offset, field.size)
            if param.need in _MAPS or param.cuda_type.endswith("*"):
                addresses[param.name] = int.from_bytes(content[:8], "little")
            else:
                others[param.name] = content
        stream = int(config.hStream)
        self.launches.append(Launched(source.text, addresses, others, stream, self._context()))
        return (_SUCCESS,)

    def run(self, function, *inputs):
        """Return what `function(*inputs)` launches, with a tensor's name in place of each address.

        A name is an input's position, or the order in which the launches first mention the memory.
        The last item has the name and the layout of each tensor that `function` returns.
        """
        storages = [part.untyped_storage() for part in unwrapped(inputs)]
        self.launches.clear()
        self.allocated.clear()
        results = function(*inputs)

        def name_of(address):
            for index, storage in enumerate(storages):
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    return index, address - storage.data_ptr()
            for storage in self.allocated:
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    storages.append(storage)
                    return name_of(address)
            return None  # such as a sum of gradients that autograd has allocated

        given = (address for launch in self.launches for address in launch.addresses.values())
        assert all(address == 0 or name_of(address) for address in given), "a stale address"

        named = [
            (text, {field: name_of(address) for field, address in addresses.items()}, others)
            for text, addresses, others, *_ in self.launches
        ]
        return *named, [(name_of(t.data_ptr()), t.shape, t.stride(), t.dtype) for t in results]


def _encode(dtype, rank, address, *_):
    """Return a descriptor that starts with its tensor's address, and has nothing else."""
    descriptor = driver.CUtensorMap()
    _replace_address(descriptor, address)
    return _SUCCESS, descriptor


def _replace_address(descriptor, address):
    ctypes.c_uint64.from_address(descriptor.getPtr()).value = address
    return (_SUCCESS,)
