"""A weight gradient that runs as its transpose, so that it can share an A with its neighbours.

The weight gradients of Q, K and V all have the layer's input as B. A kernel can only share A.
"""

from dataclasses import dataclass

import torch

from epifuse.backend.forms.fp8 import Fp8Matmul
from epifuse.backend.forms.matmuls import Argument, Matmul, size_of
from epifuse.backend.graph.operations import shape
from epifuse.backend.graph.roles import Roles, RowAxes, row_roles
from epifuse.backend.graph.sizes import Shape


@dataclass(frozen=True)
class Transposed(Matmul):
    """The node `b @ a`, which runs as `a.T @ b.T` and stores its results transposed."""

    @classmethod
    def of(cls, matmul: Matmul) -> Matmul | None:
        """Return the transpose of `matmul`, if that is a plain or an fp8 weight gradient."""
        if isinstance(matmul, Fp8Matmul):
            return matmul.transposed()
        is_plain = matmul.node.target is torch.ops.aten.mm.default
        if not (is_plain and matmul.sums_over_tokens and matmul.sizes[0].is_static):
            return None
        return cls(matmul.node, matmul.b, matmul.a)

    @property
    def roles(self) -> Roles:
        return (None, *row_roles(shape(self.node)[1:]))

    @property
    def accumulator_order(self) -> tuple[int, ...]:
        return 1, 0

    @property
    def sizes(self) -> Shape:
        return (*shape(self.node)[::-1], shape(self.a)[0])

    def operands(self, axes: RowAxes) -> list[Argument]:
        _, rows = axes.split(shape(self.node), self.roles)
        return [
            Argument(self.a, (self.sizes[-1], *map(size_of, rows)), (*range(1, len(rows) + 1), 0)),
            Argument(self.b, shape(self.b), (1, 0)),
        ]
