"""`Tape`, which runs an epilogue on proxies and records each PyTorch call as a step.

Most epilogues are recorded on every eager call, so this module is written for speed. Caches are
keyed by the steps, not by the function's identity. A changed closure therefore never gives a stale
kernel, and a fresh lambda never causes a miss. `lowering.steps` describes how a step is encoded.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse
from numbers import Integral, Real
from sys import getrefcount
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from epifuse.caching import Memo
from epifuse.errors import StepError, UnsupportedEpilogue
from epifuse.formats.numerics.dtypes import compute_dtype, without_fp64
from epifuse.formats.subclass import Wrapper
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
from epifuse.frontend.symbolic_sizes import example, is_symbol, same_size, with_sizes_marked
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
from epifuse.lowering.subclass_results import FlattenSpec, flatten_results, unflatten_results
from epifuse.torch_compat import (
    enable_torch_function,
    is_forward_grad_enabled,
    is_torch_function_enabled,
    tree_map_only,
    version_of,
)

# The sizes of the leading axes (batch and M), and the N of each matmul.
Sizes = tuple[tuple[Any, ...], tuple[Any, ...]]


class _Described(NamedTuple):
    """What is known of a step's tensor. `shape` has the call's sizes; `dims` names its axes."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    dims: Dims


class StageContext(NamedTuple):
    """The facts about a call that a stage's own operands and arguments do not show."""

    previous: "Tape | None" = None  # the stage of a chain whose first result is this stage's A
    buffers: Sequence[Any] = ()  # for each matmul, its `b_into` or None
    indices: Sequence[Any] = ()  # a grouped stage's index tensors, with None for any it lacks
    stores_copies: bool = False  # the call's kernel may store a `QuantizedCopy` that spans rows


NO_STAGE_CONTEXT = StageContext()


def _functions_and_methods(*names: str) -> list[Any]:
    """Return the functions of `torch`, and the methods of `Tensor`, that have these names."""
    return [
        getattr(owner, n) for n in names for owner in (torch, torch.Tensor) if hasattr(owner, n)
    ]


_CONSTANT_TYPES = frozenset(
    {type(None), type(...), int, torch.SymInt, str, FixedFloat}
    | {torch.dtype, torch.layout, torch.memory_format}
)
_INTEGER_TYPES = (int, torch.SymInt)
# The functions that return several tensors, and the tuple type that each returns.
MULTI_OUTPUT: dict[Any, Any] = {
    function: getattr(torch.return_types, function.__name__, tuple)
    for function in _functions_and_methods(
        *("chunk", "split", "split_with_sizes", "tensor_split", "hsplit", "unbind"),
        *("var_mean", "std_mean", "broadcast_tensors", "native_layer_norm", "native_dropout"),
        *(kind.__name__ for kind in torch.return_types.all_return_types),
    )
}
_idle_pools: list[Pool] = []
_descriptions: Memo[Any] = Memo(4096)
_grad_flags: Memo[bool] = Memo(4096)
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_is_inference = Tensor.is_inference


class Tape:
    """The steps of one run of an epilogue, with the tensors and scalars that the steps used.

    Call `run` once. `script` then gives what lowering needs, and `outcome` turns the kernel's
    outputs into what the epilogue returned. Proxies call the other public methods during the run.
    """

    __slots__ = (
        *("_captured", "_function_mode", "_grad_mode", "_grad_mode_of_call", "_operands", "_pool"),
        *("_positions", "_rows", "_sizes_of", "_stage_context", "_versions", "_watched"),
        *("computes_global_scale", "crosses_rows", "flatten_specs", "operand_count", "per_group"),
        *("has_copies", "results", "scalars", "single", "steps", "tensors", "visible"),
    )

    results: tuple[int, ...]  # the steps whose values were returned
    single: bool  # the epilogue returned a tensor, not a tuple
    visible: int  # the number of results that the caller sees. The rest are parts of QTensors
    flatten_specs: tuple[FlattenSpec, ...]  # how to rebuild each QTensor result from its parts
    _watched: list[Tensor]  # the tensors that kernels will read, and that have a version counter
    _versions: list[int]  # the version of each when it was first seen

    def __init__(
        self,
        operands: list[torch.Tensor],
        sizes_of: Callable[[list[torch.Tensor]], Sizes],
        rows: Any = None,
        stage_context: StageContext = NO_STAGE_CONTEXT,
    ) -> None:
        """Prepare to record an epilogue for `operands`, which has an A and a B for each matmul.

        `sizes_of(operands)` is called only when needed, since few epilogues ask for a size. For a
        grouped matmul, the epilogue sees all the groups as one matrix, and `rows` is its height.
        """
        self._operands, self._sizes_of, self._rows = operands, sizes_of, rows
        self.operand_count, self._stage_context = len(operands), stage_context
        # Indices in `tensors` of the `ef.per_group` arguments, whose first axis the epilogue does
        # not see.
        self.per_group: tuple[int, ...] = ()
        self.steps: list[Step] = []
        self.tensors: list[torch.Tensor] = []  # arguments and captured tensors, in step order
        self.scalars: list[Any] = []  # the value for each FLOAT or INTEGER mark in the steps
        self._captured: dict[int, tuple[int]] = {}  # references to steps, by the tensor's id
        self._function_mode: RecordingFunctionMode | None = None
        self._positions: Positions | None = None
        self._grad_mode = self._grad_mode_of_call = is_grad_enabled()
        # Whether the epilogue quantizes in blocks that span rows, which needs the transposed GEMM.
        self.crosses_rows = False
        self.has_copies = False  # some of those blocks are the blocks of a `QuantizedCopy`
        # Whether the epilogue quantizes with a global scale that depends on all the rows.
        self.computes_global_scale = False

    @property
    def stores_copies(self) -> bool:
        return self._stage_context.stores_copies

    def run(self, epilogue: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Call `epilogue` with proxies for the accumulators and for the tensors in `args`."""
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
                self._finish(self._run_in_function_mode(epilogue, self._inputs(args)))
        finally:
            pool.tape = FINISHED
            if self._function_mode:
                self._function_mode.stop()
                # The mode refers to the tape. That cycle would keep the tensors alive until the
                # next garbage collection.
                self._function_mode = self._positions = None
        # Reuse the pool only if the epilogue kept none of its proxies. A kept proxy would silently
        # become a value of the pool's next tape.
        if max(map(getrefcount, pool.proxies[: len(self.steps)])) <= _UNHELD_REFERENCES:
            _idle_pools.append(pool)

    def fill(
        self,
        steps: list[Step],
        tensors: list[torch.Tensor],
        scalars: list[Any],
        results: tuple[int, ...],
        single: bool,
    ) -> None:
        """Take, in place of a run, the outcome of one that returned only plain tensors."""
        self.steps, self.tensors, self.scalars = steps, tensors, scalars
        self.results, self.single = results, single
        self.visible, self.flatten_specs = len(results), ()

    def _inputs(self, args: tuple[Any, ...]) -> list[Any]:
        """Return the epilogue's arguments, and note the version of each tensor that is read."""
        inputs = [self.append(ACCUMULATOR)]
        while 2 * len(inputs) < self.operand_count:
            inputs.append(self.append(ACCUMULATOR))
        for item in args:
            if isinstance(item, Tensor):  # the usual case of `argument`, without the call
                self.tensors.append(item)
                inputs.append(self.append(ARGUMENT))
            else:
                inputs.append(self.argument(item))
        tensors = self.tensors_read()
        try:
            self._watched = [*filterfalse(_is_inference, tensors)]
        except TypeError:  # an operand that is not a tensor is refused later, with a better message
            self._watched = []
        self._versions = [*map(version_of, self._watched)]
        return inputs

    def _run_in_function_mode(self, epilogue: Callable[..., Any], inputs: list[Any]) -> Any:
        """Call `epilogue` under the function mode, and remember its code if it writes nothing."""
        mode = self._function_mode = RecordingFunctionMode(self)
        outcome, code = epilogue(*inputs), code_of(epilogue)
        if not mode.saw_write:
            write_free_code.put(id(code), code)
        return outcome

    def tensors_read(self) -> list[torch.Tensor]:
        """Return the tensors that the kernels of this stage and of earlier stages will read."""
        tensors = self._operands + self.tensors
        if self._stage_context is not NO_STAGE_CONTEXT:
            previous, _, indices, _ = self._stage_context
            if indices:
                tensors += [index for index in indices if index is not None]
            if previous:
                tensors += previous.tensors_read()
        return tensors

    def _finish(self, outcome: Any) -> None:
        """Record the epilogue's return value, and check that no input was changed in place."""
        if type(outcome) is Proxy and outcome.pool is self._pool:
            self.results, self.single = outcome.reference, True
            self.visible, self.flatten_specs = 1, ()
        else:
            self.single = not isinstance(outcome, (tuple, list))
            returned = [outcome] if self.single else outcome
            (results, self.flatten_specs), self.visible = flatten_results(returned), len(returned)
            if not results or not all(isinstance(result, torch.Tensor) for result in results):
                raise UnsupportedEpilogue(
                    f"The epilogue returned {outcome!r}. "
                    "It must return a tensor or a tuple of them."
                )
            self.results = tuple(self._encode(result)[0] for result in results)
        if [*map(version_of, self._watched)] != self._versions:
            refuse_changed_tensor()

    def outcome(self, results: list[torch.Tensor]) -> Any:
        """Arrange the kernel's outputs as the epilogue returned them, rebuilding any QTensors."""
        results = unflatten_results(results, self.flatten_specs) if self.flatten_specs else results
        return results[0] if self.single else tuple(results)

    def argument(self, item: Any) -> Any:
        """Return an argument of the epilogue with each tensor in it replaced by a proxy."""
        if isinstance(item, torch.Tensor):
            self.tensors.append(item)
            return self.append(ARGUMENT)
        if isinstance(item, (tuple, list, dict)):
            return tree_map_only((torch.Tensor, PerGroup), self.argument, item)
        if type(item) is PerGroup:
            if self._rows is None:
                raise TypeError(
                    "An argument is marked with ef.per_group, but the matmul has no groups. Use "
                    "ef.grouped_matmul, or give the ef.Stage its `offsets`."
                )
            self.per_group += (len(self.tensors),)
            return self.argument(item.tensor)
        return item

    def append(self, step: Step) -> Proxy:
        """Add `step`, and return the proxy for its value."""
        steps = self.steps
        steps.append(step)
        try:
            return self._pool.proxies[len(steps) - 1]
        except IndexError:
            return self._pool.grow()

    def record_arange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        """Record a call of `torch.arange`, and start to track what is computed from it alone."""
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
        """Record a call of `function`, and return a proxy for each tensor that it would return.

        Once the epilogue has used `arange`, `Positions` first decides whether the call is recorded
        or runs eagerly. `fused` means that the call is to be recorded regardless.
        """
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
        return self._unpacked(proxy, MULTI_OUTPUT[function]) if function in MULTI_OUTPUT else proxy

    def call_operator(self, function: Any, left: Proxy, right: Any) -> Any:
        """`call`, for a binary operator that is not in `REWRITES`. It is faster for two proxies."""
        if (
            type(right) is Proxy
            and right.pool is self._pool
            and is_grad_enabled() is self._grad_mode
            and not self._positions
        ):
            return self.append((function, (left.reference, right.reference), ()))
        return self.call(function, (left, right))

    def _note_grad_mode(self) -> None:
        """Record that grad mode has changed since the last step."""
        self._grad_mode = not self._grad_mode
        # Unlike `no_grad`, an `autograd.Function` turns forward-mode gradients off too.
        in_custom_function = not (self._grad_mode or is_forward_grad_enabled())
        self.append((set_grad_mode, ((bool, self._grad_mode), (bool, in_custom_function)), ()))

    def _unpacked(self, proxy: Proxy, pack: Callable[[list[Proxy]], Any]) -> Any:
        """Return a proxy for each tensor of a step, or `proxy` if the step gives just one."""
        parts = self._describe_cached(proxy.reference[0])
        if type(parts) is not list:
            return proxy
        return pack(
            [self.append((operator.getitem, (proxy.reference, i), ())) for i in range(len(parts))]
        )

    def _encode_integer(self, function: Any, integer: Any) -> Any:
        """Encode an integer that `function` takes as a value, such as a bound or a step count."""
        if not is_run_time(function, integer):
            return integer
        self.scalars.append(integer)
        return INTEGER

    def _encode(self, item: Any) -> Any:
        """Return an argument in its hashable form, moving its scalars and tensors to the tape."""
        kind = type(item)
        if kind in _CONSTANT_TYPES:
            return item
        if kind is float or kind is torch.SymFloat:
            self.scalars.append(item)
            return FLOAT
        if kind is bool:
            return (bool, item)
        if kind is Proxy:
            if item.pool is not self._pool:
                refuse_here("a value kept from another call", "an epilogue must be pure")
            return item.reference
        if isinstance(item, torch.Tensor):
            return self._capture(item)
        if isinstance(item, (tuple, list)):
            return (list if kind is list else tuple, tuple(map(self._encode, item)))
        if kind is slice:
            return (slice, tuple(map(self._encode, (item.start, item.stop, item.step))))
        if kind is torch.device:
            if item.type != self.device.type or item.index not in (None, self.device.index):
                refuse_here(f"a move to {item}", f"the epilogue runs on {self.device}")
            return "meta"
        if isinstance(item, Integral):
            return int(item)
        if isinstance(item, Real):
            return self._encode(float(item))
        if kind is PerGroup:
            refuse_here("ef.per_group", "it marks an argument. Pass it after the epilogue")
        refuse_here(f"a value of type {kind.__name__}", "use tensors and Python numbers")

    def _capture(self, tensor: torch.Tensor) -> tuple[int]:
        """Return the reference for a real tensor that the epilogue used but was not passed."""
        if id(tensor) not in self._captured:
            if tensor.is_inference():
                self.enable_function_mode()
            else:
                self._watched.append(tensor)
                self._versions.append(version_of(tensor))
            self.tensors.append(tensor)
            self._captured[id(tensor)] = self.append(CAPTURE).reference
        return self._captured[id(tensor)]

    def enable_function_mode(self) -> None:
        """Push the function mode, if it is not yet active, and have it record `torch.arange`."""
        self._function_mode = self._function_mode or RecordingFunctionMode(self)
        self._function_mode.records_arange = True

    @property
    def device(self) -> torch.device:
        return self._operands[0].device

    def queried_device(self) -> torch.device:
        """Answer `proxy.device`. The epilogue may be about to pass the device to `arange`."""
        self.enable_function_mode()
        return self.device

    @property
    def sizes(self) -> Sizes:
        rows, widths = self._sizes_of(self._operands)
        return rows if self._rows is None else (self._rows,), widths

    @property
    def is_in_a_model(self) -> bool:
        """Whether B looks like a module's weight, or A's size is symbolic in a compiled graph."""
        a, b = self._operands[:2]
        is_weight = isinstance(b, Wrapper | Parameter) or b.requires_grad
        return is_weight or any(map(is_symbol, a.shape))

    @property
    def shapes(self) -> list[torch.Size]:
        """The shapes of `tensors` as the epilogue sees them, without the axis of the groups."""
        return [
            tensor.shape[source in self.per_group :] for source, tensor in enumerate(self.tensors)
        ]

    def shape_of(self, step: int) -> torch.Size:
        """Return the shape of a step's value. The epilogue may pass a size on to `arange`."""
        self.enable_function_mode()
        if (source := self._source_of(step)) is not None:
            return self.shapes[source]
        return torch.Size(self._describe_one(step).shape)

    def dtype_of(self, step: int) -> torch.dtype:
        """Return the dtype of a step's value. Arguments appear widened to their compute type."""
        if (source := self._source_of(step)) is not None:
            apparent_dtype = compute_dtype if self.steps[step] is ARGUMENT else without_fp64
            return apparent_dtype(self.tensors[source].dtype)
        return self._describe_one(step).dtype

    def dims_of(self, step: int) -> Dims:
        return self._describe_one(step).dims

    def requires_grad(self, step: int) -> bool:
        """Whether the step's value would require grad, had the epilogue run on real tensors."""
        if not self._grad_mode_of_call:
            return False
        flags = (
            *self._accumulators_require_grad(),
            *[tensor.requires_grad for tensor in self.tensors],
        )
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

    def _accumulators_require_grad(self) -> list[bool]:
        """Return whether each matmul's accumulator requires grad."""
        previous, buffers, *_ = self._stage_context
        # In a later stage of a chain, A is a placeholder that carries no history.
        inherited = previous is not None and previous.requires_grad(previous.results[0])
        flags = [getattr(operand, "requires_grad", False) for operand in self._operands]
        for source, buffer in enumerate(buffers):
            flags[2 * source + 1] |= buffer is not None
        return [inherited or a or b for a, b in zip(flags[::2], flags[1::2], strict=True)]

    def _source_of(self, step: int) -> int | None:
        """Return the index in `tensors` of the tensor that `step` brings in, if there is one."""
        input_steps = [
            index for index, other in enumerate(self.steps) if other is ARGUMENT or other is CAPTURE
        ]
        return input_steps.index(step) if step in input_steps else None

    def _describe_one(self, step: int) -> _Described:
        """Describe the value of `step`, which must be a single tensor."""
        description = self._describe_cached(step)
        if not isinstance(description, _Described):
            refuse_here(f"`{step_name(self.steps[step])}`", "it does not return one tensor")
        return description

    def _describe_cached(self, step: int) -> Any:
        """Return `_describe(step)`, from a cache where possible."""
        tensors = self._operands + self.tensors
        context = self._sizes_of, self._rows, self.per_group, torch.get_default_dtype()
        key = (step, *self.steps, context, *map(_SHAPE_AND_DTYPE, tensors))
        try:
            cached = _descriptions.get(key)
        except TypeError:  # symbols have no hash
            return self._describe(step)
        return _descriptions.put(key, self._describe(step)) if cached is None else cached

    def _describe(self, step: int) -> Any:
        """Return a `_Described`, or a list with an entry for each tensor that `step` returns."""
        rows, widths = self.sizes
        if self.steps[step] is ACCUMULATOR:
            dims = *range(-len(rows) - 1, -1), example(widths[step])
            return _Described((*rows, widths[step]), torch.float32, dims)
        # No shape depends on a scalar's value. With fixed values, a new `alpha` hits the cache.
        fixed_scalars = tuple(
            1 if type(number) in _INTEGER_TYPES else 0.5 for number in self.scalars
        )
        description, for_any_rows = describe(self.script()._replace(scalars=fixed_scalars), step)
        for size in (*rows, *widths, *(size for shape in self.shapes for size in shape)):
            if not for_any_rows or not any(same_size(size, row) for row in rows):
                int(size)  # makes `torch.compile` guard on the value, which the answer depends on
        if not isinstance(description, Description):
            return description
        shape = tuple(rows[dim + 1] if dim < 0 else dim for dim in description.dims)
        return _Described(shape, description.dtype, description.dims)

    def script(self) -> Script:
        """Return the recording as a `Script`, with an example value in place of each symbol."""
        (rows, widths), tensors = self.sizes, zip(self.shapes, self.tensors, strict=True)
        return Script(
            with_sizes_marked(self.steps, (*rows, widths[0])),
            tuple(map(example, rows)),
            tuple(map(example, widths)),
            tuple(
                TensorType(tuple(map(example, shape)), tensor.dtype) for shape, tensor in tensors
            ),
            tuple(map(example, self.scalars)),
            None if self._rows is None else self.per_group,
        )

    def blame(
        self, error: StepError, epilogue: Callable[..., Any], args: tuple[Any, ...]
    ) -> NoReturn:
        """Raise `error` for the user, pointing at the line of `epilogue` that caused it.

        Steps hold no source locations, which would be slow to record. So the epilogue runs again,
        on a tape that raises at the failing step.
        """
        failing = _FailingTape(self._operands, self._sizes_of, self._rows, self._stage_context)
        failing.error = error
        if error.step >= 0 and self.steps[error.step] is not ACCUMULATOR:
            failing.run(epilogue, args)
        refuse_here(f"`{getattr(epilogue, '__name__', 'the epilogue')}`", error.reason, error.kind)


class _FailingTape(Tape):
    """A tape that raises at the step of `error`, so that the traceback holds the user's line."""

    __slots__ = ("error",)
    error: StepError

    def append(self, step: Step) -> Proxy:
        if len(self.steps) == self.error.step:
            name = "an argument" if step is ARGUMENT or step is CAPTURE else f"`{step_name(step)}`"
            refuse_here(name, self.error.reason, self.error.kind)
        return super().append(step)


def _unheld_references() -> int:
    """Return the reference count that `Tape.run` sees for a proxy that only its pool holds.

    The count is measured, since it depends on the version of Python.
    """
    held_once = [object()]
    return max(map(getrefcount, held_once[:1]))


_UNHELD_REFERENCES = _unheld_references()
