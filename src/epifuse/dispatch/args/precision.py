"""The `precision` argument of the layers, of `ef.accelerate` and of the backend."""

from typing import Any, Literal

import torch

from epifuse.arch import gpu_of
from epifuse.ir.graph import Program
from epifuse.ir.passes.grouping import is_over_rows
from epifuse.plan.config import Config

Precision = Literal["fp8"]  # None leaves each matmul in its operands' dtype


def checked_precision(precision: Any) -> Precision | None:
    if precision is None:
        return None
    if precision != "fp8":
        raise ValueError(f"precision={precision!r} must be 'fp8', or None for the model's dtype.")
    return "fp8"


def check_runs_fp8(device: torch.device, config: Config) -> None:
    """Raise an error if `device` is a GPU on which fp8 would only be emulated, and slowly.

    A caller who names a route has asked for that. A CPU runs the reference route.
    """
    gpu = gpu_of(device)
    if device.type == "cuda" and not config.route and not (gpu and gpu.architecture.has_wgmma):
        raise RuntimeError(
            f"precision='fp8' needs the fp8 tensor cores of a Hopper GPU, such as an H100, and "
            f"{device} is {gpu.arch if gpu else 'not an NVIDIA GPU'}. Leave `precision` out."
        )


def check_keeps_tokens_apart(program: Program) -> None:
    """Raise an error if the activation of an fp8 layer reduces over tokens.

    The layer joins its input's sequences into one matrix, so the reduction would span them all.
    """
    if any(map(is_over_rows, program.nodes)):
        raise ValueError(
            "The activation reduces over tokens, but with precision='fp8' it must treat each token "
            "on its own. Apply it outside the layer."
        )
