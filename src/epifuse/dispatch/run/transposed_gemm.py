"""The transposed product, in which blocks along the result's columns lie along rows."""

import contextlib
from typing import Any

import torch

from epifuse.caching import Memo
from epifuse.dispatch.args.operands import product_dtype
from epifuse.dispatch.args.stage import Grad
from epifuse.dispatch.run.trace_call import Epilogue, record, traced
from epifuse.errors import UnsupportedEpilogue
from epifuse.formats.k_blocked import KBlocked
from epifuse.formats.qtensor import QTensor
from epifuse.frontend.recorder import Tape
from epifuse.frontend.symbolic_sizes import is_symbol

Recording = tuple[list[torch.Tensor], Tape, Epilogue]

_turns: Memo[bool] = Memo(1024)


def turned_if_fit(
    operands: list[torch.Tensor],
    tape: Tape,
    epilogue: Epilogue,
    args: tuple[Any, ...],
    grad: Grad | None,
) -> Recording:
    """The same call as `b.mT @ a.mT`, if that lets its kernel quantise. Otherwise as it is."""
    given = operands, tape, epilogue
    if not (tape.crosses_rows and _can_swap(operands)) or (grad and grad.b_into is not None):
        return given

    count = len(operands) // 2

    def of_transpose(*inputs: Any) -> Any:
        return epilogue(*[acc.mT for acc in inputs[:count]], *inputs[count:])

    # M becomes the width, of which a graph takes only one value.
    if is_symbol(operands[0].shape[-2]) and _is_traceable(tape, epilogue, args):
        return given
    key = tape.script()._replace(numbers=()), tape.results, *[own.build for own in tape.assemblies]
    known = _turns.get(key)
    if known is not False:
        swapped = [operands[slot ^ 1].mT for slot in range(len(operands))]
        with contextlib.suppress(UnsupportedEpilogue):
            own = record(swapped, of_transpose, args)
            if known or (not own.crosses_rows and _is_traceable(own, of_transpose, args)):
                _turns.put(key, True)
                return swapped, own, of_transpose
        _turns.put(key, False)
    return given


def _can_swap(operands: list[torch.Tensor]) -> bool:
    """Some weights can only be `b`, and the results' default dtype must stay as it is.

    The b's become a's, which must all have the same rows.
    """
    first, swapped = operands[1], [operands[slot ^ 1] for slot in range(len(operands))]
    return product_dtype(operands) == product_dtype(swapped) and all(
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
