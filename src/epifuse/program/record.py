"""Run an epilogue on light proxies and note each PyTorch call that it makes.

This happens on every eager call, so it is written for speed. Keying on what the function did, not
on its identity, means that a changed closure or a fresh lambda is never stale and never a miss.
"""

import functools
import numbers
import operator
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from epifuse.errors import UnsupportedEpilogue
from epifuse.program.lower import Script, replay
from epifuse.program.steps import (
    ACCUMULATOR,
    ARGUMENT,
    CAPTURE,
    FLOAT,
    INTEGER,
    Step,
    StepError,
    TensorType,
    step_name,
)

_BINARY = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY = ("neg", "pos", "abs", "invert")
_CONSTANT_TYPES = frozenset(
    {type(None), type(...), int, str, torch.dtype, torch.layout, torch.memory_format}
)
# Here an integer, such as a step count or `acc.shape[0]`, is a run-time value as a float is.
_ARITHMETIC = frozenset(
    [
        getattr(operator, prefix + name)
        for name in ("add", "sub", "mul", "truediv")
        for prefix in ("", "i")
    ]
    + [getattr(operator, name) for name in _COMPARISONS]
    + [
        getattr(owner, name)
        for name in ("add", "sub", "mul", "div")
        for owner in (torch, torch.Tensor)
    ]
)
_INTEGER_TYPES = (int, torch.SymInt)
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])


class Tape:
    """The steps of one run of an epilogue, with the tensors and numbers that they used."""

    __slots__ = (
        "_captured",
        "acc_shape",
        "device",
        "numbers",
        "results",
        "single",
        "steps",
        "tensors",
    )

    results: tuple[int, ...]  # the steps whose values were returned
    single: bool  # the epilogue returned a tensor, not a tuple

    def __init__(
        self, acc_shape: Callable[[], tuple[int, ...]], device: Callable[[], torch.device]
    ) -> None:
        # Functions, since few epilogues ask for either.
        self.acc_shape = acc_shape
        self.device = device
        self.steps: list[Step] = [ACCUMULATOR]
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self._captured: dict[int, tuple[int]] = {}

    def run(self, epilogue: Callable[..., Any], args: tuple[Any, ...]) -> None:
        outcome = epilogue(Proxy(self, (0,)), *map(self.argument, args))
        if type(outcome) is Proxy and outcome._tape is self:
            self.results, self.single = outcome._reference, True
            return
        self.single = not isinstance(outcome, tuple | list)
        results = [outcome] if self.single else outcome
        if not results or not all(isinstance(result, Proxy | torch.Tensor) for result in results):
            raise UnsupportedEpilogue(
                f"The epilogue returned {outcome!r}. It must return a tensor or a tuple of tensors."
            )
        self.results = tuple(self._encode(result)[0] for result in results)

    def argument(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            self.tensors.append(item)
            return self.append(ARGUMENT)
        if type(item) in (tuple, list):
            return type(item)(map(self.argument, item))
        return item

    def append(self, step: Step) -> "Proxy":
        steps = self.steps
        steps.append(step)
        return Proxy(self, (len(steps) - 1,))

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> "Proxy":
        encoded = []
        for item in args:
            if type(item) is Proxy and item._tape is self:
                encoded.append(item._reference)
            elif type(item) in _INTEGER_TYPES and function in _ARITHMETIC:
                self.numbers.append(item)
                encoded.append(INTEGER)  # type: ignore[arg-type]
            else:
                encoded.append(self._encode(item))
        keywords: tuple[tuple[str, Any], ...] = ()
        if kwargs:
            for name, item in kwargs.items():
                keywords += ((name, item if type(item) in _CONSTANT_TYPES else self._encode(item)),)
        return self.append((function, tuple(encoded), keywords))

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
            if item._tape is not self:
                refuse_here("a value kept from another call", "an epilogue must be pure")
            return item._reference
        if isinstance(item, torch.Tensor):
            if id(item) not in self._captured:
                self.tensors.append(item)
                self._captured[id(item)] = self.append(CAPTURE)._reference
            return self._captured[id(item)]
        if isinstance(item, tuple | list):
            return (list if kind is list else tuple, tuple(map(self._encode, item)))
        if kind is slice:
            return (slice, tuple(map(self._encode, (item.start, item.stop, item.step))))
        if kind is torch.device:
            device = self.device()
            if item.type != device.type or item.index not in (None, device.index):
                refuse_here(f"a move to {item}", f"the epilogue runs on {device}")
            return "meta"
        if isinstance(item, numbers.Integral | torch.SymInt):
            return int(item)
        if isinstance(item, numbers.Real):
            return self._encode(float(item))
        refuse_here(f"a value of type {kind.__name__}", "use tensors and Python numbers")

    def script(
        self, size: Callable[[Any], int] = int, number: Callable[[Any], float] | None = None
    ) -> Script:
        """Under `torch.compile`, `size` and `number` give each symbol a value."""
        return Script(
            tuple(self.steps),
            tuple(map(size, self.acc_shape())),
            tuple(TensorType(tuple(map(size, t.shape)), t.dtype) for t in self.tensors),
            tuple(map(number, self.numbers) if number else self.numbers),
        )


class _FailingTape(Tape):
    """Raises when the run reaches a bad step, so that the traceback holds the user's line."""

    __slots__ = ("error",)
    error: StepError

    def append(self, step: Step) -> "Proxy":
        if len(self.steps) == self.error.step:
            name = "an argument" if step is ARGUMENT or step is CAPTURE else f"`{step_name(step)}`"
            refuse_here(name, self.error.reason, self.error.kind)
        return super().append(step)


def blame(
    error: StepError, tape: Tape, epilogue: Callable[..., Any], args: tuple[Any, ...]
) -> NoReturn:
    """Run the epilogue again, and raise `error` from the step that caused it."""
    failing = _FailingTape(tape.acc_shape, tape.device)
    failing.error = error
    if error.step >= 0:
        failing.run(epilogue, args)
    refuse_here(f"`{getattr(epilogue, '__name__', 'the epilogue')}`", error.reason, error.kind)


def refuse_here(subject: str, reason: str, kind: type[Exception] = UnsupportedEpilogue) -> NoReturn:
    """Raise an error that quotes the innermost line outside PyTorch and epifuse."""
    frames = traceback.extract_stack()
    own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARY_FOLDERS))]
    place = "".join(traceback.format_list(own[-1:])).rstrip()
    raise kind(f"Cannot fuse {subject}: {reason}.\n{place}") from None


@functools.lru_cache(maxsize=1024)
def _outcome(script: Script, step: int) -> Any:
    return replay(script, {}).outcomes[step]


class Proxy:
    """Stands for a tensor. Its shape and dtype are worked out only if the epilogue asks."""

    __slots__ = ("_reference", "_tape")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the reflected method
    requires_grad = False
    layout = torch.strided

    def __init__(self, tape: Tape, reference: tuple[int]) -> None:
        self._tape = tape
        self._reference = reference

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first = args[0] if args else None
        proxy = first if type(first) is Proxy else next(_proxies((args, *(kwargs or {}).values())))
        if func in _QUERIES:
            return func(proxy._meta())
        return proxy._tape.call(func, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _DESCRIPTIONS:
            return getattr(self._meta(), name)
        if name in _DATA_READS:
            self._refuse_read(name)
        if name.startswith("__") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"A tensor has no attribute {name!r}")
        if name in ("is_cuda", "is_cpu"):
            return self.device.type == name.removeprefix("is_")
        member = getattr(torch.Tensor, name)
        if not callable(member):
            return self._tape.call(getattr, (self, name))
        return lambda *args, **kwargs: self._tape.call(member, (self, *args), kwargs)

    @property
    def device(self) -> torch.device:
        return self._tape.device()

    def to(self, *args: Any, **kwargs: Any) -> "Proxy":
        def parsed(item: Any) -> Any:
            return torch.device(item) if type(item) in (str, int) else item

        keywords = {name: parsed(item) for name, item in kwargs.items()}
        return self._tape.call(torch.Tensor.to, (self, *map(parsed, args)), keywords)

    def cpu(self) -> "Proxy":
        return self.to("cpu")

    def cuda(self) -> "Proxy":
        return self.to("cuda")

    def _meta(self) -> Any:
        # No shape depends on a number's value, so a new `alpha` finds the answer remembered.
        script = self._tape.script(number=lambda n: 1 if type(n) in _INTEGER_TYPES else 0.5)
        return _outcome(script, self._reference[0])

    def _refuse_read(self, name: str) -> NoReturn:
        refuse_here(
            f"`{name}`",
            "it reads a tensor's data in Python, and that data exists only inside the kernel. "
            "Use torch functions, and `torch.where` in place of `if`",
        )

    def __len__(self) -> int:
        return len(self._meta())

    def __iter__(self) -> Iterator["Proxy"]:
        return iter([self._tape.call(operator.getitem, (self, i)) for i in range(len(self))])

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<traced tensor from `{step_name(self._tape.steps[self._reference[0]])}`>"


_QUERIES = frozenset({torch.numel, torch.is_floating_point, torch.is_complex})
_DESCRIPTIONS = frozenset(
    {
        "shape",
        "dtype",
        "ndim",
        "size",
        "dim",
        "numel",
        "element_size",
        "is_floating_point",
        "is_complex",
    }
)
_DATA_READS = frozenset({"item", "tolist", "numpy", "data_ptr"})


def _proxies(item: Any) -> Iterator[Proxy]:
    if type(item) is Proxy:
        yield item
    elif isinstance(item, tuple | list):
        for inner in item:
            yield from _proxies(inner)


def _define_operators() -> None:
    def forward(function: Any) -> Callable[..., Proxy]:
        return lambda *args: args[0]._tape.call(function, args)

    def reflected(function: Any) -> Callable[..., Proxy]:
        return lambda self, other: self._tape.call(function, (other, self))

    def refused(name: str) -> Callable[..., NoReturn]:
        return lambda self, *args, **kwargs: self._refuse_read(name)

    for name in (
        *_BINARY,
        *(f"i{name}" for name in _BINARY),
        *_COMPARISONS,
        *_UNARY,
        "getitem",
        "setitem",
    ):
        setattr(Proxy, f"__{name}__", forward(getattr(operator, f"__{name}__")))
    for name in _BINARY:
        # Tensor.__rpow__ wraps its base in a new tensor, whose value a replay could not see.
        function = torch.pow if name == "pow" else getattr(operator, f"__{name}__")
        setattr(Proxy, f"__r{name}__", reflected(function))
    for name in ("bool", "float", "int", "array"):
        setattr(Proxy, f"__{name}__", refused(f"{name}()"))


_define_operators()
