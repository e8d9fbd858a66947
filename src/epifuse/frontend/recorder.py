"""Run an epilogue on proxies and note each PyTorch call that it makes.

This happens on every eager call, so it is written for speed. Keying on what the function did, not
on its identity, means that a changed closure or a fresh lambda is never stale and never a miss.
"""

import numbers
import operator
from collections.abc import Callable, Sequence
from functools import partial
from sys import getrefcount
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from epifuse.caching import Memo
from epifuse.errors import StepError, UnsupportedEpilogue
from epifuse.formats.numerics.dtypes import compute_dtype, without_fp64
from epifuse.frontend.arange import Positions
from epifuse.frontend.function_mode import (
    RecordingFunctionMode,
    code_of,
    refuse_changed_tensor,
    write_free_code,
)
from epifuse.frontend.proxy import FINISHED, Pool, Proxy, refuse_here
from epifuse.frontend.scalars import REWRITES, VALUES_FROM, is_run_time
from epifuse.frontend.shape_queries import Description, describe, requires_grad
from epifuse.frontend.symbolic_sizes import example, same_size, with_sizes_marked
from epifuse.ir.graph import Dims, TensorType
from epifuse.ir.passes.grouping import PerGroup
from epifuse.lowering.steps import (
    ACCUMULATOR,
    ARGUMENT,
    CAPTURE,
    FLOAT,
    INTEGER,
    FixedFloat,
    Script,
    Step,
    set_grad_mode,
    step_name,
)
from epifuse.lowering.subclass_results import FlattenSpec, assembled, taken_apart
from epifuse.torch_compat import (
    enable_torch_function,
    is_forward_grad_enabled,
    is_torch_function_enabled,
    tree_map_only,
    version_of,
)

Sizes = tuple[tuple[Any, ...], tuple[Any, ...]]  # of the leading axes, and the products' widths


class _Described(NamedTuple):
    shape: tuple[Any, ...]
    dtype: torch.dtype
    dims: Dims


class Surroundings(NamedTuple):
    """The facts about a call that a stage's own operands and arguments do not show."""

    previous: "Tape | None" = None  # the stage of a chain whose first result is this stage's A
    buffers: Sequence[Any] = ()  # for each product, its `b_into` or None
    indices: Sequence[Any] = ()  # of a grouped stage, with None for those that it lacks


ALONE = Surroundings()


def _both(*names: str) -> list[Any]:
    return [
        getattr(owner, n) for n in names for owner in (torch, torch.Tensor) if hasattr(owner, n)
    ]


_CONSTANT_TYPES = frozenset(
    {type(None), type(...), int, torch.SymInt, str, FixedFloat}
    | {torch.dtype, torch.layout, torch.memory_format}
)
_INTEGER_TYPES = (int, torch.SymInt)
# The functions that return several tensors, and what each packs them in.
_SEVERAL: dict[Any, Any] = {
    function: getattr(torch.return_types, function.__name__, tuple)
    for function in _both(
        *("chunk", "split", "split_with_sizes", "tensor_split", "hsplit", "unbind"),
        *("var_mean", "std_mean", "broadcast_tensors", "native_layer_norm", "native_dropout"),
        *(own.__name__ for own in torch.return_types.all_return_types),
    )
}
_idle_pools: list[Pool] = []
_descriptions: Memo[Any] = Memo(4096)
_grad_flags: Memo[bool] = Memo(4096)
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")


class Tape:
    """The steps of one run of an epilogue, with the tensors and numbers that they used."""

    __slots__ = (
        *("_captured", "_grad_mode", "_operands", "_pool", "_positions", "_sizes_of", "_watcher"),
        *("assemblies", "crosses_rows", "numbers", "results", "single", "steps", "tensors"),
        *("_grad_mode_of_call", "_rows", "_surroundings", "_versions", "per_group", "visible"),
        "computes_global_scale",
    )

    results: tuple[int, ...]  # the steps whose values were returned
    single: bool  # the epilogue returned a tensor, not a tuple
    visible: int  # how many of the results the caller sees. The others are parts of those
    assemblies: tuple[FlattenSpec, ...]

    def __init__(
        self,
        operands: list[torch.Tensor],
        sizes_of: Callable[[list[torch.Tensor]], Sizes],
        rows: Any = None,
        surroundings: Surroundings = ALONE,
    ) -> None:
        """`operands` has an A and a B for each product. Few epilogues ask for the sizes.

        A grouped product is one matrix of so many `rows`.
        """
        self._operands, self._sizes_of, self._rows = operands, sizes_of, rows
        self._surroundings = surroundings
        self.per_group: tuple[int, ...] = ()  # the tensors of which the epilogue sees one slice
        self.steps: list[Step] = []
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self._captured: dict[int, tuple[int]] = {}  # references to steps, by the tensor's id
        self._versions: list[tuple[Tensor, int]] = []  # of the tensors, when they were first seen
        self._watcher: RecordingFunctionMode | None = None
        self._positions: Positions | None = None
        self._grad_mode = self._grad_mode_of_call = is_grad_enabled()
        self.crosses_rows = False  # it quantises in blocks that only the transposed product holds
        self.computes_global_scale = False  # it quantises by the largest value of all the rows

    def run(self, epilogue: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if not is_torch_function_enabled():  # as within a tensor subclass's own handler
            with enable_torch_function():
                return self.run(epilogue, args)
        try:
            pool = _idle_pools.pop()
        except IndexError:
            pool = Pool()
        self._pool, pool.tape = pool, self
        try:
            if write_free_code.get(id(code_of(epilogue))):
                self._finish(epilogue(*self._inputs(args)))
            else:
                self._finish(self._run_watched(epilogue, self._inputs(args)))
        finally:
            pool.tape = FINISHED
            if self._watcher:
                self._watcher.stop()
                # It refers to the tape, and a cycle would keep the tensors until a collection.
                self._watcher = self._positions = None
        # A proxy that the epilogue kept would stand for a step of the pool's next tape.
        for proxy in pool.proxies[: len(self.steps)]:
            if getrefcount(proxy) > _UNHELD_REFERENCES:
                return
        _idle_pools.append(pool)

    def _inputs(self, args: tuple[Any, ...]) -> list[Any]:
        inputs = [self.append(ACCUMULATOR)]
        while 2 * len(inputs) < len(self._operands):
            inputs.append(self.append(ACCUMULATOR))
        for item in args:
            inputs.append(self.argument(item))
        for tensor in self.tensors_read():
            # An operand that is not a tensor is refused later, with a better message.
            if isinstance(tensor, Tensor) and not tensor.is_inference():
                self._versions.append((tensor, version_of(tensor)))
        return inputs

    def _run_watched(self, epilogue: Callable[..., Any], inputs: list[Any]) -> Any:
        """Call an epilogue whose code has not yet been seen to run without a write."""
        watcher = self._watcher = RecordingFunctionMode(self)
        outcome, code = epilogue(*inputs), code_of(epilogue)
        if not watcher.saw_write:
            write_free_code.put(id(code), code)
        return outcome

    def tensors_read(self) -> list[torch.Tensor]:
        """The tensors that the kernels of this stage, and of the stages before it, will read."""
        tensors = self._operands + self.tensors
        if self._surroundings is not ALONE:
            previous, _, indices = self._surroundings
            tensors += [index for index in indices if index is not None]
            tensors += previous.tensors_read() if previous else []
        return tensors

    def _finish(self, outcome: Any) -> None:
        if type(outcome) is Proxy and outcome.pool is self._pool:
            self.results, self.single = outcome.reference, True
            self.visible, self.assemblies = 1, ()
        else:
            self.single = not isinstance(outcome, tuple | list)
            returned = [outcome] if self.single else outcome
            (results, self.assemblies), self.visible = taken_apart(returned), len(returned)
            if not results or not all(isinstance(result, torch.Tensor) for result in results):
                raise UnsupportedEpilogue(
                    f"The epilogue returned {outcome!r}. "
                    "It must return a tensor or a tuple of them."
                )
            self.results = tuple(self._encode(result)[0] for result in results)
        for tensor, version in self._versions:
            if version_of(tensor) != version:
                refuse_changed_tensor()

    def outcome(self, results: list[torch.Tensor]) -> Any:
        """The results, as the epilogue returned them."""
        results = assembled(results, self.assemblies) if self.assemblies else results
        return results[0] if self.single else tuple(results)

    def argument(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            self.tensors.append(item)
            return self.append(ARGUMENT)
        if isinstance(item, tuple | list | dict):
            return tree_map_only((torch.Tensor, PerGroup), self.argument, item)
        if type(item) is PerGroup:
            if self._rows is None:
                raise TypeError(
                    "An argument is marked with ef.per_group, but the product has no groups. Use "
                    "ef.grouped_matmul, or give the ef.Stage its `offsets`."
                )
            self.per_group += (len(self.tensors),)
            return self.argument(item.tensor)
        return item

    def append(self, step: Step) -> Proxy:
        steps = self.steps
        steps.append(step)
        try:
            return self._pool.proxies[len(steps) - 1]
        except IndexError:
            return self._pool.grow()

    def count(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        self._positions = self._positions or Positions()
        proxy = self.call(torch.arange, args, kwargs, fused=True)
        return self._positions.keep(proxy, (torch.arange, args, kwargs))

    def call(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        fused: bool = False,
    ) -> Any:
        if self._positions and not fused:
            return self._positions.call(
                partial(self.call, fused=True), (function, args, kwargs or {})
            )
        if is_grad_enabled() is not self._grad_mode:
            self._note_grad_mode()
        if function in REWRITES:
            function, args, kwargs = REWRITES[function](function, args, kwargs or {})
        encoded: list[Any] = []
        for item in args:
            if type(item) is Proxy and item.pool is self._pool:
                encoded.append(item.reference)
            elif type(item) in _INTEGER_TYPES and function in VALUES_FROM:
                is_value = len(encoded) >= VALUES_FROM[function]
                encoded.append(self._encode_integer(function, item) if is_value else item)
            else:
                encoded.append(self._encode(item))
        keywords: tuple[tuple[str, Any], ...] = ()
        if kwargs:
            for name, item in kwargs.items():
                if type(item) not in _CONSTANT_TYPES:
                    item = self._encode(item)
                elif type(item) in _INTEGER_TYPES and function in VALUES_FROM and name != "dim":
                    item = self._encode_integer(function, item)
                keywords += ((name, item),)
        proxy = self.append((function, tuple(encoded), keywords))
        return self._unpacked(proxy, _SEVERAL[function]) if function in _SEVERAL else proxy

    def _note_grad_mode(self) -> None:
        self._grad_mode = not self._grad_mode
        # Unlike `no_grad`, an `autograd.Function` turns forward mode off too.
        custom = not (self._grad_mode or is_forward_grad_enabled())
        self.append((set_grad_mode, ((bool, self._grad_mode), (bool, custom)), ()))

    def _unpacked(self, proxy: Proxy, pack: Callable[[list[Proxy]], Any]) -> Any:
        parts = self._described(proxy.reference[0])
        if type(parts) is not list:
            return proxy
        return pack(
            [self.append((operator.getitem, (proxy.reference, i), ())) for i in range(len(parts))]
        )

    def _encode_integer(self, function: Any, integer: Any) -> Any:
        """Encode an integer that `function` takes as a value, such as a bound or a step count."""
        if not is_run_time(function, integer):
            return integer
        self.numbers.append(integer)
        return INTEGER

    def _encode(self, item: Any) -> Any:
        kind = type(item)
        if kind in _CONSTANT_TYPES:
            return item
        if kind is float or kind is torch.SymFloat:
            self.numbers.append(item)
            return FLOAT
        if kind is bool:
            return (bool, item)
        if kind is Proxy:
            if item.pool is not self._pool:
                refuse_here("a value kept from another call", "an epilogue must be pure")
            return item.reference
        if isinstance(item, torch.Tensor):
            return self._capture(item)
        if isinstance(item, tuple | list):
            return (list if kind is list else tuple, tuple(map(self._encode, item)))
        if kind is slice:
            return (slice, tuple(map(self._encode, (item.start, item.stop, item.step))))
        if kind is torch.device:
            if item.type != self.device.type or item.index not in (None, self.device.index):
                refuse_here(f"a move to {item}", f"the epilogue runs on {self.device}")
            return "meta"
        if isinstance(item, numbers.Integral):
            return int(item)
        if isinstance(item, numbers.Real):
            return self._encode(float(item))
        if kind is PerGroup:
            refuse_here("ef.per_group", "it marks an argument. Pass it after the epilogue")
        refuse_here(f"a value of type {kind.__name__}", "use tensors and Python numbers")

    def _capture(self, tensor: torch.Tensor) -> tuple[int]:
        if id(tensor) not in self._captured:
            if tensor.is_inference():
                self.watch()
            else:
                self._versions.append((tensor, version_of(tensor)))
            self.tensors.append(tensor)
            self._captured[id(tensor)] = self.append(CAPTURE).reference
        return self._captured[id(tensor)]

    def watch(self) -> None:
        self._watcher = self._watcher or RecordingFunctionMode(self)
        self._watcher.records_arange = True

    @property
    def device(self) -> torch.device:
        return self._operands[0].device

    def watched_device(self) -> torch.device:
        self.watch()
        return self.device

    @property
    def sizes(self) -> Sizes:
        rows, widths = self._sizes_of(self._operands)
        return rows if self._rows is None else (self._rows,), widths

    @property
    def shapes(self) -> list[torch.Size]:
        """Of the tensors, as the epilogue sees them."""
        return [own.shape[source in self.per_group :] for source, own in enumerate(self.tensors)]

    def shape_of(self, step: int) -> torch.Size:
        self.watch()
        if (source := self._source_of(step)) is not None:
            return self.shapes[source]
        return torch.Size(self._one(step).shape)

    def dtype_of(self, step: int) -> torch.dtype:
        if (source := self._source_of(step)) is not None:
            seen = compute_dtype if self.steps[step] is ARGUMENT else without_fp64
            return seen(self.tensors[source].dtype)
        return self._one(step).dtype

    def dims_of(self, step: int) -> Dims:
        return self._one(step).dims

    def requires_grad(self, step: int) -> bool:
        """Whether that step's value would require grad now, had the epilogue run on tensors."""
        if not self._grad_mode_of_call:
            return False
        flags = *self._products_require_grad(), *[tensor.requires_grad for tensor in self.tensors]
        if True not in flags:
            return False
        key = step, *self.steps, flags, *[tensor.dtype for tensor in self.tensors]
        try:
            answer = _grad_flags.get(key)
        except TypeError:  # symbols have no hash
            return requires_grad(self.script(), flags, step)
        if answer is None:
            answer = _grad_flags.put(key, requires_grad(self.script(), flags, step))
        return answer

    def _products_require_grad(self) -> list[bool]:
        previous, buffers, _ = self._surroundings
        # In a later stage of a chain, A is a placeholder that carries no history.
        inherited = previous is not None and previous.requires_grad(previous.results[0])
        flags = [getattr(operand, "requires_grad", False) for operand in self._operands]
        for source, buffer in enumerate(buffers):
            flags[2 * source + 1] |= buffer is not None
        return [inherited or a or b for a, b in zip(flags[::2], flags[1::2], strict=True)]

    def _source_of(self, step: int) -> int | None:
        places = [at for at, own in enumerate(self.steps) if own is ARGUMENT or own is CAPTURE]
        return places.index(step) if step in places else None

    def _one(self, step: int) -> _Described:
        found = self._described(step)
        if not isinstance(found, _Described):
            refuse_here(f"`{step_name(self.steps[step])}`", "it does not return one tensor")
        return found

    def _described(self, step: int) -> Any:
        """One description, or a list with an entry for each tensor that the step returns."""
        tensors = self._operands + self.tensors
        context = self._sizes_of, self._rows, self.per_group, torch.get_default_dtype()
        key = (step, *self.steps, context, *map(_SHAPE_AND_DTYPE, tensors))
        try:
            found = _descriptions.get(key)
        except TypeError:  # symbols have no hash
            return self._describe(step)
        return _descriptions.put(key, self._describe(step)) if found is None else found

    def _describe(self, step: int) -> Any:
        rows, widths = self.sizes
        if self.steps[step] is ACCUMULATOR:
            dims = *range(-len(rows) - 1, -1), example(widths[step])
            return _Described((*rows, widths[step]), torch.float32, dims)
        # No shape depends on a number's value, so a new `alpha` finds the answer remembered.
        plain = tuple(1 if type(number) in _INTEGER_TYPES else 0.5 for number in self.numbers)
        found, for_any_rows = describe(self.script()._replace(numbers=plain), step)
        for size in (*rows, *widths, *(size for shape in self.shapes for size in shape)):
            if not for_any_rows or not any(same_size(size, row) for row in rows):
                int(size)  # the answer holds only for this value of a symbol
        if not isinstance(found, Description):
            return found
        shape = tuple(rows[dim + 1] if dim < 0 else dim for dim in found.dims)
        return _Described(shape, found.dtype, found.dims)

    def script(self) -> Script:
        """Under `torch.compile`, each symbol takes a value that it may have."""
        (rows, widths), tensors = self.sizes, zip(self.shapes, self.tensors, strict=True)
        return Script(
            with_sizes_marked(self.steps, (*rows, widths[0])),
            tuple(map(example, rows)),
            tuple(map(example, widths)),
            tuple(TensorType(tuple(map(example, shape)), own.dtype) for shape, own in tensors),
            tuple(map(example, self.numbers)),
            None if self._rows is None else self.per_group,
        )

    def blame(
        self, error: StepError, epilogue: Callable[..., Any], args: tuple[Any, ...]
    ) -> NoReturn:
        """Run the epilogue again, and raise `error` from the step that caused it."""
        failing = _FailingTape(self._operands, self._sizes_of, self._rows, self._surroundings)
        failing.error = error
        if error.step >= 0 and self.steps[error.step] is not ACCUMULATOR:
            failing.run(epilogue, args)
        refuse_here(f"`{getattr(epilogue, '__name__', 'the epilogue')}`", error.reason, error.kind)


class _FailingTape(Tape):
    """Raises when the run reaches a bad step, so that the traceback holds the user's line."""

    __slots__ = ("error",)
    error: StepError

    def append(self, step: Step) -> Proxy:
        if len(self.steps) == self.error.step:
            name = "an argument" if step is ARGUMENT or step is CAPTURE else f"`{step_name(step)}`"
            refuse_here(name, self.error.reason, self.error.kind)
        return super().append(step)


def _unheld_references() -> int:
    held_once = [object()]
    return next(getrefcount(item) for item in held_once[:1])


_UNHELD_REFERENCES = _unheld_references()
