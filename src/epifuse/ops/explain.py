"""`ef.explain`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from epifuse.ops import checks
from epifuse.ops.call import Call
from epifuse.ops.eager import prepare
from epifuse.ops.matmul import matmul
from epifuse.ops.operands import paired
from epifuse.ops.recording import identity, record
from epifuse.routes.plan import Plan


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """Return what `function(*args, **kwargs)` would run, without compiling or running it.

    With `config=Config(arch="sm_90")`, this needs no GPU: CPU and meta tensors will do.

    Example:
        >>> print(ef.explain(ef.matmul, x, weight.T, torch.relu))
    """
    if function is not matmul:
        raise TypeError(
            f"explain takes ef.matmul and then its arguments, not a {type(function).__name__}."
        )
    return unbound_call(*args, **kwargs).route.plan()


def unbound_call(*args: Any, **kwargs: Any) -> Call:
    """The checked and planned form of `matmul(*args, **kwargs)`."""
    bound = inspect.signature(matmul).bind(*args, **kwargs)
    bound.apply_defaults()
    a, b, epilogue, rest, out, out_dtype, config = bound.arguments.values()
    checks.check_options(epilogue, rest, config)
    operands, epilogue = paired(a, b), identity if epilogue is None else epilogue
    with torch.no_grad():
        tape = record(operands, epilogue, rest)
        return prepare(operands, tape, epilogue, rest, out, out_dtype, config).call
