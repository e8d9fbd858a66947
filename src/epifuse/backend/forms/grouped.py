"""`Grouped`: `aten._grouped_mm`, whose groups divide the rows, or K as in a weight's gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.dead_rows import check_dead_rows
from epifuse.backend.forms.matmuls import Argument, Binding, Matmul
from epifuse.backend.graph.edits import call, erase_unused, reshaped, size_node
from epifuse.backend.graph.operations import Kind, arguments_of, operation_of, shape, value
from epifuse.backend.graph.roles import RowAxes, Unfusable
from epifuse.backend.graph.sizes import ONE, hints
from epifuse.backend.target import Target
from epifuse.ir.graph import REDUCTIONS, Grouping, Program
from epifuse.ir.passes.grouping import MAX_GROUPS
from epifuse.plan.config import Config
from epifuse.torch_compat.backend import GROUPED_MM

aten = torch.ops.aten

_GATHERS = "epifuse_gathers"  # the key that marks an A of `expose_gathers` in a node's metadata
# A gather slows the main loop by about 6%. Beyond this N, that costs more than a copy of the rows.
_MOST_GATHERED_COLUMNS = 4096


@dataclass(frozen=True)
class Grouped(Matmul):
    """A matmul for each group, whose ends are `offsets`. Row i is `a[gather[i]]`, or 0 for -1."""

    offsets: Node | None = None
    gather: Node | None = None

    @property
    def along_k(self) -> bool:
        return value(self.b).dim() == 2

    @property
    def axes(self) -> RowAxes:
        return replace(super().axes, is_fixed=True)

    @property
    def form(self) -> tuple[object, ...]:
        return *super().form, self.offsets, self.gather, self.along_k and self.node

    @property
    def _indices(self) -> list[Node]:
        return [*filter(None, [self.offsets, self.gather])]

    def check(self) -> None:
        arguments, result = arguments_of(self.node), value(self.node)
        if self.offsets is None or value(self.a).dim() != 2 or arguments["bias"] is not None:
            raise Unfusable("its groups divide neither the rows nor K")
        super().check()
        (groups,) = shape(self.offsets)
        if not groups.is_static or groups.hint > MAX_GROUPS:
            raise Unfusable(f"it has more than {MAX_GROUPS} groups, or their number changes")
        if self.sizes[-3] == ONE:
            raise Unfusable("it has only one row")
        # Another grouped matmul of PyTorch's, which may read the result, would need the padding.
        if hints(result.stride())[-2] != self.sizes[-2].hint:
            raise Unfusable("PyTorch pads its rows")

    def library_us(self, plain_us: float) -> float:
        """Return the time of PyTorch's kernel, by the ratios of `epifuse bench grouped`."""
        return 1.1 * plain_us

    def bind(self, program: Program, group: Sequence[Matmul], axes: RowAxes) -> Binding:
        if not self.along_k:
            check_dead_rows(program)
        elif any(node.op in REDUCTIONS for node in program.nodes):
            raise Unfusable("a matmul whose groups divide K takes no reduction")
        grouping = Grouping((int(self.gather is not None),) * len(group), along_k=self.along_k)
        operands = [Argument(node, shape(node)) for each in group for node in (each.a, each.b)]
        indices = [Argument(node, shape(node)) for node in self._indices]
        return Binding(replace(program, grouping=grouping), operands, indices)


def grouped_of(node: Node) -> Grouped | None:
    """Return the Grouped that `node` is, if it is one."""
    if node.target is not GROUPED_MM:
        return None
    arguments = arguments_of(node)
    a, gather = arguments["self"], None
    if a.meta.get(_GATHERS):
        a, (gather,) = a.args[2].args
    return Grouped(node, a, arguments["mat2"], offsets=arguments["offs"], gather=gather)


def expose_gathers(graph: Graph, config: Config) -> None:
    """Rewrite each A that is only `x[index]` to mean what a kernel's gather does.

    To PyTorch, an index of -1 is the last row. To a kernel it is a row of zeros, so the gather also
    takes in a mask that zeroes some rows. Inductor runs the new form as fast as the old.
    """
    matmuls = graph.find_nodes(op="call_function", target=GROUPED_MM)
    for a in dict.fromkeys(node.args[0] for node in matmuls):
        mask, picked = _unmasked(a)
        if not (Target.of(value(a).device, config) and _picks_rows(picked) and _pays_to_gather(a)):
            continue
        source, (index,) = arguments_of(picked).values()
        before, (count, _) = min(a.users), shape(a)
        wrapped = call(before, aten.add.Tensor, index, size_node(before, shape(source)[0].expr))
        index = call(
            before, aten.where.self, call(before, aten.lt.Scalar, index, 0), wrapped, index
        )
        if mask:
            index = _filled(before, index, reshaped(before, mask, (count,)), -1)
        is_missing = reshaped(before, call(before, aten.eq.Scalar, index, -1), (count, ONE))
        rows = _filled(before, call(before, aten.index.Tensor, source, [index]), is_missing, 0)
        rows.meta[_GATHERS] = True
        a.replace_all_uses_with(rows)
        erase_unused([a])


def _unmasked(node: Node) -> tuple[Node | None, Node]:
    """Return the mask and the tensor of a `node` that zeroes some rows, or else None and `node`."""
    if node.target is aten.where.self:
        mask, fill, kept = arguments_of(node).values()
        constant = operation_of(fill)
        is_zero = constant and constant.kind is Kind.FILL and constant.fill == 0
        is_alike = (shape(kept), value(kept).dtype) == (shape(node), value(node).dtype)
        if is_zero and is_alike and shape(mask) == (shape(node)[0], ONE) and len(kept.users) == 1:
            return mask, kept
    return None, node


def _picks_rows(node: Node) -> bool:
    if node.target is not aten.index.Tensor or value(node).dim() != 2:
        return False
    index, *others = arguments_of(node)["indices"]
    is_vector = index is not None and value(index).dim() == 1
    return is_vector and not others and value(index).dtype in (torch.int32, torch.int64)


def _pays_to_gather(a: Node) -> bool:
    """Whether only narrow grouped matmuls read `a`, so that it need never be stored."""
    matmuls = [*filter(None, map(grouped_of, a.users))]
    if len(matmuls) < len(a.users) or any(each.along_k or each.b is a for each in matmuls):
        return False
    sizes = [each.sizes for each in matmuls]
    return all(m.hint for m, _, _ in sizes) and (
        sum(n.hint for _, n, _ in sizes) <= _MOST_GATHERED_COLUMNS
    )


def _filled(before: Node, node: Node, mask: Node, fill: Any) -> Node:
    tensor = value(node)
    constant = call(before, aten.full.default, [], fill, dtype=tensor.dtype, device=tensor.device)
    return call(before, aten.where.self, mask, constant, node)
