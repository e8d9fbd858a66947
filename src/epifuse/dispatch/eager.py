"""The entry points of calls that Dynamo is not tracing.

`run_eagerly` is the hot path. Once it has seen an epilogue with some tensor layouts, a call costs
at most one recording of the epilogue, one look-up in the call cache, and its launches. Calls that
are grouped, chained, seen by a tracer or given a `b_into` go on to `trace_chain`.
"""

from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import get_default_dtype, is_grad_enabled

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.checks import TRACING_TYPES
from epifuse.dispatch.args.operands import paired, result_dtype, under_autocast
from epifuse.dispatch.args.stage import Grad, Stage, backward_options, buffers_of
from epifuse.dispatch.args.subclass_operands import unwrapped
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.launch_replay import Launcher
from epifuse.dispatch.run.matmul_op import copied_out
from epifuse.dispatch.run.prepared_call import Call
from epifuse.dispatch.run.trace_call import (
    Epilogue,
    blank_seed,
    check_invariance,
    checked_trace,
    draw_seed,
    outs_of,
    record,
    stored,
)
from epifuse.dispatch.run.transposed_gemm import transposed_if_useful
from epifuse.dispatch.trace_chain import (
    StageOptions,
    launcher_with_grad,
    requires_grad,
    run_recorded_stage,
    trace_chain,
    trace_single_stage,
)
from epifuse.frontend.recorder import NO_STAGE_CONTEXT, StageContext, Tape
from epifuse.frontend.self_contained import identity
from epifuse.frontend.trace import Trace
from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.conv import with_conv_params
from epifuse.plan.config import Config
from epifuse.torch_compat import dispatch_mode_count, is_transformed


class _Prepared(NamedTuple):
    """What the call cache holds for a call of one stage."""

    launcher: Launcher  # it takes the operands, the epilogue's tensors, and then any seed
    draws: bool  # the epilogue uses random numbers, and so needs a seed
    unwraps: bool  # the launcher takes the parts of QTensors and K-blocked weights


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

    Most epilogues are recorded on every call, because they may capture other tensors or scalars, or
    take another branch, each time.
    """
    # The usual options need no check.
    if not (type(epilogue) is FunctionType and grad is None and config is None):
        checks.check_options(epilogue, args, grad, config)
        epilogue = identity if epilogue is None else epilogue
    operands = under_autocast(paired(a, b))
    stage_context, accumulates = NO_STAGE_CONTEXT, False
    if grad is not None:
        stage_context = StageContext(buffers=buffers_of(grad, len(operands) // 2))
        accumulates = grad.b_into is not None and is_grad_enabled()
    tape = record(operands, epilogue, args, None, conv_params, stage_context)
    if tape.crosses_rows and not conv_params:
        operands, tape, epilogue = transposed_if_useful(operands, tape, epilogue, args, grad)
    # A tracer or another dispatch mode would not see a bare launch.
    symbolic = dispatch_mode_count() > 0 or type(operands[0]) in TRACING_TYPES
    if symbolic or accumulates:
        options = StageOptions(epilogue, args, grad, conv_params)
        return run_recorded_stage(operands, tape, options, out, out_dtype, config, symbolic)

    tensors = operands + tape.tensors
    outs = () if out is None else outs_of(tape, out)
    guarded = [*tensors, *outs] if outs else tensors
    try:
        work = (
            tuple(tape.steps),
            tape.results,
            tuple(out_dtype) if type(out_dtype) is list else out_dtype,
            grad and backward_options(grad),
            config,
            conv_params,
            is_grad_enabled(),
            get_default_dtype(),
            operands[0].numel(),
            operands[1].shape,
        )
        prepared = call_cache.find(work, guarded, tape.scalars)
    except (AttributeError, TypeError, RuntimeError):
        # The look-up fails on an invalid argument, for which preparing raises a better message.
        options = StageOptions(epilogue, args, grad, conv_params)
        _prepare_launcher(operands, tape, options, out, out_dtype, config)
        raise
    # Only preparing refuses tensors that are inside a torch.func transform.
    if prepared is None or is_transformed():
        options = StageOptions(epilogue, args, grad, conv_params)
        prepared, constants = _prepare_launcher(operands, tape, options, out, out_dtype, config)
        call_cache.store(work, guarded, prepared, tape.scalars, constants)

    launcher, draws, unwraps = prepared
    if draws:
        tensors.append(draw_seed(operands[0].device))
    return tape.outcome(launcher(unwrapped(tensors) if unwraps else tensors, tape.scalars, outs))


def _prepare_launcher(
    operands: list[torch.Tensor],
    tape: Tape,
    options: StageOptions,
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> tuple[_Prepared, tuple[int, ...]]:
    """Do the work of a cache miss. Also returns the slots of the scalars that are compiled in."""
    if is_grad_enabled() and requires_grad([*operands, *tape.tensors, *outs_of(tape, out)]):
        launcher, stage_trace = launcher_with_grad(operands, tape, options, out, out_dtype, config)
        return _Prepared(launcher, stage_trace.draws, unwraps=False), stage_trace.constant_slots
    epilogue, args, _, conv_params, _ = options
    trace, call = prepare(operands, tape, epilogue, args, out, out_dtype, config, conv_params)
    return _Prepared(call, trace.draws, call.unwraps), trace.constant_slots


def run_stage_eagerly(a: Any, stage: Stage, out: Any, out_dtype: Any, config: Config | None) -> Any:
    """`run_eagerly`, for arguments that are already packed in a Stage."""
    options = out, out_dtype, stage.grad, config, stage.conv_params
    return run_eagerly(a, stage.b, stage.f, stage.args, *options)


def run_chain_eagerly(
    a: Any, stages: Sequence[Stage], out_dtype: Any, config: Config | None
) -> Any:
    """Run `ef.chain`."""
    chain = trace_chain(a, stages, out_dtype, config)
    results = chain.run()
    return results[0] if chain.single else tuple(results)


def run_grouped_eagerly(
    a: Any, stage: Stage, out: Any, out_dtype: Any, config: Config | None
) -> Any:
    """Run `ef.grouped_matmul`. The kernel writes `out` itself, unless traced or differentiated."""
    chain = trace_single_stage(a, stage, out, out_dtype, config)
    if out is None or chain.symbolic or chain.differentiates:
        results = copied_out(chain.run(), out)
    else:
        results = chain.run_into(out)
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
) -> tuple[Trace, Call]:
    """Check the arguments, lower the tape, and plan the kernels of a call without gradients."""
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
    return trace, Call(program, tensors, outs, config)
