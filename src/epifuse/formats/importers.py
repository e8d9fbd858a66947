"""Converts other projects' quantized weights to the parts of a QTensor.

Codes are repacked, and are never requantized. The `QTensor.from_` methods document the arguments.
Throughout, a weight has shape (..., N, K), so its *rows* are N and its *columns* are K. A *word* is
an int32 of a checkpoint, and a *field* is one of the 4-bit or 8-bit values packed in a word.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.formats.numerics.packing import pack, row_bytes, unpack, unpack_at
from epifuse.formats.numerics.parts import Parts, QuantSpec, checked_parts, plain_tensor
from epifuse.formats.numerics.pieces import Piece, block_regions
from epifuse.formats.numerics.recipes import E8M0, RECIPES, SCALE_DTYPES, VALUE_DTYPES
from epifuse.formats.numerics.scale_blocks import WHOLE, Block, grid_shape, parsed_block

Imported = tuple[Parts, QuantSpec, tuple[int, ...]]  # the last item is the weight's shape
# Returns the packed bytes of some whole rows of a weight, given a slice for each axis but the last.
RowReader = Callable[[Piece], Tensor]

_WORD_BITS = 32
_AWQ_WORD_ROWS = 8
_MX_BLOCK = 32
# A 1 in each field of a word.
_ONES = {4: 0x11111111, 8: 0x01010101}
# The top bit of each field of a byte. Flipping it turns offset codes into two's complement.
_SIGNS = {4: 0x88, 8: 0x80}
_BYTE_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.int8: "int8"}
# The packed float formats, by the scale's dtype and the bytes of codes that share one scale.
_PACKED_FLOATS: dict[tuple[torch.dtype, float], str] = {
    (torch.float8_e4m3fn, 8): "nvfp4",
    (E8M0, 16): "mxfp4",
    (E8M0, 24): "mxfp6",
}


def gptq_parts(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    group_size: int | None,
    checkpoint_format: str | None,
) -> Imported:
    """Convert a GPTQ layer, which packs its codes along K and its zero points along N."""
    if checkpoint_format not in (None, "gptq", "gptq_v2"):
        raise ValueError(
            f"checkpoint_format={checkpoint_format!r} must be 'gptq' or 'gptq_v2'. Other layouts "
            "belong to one kernel: export the model in one of these."
        )
    qweight, qzeros, scales = _checked_triple(qweight, qzeros, scales)
    *batch, words, rows = qweight.shape
    groups = scales.shape[-2]
    if scales.shape != (*batch, groups, rows) or qzeros.shape[:-1] != (*batch, groups):
        raise ValueError(
            f"{_shapes(qweight=qweight, qzeros=qzeros, scales=scales)}, but GPTQ has "
            "(K * bits / 32, N), (groups, N * bits / 32) and (groups, N). For AWQ, use from_awq."
        )
    bits = _bit_width("qzeros", qzeros.shape[-1], rows)
    shape = *batch, rows, words * _WORD_BITS // bits
    if (checkpoint_format or _symmetric_format(qzeros, bits, rows)) == "gptq":
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        qzeros = (qzeros.long() + _ONES[bits]).int()
    zero = _fields(qzeros, bits, rows).mT
    perm, size = _act_order("g_idx", g_idx, shape, groups, qweight.device)
    if group_size is None:
        group_size = size or _block_length(shape[-1], groups, "group_size")
    block = parsed_block(group_size)
    if not _fits(block, shape, zero, size):
        raise ValueError(
            f"group_size={group_size} does not fit {shape[-1]:,} columns in these {groups:,} "
            "groups. Pass the `group_size` of the checkpoint's config, or leave it out."
        )
    return _offset_integers(
        lambda row_slices: _bytes(qweight.mT[row_slices]), bits, shape, block, scales.mT, zero, perm
    )


def _symmetric_format(qzeros: Tensor, bits: int, rows: int) -> str:
    """Detect the `checkpoint_format` of a symmetric layer, whose zero points are all mid-range."""
    stored, middle = _fields(qzeros, bits, rows), 1 << bits - 1
    for checkpoint_format, stored_middle in (("gptq", middle - 1), ("gptq_v2", middle)):
        if (stored == stored_middle).all():
            return checkpoint_format
    raise ValueError(
        "This layer is asymmetric, so `qzeros` does not show whether it holds the zero points, or "
        "those minus one. Pass the `checkpoint_format` of the checkpoint's config, which is 'gptq' "
        "if the config has none."
    )


def awq_parts(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Imported:
    """Convert an AWQ layer, which packs both its codes and its zero points along N."""
    qweight, qzeros, scales = _checked_triple(qweight, qzeros, scales)
    *batch, columns, words = qweight.shape
    groups, rows = scales.shape[-2], words * _AWQ_WORD_ROWS
    fits = scales.shape == (*batch, groups, rows) and qzeros.shape == (*batch, groups, words)
    if not fits or columns % groups:
        raise ValueError(
            f"{_shapes(qweight=qweight, qzeros=qzeros, scales=scales)}, but AWQ's 4-bit GEMM "
            "layout has (K, N / 8), (groups, N / 8) and (groups, N), with groups of one size. "
            "Export the model with version='gemm', or for GPTQ use from_gptq."
        )

    def by_row(packed: Tensor) -> Tensor:
        """Unpack words, and put N before K. A word holds four even rows, then four odd rows."""
        fields = _fields(packed, 4, packed.shape[-1] * _AWQ_WORD_ROWS)
        return torch.unflatten(fields, -1, (-1, 2, 4)).mT.flatten(-3).mT

    def read(row_slices: Piece) -> Tensor:
        word_span = slice(
            row_slices[-1].start // _AWQ_WORD_ROWS, row_slices[-1].stop // _AWQ_WORD_ROWS
        )
        return pack(by_row(qweight[(*row_slices[:-1], slice(None), word_span)]), 4)

    block = 1, WHOLE if groups == 1 else columns // groups
    return _offset_integers(read, 4, (*batch, rows, columns), block, scales.mT, by_row(qzeros))


def mxfp4_parts(blocks: Tensor, scales: Tensor) -> Imported:
    """Convert an MXFP4 layer, whose codes already have a QTensor's layout."""
    blocks = _checked("blocks", blocks, (torch.uint8, torch.float4_e2m1fn_x2)).view(torch.uint8)
    scales = _checked("scales", scales, (torch.uint8, E8M0), blocks.device)
    *lead, groups = scales.shape
    block_bytes = row_bytes(_MX_BLOCK, 4)
    if blocks.shape not in ((*lead, groups, block_bytes), (*lead, groups * block_bytes)):
        raise ValueError(
            f"{_shapes(blocks=blocks, scales=scales)}, but MXFP4 has (..., N, K / 32, 16) and "
            "(..., N, K / 32). Pass both as the checkpoint holds them."
        )
    return _assembled("mxfp4", block=None, codes=blocks.flatten(len(lead)), scale=scales)


def compressed_tensors_parts(
    weight: Tensor | None,
    packed: Tensor | None,
    scale: Tensor,
    zero: Tensor | None,
    shape: Tensor | Sequence[int] | None,
    g_idx: Tensor | None,
    global_scale: Tensor | None,
    block: Any,
) -> Imported:
    """Convert a compressed-tensors layer, inferring its format from its dtypes and shapes."""
    if (weight is None) == (packed is None):
        raise TypeError("Pass one of `weight` and `weight_packed`: that which the checkpoint has.")
    if packed is None:
        codes = _checked("weight", weight, tuple(_BYTE_FORMATS))
    else:
        codes = _checked("weight_packed", packed, (torch.int32, torch.uint8))
    device = codes.device
    scale = _checked("weight_scale", scale, (*SCALE_DTYPES, torch.uint8), device, dims=0)
    format, shape = _compressed_format(codes, scale, shape)
    scale = _as_grid(scale, shape)
    groups = scale.shape[-1] if scale.dim() else 1
    perm, size = _act_order("weight_g_idx", g_idx, shape, groups, device)
    block = parsed_block(block) or RECIPES[format].block or _block_of(scale, shape, size)
    if scale.numel() == 1:
        scale = scale.reshape((1,) * len(grid_shape(shape, block)))
    if not _fits(block, shape, scale, size):
        raise ValueError(
            f"block={block} does not fit a weight of shape {shape} and these groups, with a "
            f"`weight_scale` of {tuple(scale.shape)}. Pass the `group_size` or `block_structure` "
            "of the checkpoint's config as `block`."
        )
    bits = RECIPES[format].encoding.bits
    zero = _compressed_zero(zero, format, scale)
    global_scale = _reciprocal(global_scale, format, shape, device)
    if codes.dtype == torch.int32:
        # Packed integer codes are stored with half their range added, so offset the zero points
        # too.
        offset = None if zero is None else (zero.int() + (1 << bits - 1)).byte()
        return _offset_integers(
            lambda row_slices: _bytes(codes[row_slices]),
            bits,
            shape,
            block,
            scale,
            offset,
            perm,
            global_scale,
        )
    if perm is not None:
        read = codes.view(torch.uint8).__getitem__
        codes = _copied_rows(read, bits, shape, perm, device).view(codes.dtype)
    return _assembled(
        format, block, codes=codes, scale=scale, zero=zero, global_scale=global_scale, perm=perm
    )


def _compressed_format(
    codes: Tensor, scale: Tensor, weight_shape: Any
) -> tuple[str, tuple[int, ...]]:
    """Return the format and the unpacked shape of a compressed-tensors weight."""
    *lead, length = codes.shape
    shape = (
        None if weight_shape is None else tuple(torch.as_tensor(weight_shape).flatten().tolist())
    )
    groups = scale.shape[-1] if scale.dim() else 0
    in_e8m0 = scale.dtype in (torch.uint8, E8M0)
    if codes.dtype == torch.int32:
        if not shape:
            raise TypeError(
                "An int32 `weight_packed` does not show its width. Pass `weight_shape`."
            )
        columns = shape[-1]
        format = f"int{_bit_width('weight_packed', length, columns)}"
    elif codes.dtype == torch.uint8:
        key = E8M0 if in_e8m0 else scale.dtype, groups and length / groups
        format = _PACKED_FLOATS.get(key, "")
        if not format:
            raise ValueError(
                f"{_shapes(weight_packed=codes, weight_scale=scale)} in {scale.dtype}. "
                "NVFP4 has a float8_e4m3fn scale for each 8 bytes, and MXFP4 and MXFP6 a uint8 one "
                "for each 16 and 24. Pass both as the checkpoint holds them."
            )
        columns = length * 8 // RECIPES[format].encoding.bits
    else:
        format, columns = _BYTE_FORMATS[codes.dtype], length
        if format == "e4m3" and in_e8m0 and scale.shape == (*lead, length / _MX_BLOCK):
            format = "mxfp8"
    # Stacked experts may each keep their own `weight_shape`.
    actual = *lead, columns
    if shape not in (
        None,
        actual,
        actual[-2:],
        actual[-2:] * math.prod(lead[:-1]),
    ):
        raise ValueError(
            f"`weight_shape` is {shape}, but the codes are those of a weight of shape {actual}. "
            "Pass the tensors of one layer."
        )
    return format, actual


def _as_grid(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape `scale` to 0-d if it is a single scale, and otherwise to the weight's rank."""
    batch = shape[:-2]
    if scale.dim() < len(shape) and scale.numel() == 1:
        return scale.reshape(())
    if scale.shape in (batch, (*batch, 1), shape[:-1]):
        return scale.reshape(*batch, -1, 1)
    if scale.dim() != len(shape) or scale.shape[:-2] != batch:
        raise ValueError(
            f"`weight_scale` has shape {tuple(scale.shape)}, but a weight of shape {shape} needs "
            "one scale, or one for each row, group or block. Import fused layers one by one."
        )
    return scale


def _block_of(scale: Tensor, shape: tuple[int, ...], group_size: int | None) -> Block:
    """Infer the block from the shapes of the scale and the weight, and any known `group_size`."""
    if not scale.dim():
        return None
    rows = 1 if scale.shape[-2] == shape[-2] else _block_length(shape[-2], scale.shape[-2], "block")
    if rows == 1 and scale.shape[-1] > 1 and shape[-1] % scale.shape[-1] == 0:
        return 1, group_size or shape[-1] // scale.shape[-1]  # the library allows no partial group
    return rows, group_size or _block_length(shape[-1], scale.shape[-1], "block")


def _compressed_zero(zero_point: Tensor | None, format: str, scale: Tensor) -> Tensor | None:
    """Return the zero points as int8, in the shape of `scale`, or None if they are all 0."""
    if zero_point is None:
        return None
    zero, bits = _data("weight_zero_point", zero_point, scale.device), RECIPES[format].encoding.bits
    if not format.startswith("int"):
        if zero.float().any():
            raise ValueError(
                f"`weight_zero_point` is not all 0, but {format} has no zero point. Dequantize the "
                "weight with compressed-tensors, and use ef.quantize."
            )
        return None
    zero = _checked("weight_zero_point", zero, (torch.int8, torch.int32), dims=0)
    wanted = tuple(scale.shape)
    if zero.dtype == torch.int32 and scale.dim():
        wanted = *wanted[:-2], _word_count(wanted[-2], bits), wanted[-1]
    if zero.squeeze().shape != tuple(length for length in wanted if length != 1):
        raise ValueError(
            f"`weight_zero_point` is {zero.dtype} of shape {tuple(zero.shape)}, and must have "
            f"{wanted}: one for each scale, packed along N if it is int32."
        )
    zero, half = zero.reshape(wanted), 1 << bits - 1
    if zero.dtype == torch.int32 and scale.dim():
        zero = _fields(zero.mT, bits, scale.shape[-2]).mT.int() - half
    if ((zero < -half) | (zero > half - 1)).any():
        raise ValueError(
            f"`weight_zero_point` runs from {int(zero.min())} to {int(zero.max())}, but {format} "
            f"holds {-half} to {half - 1}. Pass the tensors of one layer."
        )
    return zero.to(torch.int8) if zero.any() else None


def _reciprocal(
    global_scale: Tensor | None, format: str, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    """Return a QTensor's global scale, which multiplies, from a checkpoint's, which divides."""
    if global_scale is None:
        if format == "nvfp4":
            raise TypeError("An NVFP4 checkpoint divides by `weight_global_scale`. Pass it too.")
        return None
    # A divisor may be in fp64, since not every fp32 number is the reciprocal of another.
    divisors, batch = _data("weight_global_scale", global_scale, device).double(), shape[:-2]
    distinct = divisors.unique()
    if not (len(distinct) and ((distinct > 0) & (distinct < torch.inf)).all()):
        raise ValueError(
            f"`weight_global_scale` holds {distinct[:8].tolist()}, and must be positive and finite."
        )
    if len(distinct) == 1:
        return torch.reciprocal(distinct).float()
    if divisors.shape not in (batch, (*batch, 1), (*batch, 1, 1), shape[:-1], (*shape[:-1], 1)):
        raise ValueError(
            f"`weight_global_scale` has shape {tuple(divisors.shape)}, but a weight of shape "
            f"{shape} needs one in all, or one for each matrix or row. Import fused layers one by "
            "one, and join them with torch.cat."
        )
    return divisors.reshape(*batch, -1, 1).reciprocal().float()


def _offset_integers(
    read: RowReader,
    bits: int,
    shape: tuple[int, ...],
    block: Block,
    scale: Tensor,
    zero: Tensor | None,
    perm: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Imported:
    """Convert a weight whose codes and zero points are unsigned.

    A `zero` of None means the middle of the range. 4-bit codes with other zero points stay
    unsigned. All other codes become two's complement.
    """
    codes, columns = _copied_rows(read, bits, shape, perm, scale.device), shape[-1]
    if zero is not None and (zero == 1 << bits - 1).all():
        zero = None
    format = "uint4" if bits == 4 and zero is not None else f"int{bits}"
    if format != "uint4":
        codes = codes.bitwise_xor_(_SIGNS[bits]).view(RECIPES[format].encoding.dtype)
        zero = None if zero is None else (zero ^ _SIGNS[bits]).view(torch.int8)
        if bits == 4 and columns % 2:
            codes[..., -1] &= 0x0F  # padding is zero
    parts = {"scale": scale, "zero": zero, "global_scale": global_scale, "perm": perm}
    return _assembled(format, block, columns, codes=codes, **parts)


def _assembled(
    format: str, block: Block, columns: int | None = None, **parts: Tensor | None
) -> Imported:
    """Make `parts` contiguous, and validate them as the parts of a QTensor."""
    dense = {name: part.contiguous() for name, part in parts.items() if part is not None}
    return checked_parts(
        dict.fromkeys(Parts._fields) | dense, format, block, columns, swizzled=False
    )


def _act_order(
    name: str, g_idx: Tensor | None, shape: tuple[int, ...], groups: int, device: torch.device
) -> tuple[Tensor | None, int | None]:
    """Return the permutation that makes each group of `g_idx` contiguous, and the group size.

    The permutation is None if the columns are already in order. Both are None without a `g_idx`.
    """
    if g_idx is None:
        return None, None
    g_idx = _checked(name, g_idx, (torch.int32, torch.int64), device, dims=0)
    if (g_idx == -1).all():  # empty, or never filled in
        return None, None
    columns, wanted = shape[-1], (*shape[:-2], shape[-1])
    if g_idx.shape not in (wanted, (columns,)):
        raise ValueError(
            f"`{name}` has shape {tuple(g_idx.shape)}, and must have {wanted}: the group of each "
            "column. Pass the tensors of one layer."
        )
    ordered, perm = g_idx.expand(wanted).sort(stable=True)
    size = int((ordered.reshape(-1, columns)[0] == 0).sum())
    positions = torch.arange(columns, device=device)
    if not size or -(-columns // size) != groups or (ordered != positions // size).any():
        counts = g_idx.unique(return_counts=True)[1]
        raise ValueError(
            f"`{name}` has groups {int(g_idx.min())} to {int(g_idx.max())}, of {int(counts.min())} "
            f"to {int(counts.max())} columns. It must have groups 0 to {groups - 1}, of one size "
            "but for a shorter last one. Import an act-order layer before it is sharded along K, "
            f"and without act-order leave `{name}` out."
        )
    return None if (perm == positions).all() else perm, WHOLE if groups == 1 else size


def _fits(block: Block, shape: tuple[int, ...], grid: Tensor, group_size: int | None) -> bool:
    """Whether `block` gives the shape of `grid`, and agrees with act-order's `group_size`."""
    agrees = block is None or group_size in (None, WHOLE, block[1])
    return agrees and grid_shape(shape, block) == grid.shape


def _copied_rows(
    read: RowReader, bits: int, shape: tuple[int, ...], perm: Tensor | None, device: torch.device
) -> Tensor:
    """Copy a weight's packed codes to new memory, with the columns in the order of any `perm`.

    The copy takes a few rows at a time, because unpacked codes are up to eight times as large.
    """
    length = row_bytes(shape[-1], bits)
    codes = torch.empty(*shape[:-1], length, dtype=torch.uint8, device=device)
    for region in block_regions(shape, (_AWQ_WORD_ROWS, WHOLE), device):
        row_slices = region[:-1]
        packed = read(row_slices)[..., :length]
        if perm is not None:
            packed = pack(unpack_at(packed, bits, perm[row_slices[:-1]].unsqueeze(-2)), bits)
        codes[row_slices] = packed
    return codes


def _block_length(length: int, count: int, option: str) -> int:
    """Infer the length of `count` blocks along an axis of `length`, or ask for `option`.

    Blocks either divide their axis, or are a power of two long and end in a partial block.
    """
    if count == 1:
        return WHOLE
    least = -(-length // count)
    power = 1 << (least - 1).bit_length()
    candidates = {power} if -(-length // power) == count else set()
    candidates |= {least} if length % count == 0 else set()
    if len(candidates) != 1:
        sizes = " or ".join(map(str, sorted(candidates))) or "no usual size"
        raise ValueError(
            f"{count:,} scales along an axis of {length:,} fit blocks of {sizes}. Pass `{option}`, "
            "as the checkpoint's config gives it."
        )
    return candidates.pop()


def _bit_width(name: str, words: int, count: int) -> int:
    """Return the bit width, 4 or 8, at which `count` fields fill `words` words."""
    widths = [bits for bits in range(1, 9) if _word_count(count, bits) == words]
    usual = [bits for bits in widths if bits in (4, 8)]
    if len(usual) != 1:
        sizes = " or ".join(map(str, widths)) or "more than 8"
        raise ValueError(
            f"`{name}` packs {count:,} values into {words:,} words, so each has {sizes} bits. Only "
            "4 and 8 can be imported. Dequantize the weight with its own library, and use "
            "ef.quantize."
        )
    return usual[0]


def _word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // _WORD_BITS)


def _bytes(words: Tensor) -> Tensor:
    """View int32 `words` as bytes, four for each word along the last axis."""
    # With an axis of its own, a word is contiguous whatever the strides of a short row.
    return words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpack the first `count` fields of each row of `words` to uint8, lowest bits first."""
    return unpack(_bytes(words), bits, count)[..., :count].byte()


def _checked_triple(qweight: Any, qzeros: Any, scales: Any) -> tuple[Tensor, Tensor, Tensor]:
    words = _checked("qweight", qweight, (torch.int32,))
    return (
        words,
        _checked("qzeros", qzeros, (torch.int32,), words.device),
        _checked("scales", scales, VALUE_DTYPES, words.device),
    )


def _checked(
    name: str,
    argument: Any,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    dims: int = 2,
) -> Tensor:
    """Validate the argument called `name`: one of `dtypes`, with at least `dims` dimensions."""
    tensor = _data(name, argument, device)
    if tensor.dtype not in dtypes:
        raise TypeError(
            f"`{name}` is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}. Pass it as "
            "the checkpoint holds it, with no conversion."
        )
    if tensor.dim() < dims or (dims and not tensor.numel()):
        raise ValueError(
            f"`{name}` has shape {tuple(tensor.shape)}, and must be a matrix that is not empty, or "
            "a batch of them. Pass it as the checkpoint holds it."
        )
    return tensor


def _data(name: str, argument: Any, device: torch.device | None) -> Tensor:
    """Return an argument as a plain, detached tensor. A module's scales are often parameters."""
    return plain_tensor(
        name, argument.detach() if isinstance(argument, Tensor) else argument, device
    )


def _shapes(**tensors: Tensor) -> str:
    """List the shapes of `tensors`, for an error message."""
    return ", ".join(f"`{name}` is {tuple(tensor.shape)}" for name, tensor in tensors.items())
