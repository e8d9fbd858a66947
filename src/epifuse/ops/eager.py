"""An eager call. Once its kind has been seen, it is one recording, one look-up and one launch."""

from typing import Any, NamedTuple

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from epifuse.ops import checks
from epifuse.ops.call import Call, CallMemo, shares_a, signature
from epifuse.ops.custom_op import run_as_op
from epifuse.ops.formats import unwrapped
from epifuse.ops.operands import paired, product_sizes
from epifuse.ops.recording import Epilogue, draw_seed, identity, record, stored, traced
from epifuse.plan.config import Config
from epifuse.program.leaves import SEED_WORDS
from epifuse.program.record import Tape
from epifuse.program.trace import Trace
from epifuse.routes.select import allows_tf32


class Prepared(NamedTuple):
    trace: Trace
    call: Call
    varies: bool  # with what most calls need not look at, so that their key leaves it out

    def variant(self, tape: Tape) -> Any:
        return self.trace.constants(tape.numbers), allows_tf32()


_prepared: CallMemo[Prepared] = CallMemo()


def run_eagerly(
    a: Any,
    b: Any,
    epilogue: Epilogue | None,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> Any:
    checks.check_options(epilogue, args, config)
    epilogue = identity if epilogue is None else epilogue
    operands = [a, b] if type(a) is type(b) is torch.Tensor else paired(a, b)
    # A tracer or another dispatch mode would not see a bare launch.
    if _len_torch_dispatch_stack() or type(operands[0]) in checks.TRACING_TYPES:
        return run_as_op(operands, epilogue, args, out, out_dtype, config)
    tape = record(operands, epilogue, args)
    tensors = operands + tape.tensors
    outs = () if out is None else checks.for_each_result("out", out, len(tape.results))
    try:
        key: Any = (
            tuple(tape.steps),
            tape.results,
            len(operands) > 2 and shares_a(operands),
            tuple(out_dtype) if type(out_dtype) is list else out_dtype,
            config,
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            *map(signature, [*tensors, *outs] if outs else tensors),
        )
        known = _prepared.get(key)
    except (TypeError, RuntimeError):
        prepare(operands, tape, epilogue, args, out, out_dtype, config)  # for a better message
        raise
    if known and known.varies:
        known = _prepared.get((key, known.variant(tape)))
    # Tangents and transforms do not show in a tensor's signature, so then every call is checked.
    if (
        known is None
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    ):
        known = _prepared.put(key, prepare(operands, tape, epilogue, args, out, out_dtype, config))
        if known.varies:
            _prepared.put((key, known.variant(tape)), known)
    if known.call.blocked_slots:
        tensors = unwrapped(tensors)
    if known.trace.draws:
        tensors.append(draw_seed(known.call.device))
    results = known.call(tensors, tape.numbers, outs)
    return results[0] if tape.single else tuple(results)


def prepare(
    operands: list[torch.Tensor],
    tape: Tape,
    epilogue: Epilogue,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> Prepared:
    if _is_tracing():
        raise NotImplementedError("torch.jit.trace cannot record ef.matmul. Use torch.export.")
    product_sizes(operands)
    a = operands[0]
    checks.check_epilogue_tensors(tape.tensors, a.device)
    found = traced(tape, epilogue, args)
    program = stored(found, a.dtype, out, out_dtype)
    tensors = operands + tape.tensors
    outs = checks.for_each_result("out", out, len(tape.results))
    for tensor in (*unwrapped(tensors), *outs):
        if tensor is not None:
            checks.check_memory(f"A tensor of shape {tuple(tensor.shape)}", tensor)
    if found.draws:
        tensors.append(a.new_empty(SEED_WORDS, dtype=torch.int64))
    varies = bool(found.constant_slots) or a.dtype == torch.float32
    return Prepared(found, Call(program, tensors, outs, config), varies)
