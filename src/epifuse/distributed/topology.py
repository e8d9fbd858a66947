"""Which GPUs a group's ranks have, and how those reach each other."""

import json
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from epifuse.arch import HOPPER, gpu_of
from epifuse.codegen.kernel_source import KernelSource, ParamsStruct
from epifuse.plan.fusion.allreduce import MAX_RANKS, CommonGpu
from epifuse.plan.tile.tile_shape import MAX_CLUSTER, WARPGROUP_THREADS
from epifuse.torch_compat import nvlink_counts

# It takes a whole SM, as a GEMM kernel does, and is never launched.
_PROBE = KernelSource(
    *("epifuse_probe", HOPPER.nvrtc_target, 'extern "C" __global__ void epifuse_probe() {}\n'),
    *(ParamsStruct(0), WARPGROUP_THREADS, HOPPER.smem_bytes_per_cta()),
)


class Card(NamedTuple):
    """What a rank says of its GPU. GPUs go by UUID, since each process may number them anew."""

    host: str
    uuid: str
    capability: int = 0
    memory_bytes_per_ns: int = 0
    rooms: Sequence[int] = ()  # as in a CommonGpu
    reaches: Sequence[str] = ()  # the GPUs whose memory it can map, itself too
    linked: Sequence[str] = ()  # the others among those that are on NVLink


class Topology(NamedTuple):
    """The same on every rank."""

    cards: Sequence[Card]

    @property
    def obstacle(self) -> str | None:
        """What rules out the fused algorithms."""
        if len(self.cards) > MAX_RANKS:
            return f"the group has {len(self.cards)} ranks, and the limit is {MAX_RANKS}"
        for rank, card in enumerate(self.cards):
            if card.capability != HOPPER.capability:
                return f"rank {rank} has no sm_{HOPPER.capability} GPU"
            for other, peer in enumerate(self.cards):
                if peer.host != card.host:
                    return f"ranks {rank} and {other} are on different machines"
                if peer.uuid not in card.reaches:
                    return f"rank {rank} does not see the GPU of rank {other}, or cannot map it"
        return None

    @property
    def is_fast(self) -> bool:
        """Whether each rank has a GPU of its own, with NVLink to every other."""
        cards = self.cards
        return all(own is peer or peer.uuid in own.linked for own in cards for peer in cards)

    @property
    def gpu(self) -> CommonGpu:
        rooms = tuple(map(min, zip(*(card.rooms for card in self.cards), strict=True)))
        bytes_per_ns = min(card.memory_bytes_per_ns for card in self.cards)
        return CommonGpu(HOPPER, HOPPER.capability, rooms[0], bytes_per_ns, rooms)


def survey(group: dist.ProcessGroup, own: Card, timeout_s: float) -> Topology:
    """Through the group's store, whose wait has a time-out whatever the backend."""
    store = group.get_group_store()
    keys = [f"epifuse/card/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], json.dumps(own))
    try:
        store.wait(keys, timedelta(seconds=timeout_s))
    except RuntimeError as error:
        missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
        raise RuntimeError(
            f"Ranks {missing} did not reach matmul_all_reduce within {timeout_s:g} s. Every rank "
            "of the group must make the same calls, in the same order."
        ) from error
    return Topology([Card(*json.loads(store.get(key))) for key in keys])


def card_of(device: torch.device) -> Card:
    own, gpu = device.index, gpu_of(device)
    uuids = [
        str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())
    ]
    if gpu is None or gpu.architecture is not HOPPER:
        return Card(socket.gethostname(), uuids[own])
    from epifuse.runtime.driver import resident_clusters  # cuda-bindings is absent where CUDA is

    peers = [i for i in range(len(uuids)) if i != own and torch.cuda.can_device_access_peer(own, i)]
    links = nvlink_counts()[own] if peers else []
    return Card(
        *(socket.gethostname(), uuids[own], gpu.capability, gpu.memory_bytes_per_ns),
        rooms=[resident_clusters(_PROBE, own, size) for size in range(1, MAX_CLUSTER + 1)],
        reaches=[uuids[index] for index in (own, *peers)],
        linked=[uuids[index] for index in peers if links[index]],
    )
