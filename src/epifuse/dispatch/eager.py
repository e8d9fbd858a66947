"""The entry points of calls that Dynamo is not tracing.

`run_eagerly` is the hot path. Once it has seen an epilogue with some tensor layouts, a call without
gradients costs one recording of the epilogue, one cache look-up and one launch. Calls that are
grouped, chained, differentiated or seen by a tracer go on to `trace_chain`.
"""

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
from epifuse.dispatch.run.transposed_gemm import transposed_if_useful
from epifuse.dispatch.trace_chain import (
    requires_grad,
    run_recorded_stage,
    trace_chain,
    trace_single_stage,
)
from epifuse.frontend.recorder import NO_STAGE_CONTEXT, StageContext, Tape
from epifuse.frontend.trace import Trace
from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.conv import with_conv_params
from epifuse.plan.config import Config
from epifuse.routes.select import allows_tf32
from epifuse.torch_compat import dispatch_mode_count, is_transformed


class Prepared(NamedTuple):
    """A cached trace, and the `Call` that launches its Program."""

    trace: Trace
    call: Call
    # The Program also depends on `variant`. Most do not, so the usual cache key leaves it out.
    varies: bool

    def variant(self, tape: Tape) -> Any:
        """The rest of the key: the scalars compiled into the Program, and the TF32 setting."""
        return self.trace.constants(tape.scalars), allows_tf32()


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
    conv_params: ConvParams | None = None,
) -> Any:
    """Run `ef.matmul`, or a convolution if `conv_params` is given.

    The epilogue is recorded on every call, because it may capture other tensors or scalars, or take
    another branch, each time.
    """
    # The usual options need no check.
    if not (type(epilogue) is FunctionType and grad is None and config is None):
        checks.check_options(epilogue, args, grad, config)
    epilogue = identity if epilogue is None else epilogue
    operands = [a, b] if type(a) is type(b) is torch.Tensor else paired(a, b)
    operands = under_autocast(operands)
    stage_context = (
        NO_STAGE_CONTEXT
        if grad is None
        else StageContext(buffers=buffers_of(grad, len(operands) // 2))
    )
    tape = record(operands, epilogue, args, conv_params=conv_params, stage_context=stage_context)
    if tape.crosses_rows and not conv_params:
        operands, tape, epilogue = transposed_if_useful(operands, tape, epilogue, args, grad)
    tensors = operands + tape.tensors
    outs = () if out is None else outs_of(tape, out)
    all_tensors = [*tensors, *outs] if outs else tensors
    differentiates = torch.is_grad_enabled() and (
        requires_grad(all_tensors) or (grad is not None and grad.b_into is not None)
    )
    if differentiates and any(tensor is not None for tensor in outs):
        checks.refuse_out_with_grad()
    # A tracer or another dispatch mode would not see a bare launch.
    symbolic = bool(dispatch_mode_count()) or type(operands[0]) in checks.TRACING_TYPES
    if differentiates or symbolic:
        check_invariance(tape, config)
        stage = StageWithConv(conv_params, b, epilogue, *args, grad=grad)
        return run_recorded_stage(operands, tape, stage, out, out_dtype, config, symbolic)
    try:
        key: Any = (
            tuple(tape.steps),
            tape.results,
            len(operands) > 2 and shares_a(operands),
            tuple(out_dtype) if type(out_dtype) is list else out_dtype,
            config,
            conv_params,
            torch.get_default_dtype(),
            *map(signature, all_tensors),
        )
        prepared = _prepared.get(key)
    except (TypeError, RuntimeError):
        # The key fails on an invalid argument, for which `prepare` raises a better message.
        prepare(operands, tape, epilogue, args, out, out_dtype, config, conv_params)
        raise
    if prepared and prepared.varies:
        prepared = _prepared.get((key, prepared.variant(tape)))
    # Only `prepare` refuses tensors that are inside a torch.func transform.
    if prepared is None or is_transformed():
        prepared = prepare(operands, tape, epilogue, args, out, out_dtype, config, conv_params)
        _prepared.put(key, prepared)
        if prepared.varies:
            _prepared.put((key, prepared.variant(tape)), prepared)
    if prepared.trace.draws:  # an epilogue with random numbers takes a seed as its last tensor
        tensors.append(draw_seed(prepared.call.device))
    if prepared.call.unwraps:
        tensors = unwrapped(tensors)
    results = prepared.call(tensors, tape.scalars, outs)
    return tape.outcome(results)


def run_stage_eagerly(a: Any, stage: Stage, out: Any, out_dtype: Any, config: Config | None) -> Any:
    """`run_eagerly`, for arguments that are already packed in a Stage."""
    options = out, out_dtype, stage.grad, config, stage.conv_params
    return run_eagerly(a, stage.b, stage.f, stage.args, *options)


def run_chain_eagerly(
    a: Any, stages: Sequence[Stage], out_dtype: Any, config: Config | None
) -> Any:
    """Run `ef.chain`."""
    chain = trace_chain(a, stages, out_dtype, config)
    results = chain.run(config)
    return results[0] if chain.single else tuple(results)


def run_grouped_eagerly(
    a: Any, stage: Stage, out: Any, out_dtype: Any, config: Config | None
) -> Any:
    """Run `ef.grouped_matmul`. The kernel writes `out` itself, unless traced or differentiated."""
    chain = trace_single_stage(a, stage, out, out_dtype, config)
    if out is None or chain.symbolic or chain.differentiates:
        results = copied_out(chain.run(config), out)
    else:
        results = chain.run_into(out, config)
    return results[0] if chain.single else tuple(results)


def prepare(
    operands: list[torch.Tensor],
    tape: Tape,
    epilogue: Epilogue,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
    conv_params: ConvParams | None,
) -> Prepared:
    """Do the work of a cache miss: check the arguments, lower the tape and plan the kernels."""
    check_invariance(tape, config)
    outs = outs_of(tape, out)
    trace, a = checked_trace(operands, tape, epilogue, args), operands[0]
    program = with_conv_params(
        stored(trace, result_dtype(operands, trace), out, out_dtype), conv_params
    )
    tensors = operands + tape.tensors
    for tensor in outs:
        if tensor is not None:
            checks.check_memory(tensor)
    if trace.draws:
        tensors.append(blank_seed(a.device))
    varies = bool(trace.constant_slots) or a.dtype == torch.float32
    return Prepared(trace, Call(program, tensors, outs, config), varies)
