"""Compute a matmul as `b.mT @ a.mT`, so that its epilogue can quantize along columns.

An epilogue finds a scale most easily when its block lies within one row. Blocks that run down a
column, such as 128 x 1, do lie within a row of the transposed matmul. If the epilogue quantizes in
both directions, transposing does not help, but the kernel can still store fp8 in blocks of 128.
"""

import contextlib
from typing import Any

import torch

from epifuse.caching import Memo
from epifuse.dispatch.args.operands import matmul_dtype
from epifuse.dispatch.args.stage import Grad
from epifuse.dispatch.run.trace_call import Epilogue, record, traced
from epifuse.errors import UnsupportedEpilogue
from epifuse.formats.k_blocked import KBlocked
from epifuse.formats.qtensor import QTensor
from epifuse.frontend.recorder import StageContext, Tape
from epifuse.frontend.symbolic_sizes import is_symbol
from epifuse.frontend.trace import MAX_RESULTS

Recording = tuple[list[torch.Tensor], Tape, Epilogue]

_transposes: Memo[bool] = Memo(1024)  # whether transposing worked, for each recorded epilogue


def transposed_if_useful(
    operands: list[torch.Tensor],
    tape: Tape,
    epilogue: Epilogue,
    args: tuple[Any, ...],
    grad: Grad | None,
) -> Recording:
    """Record the call again, as `b.mT @ a.mT` or with quantized copies, so that it can quantize.

    Returns the operands, tape and epilogue to use, which are otherwise those that were passed.
    """
    if not tape.crosses_rows or (grad and grad.b_into is not None):
        return operands, tape, epilogue
    if _can_swap(operands) and (transposed := _transposed(operands, tape, epilogue, args)):
        return transposed
    if tape.has_copies:
        copying = record(operands, epilogue, args, stage_context=StageContext(stores_copies=True))
        if len(copying.results) <= MAX_RESULTS:  # a copy takes one more result than fp32 values do
            return operands, copying, epilogue
    return operands, tape, epilogue


def _transposed(
    operands: list[torch.Tensor], tape: Tape, epilogue: Epilogue, args: tuple[Any, ...]
) -> Recording | None:
    """Return the transposed call, or None if it could not quantize either."""
    count = len(operands) // 2

    def of_transpose(*inputs: Any) -> Any:
        return epilogue(*[acc.mT for acc in inputs[:count]], *inputs[count:])

    # M would become N, for which a graph allows only one value.
    if is_symbol(operands[0].shape[-2]) and _is_traceable(tape, epilogue, args):
        return None
    key = (
        tape.script()._replace(scalars=()),
        tape.results,
        *[flatten_spec.build for flatten_spec in tape.flatten_specs],
    )
    worked_before = _transposes.get(key)
    if worked_before is not False:
        swapped = [operands[slot ^ 1].mT for slot in range(len(operands))]
        with contextlib.suppress(UnsupportedEpilogue):
            swapped_tape = record(swapped, of_transpose, args)
            if worked_before or (
                not swapped_tape.crosses_rows and _is_traceable(swapped_tape, of_transpose, args)
            ):
                _transposes.put(key, True)
                return swapped, swapped_tape, of_transpose
        _transposes.put(key, False)
    return None


def _can_swap(operands: list[torch.Tensor]) -> bool:
    """Whether the A's and B's can change places.

    K-blocked and 2:4 weights can only be `b`. The results' default dtype must stay as it is. The
    B's become A's, which must all have the same number of rows.
    """
    first, swapped = operands[1], [operands[slot ^ 1] for slot in range(len(operands))]
    return matmul_dtype(operands) == matmul_dtype(swapped) and all(
        b.shape[-1] == first.shape[-1]
        and not (isinstance(b, KBlocked) or (isinstance(b, QTensor) and b._positions is not None))
        for b in operands[1::2]
    )


def _is_traceable(tape: Tape, epilogue: Epilogue, args: tuple[Any, ...]) -> bool:
    try:
        traced(tape, epilogue, args)
    except UnsupportedEpilogue:
        return False
    return True
