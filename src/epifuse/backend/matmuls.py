"""`Matmul`, a node of an ATen graph around which a fused kernel can be built."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from epifuse.backend.operations import arguments_of, shape, value
from epifuse.backend.roles import Roles, RowAxes, Rows, Unfusable, row_roles
from epifuse.backend.sizes import ONE, Shape, Size
from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.routes.select import allows_tf32

aten = torch.ops.aten

# The names of the arguments that are A and B.
_OPERAND_NAMES = {
    aten.mm.default: ("self", "mat2"),
    aten.bmm.default: ("self", "mat2"),
    aten.addmm.default: ("mat1", "mat2"),
    aten.baddbmm.default: ("batch1", "batch2"),
}


class Argument(NamedTuple):
    """A tensor that a fused call takes: `node`, with some of its dimensions split into `sizes`."""

    node: Node
    sizes: Shape


@dataclass(frozen=True)
class Matmul:
    """The node `node`, whose value is `alpha * (a @ b) + beta * bias`, for each of a batch."""

    node: Node
    a: Node
    b: Node
    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1

    @property
    def roles(self) -> Roles:
        return (*row_roles(shape(self.node)[:-1]), None)

    @property
    def sizes(self) -> Shape:
        """Any batch size, and then M, N and K."""
        return (*shape(self.node), shape(self.a)[-1])

    @property
    def inputs(self) -> list[Node]:
        return [self.a, self.b, *filter(None, [self.bias])]

    def check(self) -> None:
        """Raise `Unfusable` unless a fused kernel can compute this matmul."""
        dtype = value(self.node).dtype
        if not all(size.hint for size in self.sizes):
            raise Unfusable("it is empty, or a size depends on a tensor's values")
        if not self.sizes[-2].is_static:
            raise Unfusable("its number of columns changes from call to call")
        if isinstance(self.alpha, Node) or isinstance(self.beta, Node):
            raise Unfusable("its scale changes from call to call")
        if dtype is torch.float32 and not allows_tf32():
            raise Unfusable("it is in float32, and PyTorch's precision setting forbids TF32")
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise Unfusable(f"it is in {dtype_name(dtype)}")

    def operands(self, axes: RowAxes) -> list[Argument]:
        """Return A and B, over the leading `axes`. B is broadcast along those that divide M."""
        *batch, rows, _ = ([*map(size_of, dim)] for dim in axes.split(shape(self.node), self.roles))
        batch_sizes = [size for dim in batch for size in dim]
        broadcast = [ONE] * (len(rows) - 1) if batch else []
        return [
            Argument(self.a, (*batch_sizes, *rows, self.sizes[-1])),
            Argument(self.b, (*batch_sizes, *broadcast, *shape(self.b)[-2:])),
        ]


def size_of(axis: Rows | Size) -> Size:
    return axis.size if isinstance(axis, Rows) else axis


def matmul_of(node: Node) -> Matmul | None:
    """Return the Matmul that `node` is, if it is one."""
    if node.op != "call_function" or node.target not in _OPERAND_NAMES:
        return None
    arguments, names = arguments_of(node), _OPERAND_NAMES[node.target]
    a, b = (arguments[name] for name in names)
    if "self" in names:
        return Matmul(node, a, b)
    # With a `beta` of 0, PyTorch ignores the bias, even a NaN in it.
    bias = None if arguments["beta"] == 0 else arguments["self"]
    return Matmul(node, a, b, bias, arguments["alpha"], arguments["beta"])
