"""What DDP, `fully_shard` and DTensor need of a QTensor: padding, and collectives of its parts.

A shard is a slice of axis 0. A part that does not vary along that axis, such as one global scale,
is whole on every rank.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.formats.flattened import ALIGNMENT_BYTES, BROADCAST_OP, Flattened, from_bytes, to_bytes
from epifuse.formats.numerics.parts import Parts
from epifuse.formats.numerics.scale_blocks import transposed_shape
from epifuse.formats.numerics.slicing import part_length, shared_along, sliced
from epifuse.formats.numerics.sparse import FIRST_TWO
from epifuse.formats.qtensor_views import stored_axis
from epifuse.formats.subclass import Rules, aten
from epifuse.torch_compat import (
    ALL_GATHER_OP,
    ASYNC_RESULT_OPS,
    is_called_by_distributed,
    wait_tensor,
)

if TYPE_CHECKING:  # for annotations only: at run time, `qtensor` imports this module
    from epifuse.formats.qtensor import QTensor

_SCATTER_OP = "c10d.scatter_.default"


def _part_dim(name: str, shard: "QTensor") -> int:
    """Return the axis of the part `name` that follows axis 0 of `shard`."""
    return -1 if stored_axis(shard, 0) == -1 else 0


def _with_length(like: "QTensor", length: int) -> "QTensor":
    """Return a QTensor like `like` with `length` along axis 0, whose codes and scales are 0."""
    parts, quant_spec, shape = like._stored
    axis = stored_axis(like, 0)
    shared = shared_along(parts, quant_spec, shape, axis)

    def blank(name: str, part: Tensor) -> Tensor:
        if name in shared:
            # With axes, a lone global scale would pass for a row's in a shard of one row.
            is_lone = name == "global_scale" and part.numel() == 1
            return part.reshape(()).clone() if is_lone else part.clone()
        sizes = [*part.shape]
        sizes[_part_dim(name, like)] = part_length(name, parts, quant_spec, shape, axis, length)
        # Parts that hold indices must be valid even here.
        if name == "perm":
            return (
                torch.arange(sizes[-1], dtype=part.dtype, device=part.device).expand(sizes).clone()
            )
        return part.new_full(sizes, FIRST_TWO * 0x11 if name == "positions" else 0)

    blanks = Parts(**{name: blank(name, part) for name, part in parts.present().items()})
    return type(like)(blanks, quant_spec, (length, *like.shape[1:]), like.dtype)


def _padded(shard: "QTensor", length: int) -> "QTensor":
    """Return `shard`, or a longer copy of it, with `length` along axis 0."""
    if len(shard) == length:
        return shard
    padded = _with_length(shard, length)
    if len(shard):
        padded[: len(shard)].copy_(shard)
    return padded


def all_gather_inputs(shard: "QTensor", rank_count: int, length: int) -> tuple[list[Tensor], Any]:
    """Implement `fsdp_pre_all_gather`: return the bytes to gather, and a shard on "meta"."""
    padded = _padded(shard, -(-length // rank_count))
    data, layout = _shard_bytes(padded), (padded.to("meta"), rank_count, length)
    if length % rank_count == 0:
        return [data], layout
    # With uneven shards, FSDP takes only tensors that have the padded shard's shape.
    size = math.prod(padded.shape)
    return [*F.pad(data, (0, -len(data) % size)).view(-1, *padded.shape)], layout


def from_all_gather(
    outputs: Sequence[Tensor], layout: Any, dtype: torch.dtype, out: "QTensor | None"
) -> "tuple[QTensor, list[Tensor]] | None":
    """Implement `fsdp_post_all_gather`: return the whole tensor and its parts, or refill `out`."""
    shard, rank_count, length = layout
    rows = [output.view(rank_count, -1) for output in outputs]
    whole = _joined_shards(rows[0] if len(rows) == 1 else torch.cat(rows, 1), shard, length)
    if out is None:  # FSDP frees each part's storage, so each needs one of its own
        whole = whole._map_parts(
            lambda part: part.clone(memory_format=torch.contiguous_format), dtype
        )
        return whole, [*whole._raw_parts.present().values()]
    for part, source in zip(out._raw_parts, whole._raw_parts, strict=True):
        if part is not None and source is not None:
            part.data.copy_(source)  # autograd has saved these values, and must not see a write
    return None


def _shard_bytes(shard: "QTensor") -> Tensor:
    return to_bytes([*shard._raw_parts.present().values()])


def _joined_shards(data: Tensor, shard: "QTensor", length: int) -> "QTensor":
    """Return the first `length` of the shards like `shard`, whose bytes are the rows of `data`."""
    parts, quant_spec, shape = shard._stored
    axis, present = stored_axis(shard, 0), parts.present()
    shared = shared_along(parts, quant_spec, shape, axis)
    # A row's stride must suit the parts' dtypes.
    row_bytes = data.shape[1] - data.shape[1] % ALIGNMENT_BYTES
    by_rank = from_bytes(data[:, :row_bytes].contiguous(), [*present.values()])

    def joined(name: str, stack: Tensor) -> Tensor:
        if name in shared:
            return stack[0]
        return stack.movedim(0, -2).flatten(-2) if _part_dim(name, shard) else stack.flatten(0, 1)

    parts = Parts(
        **{name: joined(name, stack) for name, stack in zip(present, by_rank, strict=True)}
    )
    padded_shape = len(data) * len(shard), *shard.shape[1:]
    if length < padded_shape[0]:
        stored_shape = transposed_shape(padded_shape, quant_spec.transposed)
        parts = sliced(parts, quant_spec, stored_shape, axis, slice(0, length, 1))
    return type(shard)(parts, quant_spec, (length, *shard.shape[1:]), shard.dtype)


def run_distributed(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator that means something else to a distributed QTensor, or else NotImplemented.

    Those are the collectives, and the operators with which PyTorch pads and flattens a parameter.
    The latter keep their usual meaning for other callers, to whom `new_zeros` gives a plain tensor.
    """
    if "c10d" in func.namespace:
        return _run_collective(func, args, kwargs)
    if func in _PADDING_AND_FLATTENING_RULES and is_called_by_distributed():
        return _PADDING_AND_FLATTENING_RULES[func](*args, **kwargs)
    return NotImplemented


def _run_collective(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, (first, *rest) = str(func), args
    if name in (BROADCAST_OP, _SCATTER_OP):
        if name == _SCATTER_OP:  # only the root has sources
            rest[0] = [[*map(_shard_bytes, sources)] for sources in rest[0]]
        (target,) = first
        data, parts = _shard_bytes(target), [*target._raw_parts.present().values()]
        work = func([data], *rest, **kwargs)[1]
        if work is not None:
            work.wait()
        for part, received in zip(parts, from_bytes(data, parts), strict=True):
            part.copy_(received)
        return first, work
    if name == ALL_GATHER_OP:
        rank_count, data = rest[0], wait_tensor(func(_shard_bytes(first), *rest, **kwargs))
        return _joined_shards(data.view(rank_count, -1), first, rank_count * len(first))
    if name in ASYNC_RESULT_OPS:  # the all-gather has been waited for
        return first._matrix_view(transpose=False)
    raise NotImplementedError(
        f"A QTensor does not support the collective `{func}`. Take a plain copy "
        "with its `dequantize()`."
    )


def _new_zeros(like: "QTensor", sizes: Sequence[int], **options: Any) -> Any:
    if tuple(sizes[1:]) != like.shape[1:]:
        like._refuse("sharding along another axis than 0")
    return _with_length(like, sizes[0])


def _pad(shard: "QTensor", padding: Sequence[int], value: float = 0) -> "QTensor":
    if len(padding) != 2 * shard.dim() or any(padding[:-1]):
        shard._refuse("sharding along another axis than 0")
    return _padded(shard, len(shard) + padding[-1])


def _view(tensor: "QTensor", sizes: Sequence[int]) -> Any:
    return Flattened([tensor]) if len(sizes) == 1 else NotImplemented


def _as_strided(tensor: "QTensor", sizes: Sequence[int], strides: Sequence[int], *_: int) -> Any:
    is_whole = tuple(sizes) == tensor.shape and tuple(strides) == tensor.stride()
    return tensor._matrix_view(transpose=False) if is_whole else NotImplemented


_PADDING_AND_FLATTENING_RULES: Rules = {
    aten.new_zeros.default: _new_zeros,
    aten.constant_pad_nd.default: _pad,
    aten.view.default: _view,
    aten.as_strided.default: _as_strided,
}
