"""`Proxy`, the tensor without data that an epilogue receives while it is being recorded.

A proxy forwards every PyTorch call to a `Tape`. It is a real tensor subclass, so `isinstance` and
`torch.is_tensor` answer as they would for data. Constructing a tensor subclass takes microseconds,
so proxies are kept in pools and reused from call to call.
"""

import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from epifuse.errors import UnsupportedEpilogue
from epifuse.torch_compat import MODULE_TRACKERS, make_wrapper_subclass, tree_leaves

BINARY = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_USUAL_BINARY = ("add", "sub", "mul", "truediv")
_UNARY = ("neg", "pos", "abs", "invert")
# Members whose answer depends only on the tensor's shape, or only on its dtype.
_FROM_SHAPE = ("ndim", "size", "dim", "ndimension", "numel", "nelement", "is_contiguous")
_FROM_DTYPE = ("element_size", "itemsize", "is_floating_point", "is_complex", "is_signed")
_DATA_READS = (
    "item",
    "tolist",
    "numpy",
    "data_ptr",
    "__bool__",
    "__float__",
    "__int__",
    "__array__",
)
_HOOK_METHODS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
_QUERIES = frozenset({torch.numel, torch.is_floating_point, torch.is_complex})
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])


def refuse_here(subject: str, reason: str, kind: type[Exception] = UnsupportedEpilogue) -> NoReturn:
    """Raise an error that quotes the innermost line outside PyTorch and epifuse."""
    frames = traceback.extract_stack()
    user_frames = [
        f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARY_FOLDERS))
    ]
    location = "".join(traceback.format_list(user_frames[-1:])).rstrip()
    raise kind(f"Cannot fuse {subject}: {reason}.\n{location}") from None


class _Finished:
    """Takes the place of an idle pool's tape, so that using a leaked proxy raises."""

    def __getattr__(self, name: str) -> NoReturn:
        refuse_here("a value kept from another call", "an epilogue must be pure")


FINISHED = _Finished()


class Pool:
    """A reusable list of proxies. Proxy `i` is the value of step `i` of the pool's current tape."""

    __slots__ = ("proxies", "tape")

    def __init__(self) -> None:
        self.tape: Any = FINISHED
        self.proxies: list[Proxy] = []

    def grow(self) -> "Proxy":
        """Add a proxy for the next step, and return it."""
        proxy: Proxy = make_wrapper_subclass(Proxy, (), device="meta")
        proxy.pool, proxy.reference = self, (len(self.proxies),)
        self.proxies.append(proxy)
        return proxy


class Proxy(torch.Tensor):
    """The value of one recorded step. Most members are attached below, by `_members`."""

    pool: Pool
    reference: tuple[int]  # (step index,), which is how later steps refer to this value
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the reflected method

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        proxy = args[0] if args else None
        if type(proxy) is not Proxy:
            proxy = next(item for item in tree_leaves((args, kwargs)) if type(item) is Proxy)
        if func in _QUERIES:
            return getattr(proxy, func.__name__)()
        return proxy.pool.tape.call(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        refuse_here(f"`{func}`", "it is called from compiled code, such as TorchScript")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Proxy"]:
        return iter(self.unbind())  # type: ignore[arg-type]

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<traced tensor>"


def _forward(function: Any) -> Callable[..., Any]:
    """Return a method that records a call of `function`."""
    return lambda *args, **kwargs: args[0].pool.tape.call(function, args, kwargs)


def _operator(function: Any) -> Callable[..., Any]:
    """Like `_forward`, but for a Python operator, which takes no keywords."""
    return lambda *args: args[0].pool.tape.call(function, args)


def _binary_operator(function: Any) -> Callable[..., Any]:
    """Like `_operator`, but faster, for one whose arguments are recorded as they are."""
    return lambda self, other: self.pool.tape.call_operator(function, self, other)


def _reflected(function: Any) -> Callable[..., Any]:
    """Return a reflected operator, such as `__radd__`, that records `function(other, self)`."""
    return lambda self, other: self.pool.tape.call(function, (other, self))


def _attribute(name: str) -> property:
    """Return a property, such as `.mT`, that records its access as a step."""
    return property(lambda self: self.pool.tape.call(getattr, (self, name)))


def _answered_on_meta(name: str, make_meta: Callable[[Proxy], torch.Tensor]) -> property:
    """Return a property that reads `name` from the plain meta tensor `make_meta(proxy)`."""
    return property(lambda self: getattr(make_meta(self), name))


def _refused(name: str) -> Callable[..., NoReturn]:
    """Return a method that raises, for a member that would read the tensor's data."""
    return lambda *args, **kwargs: refuse_here(
        f"`{name.strip('_')}()`",
        "it reads a tensor's data in Python, and that data exists only inside the kernel. "
        "Use torch functions, and `torch.where` in place of `if`",
    )


def _to(self: Proxy, *args: Any, **kwargs: Any) -> Any:
    """Record `Tensor.to`, with a device that is a string or an index parsed first."""

    def parsed(item: Any) -> Any:
        return torch.device(item) if type(item) in (str, int) else item

    keywords = {name: parsed(item) for name, item in kwargs.items()}
    return self.pool.tape.call(torch.Tensor.to, (self, *map(parsed, args)), keywords)


def _new_tensor(self: Proxy, data: Any, dtype: Any = None, device: Any = None) -> torch.Tensor:
    return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device)


def _requires_grad(self: Proxy) -> bool:
    """Answer `proxy.requires_grad`.

    PyTorch's module trackers are told False, since they would attach a gradient hook otherwise.
    """
    if sys._getframe(1).f_globals.get("__name__") in MODULE_TRACKERS:
        return False
    return self.pool.tape.requires_grad(self.reference[0])  # type: ignore[no-any-return]


def _refuse_hook(subject: str) -> NoReturn:
    refuse_here(
        subject,
        "the gradient of a value inside an epilogue exists only inside a kernel, where no hook can "
        "see it. Run this part of the epilogue on the call's result instead",
    )


def _hook_method(name: str) -> Callable[..., NoReturn]:
    """Return a method that refuses a gradient hook, or raises as PyTorch would without grad."""

    def method(self: Proxy, *args: Any, **kwargs: Any) -> NoReturn:
        if not self.requires_grad:
            raise RuntimeError(f"Cannot call `{name}` on a tensor that does not require grad.")
        _refuse_hook(f"`{name}`")

    return method


class _GradFn:
    """The `grad_fn` of a proxy that requires grad. A module attaches its backward hooks to this."""

    def __getattr__(self, name: str) -> NoReturn:
        _refuse_hook("a module's backward hook, or another use of `grad_fn`")


def _members() -> dict[str, Any]:
    """Return the methods and properties of `Proxy`, by name.

    `__torch_function__` would catch most of these calls too, but a direct method is faster.
    """
    members: dict[str, Any] = {}
    for name in dir(torch.Tensor):
        if not name.startswith("_"):
            member = getattr(torch.Tensor, name)
            members[name] = _forward(member) if callable(member) else _attribute(name)
    for name in (
        *BINARY,
        *(f"i{name}" for name in BINARY),
        *COMPARISONS,
        *_UNARY,
        "getitem",
        "setitem",
    ):
        members[f"__{name}__"] = _operator(getattr(operator, f"__{name}__"))
    for name in _USUAL_BINARY:
        members[f"__{name}__"] = _binary_operator(getattr(operator, f"__{name}__"))
    for name in BINARY:
        # Tensor.__rpow__ wraps its base in a new tensor, whose value a replay could not see.
        function = torch.pow if name == "pow" else getattr(operator, f"__{name}__")
        members[f"__r{name}__"] = _reflected(function)
    members |= {name: _refused(name) for name in _DATA_READS}
    members |= {name: _hook_method(name) for name in _HOOK_METHODS}
    members |= {
        name: _answered_on_meta(name, lambda self: torch.empty(self.shape, device="meta"))
        for name in _FROM_SHAPE
    }
    members |= {
        name: _answered_on_meta(name, lambda self: torch.empty(0, dtype=self.dtype, device="meta"))
        for name in _FROM_DTYPE
    }
    return members | {
        "shape": property(lambda self: self.pool.tape.shape_of(self.reference[0])),
        "dtype": property(lambda self: self.pool.tape.dtype_of(self.reference[0])),
        "device": property(lambda self: self.pool.tape.queried_device()),
        "is_cuda": property(lambda self: self.device.type == "cuda"),
        "is_cpu": property(lambda self: self.device.type == "cpu"),
        "requires_grad": property(_requires_grad, lambda self, flag: self.requires_grad_(flag)),
        "grad_fn": property(lambda self: _GradFn() if self.requires_grad else None),
        "is_leaf": property(lambda self: not self.requires_grad),
        "grad": None,
        "retains_grad": False,
        "is_nested": False,
        "is_sparse": False,
        "layout": torch.strided,
        "to": _to,
        "cpu": lambda self: self.to("cpu"),
        "cuda": lambda self: self.to("cuda"),
        "new_tensor": _new_tensor,
    }


for _name, _member in _members().items():
    setattr(Proxy, _name, _member)
