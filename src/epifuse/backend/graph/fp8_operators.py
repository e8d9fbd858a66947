"""The two operators that stand for fp8 training in a graph, until fusion replaces them.

`epifuse::fp8_copies` quantizes a matrix, and `epifuse::fp8_mm` multiplies two such copies. Both can
run as they are, so a graph gives the same results whether or not they are fused.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from epifuse.api.matmul import matmul
from epifuse.dispatch.args.config_json import config_from_text
from epifuse.dispatch.run.quantized_copies import CopyParts, quantized_copies
from epifuse.formats.numerics.scale_blocks import grid_shape, transposed_shape
from epifuse.ir.graph import COPY_BLOCK, QuantizedCopy
from epifuse.ir.passes.quantized_copies import BY_ROWS, BY_SQUARES, TRANSPOSED

COPY_NAMES = {BY_ROWS: "by_rows", BY_SQUARES: "by_squares", TRANSPOSED: "transposed"}
_NAMED_COPIES = {name: copy for copy, name in COPY_NAMES.items()}
# The key of a `Label` among a node's annotations, which PyTorch's own rewrites pass on.
_LABEL = "epifuse_fp8"

# `names` lists the copies. The results are the codes and then the scales of each. `after` is not
# read: it only keeps the partitioner from moving the call into the forward pass.
torch.library.define(
    "epifuse::fp8_copies", "(Tensor x, Tensor? after, str names, str config) -> Tensor[]"
)
# This is `a @ b.T + bias`. A scale of `b` covers 128 rows, and one of `a` covers `a_block_rows`.
torch.library.define(
    "epifuse::fp8_mm",
    "(Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, Tensor? bias, int a_block_rows, "
    "ScalarType dtype, str config) -> Tensor",
)
FP8_COPIES, FP8_MM = torch.ops.epifuse.fp8_copies.default, torch.ops.epifuse.fp8_mm.default


class Label(NamedTuple):
    """What the reports say of a matmul, in a graph that is compiled for fp8."""

    layer: str  # the name of its module, if it has one
    why_not_fp8: str | None


def label(node: Node, layer: str, why_not_fp8: str | None) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), _LABEL: (layer, why_not_fp8)}


def label_of(node: Node) -> Label | None:
    fields = node.meta.get("custom", {}).get(_LABEL)
    return Label(*fields) if fields else None


def copies_text(copies: Iterable[QuantizedCopy]) -> str:
    return ",".join(COPY_NAMES[copy] for copy in copies)


def copies_from_text(names: str) -> tuple[QuantizedCopy, ...]:
    return tuple(_NAMED_COPIES[name] for name in names.split(","))


def source_of(quantize: Node) -> Node:
    """Return the matrix that a call of `fp8_copies` quantizes."""
    return quantize.all_input_nodes[0]


def read_copies(quantize: Node) -> Mapping[QuantizedCopy, list[Node]]:
    """Return the copies of a call of `fp8_copies` that its graph reads, with their `getitem`s."""
    copies = enumerate(copies_from_text(str(quantize.args[2])))
    items = {
        copy: [item for item in quantize.users if item.args[1] in (2 * index, 2 * index + 1)]
        for index, copy in copies
    }
    return {copy: nodes for copy, nodes in items.items() if nodes}


@torch.library.impl("epifuse::fp8_copies", "default")
def _copies(x: Tensor, _: Tensor | None, names: str, config: str) -> list[Tensor]:
    copies = quantized_copies(x, copies_from_text(names), config_from_text(config))
    return [part for parts in copies for part in parts]


@torch.library.register_fake("epifuse::fp8_copies")
def _empty_copies(x: Tensor, _: Tensor | None, names: str, __: str) -> list[Tensor]:
    results = []
    for copy in copies_from_text(names):
        rows, columns = transposed_shape(x.shape, copy.transposed)
        grid = grid_shape((rows, columns), (copy.block_rows, COPY_BLOCK))
        padded = rows, grid[1] * COPY_BLOCK if copy.transposed else columns
        results.append(x.new_empty(padded, dtype=torch.float8_e4m3fn))
        results.append(x.new_empty(grid, dtype=torch.float32))
    return results


def _biased(acc: Tensor, bias: Tensor | None) -> Tensor:
    return acc if bias is None else acc + bias


@torch.library.impl("epifuse::fp8_mm", "default")
def _product(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    a_block_rows: int,
    dtype: torch.dtype,
    config: str,
) -> Tensor:
    left = CopyParts(a, a_scales).as_a(QuantizedCopy(a_block_rows, transposed=False))
    right = CopyParts(b, b_scales).as_b(BY_SQUARES)
    options = config_from_text(config)
    product: Tensor = matmul(left, right, _biased, bias, out_dtype=dtype, config=options)
    return product


@torch.library.register_fake("epifuse::fp8_mm")
def _empty_product(a: Tensor, _: Tensor, b: Tensor, *rest: object) -> Tensor:
    *_rest, dtype, _config = rest
    assert isinstance(dtype, torch.dtype)
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
