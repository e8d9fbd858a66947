"""A process group's state for the fused algorithms: topology, symmetric memory, error flags."""

import atexit
import ctypes
import logging
import weakref

import torch
import torch.distributed as dist

from epifuse.distributed.topology import card_of, survey
from epifuse.plan.fusion.allreduce import SEAT_BYTES, SEATS_PER_SM
from epifuse.routes.fused_allreduce import Peers
from epifuse.torch_compat import current_raw_stream, symmetric_empty, symmetric_rendezvous

# The meaning of each value of the kernel's `Fault` enum.
_FAULTS = {
    1: "did not come within the time-out",
    2: "made a call with other shapes, formats, epilogue or options",
}


class Faults:
    """An error code for each rank, in pinned host memory.

    A kernel that gives up writes its reason here, since CUDA itself reports only a failed launch.
    """

    def __init__(self, ranks: int) -> None:
        self._words = torch.zeros(ranks, dtype=torch.int32, device="cpu", pin_memory=True)
        self._values = self._words.numpy()
        self.address = self._words.data_ptr()
        atexit.register(self._log)

    @property
    def message(self) -> str | None:
        """A description of the errors that the kernels have reported, or None."""
        codes = self._values.tolist()
        if not any(codes):
            return None
        reasons = (f"rank {rank} {_FAULTS[code]}" for rank, code in enumerate(codes) if code)
        return (
            f"matmul_all_reduce stopped its kernel, because {' and '.join(reasons)}. Every rank "
            "must make the same calls, in the same order. This process cannot use CUDA any more."
        )

    def _log(self) -> None:
        if message := self.message:
            logging.getLogger("epifuse").error(message)


class Node:
    """The GPUs of one process group, as this rank sees them.

    Creating a `Node` is collective, and so is its first `peers` call: every rank must do each
    during the same call of `matmul_all_reduce`.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout_s: float) -> None:
        _refuse_capture()
        self.device, self.topology = device, survey(group, card_of(device), timeout_s)
        self.why_unsupported, self.is_fast = self.topology.why_unsupported, self.topology.is_fast
        self.faults = Faults(group.size())
        self._peers: Peers | None = None
        _last_streams.setdefault(device, torch.cuda.current_stream(device))

    def peers(self, group: dist.ProcessGroup, timeout_s: float) -> Peers:
        """Return the addresses of the ranks' exchange buffers, which the first call allocates."""
        if self._peers is None:
            _refuse_capture()
            gpu = self.topology.gpu
            size_bytes = gpu.sm_count * SEATS_PER_SM * SEAT_BYTES
            memory = symmetric_empty(size_bytes, dtype=torch.uint8, device=self.device)
            handle = symmetric_rendezvous(memory, group)
            memory.zero_()
            handle.barrier(timeout_ms=round(timeout_s * 1e3))  # or the zeroing might erase a flag
            torch.cuda.current_stream(self.device).synchronize()
            # The tensor may start at any offset in the shared allocation.
            offset = memory.data_ptr() - handle.buffer_ptrs[group.rank()]
            seats = tuple(address + offset for address in handle.buffer_ptrs)
            _keep_forever((memory, handle))
            self._peers = Peers(gpu, group.rank(), seats, self.faults.address)
        return self._peers

    def wait_for_last_call(self) -> None:
        """If the stream has changed, wait for the last fused call on this GPU, from any group.

        Calls must not overlap. Those of one group share its exchange buffers, and the kernels of
        two groups could deadlock, with each occupying the SMs of a different rank.
        """
        last_stream = _last_streams[self.device]
        if current_raw_stream(self.device.index) == last_stream.cuda_stream:
            return
        if not torch.cuda.is_current_stream_capturing():
            stream = _last_streams[self.device] = torch.cuda.current_stream(self.device)
            stream.wait_stream(last_stream)


_nodes: weakref.WeakKeyDictionary[dist.ProcessGroup, Node] = weakref.WeakKeyDictionary()
_last_streams: dict[torch.device, torch.cuda.Stream] = {}


def _keep_forever(memory: object) -> None:
    """Never free `memory`, which a slower rank or a CUDA graph may still use.

    A global would be freed at exit, and that aborts the process if a kernel has given up.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))


def node_of(group: dist.ProcessGroup, device: torch.device, timeout_s: float) -> Node:
    """Return the `Node` of `group`, creating it if need be. Raise if a kernel has given up."""
    node = _nodes.get(group)
    if node is None:
        node = _nodes[group] = Node(group, device, timeout_s)
    if device != node.device:
        raise ValueError(
            f"The operands are on {device}, but this rank's earlier ones were on {node.device}. "
            "Use one GPU for each rank of a group."
        )
    if message := node.faults.message:
        raise RuntimeError(message)
    return node


def _refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A group's first matmul_all_reduce sets it up, which a CUDA graph cannot capture. "
            "Make the call once before the capture."
        )
