"""The A and B operands of a call, and the rules for their dtypes and sizes.

The operands are one flat list, `[a0, b0, a1, b1, ...]`. Even slots hold A's, odd slots hold B's,
and `slot ^ 1` is the other operand of the same matmul.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from epifuse.dispatch.args.checks import check_tensor
from epifuse.dispatch.args.precision import Precision
from epifuse.formats.numerics.dtypes import FP8, dtype_name, dtype_names
from epifuse.formats.numerics.recipes import VALUE_DTYPES, recipe_of
from epifuse.formats.qtensor import QTensor
from epifuse.frontend.recorder import Sizes
from epifuse.frontend.trace import Trace
from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.conv import result_pixels
from epifuse.ir.passes.int32_accumulate import are_integral
from epifuse.torch_compat import is_any_autocast_enabled

OPERAND_DTYPES = (*VALUE_DTYPES, *FP8, torch.int8)
_PAIRINGS = (
    "The operands may be two of bfloat16, of float16 or of float32; bfloat16 or float16 with fp8 "
    "or any QTensor; any two of fp8 and QTensors; or int8 with int8, raw or in a QTensor. "
    "Convert one with `.to()`."
)
MAX_MATMULS = 4
_SEQUENCES = (tuple, list)


def is_several(operand: Any) -> bool:
    return isinstance(operand, _SEQUENCES)


def is_low_precision(operand: torch.Tensor) -> bool:
    """Whether `operand` is a QTensor, or raw fp8 or int8."""
    return isinstance(operand, QTensor) or operand.dtype.itemsize == 1


def matmul_dtype(operands: Sequence[torch.Tensor]) -> torch.dtype:
    """The dtype of the result without an epilogue: that of the first operand that is not raw int8.

    Raw fp8 counts as bf16. The result is int32 only if every operand is raw int8.
    """
    for operand in operands:
        if operand.dtype is not torch.int8:
            return torch.bfloat16 if operand.dtype in FP8 else operand.dtype
    return torch.int32


def result_dtype(operands: Sequence[torch.Tensor], trace: Trace) -> torch.dtype:
    """The default dtype of an epilogue's results.

    This is `matmul_dtype`, except that it is fp32 where int32 would round away the epilogue's
    fractions.
    """
    dtype = matmul_dtype(operands)
    if dtype is not torch.int32:
        return dtype
    keeps_dtype = trace.keeps_traced_dtype[: trace.visible]
    defaulted = [
        trace.program.results[index]
        for index, keeps in enumerate(keeps_dtype)
        if not keeps and index not in trace.quantized
    ]
    return torch.int32 if are_integral(trace.program, defaulted) else torch.float32


def working_dtype(operands: Sequence[torch.Tensor]) -> torch.dtype:
    """The float dtype that can be multiplied with every operand.

    The gradient of an accumulator is rounded to this dtype.
    """
    for operand in operands:
        if not is_low_precision(operand):
            return operand.dtype
    return torch.float16 if matmul_dtype(operands) is torch.float16 else torch.bfloat16


def intermediate_dtype(
    operands: Sequence[torch.Tensor], next_b: Any, precision: Precision | None
) -> torch.dtype:
    """The dtype in which a stage passes its first result to the next stage, whose B is `next_b`."""
    if precision:
        return fp8_stage_dtype(operands)
    if not all(map(is_low_precision, operands)):
        return working_dtype(operands)
    rights = [operand for operand in paired(a=None, b=next_b) if isinstance(operand, torch.Tensor)]
    if matmul_dtype(operands) is torch.int32 and any(b.dtype is torch.int8 for b in rights):
        return torch.int8
    return _autocast_dtype(operands[0]) or working_dtype([*operands, *rights])


def fp8_stage_dtype(operands: Sequence[torch.Tensor]) -> torch.dtype:
    """The default dtype of an fp8 stage's results.

    Such a stage quantizes its operands as they are, so autocast does not convert them first.
    """
    return _autocast_dtype(operands[0]) or operands[0].dtype


def as_if_converted(operands: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Replace each operand that autocast could convert with an unfilled tensor of `dtype`."""
    return [
        operand.new_empty((), dtype=dtype).expand(operand.shape)
        if _is_convertible(operand) and operand.dtype is not dtype
        else operand
        for operand in operands
    ]


def _is_convertible(operand: Any) -> bool:
    is_wide = isinstance(operand, torch.Tensor) and not is_low_precision(operand)
    return is_wide and operand.dtype in VALUE_DTYPES


def paired(a: Any, b: Any) -> list[torch.Tensor]:
    """Interleave `a` and `b` into the list of operands. A single tensor serves every matmul."""
    a_is_several, b_is_several = isinstance(a, _SEQUENCES), isinstance(b, _SEQUENCES)
    if not (a_is_several or b_is_several):
        return [a, b]
    count = len(b) if b_is_several else len(a)
    if (a_is_several and len(a) != count) or not 0 < count <= MAX_MATMULS:
        of_a, of_b = (len(side) if is_several(side) else 1 for side in (a, b))
        raise ValueError(
            f"There are {of_a} of `a` and {of_b} of `b`. Give 1 to {MAX_MATMULS} "
            "b's, with one `a` for all or one for each."
        )
    operands = []
    for source in range(count):
        operands += [a[source] if a_is_several else a, b[source] if b_is_several else b]
    return operands


def _autocast_dtype(first: Any) -> torch.dtype | None:
    """The autocast dtype on the device of `first`, or None if autocast is off there."""
    kind = first.device.type if isinstance(first, torch.Tensor) else None
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def under_autocast(operands: list[Any]) -> list[Any]:
    """Cast the operands as autocast would for `torch.matmul`. A repeated one stays one tensor."""
    if not is_any_autocast_enabled():
        return operands
    dtype = _autocast_dtype(operands[0])
    if dtype is None:
        return operands
    converted: list[Any] = []
    for slot, operand in enumerate(operands):
        earlier = [at for at in range(slot) if operands[at] is operand]
        eligible = _is_convertible(operand)
        converted.append(
            converted[earlier[0]] if earlier else operand.to(dtype) if eligible else operand
        )
    return converted


def matmul_sizes(operands: Sequence[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Check the operands. Return the leading sizes (batch and M), and each matmul's N."""
    first = operands[0]
    batch: list[int] = []
    for slot, operand in enumerate(operands):
        name = _name(slot, operands)
        if isinstance(operand, QTensor):
            _check_quantized(name, operand, is_b=slot % 2 == 1)
        else:
            check_tensor(name, operand, is_b=slot % 2 == 1)
        _check_operand(name, operand, first)
        if slot % 2 and operands[slot - 1].shape[-1] != operand.shape[-2]:
            raise ValueError(
                f"`a` has shape {tuple(operands[slot - 1].shape)} and {name} "
                f"{tuple(operand.shape)}, but they must be (..., M, K) and (..., K, N). "
                "For a weight stored as (N, K), pass `weight.T`."
            )
        if slot % 2 == 0 and operand.shape[-2] != first.shape[-2]:
            raise ValueError(
                f"{name} has {operand.shape[-2]} rows and the first `a` has {first.shape[-2]}, but "
                "they must match. Use separate calls."
            )
        batch[:0] = [1] * (operand.dim() - 2 - len(batch))
        for dim in range(-1, 1 - operand.dim(), -1):
            size = operand.shape[dim - 2]
            if size != batch[dim] and size != 1 and batch[dim] != 1:
                raise ValueError(
                    f"The batch axes of {name} {tuple(operand.shape)} do not broadcast with "
                    f"{tuple(batch)}. Each pair must be equal, or hold a 1."
                )
            batch[dim] = size if batch[dim] == 1 else batch[dim]
    _check_pairings(operands)
    return (*batch, first.shape[-2]), tuple(b.shape[-1] for b in operands[1::2])


@functools.lru_cache(maxsize=1024)
def sizes_under(
    conv_params: ConvParams | None, precision: Precision | None = None
) -> Callable[[Sequence[Any]], Sizes]:
    """The function that checks operands and returns their sizes, for a matmul or a convolution.

    Equal arguments give the same function object.
    """
    if conv_params is not None:
        return functools.partial(_convolution_sizes, conv_params)
    return _fp8_sizes if precision else matmul_sizes


def _fp8_sizes(operands: Sequence[Any]) -> Sizes:
    """The counterpart of `matmul_sizes` for an fp8 stage, which takes only plain operands."""
    for slot, operand in enumerate(operands):
        if isinstance(operand, torch.Tensor) and is_low_precision(operand):
            role = "weight" if slot % 2 else "input"
            raise TypeError(
                f"A layer with precision='fp8' quantizes its own {role}, but this {role} is "
                f"{_kind(operand)} already. Leave `precision` out."
            )
        check_tensor(_name(slot, operands), operand)
    dtype = _autocast_dtype(operands[0])
    return matmul_sizes(operands if dtype is None else as_if_converted(operands, dtype))


def _convolution_sizes(conv_params: ConvParams, operands: Sequence[Any]) -> Sizes:
    """The counterpart of `matmul_sizes` for a convolution, or for its weight gradient."""
    (a, b), groups = operands, conv_params.groups
    name = "`grad_output`" if conv_params.along_k else "`weight`"
    if a.dtype != b.dtype or a.dtype not in VALUE_DTYPES:
        raise TypeError(
            f"`x` is {dtype_name(a.dtype)} and {name} is {dtype_name(b.dtype)}. Convert both to "
            f"one of {dtype_names(VALUE_DTYPES)}."
        )
    if a.device != b.device:
        raise ValueError(f"`x` is on {a.device} and {name} on {b.device}. Move them to one device.")
    channels, width = a.shape[-1], b.shape[-1]
    if channels % groups or width % groups:
        raise ValueError(
            f"There are {channels} input and {width} output channels, and groups={groups} must "
            "divide both."
        )
    if not conv_params.along_k and b.shape[-2] * groups != channels:
        raise ValueError(
            f"`x` has {channels} channels, but with groups={groups} a weight of shape "
            f"{(width, b.shape[-2], *conv_params.size)} takes {b.shape[-2] * groups}. They must be "
            "(N, C, H, W) and (O, C / groups, R, S)."
        )
    pixels = result_pixels(conv_params, a.shape)
    if any(size < 1 for size in (*pixels[1:], *a.shape[1:3])):
        raise ValueError(
            f"The window spans {conv_params.reach} pixels, and the image has "
            f"{tuple(a.shape[1:3])}. It "
            "needs at least one, and with its padding as many as the window."
        )
    return (*conv_params.size, channels // groups) if conv_params.along_k else pixels, (width,)


def _check_operand(name: str, operand: Any, first: torch.Tensor) -> None:
    if operand.dim() < 2:
        raise ValueError(
            f"{name} has shape {tuple(operand.shape)}, and needs at least two dimensions. "
            "For a vector, use a[None] or b[:, None]."
        )
    if operand.dtype not in OPERAND_DTYPES:
        raise TypeError(
            f"{name} is {dtype_name(operand.dtype)}. "
            f"Convert it to one of {dtype_names(OPERAND_DTYPES)}."
        )
    if operand.device != first.device:
        raise ValueError(
            f"`a` is on {first.device} and {name} on {operand.device}. Move them to one device."
        )


def _name(slot: int, operands: Sequence[Any]) -> str:
    """The operand's name in an error message."""
    index = f"[{slot // 2}]" if len(operands) > 2 else ""
    return f"`{'ab'[slot % 2]}{index}`"


def _check_quantized(name: str, operand: QTensor, is_b: bool) -> None:
    along_k = operand.axis == (-2 if is_b else -1)
    if operand._positions is not None and not (is_b and along_k):
        raise ValueError(
            f"{name} is {operand}, and only `b` can be 2:4, along K. Sparsify an (N, K) weight, "
            "and pass its `.T` as `b`."
        )
    if recipe_of(operand.format).block and not along_k:
        raise ValueError(
            f"{name} is {operand}, whose blocks do not run along K, as {operand.format} needs. "
            "Quantize an (M, K) `a`, and an (N, K) weight whose `.T` is `b`."
        )


def _kind(operand: torch.Tensor) -> str:
    return operand.format if isinstance(operand, QTensor) else dtype_name(operand.dtype)


def _check_pairings(operands: Sequence[torch.Tensor]) -> None:
    """Raise unless the operands' dtypes can be multiplied together.

    Operands of 16 bits or more must all have one dtype, even those of different matmuls.
    """
    wide = [slot for slot, operand in enumerate(operands) if not is_low_precision(operand)]
    for slot, operand in enumerate(operands):
        if operand.dtype is torch.int8:
            unfit = [] if _kind(operands[slot ^ 1]) == "int8" else [slot ^ 1]
        elif slot in wide:
            unfit = [other for other in wide if operands[other].dtype != operand.dtype]
        else:
            unfit = [other for other in wide if operands[other].dtype is torch.float32]
        if unfit:
            one, other = (
                f"{_name(culprit, operands)} is {_kind(operands[culprit])}"
                for culprit in sorted((slot, unfit[0]))
            )
            raise TypeError(f"{one} and {other}, which do not pair. {_PAIRINGS}")
