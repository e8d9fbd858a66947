"""What the planner knows of a GPU."""

import functools
from dataclasses import dataclass

import torch

HOPPER = 90
OLDEST_COMPILED = 80  # the first with instructions for bf16 and for a maximum that keeps NaN
# As measured on a card with 132 SMs, whose other eight take only clusters of one or two.
_SM_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90
    sm_count: int = 132  # an H100 SXM's, for plans that are made without a GPU
    memory_bytes_per_ns: int = 3352

    @classmethod
    def named(cls, arch: str) -> "Gpu":
        return cls(int(arch.removeprefix("sm_").removesuffix("a")))

    def resident_clusters(self, size: int, max_sms: int | None = None, per_sm: int = 1) -> int:
        """A cluster lies within one group of SMs, so a large one leaves some idle."""
        in_groups = sum(group * per_sm // size for group in _SM_GROUPS)
        in_groups = max(in_groups * self.sm_count // Gpu.sm_count, 1)
        # CTAs spread out before they share an SM, so a limit on SMs is one on CTAs.
        allowed = (min(self.sm_count, max_sms) if max_sms else self.sm_count * per_sm) // size
        return min(allowed, in_groups) if size > 2 else allowed

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    card = torch.cuda.get_device_properties(device)
    # The clock is in kHz, and the bus moves bits on both its edges.
    bytes_per_ns = card.memory_clock_rate * card.memory_bus_width // 4_000_000
    return Gpu(10 * card.major + card.minor, card.multi_processor_count, bytes_per_ns)
