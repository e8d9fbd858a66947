"""Decides whether a failed step is invalid PyTorch, or valid but unsupported by epifuse.

A decomposition may raise any exception on valid input, so the exception's type says nothing. The
step is therefore run again on plain meta tensors, and PyTorch alone decides whether it is valid.
"""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch

from epifuse.errors import StepError, refuse
from epifuse.torch_compat import tree_map_only

Call = tuple[Callable[..., Any], list[Any], dict[str, Any]]

_REMEDY = "Apply it before the call, or to the call's result"


class FailedCall(StepError):
    """The error for a step whose lowering raised `cause`.

    The diagnosis waits until the error is reported. Most failures come from lowering with probe
    sizes and are discarded, and PyTorch's meta kernels can take seconds to import.
    """

    def __init__(self, call: Call, cause: Exception) -> None:
        self._call, self._cause = call, cause

    @cached_property
    def _diagnosis(self) -> StepError:
        # A new thread has none of the caller's function, dispatch or autocast modes.
        with ThreadPoolExecutor(1) as thread:
            meta_error = thread.submit(_run_on_meta, *self._call).exception()
        if meta_error is None:
            return refuse(f"epifuse cannot express it with these arguments. {_REMEDY}")
        if _needs_data(meta_error):
            return refuse(f"it needs a tensor's values before the kernel runs. {_REMEDY}")
        if isinstance(self._cause, StepError):
            return self._cause
        return StepError(f"PyTorch says: {self._cause}", ValueError)

    @cached_property
    def reason(self) -> str:  # type: ignore[override]
        return self._diagnosis.reason

    @cached_property
    def kind(self) -> type[Exception]:  # type: ignore[override]
        return self._diagnosis.kind


def _run_on_meta(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
    def untraced(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(torch.Tensor, untraced, (args, kwargs))
    function(*args, **kwargs)


def _needs_data(error: BaseException) -> bool:
    """Whether PyTorch raised `error` only because the meta device holds no values."""
    names_meta = re.search(r"meta\b(?!')", str(error), re.IGNORECASE)
    return isinstance(error, RuntimeError) and names_meta is not None
