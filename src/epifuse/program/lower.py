"""Replay recorded steps on meta tensors, and turn the ATen operators they reach into nodes.

A dispatch mode does this in a few milliseconds. `make_fx` would first import the whole compiler
stack, and could not say which of the user's steps an operator came from.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from epifuse.program.dtypes import READABLE, STORABLE, compute_dtype, dtype_name, dtype_names
from epifuse.program.graph import Axes, Builder, Node
from epifuse.program.rules import COMPARISONS, RULES, Term
from epifuse.program.steps import (
    ACCUMULATOR,
    ARGUMENT,
    CAPTURE,
    Step,
    StepError,
    TensorType,
    decode,
    refuse,
)
from epifuse.program.values import NodeEmitter, Shape, Value, broadcast_shape, natural_axes

_RESHAPES = frozenset(
    {
        "view",
        "_unsafe_view",
        "_reshape_alias",
        "unsqueeze",
        "squeeze",
        "alias",
        "detach",
        "slice",
        "select",
    }
)
# What each factory fills its tensor with: a value, or "given" for its last positional argument.
_FACTORIES: dict[str, Any] = {
    form.format(name): fill
    for name, fill in {"empty": 0, "zeros": 0, "ones": 1, "full": "given"}.items()
    for form in ("{}", "{}_like", "new_{}")
} | {"scalar_tensor": "given"}

# Dispatch modes save and restore process-wide flags, so two replays must not interleave.
_replay_lock = threading.Lock()


@dataclass(frozen=True)
class Script:
    """What an epilogue did, and to what."""

    steps: tuple[Step, ...]
    acc_shape: Shape
    tensors: tuple[TensorType, ...]
    numbers: tuple[float, ...]


def replay(script: Script, stand_ins: Mapping[int, float]) -> "Lowering":
    """Lower every step. Each number in `stand_ins` is replaced, and becomes a run-time value."""
    lowering = Lowering(script, stand_ins)
    # A new thread has none of the caller's autocast, inference, fake-tensor or tracing modes.
    with _replay_lock, ThreadPoolExecutor(1) as thread:
        thread.submit(lowering.run).result()
    return lowering


@dataclass
class _Traced:
    tensor: torch.Tensor  # held so that its id stays its own
    value: Value | None  # None once an alias has been written to
    aliases: list["_Traced"]
    is_input: bool


class Lowering(TorchDispatchMode):
    def __init__(self, script: Script, stand_ins: Mapping[int, float]) -> None:
        TorchDispatchMode.__init__(self)
        self.script = script
        self.builder = Builder()
        self.outcomes: list[Any] = []  # what each step returned
        self.refused_slots: set[int] = set()  # integers that cannot stand in as floats
        self._stand_ins = stand_ins
        self._number_slots = {value: slot for slot, value in stand_ins.items()}
        self._traced: dict[int, _Traced] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo, which takes seconds and is not on this thread.

    def run(self) -> None:
        sources = iter(enumerate(self.script.tensors))
        slots = iter(range(len(self.script.numbers)))
        for position, step in enumerate(self.script.steps):
            try:
                if step is ACCUMULATOR:
                    outcome = self._accumulator()
                elif step is ARGUMENT or step is CAPTURE:
                    outcome = self._input(*next(sources), widen=step is ARGUMENT)
                else:
                    outcome = self._call(step, slots)
            except StepError as error:
                error.step = position
                raise
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                raise StepError(f"PyTorch says: {error}", ValueError, position) from error
            self.outcomes.append(outcome)

    def value(self, tensor: torch.Tensor) -> Value:
        traced = self._traced.get(id(tensor))
        if traced is None:
            raise refuse("it builds a tensor whose values cannot be traced")
        if traced.value is None:
            raise refuse("it reads a tensor that was changed in place through another view")
        return traced.value

    def _call(self, step: Step, slots: Iterator[int]) -> Any:
        function, arguments, keywords = step
        operands = [
            self.outcomes[item[0]] for item in arguments if type(item) is tuple and len(item) == 1
        ]
        floating = any(
            torch.is_tensor(operand) and operand.is_floating_point() for operand in operands
        )
        numbers = (self._number(slot, floating) for slot in slots)
        args = [decode(item, self.outcomes, numbers) for item in arguments]
        kwargs = {name: decode(item, self.outcomes, numbers) for name, item in keywords}
        with self:
            return function(*args, **kwargs)

    def _number(self, slot: int, meets_float: bool) -> float:
        number = self.script.numbers[slot]
        if type(number) is int and not meets_float:
            self.refused_slots.add(slot)
            return number
        return self._stand_ins.get(slot, number)

    def _accumulator(self) -> torch.Tensor:
        shape = self.script.acc_shape

        def build(axes: Axes) -> int:
            if axes != natural_axes(shape):
                raise refuse("it moves the accumulator's elements. Do that to the call's result")
            return self.builder.add(Node("acc", torch.float32))

        return self._track(Value(shape, torch.float32, build))

    def _input(self, source: int, stored: TensorType, widen: bool) -> torch.Tensor:
        if stored.dtype not in READABLE:
            raise StepError(
                f"a tensor has dtype {dtype_name(stored.dtype)}. Convert it to one of "
                + dtype_names(READABLE),
                TypeError,
            )
        dtype = (
            compute_dtype(stored.dtype) if widen or stored.dtype == torch.float64 else stored.dtype
        )

        def build(axes: Axes) -> int:
            loaded = self.builder.add(Node("input", stored.dtype, source=source, axes=axes))
            return self.builder.cast(loaded, dtype)

        return self._track(Value(stored.shape, dtype, build), is_input=True)

    def _track(
        self, value: Value, view_of: torch.Tensor | None = None, is_input: bool = False
    ) -> torch.Tensor:
        tensor = torch.empty(value.shape, dtype=value.dtype, device="meta")
        traced = _Traced(tensor, value, [], is_input)
        if view_of is not None:
            base = self._traced[id(view_of)]
            traced.aliases, traced.is_input = base.aliases, base.is_input
        traced.aliases.append(traced)
        self._traced[id(tensor)] = traced
        return tensor

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__ if func.namespace in ("aten", "prims") else str(func)
        if (
            name.endswith("_")
            and hasattr(torch.ops.aten, name[:-1])
            and torch.Tag.inplace_view not in func.tags
        ):
            return self._in_place(getattr(torch.ops.aten, name[:-1]), args, kwargs)
        if "out" in kwargs:
            raise refuse("it writes to `out`. Use the value that it returns")
        if name in RULES:
            return self._track(self._elementwise(func, name, args, kwargs))
        if name in _FACTORIES:
            return self._track(self._filled(name, args, kwargs))
        if name in ("_to_copy", "clone", "convert_element_type"):
            dtype = args[1] if name == "convert_element_type" else kwargs.get("dtype")
            return self._track(self._converted(self.value(args[0]), dtype or args[0].dtype))
        if (view := self._view(func, name, args, kwargs)) is not None:
            return self._track(view, view_of=args[0])
        return self._decompose(func, args, kwargs)

    def _decompose(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self:
            outcome = decomposition_table.get(func, func.decompose)(*args, **kwargs)
        if outcome is NotImplemented:
            raise refuse(
                f"it needs {func}, which is not an elementwise operation that epifuse knows. "
                "Apply it before the call, or to the call's result"
            )
        return outcome

    def _in_place(
        self, pure: Callable[..., torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        target = args[0]
        before = self.value(target)
        traced = self._traced[id(target)]
        if traced.is_input:
            raise refuse(
                "it changes one of the caller's tensors, and an epilogue must be pure. "
                "Return the new value and pass the tensor as `out=`"
            )
        with self:
            after = self.value(pure(*args, **kwargs))
        if after.shape != before.shape or not torch.can_cast(after.dtype, before.dtype):
            raise StepError(
                f"a {dtype_name(after.dtype)} result of shape {after.shape} does not fit in place "
                f"in {dtype_name(before.dtype)} of shape {before.shape}",
                ValueError,
            )
        for alias in traced.aliases:
            alias.value = None
        traced.value = self._converted(after, before.dtype)
        return traced.tensor

    def _elementwise(
        self, func: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Value:
        values = {
            id(item): self.value(item)
            for item in (*args, *kwargs.values())
            if torch.is_tensor(item)
        }
        shape = broadcast_shape([value.shape for value in values.values()])

        # PyTorch itself promotes the types, and checks the arguments, on one element.
        samples, sample_keywords = _substitute(
            args, kwargs, lambda tensor: torch.ones((1,) * min(tensor.dim(), 1), dtype=tensor.dtype)
        )
        if name in ("fill", "masked_fill") and samples[-1] is not args[-1]:
            samples[-1] = samples[-1].reshape(())
        dtype = _without_fp64(func(*samples, **sample_keywords).dtype)
        common = torch.result_type(samples[0], samples[-1]) if name in COMPARISONS else dtype
        emit = NodeEmitter(self.builder, _without_fp64(common), self._number_slots)

        def build(axes: Axes) -> int:
            terms, keywords = _substitute(
                args, kwargs, lambda tensor: Term(values[id(tensor)].at(axes))
            )
            return self.builder.cast(emit.node(RULES[name](emit, *terms, **keywords)), dtype)

        return Value(shape, dtype, build)

    def _filled(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        fill = args[-1] if _FACTORIES[name] == "given" else _FACTORIES[name]
        like = args[0] if torch.is_tensor(args[0]) else None
        if name.endswith("_like"):
            shape = args[0].shape
        else:
            shape = () if name == "scalar_tensor" else args[name.startswith("new_")]
        fallback = like if like is not None else torch.tensor(fill if name == "full" else 0.0)
        dtype = _without_fp64(kwargs.get("dtype") or fallback.dtype)
        node = self.builder.cast(
            NodeEmitter(self.builder, dtype, self._number_slots).node(fill), dtype
        )
        return Value(tuple(shape), dtype, lambda axes: node)

    def _converted(self, value: Value, dtype: torch.dtype) -> Value:
        if dtype not in STORABLE:
            raise refuse(
                f"it converts to {dtype_name(dtype)}, "
                f"and an epilogue has only {dtype_names(STORABLE)}"
            )
        return Value(value.shape, dtype, lambda axes: self.builder.cast(value.at(axes), dtype))

    def _view(
        self, func: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Value | None:
        if name not in _RESHAPES and name not in ("expand", "permute", "transpose", "t"):
            return None
        if func.namespace != "aten" or func is torch.ops.aten.view.dtype:
            return None
        value = self.value(args[0])
        shape = tuple(func(*args, **kwargs).shape)
        if name in _RESHAPES:
            return value.reshaped(shape)
        if name == "expand":
            return Value(shape, value.dtype, value.at)
        return value.permuted(
            args[1] if name == "permute" else _swapped(len(shape), args[1:] or (0, -1))
        )


def _swapped(rank: int, pair: Sequence[int]) -> list[int]:
    dims = list(range(rank))
    if rank:
        dims[pair[0]], dims[pair[1]] = dims[pair[1]], dims[pair[0]]
    return dims


def _without_fp64(dtype: torch.dtype) -> torch.dtype:
    """fp64 arises only as PyTorch's default dtype, and the epilogue computes in fp32."""
    return torch.float32 if dtype == torch.float64 else dtype


def _substitute(
    args: tuple[Any, ...], kwargs: dict[str, Any], replace: Callable[[torch.Tensor], Any]
) -> tuple[list[Any], dict[str, Any]]:
    def visit(item: Any) -> Any:
        return replace(item) if torch.is_tensor(item) else item

    return [visit(item) for item in args], {name: visit(item) for name, item in kwargs.items()}
