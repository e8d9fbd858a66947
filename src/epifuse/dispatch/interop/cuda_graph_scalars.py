"""Scalars that change between the replays of a CUDA graph that `torch.compile` captures.

A number or a 0-d CPU tensor normally travels in a kernel's parameters, which a CUDA graph freezes.
When Inductor is going to capture a graph, tracing therefore copies each such scalar to the device,
and the kernel reads it there. Inductor gathers these copies into one asynchronous transfer ahead
of the CUDA graph. Every other graph keeps its scalars on the host, which saves that transfer.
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
    tensors: list[Tensor], numbers: Sequence[Any]
) -> tuple[list[Tensor], Sequence[Any]]:
    """Copy the 0-d CPU tensors in both lists to the device, if the graph is to be captured.

    The first of `tensors` is an operand, which gives the device.
    """
    if not is_tracing_for_cuda_graph():
        return tensors, numbers
    device = tensors[0].device
    tensors = [
        _copy_to_device(tensor, tensor.dtype, device) if is_host_scalar(tensor, device) else tensor
        for tensor in tensors
    ]
    numbers = [
        _copy_to_device(number, without_fp64(number.dtype), device)
        if isinstance(number, Tensor) and is_host_scalar(number, device)
        else number
        for number in numbers
    ]
    return tensors, numbers


class _CopyToDevice(torch.autograd.Function):
    """`aten.copy`, which PyTorch does not differentiate.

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
    # PyTorch 2.11 then passes that pass a tensor on the device where it expects one on the CPU.
    for proxy in get_fx_proxies(copy):
        proxy.node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return copy


def has_device_numbers(live_numbers: Sequence[Tensor | None]) -> bool:
    for number in live_numbers:  # noqa: SIM110 (a generator would slow every compiled call)
        if number is not None and not number.is_cpu:
            return True
    return False


def read_numbers_from_tensors(
    program: Program, numbers: Sequence[Any]
) -> tuple[Program, list[Tensor]]:
    """Rewrite `program` to read from memory each of `numbers` that is a tensor.

    Returns the new Program, and the tensors that it takes after those of the old one.
    """
    slots = tuple(slot for slot, number in enumerate(numbers) if isinstance(number, Tensor))
    program, nodes = _with_number_inputs(program, slots)
    return program, [numbers[node.source].to(node.dtype) for node in nodes]


def without_tensors(numbers: Sequence[Any]) -> list[Any]:
    """The numbers for a rewritten Program, which never reads the slots that held tensors."""
    return [0.0 if isinstance(number, Tensor) else number for number in numbers]


@functools.lru_cache(maxsize=1024)
def _with_number_inputs(program: Program, slots: tuple[int, ...]) -> tuple[Program, list[Node]]:
    """The rewritten Program, and the `number` node that each of its new inputs replaces."""
    replaced = [node for _, node in program.find("number") if node.source in slots]

    def rewrite(builder: Builder, _: int, node: Node) -> int:
        if node in replaced:
            node = node._replace(op="input", source=len(program.tensors) + replaced.index(node))
        return builder.add(node)

    shapes = (*program.tensors, *(() for _ in replaced))
    return replace(program.rewritten(rewrite), tensors=shapes), replaced
