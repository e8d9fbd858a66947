"""Replays recorded steps on meta tensors, and turns the ATen operators they reach into Values.

A dispatch mode does this in a few milliseconds. `make_fx` would first import the whole compiler
stack, and could not say which of the user's steps an operator came from.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from epifuse.errors import InvalidCall, StepError, refuse
from epifuse.formats.numerics.dtypes import (
    READABLE,
    compute_dtype,
    dtype_name,
    dtype_names,
    without_fp64,
)
from epifuse.ir.graph import Builder, TensorType
from epifuse.ir.op_table import OPS
from epifuse.lowering import (
    indexing,  # noqa: F401 (it adds decompositions)
    losses,
)
from epifuse.lowering.decompositions import COARSE, DECOMPOSITIONS
from epifuse.lowering.diagnosis import FailedCall
from epifuse.lowering.steps import ACCUMULATOR, ARGUMENT, CAPTURE, Script, Step, decode, step_name
from epifuse.lowering.values import inputs, views
from epifuse.lowering.values.mutation import Alias, Storage
from epifuse.lowering.values.pointwise import (
    NodeEmitter,
    applied,
    check_storable,
    converted,
    mapped,
)
from epifuse.lowering.values.pointwise_rules import RULES
from epifuse.lowering.values.reductions import reduced
from epifuse.lowering.values.value import Value, broadcast
from epifuse.lowering.values.view_ops import VIEW_OPS
from epifuse.torch_compat import (
    OpOverload,
    TorchDispatchMode,
    get_decomposition,
    no_dispatch,
    schema_of,
)

aten = torch.ops.aten
Outcome = TypeVar("Outcome")
Kind = TypeVar("Kind", bound="Lowering")

# What each factory fills its tensor with: a value, or "given" for its last positional argument.
_FACTORIES: dict[str, Any] = {
    form.format(name): fill
    for name, fill in {"empty": 0, "zeros": 0, "ones": 1, "full": "given"}.items()
    for form in ("{}", "{}_like", "new_{}")
} | {"scalar_tensor": "given", "new_empty_strided": 0}
_BITCASTS = {(torch.float32, torch.int32): "float_bits", (torch.int32, torch.float32): "bits_float"}

# Dispatch modes save and restore process-wide flags, so two replays must not interleave.
_replay_lock = threading.Lock()


def replay(lowering: Kind, finish: Callable[[Kind], Outcome]) -> Outcome:
    """Run the steps of `lowering`, and return `finish(lowering)`. A failure raises `StepError`."""
    # A new thread has none of the caller's autocast, inference, fake-tensor or tracing modes.
    with _replay_lock, ThreadPoolExecutor(1) as thread:
        thread.submit(lowering.run).result()
        try:
            return thread.submit(finish, lowering).result()
        except StepError:
            raise
        except Exception as error:  # PyTorch accepted every step, so the epilogue is valid
            raise refuse(f"epifuse cannot express it ({error!r})") from error


def _evaluate(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a step's function, working around two calls that cannot be replayed as recorded."""
    if function is operator.getitem and torch.is_tensor(args[1]) and args[1].dim() == 0:
        return args[0][args[1][None]][0]  # PyTorch would read the index on the host
    if function is Tensor.unbind and isinstance(args[0], tuple | list):
        return args[0]  # the epilogue unpacks a tuple that the recorder took for a single tensor
    return function(*args, **kwargs)


class Lowering(TorchDispatchMode):
    """The dispatch mode that replays a `Script`, and keeps a `Value` for each meta tensor.

    Use it through `replay`. It also implements the `Primitives` that decompositions call.
    """

    def __init__(self, script: Script, probes: Mapping[int, float]) -> None:
        """Prepare to lower `script`. The scalars in `probes` become run-time values.

        `probes` maps a scalar's slot to a probe value. PyTorch sees the probe value instead of the
        scalar, and an operator that receives that value reads the slot at run time.
        """
        TorchDispatchMode.__init__(self)
        self.script = script
        self.builder = Builder()
        self.outcomes: list[Any] = []  # what each step returned
        self._streams = 0  # the number of random streams used so far
        self._probes = probes
        self._scalar_slots: dict[float, int] = {}  # the slot of each probe value
        # The current step's probe values that no operator has received yet.
        self._pending_probes: set[float] = set()
        # The value of each meta tensor, by id. Holding the tensor keeps its id from being reused.
        self._traced: dict[int, tuple[Tensor, Storage | Alias]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo, which takes seconds and is not on this thread.

    def run(self) -> None:
        """Replay every step, and collect what each returns in `outcomes`."""
        script = self.script
        sources, slots = iter(enumerate(script.tensors)), iter(range(len(script.scalars)))
        for position, step in enumerate(script.steps):
            try:
                if step is ACCUMULATOR:
                    shape = (*script.rows, script.widths[position])
                    outcome = self._enter(
                        self._track(inputs.accumulator(self.builder, position, shape))
                    )
                elif step is ARGUMENT or step is CAPTURE:
                    outcome = self._enter(self._input(*next(sources), widen=step is ARGUMENT))
                else:
                    outcome = self._call(step, slots)
            except StepError as error:
                error.step = position
                raise
            except RuntimeError as error:  # huge probe sizes can overflow a tensor's storage
                raise StepError(f"PyTorch says: {error}", ValueError, position) from error
            self.outcomes.append(outcome)

    def _enter(self, tensor: Tensor) -> Tensor:
        """A hook for subclasses, called on each accumulator and then on each input tensor."""
        return tensor

    def _call(self, step: Step, slots: Iterator[int]) -> Any:
        """Decode a step's arguments, taking its scalars from `slots`, and run it in this mode."""
        function, arguments, keywords = step
        operands = [
            self.outcomes[item[0]] for item in arguments if type(item) is tuple and len(item) == 1
        ]
        floating = any(torch.is_tensor(item) and item.is_floating_point() for item in operands)
        requested_dtype = dict(keywords).get("dtype")
        floating = (
            requested_dtype.is_floating_point
            if isinstance(requested_dtype, torch.dtype)
            else floating
        )
        keeps_integers = not floating or step_name(step).rstrip("_") in ("tril", "triu")
        scalars = (self._scalar(slot, keeps_integers) for slot in slots)
        sizes = (*self.script.rows, self.script.widths[0])
        args = [decode(item, self.outcomes, scalars, sizes) for item in arguments]
        kwargs = {name: decode(item, self.outcomes, scalars, sizes) for name, item in keywords}
        if kwargs.get("dtype") is torch.float64:  # a factory would quietly make fp32 instead
            check_storable(torch.float64)
        try:
            with self:
                if function in losses.COUNTING_LOSSES:
                    outcome = losses.COUNTING_LOSSES[function](self, *args, **kwargs)
                else:
                    outcome = _evaluate(function, args, kwargs)
        except InvalidCall:
            raise
        except Exception as error:
            if isinstance(error, StepError) and error.kind is not ValueError:
                raise
            raise FailedCall((function, args, kwargs), error) from error
        if self._pending_probes:
            # PyTorch changed or only tested the scalar, so another value might need other code.
            raise refuse("one of its numbers cannot be a run-time value")
        return outcome

    def _scalar(self, slot: int, keeps_integers: bool) -> float:
        """Return the scalar in `slot`, or its probe value if it has one.

        With `keeps_integers`, an integer's probe value is an integer too, since a float would
        change the result's dtype or be rejected.
        """
        scalar = self.script.scalars[slot]
        if slot in self._probes:
            probe = self._probes[slot]
            scalar = int(probe * 2**24) if keeps_integers and type(scalar) is int else probe
            self._scalar_slots[scalar] = slot
            self._pending_probes.add(scalar)
        return scalar

    def _input(self, source: int, stored: TensorType, widen: bool) -> Tensor:
        """Return a read-only meta tensor for input `source`, in its compute type if `widen`."""
        if stored.dtype not in READABLE:
            raise StepError(
                f"a tensor has dtype {dtype_name(stored.dtype)}. Convert it to one of "
                + dtype_names(READABLE),
                TypeError,
            )
        dtype = compute_dtype(stored.dtype) if widen else without_fp64(stored.dtype)
        return self._track(inputs.tensor(self.builder, source, stored, dtype), writable=False)

    def _track(self, value: Value, writable: bool = True) -> Tensor:
        """Return a new meta tensor that has `value`."""
        with no_dispatch():
            tensor = torch.empty(value.shape, dtype=value.dtype, device="meta")
        return self._hold(tensor, Storage(value, writable))

    def _hold(self, tensor: Tensor, holder: Storage | Alias) -> Tensor:
        """Associate `tensor` with `holder`, and note which step first produced its value."""
        if holder.read().step < 0:
            holder.read().step = len(self.outcomes)
        self._traced[id(tensor)] = tensor, holder
        return tensor

    def _holder(self, tensor: Tensor) -> Storage | Alias:
        if id(tensor) not in self._traced:
            raise refuse("it builds a tensor whose values cannot be traced. Pass it as an argument")
        return self._traced[id(tensor)][1]

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Lower one operator: as an in-place write, a view, a new Value, or a decomposition."""
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__ if func.namespace in ("aten", "prims") else str(func)
        if (
            name.endswith("_")
            and hasattr(aten, name[:-1])
            and torch.Tag.inplace_view not in func.tags
        ):
            # An omitted default could select another overload, as `bernoulli_(0.5)` would.
            omitted = (
                formal for formal in schema_of(func).arguments[len(args) :] if not formal.kwarg_only
            )
            args += tuple(formal.default_value for formal in omitted if formal.name not in kwargs)
            return self._in_place(getattr(aten, name[:-1]), args, kwargs)
        if any(argument.is_out for argument in schema_of(func).arguments):
            raise refuse("it writes to `out`. Use the value that it returns")
        if name in VIEW_OPS and func.namespace == "aten" and func is not aten.view.dtype:
            view = func(*args, **kwargs)
            view_op = VIEW_OPS[name](tuple(view.shape), *args, **kwargs)
            return self._hold(view, Alias(self._holder(args[0]), view_op))
        if (value := self._new_value(func, name, args, kwargs)) is not None:
            self._receive([*args, *kwargs.values()], value.dtype)
            return self._track(value)
        with self:
            if name in DECOMPOSITIONS and func.namespace == "aten":
                return DECOMPOSITIONS[name](self, *args, **kwargs)
            outcome = get_decomposition(func, func.decompose)(*args, **kwargs)
        if outcome is NotImplemented:
            raise refuse(
                f"it needs {func}, which epifuse cannot fuse. Apply it before the call, or to the "
                "call's result"
            )
        return outcome

    def _receive(self, arguments: list[Any], dtype: torch.dtype) -> None:
        """Mark the probe values in `arguments` as received by an operator that returns `dtype`.

        A float does not count for an integer result. A run-time float is fp32, which has too few
        bits to fill an integer tensor exactly.
        """
        kinds = (int, float) if dtype.is_floating_point or dtype == torch.bool else (int,)
        self._pending_probes.difference_update(item for item in arguments if type(item) in kinds)

    def _new_value(
        self, func: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Value | None:
        """Return the Value for an operator that is lowered directly, or None for any other."""

        def unwrapped(item: Any) -> Any:
            return self.value(item) if torch.is_tensor(item) else item

        if name in RULES:
            keywords = {key: unwrapped(item) for key, item in kwargs.items()}
            return applied(
                self.builder, self._scalar_slots, func, tuple(map(unwrapped, args)), keywords
            )
        if name == "lift_fresh" and args[0].dim() == 0 and args[0].is_cpu:
            self._receive([args[0].item()], args[0].dtype)
            return self._filled("full", ((), args[0].item()), {"dtype": args[0].dtype})
        if name in _FACTORIES:
            return self._filled(name, args, kwargs)
        if name in ("_to_copy", "clone", "convert_element_type"):
            dtype = args[1] if name == "convert_element_type" else kwargs.get("dtype")
            return converted(self.builder, self.value(args[0]), dtype or args[0].dtype)
        if func is aten.view.dtype and (op := _BITCASTS.get((args[0].dtype, args[1]))):
            return self.value(self.apply(op, args[0]))
        if func is COARSE:
            return self.value(self.apply("coarse", args[0]))
        if name == "arange":
            return self._arange(*args, dtype=kwargs.get("dtype"))
        if name == "cat":
            return self._cat(*args, **kwargs)
        if func is aten.flip.default:
            value = self.value(args[0])
            for dim in args[1] if value.shape else ():
                value = views.sliced(value, dim % len(value.shape), range(value.shape[dim])[::-1])
            return value
        return None

    def _in_place(
        self, pure: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run an in-place operator as its `pure` form, and write the result to `args[0]`."""
        holder = self._holder(args[0])
        with self:
            before, after = holder.read(), self.value(pure(*args, **kwargs))
        if after.shape != before.shape or not torch.can_cast(after.dtype, before.dtype):
            raise InvalidCall(
                f"a {dtype_name(after.dtype)} result of shape {after.shape} does not fit in place "
                f"in {dtype_name(before.dtype)} of shape {before.shape}",
                ValueError,
            )
        holder.write(converted(self.builder, after, before.dtype))
        return args[0]

    def _filled(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        """Return the constant Value for a factory operator, such as `zeros_like` or `full`."""
        fill = args[-1] if _FACTORIES[name] == "given" else _FACTORIES[name]
        like = args[0] if torch.is_tensor(args[0]) else None
        if name.endswith("_like"):
            shape, roles = args[0].shape, self.value(args[0]).roles
        else:
            shape, roles = () if name == "scalar_tensor" else args[name.startswith("new_")], None
        fallback = like if like is not None else torch.tensor(fill if name == "full" else 0.0)
        dtype = without_fp64(kwargs.get("dtype") or fallback.dtype)
        check_storable(dtype)
        node = NodeEmitter(self.builder, dtype, self._scalar_slots).node(fill)
        return Value(tuple(shape), dtype, lambda index: self.builder.cast(node, dtype), roles)

    def _arange(self, *bounds: float, dtype: torch.dtype | None) -> Value:
        start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if step == 0 or (count := math.ceil((end - start) / step)) < 0:
            raise ValueError(f"arange cannot go from {start} to {end} in steps of {step}")
        natural = torch.int64 if all(type(bound) is int for bound in bounds) else torch.float32
        counted = self._track(inputs.positions(self.builder, count))
        with self:
            counted = counted.to(natural)
            counted = counted if (start, step) == (0, 1) else counted * step + start
        value = converted(self.builder, self.value(counted), without_fp64(dtype or natural))
        value.counts_up = (start, step) == (0, 1)
        return value

    def _cat(self, parts: Sequence[Tensor], dim: int = 0) -> Value:
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
        parts[0].size(dim)  # PyTorch's own check of the dimension
        dim %= parts[0].dim()
        if len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) > 1:
            raise ValueError(f"cat cannot join shapes {[tuple(part.shape) for part in parts]}")
        values = [converted(self.builder, self.value(part), dtype) for part in parts]
        return values[0] if len(values) == 1 else views.concatenated(values, dim)

    # The methods of `decompositions.Primitives`, which documents them.

    def value(self, tensor: Tensor) -> Value:
        return self._holder(tensor).read()

    def apply(self, op: str, *operands: Tensor) -> Tensor:
        dtype = OPS[op].result or operands[0].dtype
        make_node = functools.partial(self.builder.apply, op, dtype)
        return self._track(mapped([self.value(operand) for operand in operands], dtype, make_node))

    def reduce(self, op: str, x: Tensor, dims: Sequence[int], keep: int = 1) -> Tensor:
        return self._track(reduced(self.builder, op, self.value(x), dims, keep, self.script.rows))

    def count(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        with no_dispatch():
            value = views.taken_as_rows(self.value(x), dims, self.script.rows)
            return self._track(inputs.element_count(self.builder, value, dims))

    def positions(self, x: Tensor, dim: int) -> Tensor:
        counted = inputs.positions(self.builder, x.size(dim))
        counted.roles = (self.value(x).roles[dim],)
        return self._track(views.reshaped(counted, (x.size(dim), *(1,) * (~dim % x.dim()))))

    def uniform(self, like: Tensor) -> Tensor:
        self._streams += 1
        seed, value = len(self.script.tensors), self.value(like)
        return self._track(
            inputs.uniform(self.builder, seed, self._streams, value.shape, value.roles)
        )

    def look_up(
        self, table: Tensor, shape: Sequence[int], sources: Sequence[int | Tensor]
    ) -> Tensor:
        resolved = [self.value(item) if isinstance(item, Tensor) else item for item in sources]
        shape_only = Value(tuple(shape), table.dtype, lambda index: 0)
        _, roles = broadcast([shape_only, *(item for item in resolved if isinstance(item, Value))])
        return self._track(inputs.looked_up(self.value(table), shape_only.shape, roles, resolved))
