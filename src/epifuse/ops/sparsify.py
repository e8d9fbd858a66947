"""`ef.sparsify`."""

from functools import partial

import torch
from torch import Tensor

from epifuse.formats.dtypes import dtype_name, dtype_names
from epifuse.formats.encodings import ELEMENTS, ENCODINGS, Float, Integer
from epifuse.formats.packing import unpack
from epifuse.formats.parts import Outline, Parts, check_sparsable
from epifuse.formats.qtensor import QTensor, straight_through
from epifuse.formats.recipes import recipe_of
from epifuse.formats.scaling import check_rank
from epifuse.formats.sparse import GROUP, compressed, crowded_groups
from epifuse.ops.checks import check_tensor

# Sparse products have nothing narrower than 8 bits, which hold every narrower code exactly.
_WIDENED = {Float: "e4m3", Integer: "int8"}


def sparsify(w: Tensor, prune: bool = False) -> QTensor:
    """Compress an (..., N, K) weight that has at most two non-zeros in every four along K.

    Pass the result's `.T` as `b`, and the tensor cores skip the zeros.

    Args:
        w: In bfloat16, float16, fp8 or int8, or a QTensor. Narrower codes are widened to 8 bits.
        prune: Keep the two largest of each four, instead of raising if `w` is denser.

    Example:
        >>> y = ef.matmul(x, ef.sparsify(weight, prune=True).T)
    """
    if torch.compiler.is_dynamo_compiling():  # it looks at the values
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
            f"`w` is {w} along axis -2, and must be an (..., N, K) weight that is quantised along "
            "K. Sparsify it before you transpose it."
        )
    encoding = recipe_of(w.format).encoding
    if encoding.bits < 8 and type(encoding) not in _WIDENED:
        raise ValueError(f"No 8-bit type holds the values of {w.format}. Use its `dequantize()`.")
    check_sparsable(w._held, w.block)


def _sparse(prune: bool, w: Tensor) -> QTensor:
    if not isinstance(w, QTensor):
        parts = Parts(w, w.new_ones((), dtype=torch.float32))
        dtype = w.dtype if w.element_size() == 2 else torch.bfloat16
        w = QTensor(parts, Outline(ELEMENTS[w.dtype], None), w.shape, dtype)
    if w.positions is not None:
        return w.clone()  # type: ignore[return-value]
    format, encoding, codes = w.format, recipe_of(w.format).encoding, w.codes
    values = encoding.decode(unpack(codes, encoding.bits, w.shape[-1]))
    if encoding.bits < 8:
        format = _WIDENED[type(encoding)]
        codes = ENCODINGS[format].encode(values)
    if not (prune or values.is_meta) and (crowded := crowded_groups(values)).any():
        *row, group = crowded.nonzero()[0].tolist()
        raise ValueError(
            f"`w` has more than 2 non-zeros in {int(crowded.sum()):,} of its groups of {GROUP}, "
            f"first in row {row} from column {group * GROUP}. Pass prune=True to keep the largest."
        )
    kept, positions = compressed(codes, values)
    parts = w._held._replace(codes=kept, positions=positions)
    made = QTensor(parts, w._outline._replace(format=format), w.shape, w.dtype)
    return made._mapped(Tensor.clone)  # so that a later `copy_` into `w` leaves its scales alone
