"""`Target`, the card that a graph is fused for, and the Config that its fused calls get."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from epifuse.arch import HOPPER, Gpu, gpu_of
from epifuse.plan.config import Config


@dataclass(frozen=True)
class Target:
    """Where the matmuls on `device` run, and the card for which their times are estimated."""

    device: torch.device
    gpu: Gpu
    config: Config

    @classmethod
    def of(cls, device: torch.device, config: Config) -> "Target | None":
        """Return the Target for the matmuls on `device`, or None if they stay with Inductor.

        A Config that names a route or an architecture is fused for on any device.
        """
        gpu = gpu_of(device)
        if config.arch and not (gpu and gpu.capability == Gpu.named(config.arch).capability):
            gpu = Gpu.named(config.arch)
        elif config.route and not (gpu and gpu.architecture.has_wgmma):
            gpu = Gpu.of(HOPPER.capability)
        return cls(device, gpu, config) if gpu and gpu.architecture.has_wgmma else None

    @classmethod
    def all_of(cls, devices: Iterable[torch.device], config: Config) -> list["Target"]:
        return [target for device in dict.fromkeys(devices) if (target := cls.of(device, config))]

    @property
    def fuses_regardless(self) -> bool:
        """Whether to fuse all that can be fused. A caller who names a route wants it to run."""
        return self.config.route is not None

    @property
    def planning_config(self) -> Config:
        return dataclasses.replace(self.config, route=None, arch=self.gpu.arch)

    @property
    def runs_fused_kernels(self) -> bool:
        return self.gpu is gpu_of(self.device) and self.config.route in (None, "hopper")
