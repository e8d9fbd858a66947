"""An eager call. Once its kind has been seen, it is one recording, one look-up and one launch."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.operands import paired, result_dtype, under_autocast
from epifuse.dispatch.args.stage import Grad, Stage, StageWithConv, buffers_of
from epifuse.dispatch.args.subclass_operands import unwrapped
from epifuse.dispatch.run.matmul_op import copied_out
from epifuse.dispatch.run.prepared_call import Call, CallMemo, shares_a, signature
from epifuse.dispatch.run.trace_call import (
    Epilogue,
    blank_seed,
    check_invariance,
    checked_trace,
    draw_seed,
    identity,
    outs_of,
    record,
    stored,
)
from epifuse.dispatch.run.transposed_gemm import turned_if_fit
from epifuse.dispatch.trace_chain import linked, linked_alone, requires_grad, run_alone
from epifuse.frontend.recorder import ALONE, Surroundings, Tape
from epifuse.frontend.trace import Trace
from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.conv import windowed
from epifuse.plan.config import Config
from epifuse.routes.select import allows_tf32
from epifuse.torch_compat import dispatch_mode_count, is_transformed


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
    grad: Grad | None,
    config: Config | None,
    window: ConvParams | None = None,
) -> Any:
    if not (type(epilogue) is FunctionType and grad is None and config is None):  # usually valid
        checks.check_options(epilogue, args, grad, config)
    epilogue = identity if epilogue is None else epilogue
    operands = [a, b] if type(a) is type(b) is torch.Tensor else paired(a, b)
    operands = under_autocast(operands)
    surroundings = (
        ALONE if grad is None else Surroundings(buffers=buffers_of(grad, len(operands) // 2))
    )
    tape = record(operands, epilogue, args, None, window, surroundings)
    if tape.crosses_rows and not window:
        operands, tape, epilogue = turned_if_fit(operands, tape, epilogue, args, grad)
    tensors = operands + tape.tensors
    outs = () if out is None else outs_of(tape, out)
    everything = [*tensors, *outs] if outs else tensors
    differentiates = torch.is_grad_enabled() and (
        requires_grad(everything) or (grad is not None and grad.b_into is not None)
    )
    if differentiates and any(own is not None for own in outs):
        checks.refuse_out_with_grad()
    # A tracer or another dispatch mode would not see a bare launch.
    symbolic = bool(dispatch_mode_count()) or type(operands[0]) in checks.TRACING_TYPES
    if differentiates or symbolic:
        check_invariance(tape, config)
        stage = StageWithConv(window, b, epilogue, *args, grad=grad)
        return run_alone(operands, tape, stage, out, out_dtype, config, symbolic)
    try:
        key: Any = (
            tuple(tape.steps),
            tape.results,
            len(operands) > 2 and shares_a(operands),
            tuple(out_dtype) if type(out_dtype) is list else out_dtype,
            config,
            window,
            torch.get_default_dtype(),
            *map(signature, everything),
        )
        known = _prepared.get(key)
    except (TypeError, RuntimeError):
        # For a better message.
        prepare(operands, tape, epilogue, args, out, out_dtype, config, window)
        raise
    if known and known.varies:
        known = _prepared.get((key, known.variant(tape)))
    if known is None or is_transformed():
        known = prepare(operands, tape, epilogue, args, out, out_dtype, config, window)
        _prepared.put(key, known)
        if known.varies:
            _prepared.put((key, known.variant(tape)), known)
    if known.trace.draws:
        tensors.append(draw_seed(known.call.device))
    if known.call.unwraps:
        tensors = unwrapped(tensors)
    results = known.call(tensors, tape.numbers, outs)
    return tape.outcome(results)


def run_stage_eagerly(a: Any, stage: Stage, out: Any, out_dtype: Any, config: Config | None) -> Any:
    options = out, out_dtype, stage.grad, config, stage.window
    return run_eagerly(a, stage.b, stage.f, stage.args, *options)


def run_chain_eagerly(
    a: Any, stages: Sequence[Stage], out_dtype: Any, config: Config | None
) -> Any:
    found = linked(a, stages, out_dtype, config)
    results = found.run(config)
    return results[0] if found.single else tuple(results)


def run_grouped_eagerly(
    a: Any, stage: Stage, out: Any, out_dtype: Any, config: Config | None
) -> Any:
    found = linked_alone(a, stage, out, out_dtype, config)
    if out is None or found.symbolic or found.differentiates:
        results = copied_out(found.run(config), out)
    else:
        results = found.run_into(out, config)
    return results[0] if found.single else tuple(results)


def prepare(
    operands: list[torch.Tensor],
    tape: Tape,
    epilogue: Epilogue,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
    window: ConvParams | None,
) -> Prepared:
    check_invariance(tape, config)
    outs = outs_of(tape, out)
    found, a = checked_trace(operands, tape, epilogue, args), operands[0]
    program = windowed(stored(found, result_dtype(operands, found), out, out_dtype), window)
    tensors = operands + tape.tensors
    for tensor in outs:
        if tensor is not None:
            checks.check_memory(tensor)
    if found.draws:
        tensors.append(blank_seed(a.device))
    varies = bool(found.constant_slots) or a.dtype == torch.float32
    return Prepared(found, Call(program, tensors, outs, config), varies)
