"""Recognizes the epilogues that take the same steps on every call, and so are recorded only once.

An epilogue is *self-contained* if it is one of PyTorch's functions, or if its code does nothing but
apply such functions to its tensor arguments and to literals, as this one does:

    lambda acc, bias: F.gelu(acc + bias, approximate="tanh")

Its recording then depends only on what its global names refer to, which each call checks. Anything
else is recorded on every call: a closure, a branch, a call of a helper, a global tensor or scalar,
or a question about a shape. So is code with an instruction that this module does not know, as a new
release of Python may have.
"""

import dis
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch

from epifuse.caching import Memo
from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.frontend.recorder import MULTI_OUTPUT, Tape
from epifuse.frontend.scalars import REWRITES
from epifuse.lowering.steps import ACCUMULATOR, ARGUMENT, Step
from epifuse.torch_compat import is_function_mode_enabled

# The instructions that only move arguments, local variables and literals around.
_MOVES = frozenset(
    [
        *("RESUME", "NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "KW_NAMES", "RETURN_VALUE"),
        *("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_TUPLE", "STORE_FAST", "STORE_FAST_LOAD_FAST"),
        *("LOAD_FAST", "LOAD_FAST_LOAD_FAST"),
        *("LOAD_FAST_BORROW", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"),
    ]
)
# The instructions that compute something. On a proxy, each records one step.
_OPERATIONS = frozenset(
    ["CALL", "CALL_KW", "BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT"]
)
_ATTRIBUTES = frozenset(["LOAD_ATTR", "LOAD_METHOD"])
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, MethodDescriptorType)
_ARGUMENT_TYPES = frozenset(PLAIN_TYPES)


# A module's `__dict__` or None for the epilogue's globals, a name, and what that name referred to.
_Binding = tuple[dict[str, Any] | None, str, Any]


class _Recording(NamedTuple):
    """The outcome of running a self-contained epilogue."""

    code: Any  # keeps the id in the key from being reused
    bindings: list[_Binding] | None  # None if the epilogue is to be recorded on every call
    steps: list[Step]
    scalars: list[Any]
    results: tuple[int, ...]
    single: bool


_recordings: Memo[_Recording] = Memo(4096)


def identity(*accumulators: Any) -> Any:
    """The epilogue of a call that gives none."""
    return accumulators if len(accumulators) > 1 else accumulators[0]


def run_or_recall(tape: Tape, epilogue: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Do what `tape.run(epilogue, args)` does, without the run if its steps are known."""
    code = epilogue.__code__ if type(epilogue) is FunctionType else epilogue
    key = id(code), tape.operand_count, len(args)
    recording = _recordings.get(key)
    # A function mode would see the epilogue's calls, and might change them.
    if (
        (recording is not None and recording.bindings is None)
        or not _ARGUMENT_TYPES.issuperset(map(type, args))
        or is_function_mode_enabled()
    ):
        tape.run(epilogue, args)
    elif recording is None:
        tape.run(epilogue, args)
        # The entry would keep a bound method's object alive, such as the tensor of `residual.add`.
        if type(epilogue) in _FUNCTION_TYPES and not _is_bound(epilogue):
            bindings = _bindings_if_self_contained(epilogue, tape)
            outcome = [*tape.steps], [*tape.scalars], tape.results, tape.single
            _recordings.put(key, _Recording(code, bindings, *outcome))
    else:
        _, bindings, steps, scalars, results, single = recording
        for namespace, name, target in bindings:  # type: ignore[union-attr]
            if (namespace or epilogue.__globals__).get(name) is not target:
                _recordings.put(key, recording._replace(bindings=None))  # it may change again
                tape.run(epilogue, args)
                return
        tape.fill(steps, [*args], [*scalars], results, single)


def _is_bound(function: Any) -> bool:
    """Whether `function` is a method of some object. A module's builtin functions are not."""
    return not isinstance(getattr(function, "__self__", None), ModuleType | None)


def _bindings_if_self_contained(epilogue: Any, tape: Tape) -> list[_Binding] | None:
    """Return the names that `epilogue` reads, or None if it is not self-contained.

    `tape` holds a run of it. The test is that each operation in the code made exactly one step.
    None of them can then have run on real values, or have had a side effect.
    """
    functions = [step[0] for step in tape.steps if step not in (ACCUMULATOR, ARGUMENT)]
    if not all(map(_is_one_step, functions)):
        return None
    if epilogue is identity:
        return []
    if len(functions) == 1 and _is_recorded(epilogue, functions):
        return None if getattr(epilogue, "__closure__", None) else []  # closures share their code
    if type(epilogue) is not FunctionType or epilogue.__code__.co_kwonlyargcount:
        return None
    if epilogue.__code__.co_argcount != len(tape.steps) - len(functions):  # a default was used
        return None

    bindings: list[_Binding] = []
    module, operations = None, 0  # `module` is set while the top of the stack is a module
    for instruction in dis.get_instructions(epilogue):
        kind, name = instruction.opname, instruction.argval
        if kind in _ATTRIBUTES if module else kind == "LOAD_GLOBAL":
            namespace = vars(module) if module else None
            target = (namespace or epilogue.__globals__).get(name)
            bindings.append((namespace, name, target))
            module = target if type(target) is ModuleType else None
            if not (module or type(target) is torch.dtype or _is_recorded(target, functions)):
                return None
        elif module:  # it is about to be used as a value
            return None
        elif kind in _ATTRIBUTES:
            # `to` compares a device with the call's.
            if name == "to" or not _is_recorded(getattr(torch.Tensor, name, None), functions):
                return None
        elif kind in _OPERATIONS and instruction.argrepr != "**":  # a power may be rewritten
            operations += 1
        elif kind not in _MOVES:
            return None
    return bindings if operations == len(functions) else None


def _is_recorded(target: Any, functions: Collection[Any]) -> bool:
    """Whether `target` is a function of PyTorch whose calls were recorded as they were made."""
    is_a_step = any(function is target for function in functions)
    return is_a_step and _is_pytorchs(target) and target not in REWRITES


def _is_pytorchs(function: Any) -> bool:
    if type(function) is MethodDescriptorType:
        return issubclass(torch.Tensor, function.__objclass__)
    return (
        type(function) in _FUNCTION_TYPES and str(function.__module__).partition(".")[0] == "torch"
    )


def _is_one_step(function: Any) -> bool:
    """Whether a step's function is an operator or PyTorch's, and was recorded without any shape.

    A captured tensor is neither. How many steps follow one with several results depends on shapes.
    """
    is_operator = getattr(function, "__module__", None) == "_operator"
    return (is_operator or _is_pytorchs(function)) and function not in MULTI_OUTPUT
