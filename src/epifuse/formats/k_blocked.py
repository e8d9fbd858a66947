"""`KBlocked`, a weight cut along K into blocks of 128 bytes, so that each tile is contiguous."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.formats.subclass import VIEW_RULES, Rules, Wrapper, aten, tracking_versions
from epifuse.torch_compat import aten_to_copy

BLOCK_BYTES = 128


class KBlocked(Wrapper):
    """A weight whose memory layout makes each tile that a kernel loads contiguous.

    `ef.block_k` makes a `KBlocked` from an (..., N, K) weight, such as that of a `torch.nn.Linear`.
    The shape and the values stay the same. In memory, K is cut into blocks of 128 bytes, and each
    block is stored for all N rows before the next block begins. Pass the transpose to `ef.matmul`
    as `b`.

    A `KBlocked` is a `torch.Tensor` that can be transposed, indexed along its batch axes, copied,
    converted to another dtype, moved and saved. Any other operation raises `NotImplementedError`:
    call `unblocked()` first.

    Attributes:
        blocks: The data, of shape (..., ceil(K / b), N, b), where b elements take 128 bytes. The
            padding past K is zero.
        k: The length of K, without the padding.
        transposed: Whether the shape is (..., K, N), which is what `ef.matmul` takes as `b`.
    """

    # Saved files hold this name and the constructor's arguments, so neither may ever change.
    __module__ = "epifuse"

    blocks: torch.Tensor
    transposed: bool

    def __new__(cls, blocks: torch.Tensor, k: int, transposed: bool = False) -> "KBlocked":
        if type(blocks) is torch.Tensor:  # a traced tensor's sizes may be symbolic
            _check_blocks(blocks, k)
        *batch, _, n, _ = blocks.shape
        shape = (*batch, k, n) if transposed else (*batch, n, k)
        return cls._around(blocks, shape, blocks.dtype)

    def __init__(self, blocks: torch.Tensor, k: int, transposed: bool = False) -> None:
        self.blocks, self.transposed = blocks, transposed

    @property
    def k(self) -> int:
        return self.shape[-2 if self.transposed else -1]

    def unblocked(self) -> torch.Tensor:
        """Return a copy as an ordinary tensor, with the same shape and values."""
        weight = unblock(self.blocks, self.k)
        return weight.mT if self.transposed else weight

    def _matrix_view(self, transpose: bool) -> "KBlocked":
        return KBlocked(self.blocks, self.k, self.transposed != transpose)

    def _indexed(self, dim: int, index: int) -> "KBlocked":
        return _wrap_like(self.blocks.select(dim, index), self)

    @staticmethod
    def _refuse(what: str) -> NoReturn:
        raise NotImplementedError(
            f"A K-blocked weight does not support {what}. Pass its transpose to ef.matmul as `b`, "
            "or take a plain copy with its `unblocked()`."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"KBlocked(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return KBlocked, (self.blocks, self.k, self.transposed)

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return ["blocks"], self.transposed

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], transposed: bool, shape: Sequence[int], strides: Any
    ) -> "KBlocked":
        return KBlocked(inner["blocks"], shape[-2 if transposed else -1], transposed)

    def _stable_hash_for_caching(self) -> str:
        """Identify this tensor's layout in the keys of `torch.compile`'s disk cache."""
        return f"{self!r} {self.transposed} {self.blocks.shape} {self.blocks.stride()}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _RULES:
            return _RULES[func](*args, **kwargs or {})
        # In inference mode, `.T` and `.to` arrive before PyTorch has decomposed them.
        outcome = func.decompose(*args, **kwargs or {})
        return cls._refuse(f"`{func}`") if outcome is NotImplemented else outcome


torch.serialization.add_safe_globals([KBlocked])


def blocks_along(k: int, dtype: torch.dtype) -> tuple[int, int]:
    """Return the number of blocks in a row of `k` elements, and the elements in each block."""
    width = BLOCK_BYTES // dtype.itemsize
    return (k + width - 1) // width, width


def _check_blocks(blocks: torch.Tensor, k: int) -> None:
    count, width = blocks_along(k, blocks.dtype)
    if blocks.dim() < 3 or (blocks.shape[-3], blocks.shape[-1]) != (count, width):
        raise ValueError(
            f"`blocks` has shape {tuple(blocks.shape)}, but for k={k} in {blocks.dtype} it must be "
            f"(..., {count}, N, {width}). Make it again with ef.block_k."
        )


def block_k(weight: torch.Tensor) -> KBlocked:
    """Copy a weight into the K-blocked layout, where each tile that a kernel loads is contiguous.

    Use it for a weight that is converted once and multiplied many times, as in inference. The copy
    is detached, so no gradient flows back to `weight`.

    Args:
        weight: An fp32, bf16 or fp16 tensor of shape (..., N, K), as `torch.nn.Linear` stores it.

    Returns:
        A `KBlocked` with the same shape and values. Pass its transpose to `ef.matmul` as `b`.

    Examples:
        >>> blocked = ef.block_k(weight)
        >>> y = ef.matmul(x, blocked.T)
    """
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"`weight` is a {type(weight).__name__}, and must be a torch.Tensor.")
    if weight.dtype not in VALUE_DTYPES:
        raise TypeError(f"A K-blocked weight cannot be {weight.dtype}. Use one of {VALUE_DTYPES}.")
    if weight.dim() < 2:
        raise ValueError(
            f"`weight` has shape {tuple(weight.shape)}, and must be (..., N, K). "
            "For a vector, use weight[None]."
        )
    k = weight.shape[-1]
    count, width = blocks_along(k, weight.dtype)
    padded = F.pad(_plain(weight).detach(), (0, count * width - k))
    blocks = padded.unflatten(-1, (count, width)).transpose(-3, -2)
    return KBlocked(blocks.clone(memory_format=torch.contiguous_format), k)


def unblock(blocks: torch.Tensor, k: int) -> torch.Tensor:
    """Return a contiguous (..., N, K) copy of the weight that `blocks` holds."""
    return (
        blocks.transpose(-3, -2).flatten(-2)[..., :k].clone(memory_format=torch.contiguous_format)
    )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unblocked() if isinstance(tensor, KBlocked) else tensor


def _wrap_like(blocks: torch.Tensor, like: KBlocked) -> KBlocked:
    """Wrap `blocks` in a KBlocked that has the K and the orientation of `like`."""
    return KBlocked(blocks, like.k, like.transposed)


def _converted(weight: KBlocked, dtype: torch.dtype | None = None, **options: Any) -> KBlocked:
    """Implement `Tensor.to`: return a copy of `weight` with another dtype or device."""
    options["memory_format"] = torch.contiguous_format
    if dtype in (None, weight.dtype):
        return _wrap_like(aten_to_copy(weight.blocks, **options), weight)
    # The length of a block depends on the dtype.
    plain = aten_to_copy(unblock(weight.blocks, weight.k), dtype=dtype)
    return _converted(_wrap_like(block_k(plain).blocks, weight), **options)


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    """Implement `copy_`, where `target`, `source` or both are KBlocked."""
    if not isinstance(target, KBlocked):
        return target.copy_(_plain(source), non_blocking)
    values = torch.as_tensor(_plain(source), dtype=target.dtype).expand(target.shape)
    target.blocks.copy_(block_k(values.mT if target.transposed else values).blocks, non_blocking)
    return target


def _empty_like(weight: KBlocked, **options: Any) -> KBlocked:
    template = _converted(weight, options.get("dtype"), device=torch.device("meta"))
    device = options.get("device") or weight.device
    return _wrap_like(torch.zeros_like(template.blocks, device=device), weight)


_RULES: Rules = VIEW_RULES | {
    aten.detach.default: tracking_versions(
        lambda weight: _wrap_like(weight.blocks.detach(), weight)
    ),
    aten.clone.default: lambda weight, **_: _wrap_like(weight.blocks.clone(), weight),
    aten_to_copy: _converted,
    aten.copy_.default: tracking_versions(_copy),
    aten.empty_like.default: _empty_like,
}
