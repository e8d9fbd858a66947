"""`ef.explain`, and the form of a call that is planned but not run."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from epifuse.ops import checks
from epifuse.ops.call import Call
from epifuse.ops.chain import chain
from epifuse.ops.eager import prepare
from epifuse.ops.forward import plan_links
from epifuse.ops.linking import linked
from epifuse.ops.matmul import matmul
from epifuse.ops.operands import paired, under_autocast
from epifuse.ops.recording import identity, outs_of, record
from epifuse.ops.stage import Stage
from epifuse.plan.config import Config
from epifuse.routes.plan import Plan


class Recorded(NamedTuple):
    """A call, and what it would be run with."""

    call: Call
    tensors: list[torch.Tensor]
    numbers: list[Any]
    outs: tuple[torch.Tensor | None, ...]
    draws: bool  # random numbers, from a seed that follows the tensors


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """Return what `function(*args, **kwargs)` would run, without compiling or running it.

    It shows the forward pass, as it runs when nothing requires grad.
    With `config=Config(arch="sm_90")`, this needs no GPU: CPU and meta tensors will do.

    Example:
        >>> print(ef.explain(ef.matmul, x, weight.T, torch.relu))
    """
    check_function("explain", function, matmul, chain)
    if function is chain:
        return _chain_plan(*args, **kwargs)
    return unbound_call(*args, **kwargs).route.plan()


def check_function(caller: str, function: Any, *known: Callable[..., Any]) -> None:
    if not any(function is own for own in known):
        names = " or ".join(f"ef.{own.__name__}" for own in known)
        given = getattr(function, "__name__", f"a {type(function).__name__}")
        raise TypeError(f"{caller} takes {names} and then its arguments, not {given}.")


def _chain_plan(
    a: Any, *stages: Stage, out_dtype: Any = None, config: Config | None = None
) -> Plan:
    with torch.no_grad():
        found = linked(a, stages, out_dtype, config, draws=False)
        return plan_links(found.links, found.tensors, config or Config())


def unbound_call(*args: Any, **kwargs: Any) -> Call:
    """The checked and planned form of `matmul(*args, **kwargs)`."""
    return recorded(*args, **kwargs).call


def recorded(*args: Any, **kwargs: Any) -> Recorded:
    bound = inspect.signature(matmul).bind(*args, **kwargs)
    bound.apply_defaults()
    a, b, epilogue, rest, out, out_dtype, grad, config = bound.arguments.values()
    checks.check_options(epilogue, rest, grad, config)
    operands, epilogue = under_autocast(paired(a, b)), identity if epilogue is None else epilogue
    with torch.no_grad():
        tape = record(operands, epilogue, rest)
        found, call, _ = prepare(operands, tape, epilogue, rest, out, out_dtype, config)
    outs = outs_of(tape, out)
    return Recorded(call, operands + tape.tensors, tape.numbers, outs, bool(found.draws))
