"""`ef.sparsify`: compression of a weight to the 2:4 structured-sparse format."""

from functools import partial

import torch
from torch import Tensor

from epifuse.dispatch.args.checks import check_tensor
from epifuse.formats.numerics.dtypes import dtype_name, dtype_names
from epifuse.formats.numerics.encodings import ELEMENTS, ENCODINGS, Float, Integer
from epifuse.formats.numerics.packing import unpack
from epifuse.formats.numerics.parts import Parts, QuantSpec, check_sparsable
from epifuse.formats.numerics.pieces import Piece, bytes_of, needs_pieces, piece_shape, whole_piece
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scaling import check_rank
from epifuse.formats.numerics.sparse import (
    GROUP,
    POSITION_BITS,
    compressed,
    crowded_groups,
    dense_pieces,
    kept_count,
    kept_of,
    position_bytes,
)
from epifuse.formats.qtensor import QTensor, straight_through

# Sparse matmuls take no type under 8 bits, so smaller codes widen to these types, which hold them
# exactly.
_WIDENED = {Float: "e4m3", Integer: "int8"}


def sparsify(w: Tensor, prune: bool = False) -> QTensor:
    """Compress a weight with 2:4 sparsity: at most two non-zeros in every four elements along K.

    Pass the result's `.T` as the `b` of `ef.matmul`, and the tensor cores skip the zeros.

    Args:
        w: The weight, of shape (..., N, K), in bfloat16, float16, fp8 or int8, or an `ef.QTensor`
            that is quantized along K. Codes of under 8 bits are widened to 8 bits.
        prune: Whether to keep the two largest magnitudes of every four elements, instead of raising
            if `w` is denser.

    Returns:
        An `ef.QTensor` with the shape of `w`, which holds the kept elements and their positions.

    Raises:
        TypeError: If `w` has another dtype.
        ValueError: If `w` is not 2:4 sparse and `prune` is false, or if `w` is a `QTensor` whose
            format cannot be made sparse.

    Examples:
        >>> y = ef.matmul(x, ef.sparsify(weight, prune=True).T)
    """
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace this, which reads the values
        return torch.compiler.disable(sparsify)(w, prune)  # type: ignore[no-any-return]
    if isinstance(w, QTensor):
        _check_quantized(w)
    else:
        check_tensor("`w`", w)
        check_rank(w)
        if w.dtype not in ELEMENTS:
            raise TypeError(
                f"`w` is {dtype_name(w.dtype)}. Convert it to one of {dtype_names((*ELEMENTS,))}."
            )
    return straight_through(w, partial(_sparse, prune))  # type: ignore[return-value]


def _check_quantized(w: QTensor) -> None:
    if w.axis != -1:
        raise ValueError(
            f"`w` is {w} along axis -2, and must be an (..., N, K) weight that is quantized along "
            "K. Sparsify it before you transpose it."
        )
    encoding = recipe_of(w.format).encoding
    if encoding.bits < 8 and type(encoding) not in _WIDENED:
        raise ValueError(f"No 8-bit type holds the values of {w.format}. Use its `dequantize()`.")
    check_sparsable(w._raw_parts, w.block)


def _sparse(prune: bool, w: Tensor) -> QTensor:
    """Compress `w`, one piece at a time if it is large. A plain tensor gets a scale of 1."""
    if not isinstance(w, QTensor):
        parts = Parts(w, w.new_ones((), dtype=torch.float32))
        dtype = w.dtype if w.element_size() == 2 else torch.bfloat16
        w = QTensor(parts, QuantSpec(ELEMENTS[w.dtype], block=None), w.shape, dtype)
    if w.positions is not None:
        return w.clone()  # type: ignore[return-value]
    encoding = recipe_of(w.format).encoding
    format = w.format if encoding.bits >= 8 else _WIDENED[type(encoding)]
    if needs_pieces(w.codes, w.shape):
        weight_pieces = [*dense_pieces(w.shape, w.device)]
    else:
        weight_pieces = [whole_piece(w.shape)]
    if not (prune or w.is_meta):
        _check_sparse(w, weight_pieces)
    *lead, columns = w.shape
    kept = w.codes.new_empty(*lead, kept_count(columns), dtype=recipe_of(format).encoding.dtype)
    positions = w.codes.new_empty(*lead, position_bytes(columns), dtype=torch.uint8)
    for piece in weight_pieces:
        values = _code_values(w, piece)
        codes = w.codes[piece] if encoding.bits >= 8 else ENCODINGS[format].encode(values)
        place = kept_of(piece)
        kept[place], positions[bytes_of(place, POSITION_BITS)] = compressed(codes, values)
    # The scales are copied, so that a later `copy_` into `w` leaves the result alone.
    global_scale = None if w.global_scale is None else w.global_scale.clone()
    parts = Parts(kept, w._raw_parts.scale.clone(), global_scale=global_scale, positions=positions)
    return QTensor(parts, w._quant_spec._replace(format=format), w.shape, w.dtype)


def _code_values(w: QTensor, piece: Piece) -> Tensor:
    """Return the values of the codes in one piece of `w`, before any scale is applied."""
    encoding = recipe_of(w.format).encoding
    codes = w.codes[piece if encoding.bits >= 8 else bytes_of(piece, encoding.bits)]
    return encoding.decode(unpack(codes, encoding.bits, piece_shape(piece)[-1]))


def _check_sparse(w: QTensor, weight_pieces: list[Piece]) -> None:
    """Raise ValueError, naming the first place, if a group of four has over two non-zeros."""
    count = 0
    first: list[int] = []
    for piece in weight_pieces:
        crowded = crowded_groups(_code_values(w, piece))
        count += int(crowded.sum())
        if count and not first:
            *row, group = crowded.nonzero()[0].tolist()
            offsets = zip(piece, (*row, group * GROUP), strict=True)
            first = [span.start + offset for span, offset in offsets]
    if count:
        raise ValueError(
            f"`w` has more than 2 non-zeros in {count:,} of its groups of {GROUP}, first in row "
            f"{first[:-1]} from column {first[-1]}. Pass prune=True to keep the largest."
        )
