"""`ef.explain`, and the form of a call that is planned but not run."""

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
from epifuse.dispatch.args.conv_stage import as_product, as_products, as_weight_gradient
from epifuse.dispatch.args.operands import paired, under_autocast
from epifuse.dispatch.args.stage import Stage
from epifuse.dispatch.eager import prepare
from epifuse.dispatch.run.chain_forward import joined_plan, plan_links
from epifuse.dispatch.run.prepared_call import Call
from epifuse.dispatch.run.trace_call import identity, outs_of, record
from epifuse.dispatch.run.transposed_gemm import turned_if_fit
from epifuse.dispatch.trace_chain import TracedChain, linked, linked_alone
from epifuse.formats.qtensor import QTensor
from epifuse.lowering.subclass_results import FlattenSpec
from epifuse.plan.config import Config
from epifuse.routes.bind.report import Kernel, Plan

_TURNED_NOTE = "It runs as b.mT @ a.mT, so that the blocks to be quantised lie along rows."


class Recorded(NamedTuple):
    """A call, and what it would be run with."""

    call: Call
    tensors: list[torch.Tensor]
    numbers: list[Any]
    outs: tuple[torch.Tensor | None, ...]
    draws: bool  # random numbers, from a seed that follows the tensors
    assemblies: tuple[FlattenSpec, ...]
    is_turned: bool  # it runs as `b.mT @ a.mT`

    def plan(self) -> Plan:
        plan = _with_later_steps(self.call.route.plan(), self.assemblies)
        return dataclasses.replace(plan, notes=plan.notes + (_TURNED_NOTE,) * self.is_turned)


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """Return what `function(*args, **kwargs)` would run, without compiling or running it.

    It shows the forward pass, as it runs when nothing requires grad.
    With `config=Config(arch="sm_90")`, this needs no GPU: CPU and meta tensors will do.

    Example:
        >>> print(ef.explain(ef.matmul, x, weight.T, torch.relu))
    """
    check_function("explain", function, *RECORDERS, chain)
    if function is chain:
        return _chain_plan(*args, **kwargs)
    return RECORDERS[function](*args, **kwargs).plan()


def check_function(caller: str, function: Any, *known: Callable[..., Any]) -> None:
    if not any(function is own for own in known):
        *others, last = (f"ef.{own.__name__}" for own in known)
        names = f"{', '.join(others)} or {last}"
        given = getattr(function, "__name__", f"a {type(function).__name__}")
        raise TypeError(f"{caller} takes {names} and then its arguments, not {given}.")


def _chain_plan(
    a: Any, *stages: Stage, out_dtype: Any = None, config: Config | None = None
) -> Plan:
    with torch.no_grad():
        found = linked(*as_products(a, stages), out_dtype, config, draws=False)
        return joined_plan(_stage_plans(found, config or Config()), len(stages), config or Config())


def _stage_plans(found: TracedChain, config: Config) -> list[Plan]:
    (a, *others), earlier = found.tensors, []
    if found.before and isinstance(a, QTensor):
        a = a._mapped(lambda part: part.new_empty(part.shape))
        *earlier, last = _stage_plans(found.before, config)
        held_bytes = sum(part.nbytes for part in a._held.present().values())
        earlier.append(dataclasses.replace(last, workspace_bytes=last.workspace_bytes + held_bytes))
    *plans, last = plan_links(found.links, [a, *others], config)
    assemblies = [own for each in found.assemblies for own in each]
    return [*earlier, *plans, _with_later_steps(last, assemblies)]


def _with_later_steps(plan: Plan, assemblies: Sequence[FlattenSpec]) -> Plan:
    steps = (own.build.later_step for own in assemblies)
    later = tuple(Kernel("ef.quantize", step) for step in steps if step)
    return dataclasses.replace(plan, kernels=plan.kernels + later)


def unbound_call(*args: Any, **kwargs: Any) -> Call:
    """The checked and planned form of `matmul(*args, **kwargs)`."""
    return recorded(*args, **kwargs).call


def recorded(*args: Any, **kwargs: Any) -> Recorded:
    a, b, epilogue, rest, out, out_dtype, grad, config = _arguments(matmul, args, kwargs)
    return _recorded_stage(a, Stage(b, epilogue, *rest, grad=grad), out, out_dtype, config)


def _recorded_convolution(*args: Any, **kwargs: Any) -> Recorded:
    *given, out, out_dtype, grad, config = _arguments(conv2d, args, kwargs)
    return _recorded_stage(*as_product(*given, grad), out, out_dtype, config)


def _recorded_weight_gradient(*args: Any, **kwargs: Any) -> Recorded:
    *given, out, out_dtype, config = _arguments(conv2d_weight_grad, args, kwargs)
    return _recorded_stage(*as_weight_gradient(*given), out, out_dtype, config)


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> list[Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return [*bound.arguments.values()]


def _recorded_stage(a: Any, stage: Stage, out: Any, out_dtype: Any, config: Any) -> Recorded:
    checks.check_options(stage.f, stage.args, stage.grad, config)
    operands, rest, window = under_autocast(paired(a, stage.b)), stage.args, stage.window
    epilogue = identity if stage.f is None else stage.f
    with torch.no_grad():
        tape = given = record(operands, epilogue, rest, None, window)
        if not window:
            operands, tape, epilogue = turned_if_fit(operands, given, epilogue, rest, stage.grad)
        found, call, _ = prepare(operands, tape, epilogue, rest, out, out_dtype, config, window)
    outs = outs_of(tape, out)
    tensors, is_turned = operands + tape.tensors, tape is not given
    return Recorded(call, tensors, tape.numbers, outs, found.draws, tape.assemblies, is_turned)


def recorded_grouped(*args: Any, **kwargs: Any) -> Recorded:
    a, *stage, out, out_dtype, grad, config = _arguments(grouped_matmul, args, kwargs)
    with torch.no_grad():
        found = linked_alone(a, grouped_stage(*stage, grad), out, out_dtype, config, draws=False)
    program, operands, tensors, outs = found.lone_call(out)
    call = Call(program, operands + tensors, outs, config)
    return Recorded(
        call, operands + tensors, found.numbers, outs, False, found.assemblies[0], False
    )


RECORDERS: dict[Any, Callable[..., Recorded]] = {
    matmul: recorded,
    grouped_matmul: recorded_grouped,
    conv2d: _recorded_convolution,
    conv2d_weight_grad: _recorded_weight_gradient,
}
