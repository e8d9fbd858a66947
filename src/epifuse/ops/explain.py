"""`ef.explain`, and the form of a call that is planned but not run."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from epifuse.ops import checks
from epifuse.ops.call import Call
from epifuse.ops.eager import prepare
from epifuse.ops.matmul import matmul
from epifuse.ops.operands import paired
from epifuse.ops.recording import identity, record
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

    With `config=Config(arch="sm_90")`, this needs no GPU: CPU and meta tensors will do.

    Example:
        >>> print(ef.explain(ef.matmul, x, weight.T, torch.relu))
    """
    check_function("explain", function)
    return unbound_call(*args, **kwargs).route.plan()


def check_function(caller: str, function: Any) -> None:
    if function is not matmul:
        raise TypeError(
            f"{caller} takes ef.matmul and then its arguments, not a {type(function).__name__}."
        )


def unbound_call(*args: Any, **kwargs: Any) -> Call:
    """The checked and planned form of `matmul(*args, **kwargs)`."""
    return recorded(*args, **kwargs).call


def recorded(*args: Any, **kwargs: Any) -> Recorded:
    bound = inspect.signature(matmul).bind(*args, **kwargs)
    bound.apply_defaults()
    a, b, epilogue, rest, out, out_dtype, config = bound.arguments.values()
    checks.check_options(epilogue, rest, config)
    operands, epilogue = paired(a, b), identity if epilogue is None else epilogue
    with torch.no_grad():
        tape = record(operands, epilogue, rest)
        found, call, _ = prepare(operands, tape, epilogue, rest, out, out_dtype, config)
    outs = checks.for_each_result("out", out, len(tape.results))
    return Recorded(call, operands + tape.tensors, tape.numbers, outs, bool(found.draws))
