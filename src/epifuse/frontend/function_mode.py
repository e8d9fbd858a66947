"""A function mode that sees the PyTorch calls of an epilogue that involve no proxy.

The mode records `torch.arange`, and refuses a write to a tensor that the kernel will read. Version
counters catch most such writes. But an inference tensor has no counter, and a write through `.data`
or to a part of a QTensor changes no counter that the recorder reads.

A function mode slows every PyTorch call, so the recorder pushes it only in three cases:

- The epilogue asks for a shape or a device, as it would before calling `arange`.
- The epilogue captures a tensor that has no version counter.
- The epilogue's code has not yet been seen to run without writing to a real tensor.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from epifuse.caching import Memo
from epifuse.formats.subclass import Wrapper
from epifuse.frontend.proxy import Proxy, refuse_here
from epifuse.torch_compat import is_alias_of, pop_function_mode, push_function_mode, tree_leaves

# The code objects of epilogues that ran without a write. The key is the object's id, because
# hashing a code object is slow.
write_free_code: Memo[Any] = Memo(4096)


def code_of(epilogue: Callable[..., Any]) -> Any:
    """Return what all closures of `epilogue` share: its code object, or a callable's class."""
    if type(epilogue) is FunctionType:
        return epilogue.__code__
    if isinstance(epilogue, partial):
        return code_of(epilogue.func)
    return code_of(epilogue.__func__) if isinstance(epilogue, MethodType) else type(epilogue)


def refuse_changed_tensor() -> None:
    """Raise the error for an in-place write to a tensor that the kernel will read."""
    refuse_here(
        "a tensor that was changed in place after it was passed or used",
        "operands, arguments and captured tensors are read when the kernel runs, which is after "
        "the epilogue has returned. Change a copy, or make the change after the call",
    )


class RecordingFunctionMode(TorchFunctionMode):
    """The function mode of one `Tape`. It is active from its construction until `stop`."""

    def __init__(self, tape: Any) -> None:
        self._tape = tape
        self.records_arange = False
        self.saw_write = False  # to any real tensor, even one that the kernel does not read
        push_function_mode(self)

    def stop(self) -> None:
        """Remove this mode from PyTorch's stack of modes, and leave the others in order.

        This mode need not be on top. PyTorch pops a mode while its handler runs, so a mode that was
        pushed during that time ends up underneath.
        """
        above = list(iter(pop_function_mode, self))
        for mode in reversed(above):
            push_function_mode(mode)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (
            func is torch.arange
            and self.records_arange
            and all(type(item) in (int, torch.SymInt) for item in args)
        ):
            device = torch.device(kwargs.get("device") or torch.get_default_device())
            if (
                device.type == self._tape.device.type
                and args
                and kwargs.keys() <= {"device", "dtype"}
                and kwargs.get("dtype") is not torch.float64
            ):
                return self._tape.record_arange(args, {**kwargs, "device": device})
        written = _written_by(func, args, kwargs)
        if written is not None and type(written) is not Proxy:
            self._check_write(written)
        return func(*args, **kwargs)

    def _check_write(self, written: Any) -> None:
        """Refuse a write to the tensors in `written` if any aliases an input of the kernel."""
        for target in _plain_tensors(tree_leaves(written)):
            self.saw_write = True
            for tensor in _plain_tensors(self._tape.tensors_read()):
                if is_alias_of(target, tensor):
                    refuse_changed_tensor()


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the tensor or the list of tensors that a call changes in place, or None."""
    name = getattr(getattr(func, "overloadpacket", func), "__name__", "")
    by_name = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if by_name or name == "__setitem__" or kwargs.get("inplace"):
        # `torch.nn.init` passes its tensor by keyword.
        return args[0] if args else kwargs.get("tensor")
    if name == "__set__" and func.__self__ is torch.Tensor.data:
        return args[0]
    return kwargs.get("out")


def _plain_tensors(items: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the real tensors among `items`, and the parts of each QTensor or KBlocked."""
    for item in items:
        if isinstance(item, Wrapper):
            yield from (getattr(item, name) for name in item.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        elif isinstance(item, torch.Tensor) and type(item) is not Proxy:
            yield item
