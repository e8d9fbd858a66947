"""Checks of a call's arguments. Each error gives the value, the rule and the remedy."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from epifuse.dispatch.args.stage import Grad, Stage
from epifuse.formats.k_blocked import KBlocked
from epifuse.formats.numerics.dtypes import STORABLE, dtype_names
from epifuse.formats.qtensor import QTensor
from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.plan.config import Config
from epifuse.plan.problem.problem import MAX_EXTENT
from epifuse.torch_compat import (
    FakeTensor,
    FunctionalTensor,
    is_functorch_wrapped_tensor,
    is_zero_tensor,
)

TRACING_TYPES = (FakeTensor, FunctionalTensor)


def check_tensor(name: str, tensor: Any, is_b: bool = False) -> None:
    """Raise unless `tensor` is dense and plain. With `is_b`, it may be a K-blocked weight."""
    kind = type(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {kind.__name__}, and must be a torch.Tensor.")
    if isinstance(tensor, KBlocked):
        if not is_b:
            raise TypeError(
                f"{name} is a K-blocked weight, which can only be `b`. Pass its `unblocked()`."
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires grad, but a K-blocked weight takes no gradient. Freeze it, or "
                "make the call under torch.no_grad()."
            )
        if not tensor.transposed:
            raise ValueError(
                f"{name} is a K-blocked weight of shape {tuple(tensor.shape)}, which is "
                "(..., N, K), but it must be (..., K, N). Pass its `.T`, or `.mT` if it is batched."
            )
    elif kind not in PLAIN_TYPES and kind not in TRACING_TYPES:
        remedy = "its `to_local()`" if hasattr(tensor, "to_local") else "a plain torch.Tensor"
        remedy = "its `dequantize()`" if kind is QTensor else remedy
        raise TypeError(
            f"{name} is a {kind.__name__}, a tensor subclass whose memory epifuse cannot read. "
            f"Pass {remedy}."
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"{name} is sparse or nested, and must be an ordinary tensor. Make it dense first."
        )


def check_memory(tensor: torch.Tensor) -> None:
    """Raise unless a kernel can safely read or write `tensor` through its address."""
    name = f"A tensor of shape {tuple(tensor.shape)}"
    if tensor.is_neg():
        raise TypeError(f"{name} is a lazily negated view. Pass its `resolve_neg()`.")
    if is_zero_tensor(tensor) and tensor.numel():
        raise TypeError(f"{name} is lazily zero, and so has no memory. Pass its `clone()`.")
    if is_functorch_wrapped_tensor(tensor):
        raise NotImplementedError(
            f"{name} is inside a torch.func transform, which epifuse does not support."
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            f"{name} has a forward-mode tangent, which epifuse would lose. Detach it."
        )
    if type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.data_ptr()) and tensor.numel():
        raise ValueError(
            f"{name} has no memory. Its storage was freed, or its `.data` was set to a K-blocked "
            "weight, which leaves the blocks behind. Replace the whole tensor instead."
        )


def check_extents(sizes: Sequence[int]) -> None:
    if max(sizes) > MAX_EXTENT:
        raise ValueError(
            f"An axis has {max(sizes):,} elements, and the limit is {MAX_EXTENT:,}. Split the call."
        )


def check_stages(stages: Sequence[Any]) -> None:
    if not stages:
        raise TypeError("ef.chain needs at least one ef.Stage after `a`.")
    for position, stage in enumerate(stages):
        if not isinstance(stage, Stage):
            raise TypeError(
                f"Stage {position} is a {type(stage).__name__}, and must be an ef.Stage, as in "
                "ef.chain(x, ef.Stage(w1.T, torch.relu), ef.Stage(w2.T))."
            )


def check_options(epilogue: Any, args: tuple[Any, ...], grad: Any, config: Any) -> None:
    if epilogue is None and args:
        raise TypeError(f"{len(args)} epilogue arguments were given, but no epilogue to take them.")
    if epilogue is not None and not callable(epilogue):
        raise TypeError(
            f"The epilogue is a {type(epilogue).__name__}, and must be a function. To add a bias, "
            "write ef.matmul(a, b, lambda acc, bias: acc + bias, bias)."
        )
    if grad is not None and not isinstance(grad, Grad):
        raise TypeError(f"`grad` is a {type(grad).__name__}, and must be an ef.Grad.")
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"`config` is a {type(config).__name__}, and must be an ef.Config.")


def is_host_scalar(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether `tensor` is a 0-d CPU tensor in a call on another device, which PyTorch allows."""
    return tensor.dim() == 0 and tensor.is_cpu and device.type != "cpu"


def check_epilogue_tensors(tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    for index, tensor in enumerate(tensors):
        name = f"The epilogue's tensor {index}"
        check_tensor(name, tensor)
        if tensor.device != device and not is_host_scalar(tensor, device):
            raise ValueError(
                f"{name}, of shape {tuple(tensor.shape)}, is on {tensor.device}, but the operands "
                f"are on {device}. Move it there."
            )


def for_each_result(name: str, option: Any, count: int) -> tuple[Any, ...]:
    """Expand the option `name` (`out` or `out_dtype`) to one entry for each of `count` results."""
    if option is None:
        return (None,) * count
    entries = tuple(option) if isinstance(option, tuple | list) else (option,)
    if len(entries) != count:
        raise ValueError(
            f"`{name}` has {len(entries)} entries, but the epilogue has {count} results. Give one "
            "for each, with None for the default."
        )
    return entries


def chosen_dtypes(out: Any, out_dtype: Any, floating: Sequence[bool]) -> list[torch.dtype | None]:
    """The dtype that the caller asked for each result, or None for the default."""
    count, chosen = len(floating), []
    if count > 1 and not isinstance(out_dtype, (tuple, list)):
        # One dtype for several results must not round their indices.
        out_dtype = [out_dtype if is_float else None for is_float in floating]
    for tensor, dtype in zip(
        for_each_result("out", out, count),
        for_each_result("out_dtype", out_dtype, count),
        strict=True,
    ):
        if tensor is not None:
            check_tensor("`out`", tensor)
            dtype = tensor.dtype
        if dtype is not None and dtype not in STORABLE:
            raise TypeError(
                f"A result cannot be stored as {dtype!r}. Use one of {dtype_names(STORABLE)}."
            )
        chosen.append(dtype)
    return chosen


def stage_dtypes(
    out_dtype: Any, floating: Sequence[bool], others_before: int, next_a_dtype: torch.dtype | None
) -> tuple[torch.dtype | None, ...]:
    """One stage's slice of its chain's `out_dtype`.

    `others_before` counts the results of earlier stages that the chain returns. The first result
    takes `next_a_dtype`, unless that is None because the stage is the last.
    """
    if isinstance(out_dtype, (tuple, list)):
        padded = [*out_dtype, *[None] * (others_before + len(floating))]
        first, *others = padded[0], *padded[others_before + 1 : others_before + len(floating)]
    else:
        alone = len(floating) == 1 and not others_before
        first, *others = [out_dtype if is_float or alone else None for is_float in floating]
    return (first if next_a_dtype is None else next_a_dtype, *others)


def check_buffer(buffer: Any, b: torch.Tensor) -> None:
    """Raise unless `buffer` can be the `b_into` that accumulates the gradient of `b`."""
    check_tensor("`b_into`", buffer)
    if buffer.dtype != torch.float32 or buffer.requires_grad:
        raise TypeError(
            f"`b_into` is {buffer.dtype} with requires_grad={buffer.requires_grad}, and must be a "
            "float32 tensor that does not require grad."
        )
    if buffer.shape != b.shape or buffer.device != b.device:
        raise ValueError(
            f"`b_into` has shape {tuple(buffer.shape)} on {buffer.device}, but `b` has "
            f"{tuple(b.shape)} on {b.device}, and they must match. If `b` is `weight.T`, pass the "
            "buffer's `.T` too."
        )
    if any(size > 1 and step == 0 for size, step in zip(b.shape, buffer.stride(), strict=True)):
        raise ValueError(
            f"`b_into` has strides {buffer.stride()}, so its elements overlap. Pass a tensor that "
            "is not expanded."
        )


def refuse_out_with_grad() -> NoReturn:
    raise ValueError(
        "`out` was given, but a tensor of the call requires grad, and autograd cannot follow the "
        "write. Use the result that is returned, or make the call under torch.no_grad()."
    )


def check_out(out: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if out.shape != shape:
        raise ValueError(
            f"`out` has shape {tuple(out.shape)}, but the result has {shape}. It is never resized."
        )
    if out.device != device:
        raise ValueError(
            f"`out` is on {out.device}, but the operands are on {device}. Move it there."
        )
