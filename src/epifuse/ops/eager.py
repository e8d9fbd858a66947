"""An eager call. Once its kind has been seen, it is one recording, one look-up and one launch."""

from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from epifuse.memo import Memo
from epifuse.ops import checks
from epifuse.ops.call import Call, signature
from epifuse.ops.custom_op import run_as_op
from epifuse.ops.recording import Epilogue, record, stored, traced
from epifuse.plan.config import Config
from epifuse.program.record import Tape
from epifuse.program.trace import Trace


class Prepared(NamedTuple):
    trace: Trace
    call: Call


_prepared: Memo[Prepared] = Memo(4096)


def run_eagerly(
    a: torch.Tensor,
    b: torch.Tensor,
    epilogue: Epilogue | None,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> Any:
    if type(a) in checks.TRACING_TYPES:
        return run_as_op(a, b, epilogue, args, out, out_dtype, config)
    checks.check_options(epilogue, args, config)
    tape = record(a, b, epilogue, args)
    tensors = [a, b, *tape.tensors]
    outs = () if out is None else checks.for_each_result("out", out, len(tape.results))
    try:
        key: Any = (
            tuple(tape.steps),
            tape.results,
            tuple(out_dtype) if type(out_dtype) is list else out_dtype,
            config,
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            *map(signature, [*tensors, *outs] if outs else tensors),
        )
        known = _prepared.get(key)
    except (TypeError, RuntimeError):
        prepare(tape, a, b, epilogue, args, out, out_dtype, config)  # for a better message
        raise
    if known and known.trace.constant_slots:
        known = _prepared.get((key, known.trace.constants(tape.numbers)))
    # A tangent does not show in a tensor's signature, so under forward AD every call is checked.
    if known is None or forward_ad._current_level >= 0:
        known = _prepared.put(key, prepare(tape, a, b, epilogue, args, out, out_dtype, config))
        if known.trace.constant_slots:
            _prepared.put((key, known.trace.constants(tape.numbers)), known)
    results = known.call(tensors, tape.numbers, outs)
    return results[0] if tape.single else tuple(results)


def prepare(
    tape: Tape,
    a: torch.Tensor,
    b: torch.Tensor,
    epilogue: Epilogue | None,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> Prepared:
    checks.product_shape(a, b)
    checks.check_epilogue_tensors(tape.tensors, a.device)
    found = traced(tape, tape.script(), epilogue, args)
    program = stored(found, a.dtype, out, out_dtype)
    tensors, outs = [a, b, *tape.tensors], checks.for_each_result("out", out, len(tape.results))
    for tensor in (*tensors, *outs):
        if tensor is not None:
            checks.check_memory(f"A tensor of shape {tuple(tensor.shape)}", tensor)
    return Prepared(found, Call(program, tensors, outs, config))
