"""A tensor that is held as narrow codes and their scales."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from epifuse.formats import importers
from epifuse.formats.numerics.packing import unpack, unswizzled
from epifuse.formats.numerics.parts import Parts, QuantSpec, checked_parts
from epifuse.formats.numerics.pieces import needs_pieces, pieces, whole_piece
from epifuse.formats.numerics.piecewise import Reader, transposed_reader, values_reader
from epifuse.formats.numerics.recipes import E8M0, VALUE_DTYPES, recipe_of
from epifuse.formats.numerics.scale_blocks import Block, grid_shape, turned, turned_shape
from epifuse.formats.numerics.scaling import dequantized
from epifuse.formats.numerics.sparse import scattered
from epifuse.formats.qtensor_ops import dispatch, part_layouts
from epifuse.formats.schema import (
    VERSION,
    bytes_as_fp8,
    check_version,
    described,
    fp8_as_bytes,
    restored,
)
from epifuse.formats.subclass import Wrapper


class QTensor(Wrapper):
    """Its value is `(codes - zero) * scale * global_scale`, with a scale and zero for each block.

    Make one with `ef.quantize`, or with a `from_` method. It can be transposed, indexed along its
    batch axes, copied, moved, saved, and be a module's buffer. A new floating dtype changes only
    what it dequantises to. Other operations that read it see `dequantize()`. Those that would
    write to it, or view it, raise.
    """

    __module__ = "epifuse"

    _codes: Tensor
    _scale: Tensor
    _outline: QuantSpec
    _is_slice = False  # it views only some of the matrices that its global scale applies to

    def __new__(
        cls, parts: Parts, outline: QuantSpec, shape: Sequence[int], dtype: torch.dtype
    ) -> "QTensor":
        return cls._around(parts.codes, shape, dtype)

    def __init__(
        self, parts: Parts, outline: QuantSpec, shape: Sequence[int], dtype: torch.dtype
    ) -> None:
        self._codes, self._scale, self._zero, self._global_scale, self._perm = parts[:-1]
        self._positions = parts.positions
        self._outline = outline
        if self._scale.dtype == E8M0:  # Inductor has no such type
            self._scale = self._scale.view(torch.uint8)

    @classmethod
    def from_parts(
        cls,
        codes: Tensor,
        format: str,
        block: int | tuple[int, int] | None = None,
        *,
        scale: Tensor | float | None = None,
        zero: Tensor | float | None = None,
        global_scale: Tensor | float | None = None,
        perm: Tensor | None = None,
        columns: int | None = None,
        swizzle: bool = False,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "QTensor":
        """An (..., N, K) tensor that shares the memory of its parts.

        Args:
            codes: Shape (..., N, K) for 8 bits. Narrower ones are packed along K, into uint8.
            format: As in `ef.quantize`.
            block: As in `ef.quantize`. A scale of shape (..., N, 1) or (..., 1, K) needs none.
            scale: One for each block. uint8 stands for e8m0. The default is 1.
            zero: One for each block, or one for all, in units of a code. Integer formats only.
            global_scale: One more factor, as NVFP4 has.
            perm: Shape (..., K). Column `j` of `codes` is column `perm[j]` of the value.
            columns: K, if the last byte of a row has room for one more code.
            swizzle: Whether `scale` is in the 128 x 4 layout.
            dtype: What it dequantises to.
        """
        parts = codes, scale, zero, global_scale, perm, None
        given = dict(zip(Parts._fields, parts, strict=True))
        return cls(*checked_parts(given, format, block, columns, swizzle), value_dtype(dtype))

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        group_size: int | None = None,
        checkpoint_format: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> "QTensor":
        """The (..., N, K) weight of a 4-bit or 8-bit GPTQ layer.

        Args:
            qweight: int32, of shape (..., K * bits / 32, N).
            qzeros: int32, of shape (..., groups, N * bits / 32).
            scales: Shape (..., groups, N).
            g_idx: The group of each column. A checkpoint with `desc_act` needs it.
            group_size: Needed only where the tensors leave it open.
            checkpoint_format: As in the checkpoint's config: "gptq", which stores zero points
                minus one, or "gptq_v2". Only a symmetric layer shows which, so others need it.
            dtype: What it dequantises to. By default float16 if the scales are, or else bfloat16.
        """
        found = importers.gptq_parts(qweight, qzeros, scales, g_idx, group_size, checkpoint_format)
        return cls._imported(found, dtype)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, dtype: torch.dtype | None = None
    ) -> "QTensor":
        """The (..., N, K) weight of an AWQ layer in the GEMM layout.

        Args:
            qweight: int32, of shape (..., K, N / 8).
            qzeros: int32, of shape (..., groups, N / 8).
            scales: Shape (..., groups, N).
            dtype: As in `from_gptq`.
        """
        return cls._imported(importers.awq_parts(qweight, qzeros, scales), dtype)

    @classmethod
    def from_compressed_tensors(
        cls,
        *,
        weight_scale: Tensor,
        weight: Tensor | None = None,
        weight_packed: Tensor | None = None,
        weight_zero_point: Tensor | None = None,
        weight_shape: Tensor | Sequence[int] | None = None,
        weight_g_idx: Tensor | None = None,
        weight_global_scale: Tensor | None = None,
        block: int | tuple[int, int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> "QTensor":
        """The (..., N, K) weight of a compressed-tensors layer: int4, int8, fp8, NVFP4 or MX.

        Pass each of the layer's tensors whose name starts with `weight`, under that name.

        Args:
            block: The config's `group_size` or `block_structure`, where the tensors leave it open.
            dtype: As in `from_gptq`.
        """
        found = importers.compressed_tensors_parts(
            weight,
            weight_packed,
            weight_scale,
            weight_zero_point,
            weight_shape,
            weight_g_idx,
            weight_global_scale,
            block,
        )
        return cls._imported(found, dtype)

    @classmethod
    def from_mxfp4(
        cls, blocks: Tensor, scales: Tensor, *, dtype: torch.dtype | None = None
    ) -> "QTensor":
        """The (..., N, K) weight of an MXFP4 layer, as gpt-oss stores its experts.

        Args:
            blocks: uint8, of shape (..., N, K / 32, 16) or (..., N, K / 2).
            scales: e8m0 in uint8, of shape (..., N, K / 32).
            dtype: What it dequantises to. The default is bfloat16.
        """
        return cls._imported(importers.mxfp4_parts(blocks, scales), dtype)

    @classmethod
    def _imported(cls, found: importers.Imported, dtype: torch.dtype | None) -> "QTensor":
        if dtype is None:  # scales in 16 bits have the model's dtype
            dtype = torch.float16 if found[0].scale.dtype == torch.float16 else torch.bfloat16
        return cls(*found, value_dtype(dtype))

    @property
    def format(self) -> str:
        return self._outline.format

    @property
    def block(self) -> Block:
        """The rows and columns that share a scale. -1 is a whole axis, and None everything."""
        return turned(self._outline.block) if self._outline.transposed else self._outline.block

    @property
    def axis(self) -> int:
        """The one along which the codes are packed, and `perm` applies: -1 or -2."""
        return -2 if self._outline.transposed else -1

    @property
    def swizzled(self) -> bool:
        return self._outline.swizzled

    @property
    def codes(self) -> Tensor:
        return self._oriented(self._codes)

    @property
    def scale(self) -> Tensor:
        """One for each block. If it is swizzled, one flat row for each matrix."""
        scale = self._parts.scale
        return scale if self.swizzled else self._oriented(scale)

    @property
    def zero(self) -> Tensor | None:
        return None if self._zero is None else self._oriented(self._zero)

    @property
    def global_scale(self) -> Tensor | None:
        return self._global_scale

    @property
    def perm(self) -> Tensor | None:
        return self._perm

    @property
    def positions(self) -> Tensor | None:
        """If it is 2:4, where in each four along `axis` its `codes` stand."""
        return None if self._positions is None else self._oriented(self._positions)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The value, computed in fp32 and rounded once, to `dtype` or to its own."""
        dtype = self.dtype if dtype is None else dtype
        if not dtype.is_floating_point:
            raise TypeError(f"A QTensor cannot dequantise to {dtype}. Use a floating dtype.")
        return straight_through(self, lambda tensor: tensor._dequantized(dtype))

    def __matmul__(self, other: Tensor) -> Tensor:  # type: ignore[override]
        """With batch axes, PyTorch's own would take views."""
        return self.dequantize() @ other

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return other @ self.dequantize()

    def _oriented(self, part: Tensor) -> Tensor:
        return part.mT if self._outline.transposed and part.dim() else part

    def _reader(self) -> Reader:
        """A function that dequantizes any piece of this tensor to fp32."""
        transposed = self._outline.transposed
        read = values_reader(self._held, self._outline, turned_shape(self.shape, transposed))
        return transposed_reader(read) if transposed else read

    def _dequantized(self, dtype: torch.dtype) -> Tensor:
        (format, block, swizzled, transposed), scale = self._outline, self._scale
        shape = turned_shape(self.shape, transposed)
        if needs_pieces(self._codes, shape):
            read = values_reader(self._held, self._outline, shape)
            values = self._codes.new_empty(shape, dtype=dtype)
            for piece in pieces(whole_piece(shape), values.device):
                values[piece] = read(piece)
            return self._oriented(values)
        if swizzled:
            scale = unswizzled(scale, *grid_shape(shape, block)[-2:])
        encoding = recipe_of(format).encoding
        codes = unpack(self._codes, encoding.bits, shape[-1])
        values = encoding.decode(codes)
        if self._positions is not None:
            values = scattered(values, self._positions, shape[-1])
        values = dequantized(values, scale, self._zero, block)
        if self._global_scale is not None:
            values = values * self._global_scale
        if self._perm is not None:
            places = self._perm.long().unsqueeze(-2).expand(shape)
            values = torch.empty_like(values).scatter(-1, places, values)
        return self._oriented(values).to(dtype)

    @property
    def _held(self) -> Parts:
        scaling = self._scale, self._zero, self._global_scale
        return Parts(self._codes, *scaling, self._perm, self._positions)

    @property
    def _parts(self) -> Parts:
        """With the dtypes that users and files see."""
        is_bytes = self._scale.dtype == torch.uint8
        return self._held._replace(scale=self._scale.view(E8M0)) if is_bytes else self._held

    def _mapped(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> "QTensor":
        parts = Parts(**{name: change(own) for name, own in self._held.present().items()})
        shape = *parts.codes.shape[:-2], *self.shape[-2:]
        return QTensor(parts, self._outline, shape, dtype or self.dtype)

    def _turned(self, swaps: bool) -> "QTensor":
        outline = self._outline._replace(transposed=self._outline.transposed != swaps)
        view = QTensor(self._held, outline, turned_shape(self.shape, swaps), self.dtype)
        return view._viewing(self)

    def _indexed(self, dim: int, index: int) -> "QTensor":
        view = self._mapped(lambda part: part.select(dim, index) if part.dim() else part)
        return view._viewing(self, drops_matrices=self.shape[dim] > 1)

    def _viewing(self, base: "QTensor", drops_matrices: bool = False) -> "QTensor":
        if self._global_scale is not None and (base._is_slice or drops_matrices):
            self._is_slice = True
        return self

    @staticmethod
    def _refuse(what: str) -> NoReturn:
        raise NotImplementedError(
            f"A QTensor does not support {what}. Take a plain copy with its `dequantize()`."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        sparse = ", 2:4" * (self._positions is not None)
        return (
            f"QTensor({self.format}{sparse}, shape={tuple(self.shape)}, block={self.block}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        description = described(self._parts, self._outline, self.shape, self.dtype)
        flags = self.requires_grad, isinstance(self, torch.nn.Parameter)
        return _unpickle_qtensor, (VERSION, description, fp8_as_bytes(self._parts), *flags)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [f"_{name}" for name in self._held.present()], (tuple(self._outline), self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Any
    ) -> "QTensor":
        parts = Parts(**{name[1:]: own for name, own in inner.items()})
        return QTensor(parts, QuantSpec(*context[0]), shape, context[1])

    def _stable_hash_for_caching(self) -> str:
        """Names it in the keys of `torch.compile`'s disk cache."""
        return f"{self!r} {self._outline} {part_layouts(self)} {[*map(_strides, self._held)]}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return dispatch(cls, func, args, kwargs or {})


def _unpickle_qtensor(version: int, *saved: Any) -> Tensor:
    try:
        check_version(version)  # first, since a newer one may have other arguments
        description, parts, requires_grad, is_parameter = saved
        tensor = QTensor(*restored(description, bytes_as_fp8(description, parts)))
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot load a QTensor. {error}") from error
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


# Pickles hold this name, so it may never change.
_unpickle_qtensor.__module__ = "epifuse"
torch.serialization.add_safe_globals([_unpickle_qtensor])


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convert: Callable[[Any], Tensor]) -> Tensor:
        return convert(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(x: Tensor, convert: Callable[[Any], Tensor]) -> Tensor:
    """`convert(x)`, with the gradient of the identity."""
    if x.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(x, convert)  # type: ignore[no-any-return,no-untyped-call]
    return convert(x)


def value_dtype(dtype: Any) -> torch.dtype:
    if dtype not in VALUE_DTYPES:
        raise TypeError(f"A QTensor cannot stand for {dtype!r}. Use one of {VALUE_DTYPES}.")
    checked: torch.dtype = dtype
    return checked


def _strides(part: Tensor | None) -> Any:
    return part if part is None else part.stride()
