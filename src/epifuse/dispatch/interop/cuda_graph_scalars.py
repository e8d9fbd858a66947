"""Scalars that change between the replays of a CUDA graph that `torch.compile` captures.

A Python scalar or a 0-d CPU tensor normally travels in a kernel's parameters, which a CUDA graph
freezes. When Inductor is going to capture a graph, tracing therefore copies each such scalar to the
device, and the kernel reads it there. Inductor gathers these copies into one asynchronous transfer
ahead of the CUDA graph. Every other graph keeps its scalars on the host, which saves that transfer.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from epifuse.dispatch.args.checks import is_host_scalar
from epifuse.formats.numerics.dtypes import without_fp64
from epifuse.ir.graph import Builder, Node, Program
from epifuse.torch_compat import get_fx_proxies, is_tracing_for_cuda_graph


def with_device_scalars(
    tensors: list[Tensor], scalars: Sequence[Any]
) -> tuple[list[Tensor], Sequence[Any]]:
    """Copy the 0-d CPU tensors in both lists to the device, if the graph is to be captured.

    The first of `tensors` is an operand, which gives the device.
    """
    if not is_tracing_for_cuda_graph():
        return tensors, scalars
    device = tensors[0].device
    tensors = [
        _copy_to_device(tensor, tensor.dtype, device) if is_host_scalar(tensor, device) else tensor
        for tensor in tensors
    ]
    scalars = [
        _copy_to_device(scalar, without_fp64(scalar.dtype), device)
        if isinstance(scalar, Tensor) and is_host_scalar(scalar, device)
        else scalar
        for scalar in scalars
    ]
    return tensors, scalars


class _CopyToDevice(torch.autograd.Function):
    """`aten.copy` with a gradient, which PyTorch does not define for it.

    `Tensor.to` would not do. Inductor concatenates a graph's CPU scalars, which promotes their
    dtypes, and then drops a `to` without converting back.
    """

    @staticmethod
    def forward(ctx: Any, scalar: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        copy: Tensor = torch.ops.aten.copy(torch.empty((), dtype=dtype, device=device), scalar)
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.cpu(), None, None


def _copy_to_device(scalar: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    copy: Tensor = _CopyToDevice.apply(scalar, dtype, device)  # type: ignore[no-untyped-call]
    # Checkpointing would save the CPU tensor instead, and repeat the copy in the backward pass.
    # PyTorch 2.11 then gives the backward pass a device tensor where it expects a CPU tensor.
    for proxy in get_fx_proxies(copy):
        proxy.node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return copy


def has_device_scalars(live_scalars: Sequence[Tensor | None]) -> bool:
    for scalar in live_scalars:  # noqa: SIM110 (a generator would slow every compiled call)
        if scalar is not None and not scalar.is_cpu:
            return True
    return False


def read_scalars_from_tensors(
    program: Program, scalars: Sequence[Any]
) -> tuple[Program, list[Tensor]]:
    """Rewrite `program` to read from memory each of `scalars` that is a tensor.

    Returns the new Program, and the tensors that it takes after those of the old Program.
    """
    slots = tuple(slot for slot, scalar in enumerate(scalars) if isinstance(scalar, Tensor))
    program, nodes = _with_scalar_inputs(program, slots)
    return program, [scalars[node.source].to(node.dtype) for node in nodes]


def without_tensors(scalars: Sequence[Any]) -> list[Any]:
    """The scalars for a rewritten Program, which never reads the slots that held tensors."""
    return [0.0 if isinstance(scalar, Tensor) else scalar for scalar in scalars]


@functools.lru_cache(maxsize=1024)
def _with_scalar_inputs(program: Program, slots: tuple[int, ...]) -> tuple[Program, list[Node]]:
    """The rewritten Program, and the `number` node that each of its new inputs replaces."""
    replaced = [node for _, node in program.find("number") if node.source in slots]

    def rewrite(builder: Builder, _: int, node: Node) -> int:
        if node in replaced:
            node = node._replace(op="input", source=len(program.tensors) + replaced.index(node))
        return builder.add(node)

    shapes = (*program.tensors, *(() for _ in replaced))
    return replace(program.rewritten(rewrite), tensors=shapes), replaced
