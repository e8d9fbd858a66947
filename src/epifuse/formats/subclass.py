"""What the tensor subclasses that stand for a batch of matrices have in common."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch

from epifuse.torch_compat import disabled_torch_function, make_wrapper_subclass, track_versions

aten = torch.ops.aten
Rules = dict[Any, Callable[..., torch.Tensor]]


class Wrapper(torch.Tensor):
    __torch_function__ = disabled_torch_function

    @classmethod
    def _around(cls, inner: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> Self:
        # A view shares its base's version counter, which an inference tensor could not take.
        with torch.inference_mode(inner.is_inference()):
            wrapper: Self = make_wrapper_subclass(cls, shape, dtype=dtype, device=inner.device)
        return wrapper

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        self._refuse("assignment to `.data`, only `copy_`")  # PyTorch would leave the old memory

    def share_memory_(self) -> Self:
        """PyTorch's own would follow this tensor's null address."""
        for name in self.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            getattr(self, name).share_memory_()
        return self

    @staticmethod
    def _refuse(what: str) -> NoReturn:
        raise NotImplementedError(what)

    def _turned(self, swaps: bool) -> Self:
        """A view, with the last two axes swapped or not."""
        raise NotImplementedError

    def _indexed(self, dim: int, index: int) -> Self:
        """A view, along a batch axis."""
        raise NotImplementedError


def tracking_versions(rule: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The rule, with its views of a part sharing that part's version, and its writes raising it.

    PyTorch turns both off inside `__torch_dispatch__`. Autograd would then miss a write to a part
    that it has saved.
    """

    def tracked(*args: Any, **kwargs: Any) -> torch.Tensor:
        with track_versions():
            return rule(*args, **kwargs)

    return tracked


def _permute(tensor: Wrapper, dims: Sequence[int]) -> Wrapper:
    *batch, rows, cols = (dim % tensor.dim() for dim in dims)
    if [*batch, *sorted((rows, cols))] != list(range(tensor.dim())):
        tensor._refuse(f"the order of axes {tuple(dims)}, only a swap of the last two, as in `.mT`")
    return tensor._turned(rows > cols)


def _transpose(tensor: Wrapper, first: int = 0, second: int = 1) -> Wrapper:
    dims = list(range(tensor.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(tensor, dims)


def _select(tensor: Wrapper, dim: int, index: int) -> Wrapper:
    if dim % tensor.dim() >= tensor.dim() - 2:
        tensor._refuse("indexing along N or K")
    return tensor._indexed(dim % tensor.dim(), index)


VIEW_RULES: Rules = {
    aten.alias.default: lambda tensor: tensor._turned(False),
    aten.permute.default: _permute,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.select.int: tracking_versions(_select),
}
