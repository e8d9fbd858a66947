"""Sees the PyTorch calls of an epilogue that involve no proxy.

A function mode slows every call, so one is pushed only once the epilogue gives a reason: it asks
for a shape or a device, as it would to count rows, or captures a tensor with no version counter.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

from epifuse.program.proxy import Proxy, refuse_here


def refuse_changed_capture() -> None:
    refuse_here(
        "a tensor that was changed in place after it was used",
        "tensors are read when the kernel runs. Change a copy instead",
    )


class Watcher(TorchFunctionMode):
    def __init__(self, tape: Any) -> None:
        self._tape = tape
        _push_mode(self)

    def stop(self) -> None:
        """It may have been pushed while another mode had stepped aside, and so lie under that."""
        above = list(iter(_pop_mode, self))
        for mode in reversed(above):
            _push_mode(mode)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.arange and all(type(item) in (int, torch.SymInt) for item in args):
            device = torch.device(kwargs.get("device") or torch.get_default_device())
            if (
                device.type == self._tape.device.type
                and args
                and kwargs.keys() <= {"device", "dtype"}
                and kwargs.get("dtype") is not torch.float64
            ):
                return self._tape.count(args, {**kwargs, "device": device})
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if writes and args else kwargs.get("out")
        real = isinstance(target, torch.Tensor) and type(target) is not Proxy
        if real and any(torch._C._is_alias_of(target, used) for used in self._tape.tensors):  # type: ignore[attr-defined]
            refuse_changed_capture()
        return func(*args, **kwargs)
