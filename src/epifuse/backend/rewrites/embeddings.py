"""Computes an embedding's gradient in the rows that were looked up, and not in the whole table.

Inductor sums the gradient in an fp32 copy of the table, which it zeroes and then casts. If the
table is also an output layer's weight, it adds the two gradients in one more pass. With a large
vocabulary and a small batch, those passes take longer than the output layer's matmuls.
"""

import functools

import torch
from torch.fx import Graph, Node

from epifuse.backend.fusion.cut import LAUNCH_BYTES
from epifuse.backend.graph.edits import erase_unused, inline
from epifuse.backend.graph.operations import arguments_of, element_count, is_tensor, shape, value
from epifuse.backend.target import Target
from epifuse.plan.config import Config

aten = torch.ops.aten

EMBEDDING_GRADIENT = aten.embedding_dense_backward.default

# The bytes that each way moves for an element of the table, or of the looked-up rows.
_DENSE_BYTES, _SPARSE_BYTES = 8, 16
_ADDED_LAUNCHES = 4


def rewrite_embedding_gradients(graph: Graph, config: Config) -> None:
    """Replace each `EMBEDDING_GRADIENT` with the sparse form, if that is faster."""
    for node in graph.find_nodes(op="call_function", target=EMBEDDING_GRADIENT):
        rows, indices, _, padding_index, _ = arguments_of(node).values()
        total, addend = _sum_with(node) or (node, None)
        if not _gains(node, addend, config):
            continue
        if addend:
            inline(graph, total, _add_rows, [addend, rows, indices, padding_index])
            erase_unused([node])
        else:
            add_to_zeros = functools.partial(_add_to_zeros, value(node).shape[0])
            inline(graph, node, add_to_zeros, [rows, indices, padding_index])


def _sum_with(gradient: Node) -> tuple[Node, Node] | None:
    """Return the sum that is the only use of `gradient`, and its other term."""
    total, *others = gradient.users
    if others or total.target is not aten.add.Tensor or total.kwargs:
        return None
    for term in total.all_input_nodes:
        is_alike = is_tensor(term) and value(term).dtype == value(gradient).dtype
        if term is not gradient and is_alike and shape(term) == shape(gradient):
            return (total, term) if value(term).stride() == value(total).stride() else None
    return None


def _gains(gradient: Node, addend: Node | None, config: Config) -> bool:
    """Whether the sparse form applies, and is faster."""
    arguments, table = arguments_of(gradient), value(gradient)
    target, sizes = Target.of(table.device, config), shape(arguments["grad_output"])
    if not target or arguments["scale_grad_by_freq"] or table.dim() != 2 or len(sizes) < 2:
        return False
    if not all(size.is_static for size in shape(gradient)) or not all(size.hint for size in sizes):
        return False
    if table.dtype.itemsize > 2:  # such a table holds its own sums
        return addend is not None
    saved_bytes = _DENSE_BYTES * table.numel() - _ADDED_LAUNCHES * LAUNCH_BYTES
    added_bytes = _SPARSE_BYTES * element_count(arguments["indices"]) * table.shape[1]
    return target.fuses_regardless or saved_bytes > added_bytes


def _add_to_zeros(
    table_rows: int, rows: torch.Tensor, indices: torch.Tensor, padding_index: int
) -> torch.Tensor:
    return _add_rows(rows.new_zeros(table_rows, rows.shape[-1]), rows, indices, padding_index)


def _add_rows(
    table: torch.Tensor, rows: torch.Tensor, indices: torch.Tensor, padding_index: int
) -> torch.Tensor:
    """Return `table` with `rows` added at `indices`. Each sum is rounded only once."""
    indices, rows = indices.flatten().long(), rows.flatten(0, -2)
    is_counted = (indices != padding_index) & (indices >= 0) & (indices < table.shape[0])
    indices, rows = indices.clamp(0, table.shape[0] - 1), rows.where(is_counted[:, None], 0)
    if table.dtype.itemsize > 2:
        return table.index_put([indices], rows, accumulate=True)
    # Tokens with the same index share one fp32 row: that of the last to write its position.
    positions = torch.arange(indices.shape[0], device=indices.device)
    shared = indices.new_zeros(table.shape[0]).index_put([indices], positions)[indices]
    sums = table[indices].float().index_put([shared], rows.float(), accumulate=True)
    return table.index_put([indices], sums[shared].to(table.dtype))
