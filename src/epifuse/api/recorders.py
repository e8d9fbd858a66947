"""Recorders, which trace and plan a call without running it, for `ef.explain` and `ef.tune`."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from epifuse.api.chain import chain
from epifuse.api.conv2d import conv2d, conv2d_weight_grad
from epifuse.api.grouped_matmul import grouped_matmul, grouped_stage
from epifuse.api.matmul import matmul
from epifuse.dispatch.args import checks
from epifuse.dispatch.args.conv_stage import as_matmul, as_matmul_stages, as_weight_gradient
from epifuse.dispatch.args.operands import paired, under_autocast
from epifuse.dispatch.args.stage import Stage
from epifuse.dispatch.eager import prepare
from epifuse.dispatch.run.chain_forward import joined_plan, plan_stages
from epifuse.dispatch.run.prepared_call import Call
from epifuse.dispatch.run.trace_call import outs_of, record
from epifuse.dispatch.run.transposed_gemm import transposed_if_useful
from epifuse.dispatch.trace_chain import TracedChain, trace_chain, trace_single_stage
from epifuse.formats.qtensor import QTensor
from epifuse.frontend.self_contained import identity
from epifuse.lowering.subclass_results import FlattenSpec
from epifuse.plan.config import Config
from epifuse.routes.bind.report import Kernel, Plan

_TRANSPOSED_NOTE = "It runs as b.mT @ a.mT, so that the blocks to be quantized lie along rows."


class Recorded(NamedTuple):
    """A planned call, with the tensors, run-time scalars and `out` tensors it would run on."""

    call: Call
    tensors: list[torch.Tensor]
    scalars: list[Any]
    outs: tuple[torch.Tensor | None, ...]
    draws: bool  # the epilogue draws random numbers, from a seed passed after `tensors`
    flatten_specs: tuple[FlattenSpec, ...]
    is_transposed: bool  # the call runs as the transposed GEMM, `b.mT @ a.mT`

    def plan(self) -> Plan:
        """Return the call's `Plan`, including the steps that follow its kernels."""
        plan = _with_later_steps(self.call.route.plan(), self.flatten_specs)
        notes = (*plan.notes, _TRANSPOSED_NOTE) if self.is_transposed else plan.notes
        return dataclasses.replace(plan, notes=notes)


def check_function(caller: str, function: Any, *known: Callable[..., Any]) -> None:
    """Raise TypeError, in the name of `caller`, unless `function` is one of `known`."""
    if not any(function is candidate for candidate in known):
        *others, last = (f"ef.{candidate.__name__}" for candidate in known)
        names = f"{', '.join(others)} or {last}"
        passed_name = getattr(function, "__name__", f"a {type(function).__name__}")
        raise TypeError(f"{caller} takes {names} and then its arguments, not {passed_name}.")


def _chain_plan(
    a: Any, *stages: Stage, out_dtype: Any = None, config: Config | None = None
) -> Plan:
    with torch.no_grad():
        traced = trace_chain(*as_matmul_stages(a, stages), out_dtype, config, draws=False)
        return joined_plan(
            _stage_plans(traced, config or Config()), len(stages), config or Config()
        )


def _stage_plans(traced: TracedChain, config: Config) -> list[Plan]:
    """Return the plans of a traced chain's launches, in order.

    A chain is split after a quantized intermediate. The earlier part is planned first, and the
    intermediate counts as workspace of that part's last plan.
    """
    (a, *others), earlier = traced.tensors, []
    if traced.before and isinstance(a, QTensor):
        a = a._map_parts(lambda part: part.new_empty(part.shape))
        *earlier, last = _stage_plans(traced.before, config)
        intermediate_bytes = a.nbytes
        earlier.append(
            dataclasses.replace(last, workspace_bytes=last.workspace_bytes + intermediate_bytes)
        )
    *plans, last = plan_stages(traced.stages, [a, *others], config)
    flatten_specs = [spec for stage_specs in traced.flatten_specs for spec in stage_specs]
    return [*earlier, *plans, _with_later_steps(last, flatten_specs)]


def _with_later_steps(plan: Plan, flatten_specs: Sequence[FlattenSpec]) -> Plan:
    """Append to `plan` the steps that finish quantized results after the call's kernels."""
    steps = (spec.build.later_step for spec in flatten_specs)
    later = tuple(Kernel("ef.quantize", step) for step in steps if step)
    return dataclasses.replace(plan, kernels=plan.kernels + later)


def unbound_call(*args: Any, **kwargs: Any) -> Call:
    """Check and plan `matmul(*args, **kwargs)`, and return a `Call` with no kernel loaded yet."""
    return recorded(*args, **kwargs).call


def recorded(*args: Any, **kwargs: Any) -> Recorded:
    """Record `matmul(*args, **kwargs)` without running it."""
    a, b, epilogue, rest, out, out_dtype, grad, config = _arguments(matmul, args, kwargs)
    return _recorded_stage(a, Stage(b, epilogue, *rest, grad=grad), out, out_dtype, config)


def _recorded_convolution(*args: Any, **kwargs: Any) -> Recorded:
    *conv_args, out, out_dtype, grad, config = _arguments(conv2d, args, kwargs)
    return _recorded_stage(*as_matmul(*conv_args, grad), out, out_dtype, config)


def _recorded_weight_gradient(*args: Any, **kwargs: Any) -> Recorded:
    *conv_args, out, out_dtype, config = _arguments(conv2d_weight_grad, args, kwargs)
    return _recorded_stage(*as_weight_gradient(*conv_args), out, out_dtype, config)


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> list[Any]:
    """Return the value of every parameter of `function`, defaults included, in signature order."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return [*bound.arguments.values()]


def _recorded_stage(a: Any, stage: Stage, out: Any, out_dtype: Any, config: Any) -> Recorded:
    """Record one matmul or convolution, by the steps that an eager call takes before launching."""
    checks.check_options(stage.f, stage.args, stage.grad, config)
    operands, rest, conv_params = under_autocast(paired(a, stage.b)), stage.args, stage.conv_params
    epilogue = identity if stage.f is None else stage.f
    with torch.no_grad():
        tape, as_passed = record(operands, epilogue, rest, conv_params=conv_params), operands
        if not conv_params:
            operands, tape, epilogue = transposed_if_useful(
                operands, tape, epilogue, rest, stage.grad
            )
        traced, call = prepare(operands, tape, epilogue, rest, out, out_dtype, config, conv_params)
    outs = outs_of(tape, out)
    tensors, is_transposed = operands + tape.tensors, operands is not as_passed
    return Recorded(
        call, tensors, tape.scalars, outs, traced.draws, tape.flatten_specs, is_transposed
    )


def recorded_grouped(*args: Any, **kwargs: Any) -> Recorded:
    """Record `grouped_matmul(*args, **kwargs)` without running it."""
    a, *stage, out, out_dtype, grad, config = _arguments(grouped_matmul, args, kwargs)
    with torch.no_grad():
        traced = trace_single_stage(
            a, grouped_stage(*stage, grad), out, out_dtype, config, draws=False
        )
    program, operands, tensors, outs = traced.lone_call(out)
    call = Call(program, operands + tensors, outs, config)
    return Recorded(
        call,
        operands + tensors,
        traced.scalars,
        outs,
        draws=False,
        flatten_specs=traced.flatten_specs[0],
        is_transposed=False,
    )


# For each public function that runs one stage, the function that records a call of it.
RECORDERS: dict[Any, Callable[..., Recorded]] = {
    matmul: recorded,
    grouped_matmul: recorded_grouped,
    conv2d: _recorded_convolution,
    conv2d_weight_grad: _recorded_weight_gradient,
}


def _planner(recorder: Callable[..., Recorded]) -> Callable[..., Plan]:
    return lambda *args, **kwargs: recorder(*args, **kwargs).plan()


# For each public function that `ef.explain` plans, the function that returns a call's Plan.
PLANNERS = {function: _planner(recorder) for function, recorder in RECORDERS.items()}
PLANNERS[chain] = _chain_plan
