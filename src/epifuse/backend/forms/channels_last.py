"""Makes a graph's images channels-last before its convolutions are fused.

Inductor converts most convolutional graphs as it lowers them, but it decides by the convolutions
that remain, and a fused kernel must know its layouts earlier. So this pass takes Inductor's
decision for the whole graph, and writes it into the graph: each operand of a convolution gets a
copy, which joins the kernel that computes the operand, and the new strides flow on from there.
cuDNN's convolutions and ours then agree on the layout.
"""

import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.convolutions import (
    is_channels_last,
)
from epifuse.backend.forms.matmuls import matmul_of
from epifuse.backend.graph.aliases import is_view
from epifuse.backend.graph.edits import call, fake_value, permuted
from epifuse.backend.graph.operations import (
    is_tensor,
    memory_order,
    operation_of,
    runs_in_a_library,
    shape,
    value,
)
from epifuse.backend.graph.sizes import hints
from epifuse.torch_compat import OpOverload, tree_map_only
from epifuse.torch_compat.backend import (
    computing_fake_values,
    visible_outputs,
)

aten = torch.ops.aten

_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
_STRIDE_WORDS = ("stride", "resize", "storage", "contiguous")


def convert_to_channels_last(graph: Graph, sources: Collection[Node], saves_copies: bool) -> None:
    """Make the operands of the convolutions `sources` channels-last, and all that follows them.

    With `saves_copies`, the backward pass gets the converted operands too.
    """
    _Conversion(graph, saves_copies).run(sources)


class _Conversion:
    """Converts some convolutions' operands, and updates the fake values that follow from them.

    A *pinned* node needs its operands to have the strides with which it was traced. It gets a copy
    of any operand whose strides have changed.
    """

    def __init__(self, graph: Graph, saves_copies: bool) -> None:
        self._graph, self._saves_copies = graph, saves_copies
        self._pinned: set[Node] = set()
        self._stale: set[Node] = set()
        # A backward graph learns the strides of saved tensors only if they are constants.
        outputs = filter(is_tensor, graph.output_node().all_input_nodes)
        self._kept = {node for node in outputs if not all(size.is_static for size in shape(node))}
        self._kept.update(visible_outputs(graph))
        for node in reversed(graph.nodes):
            if node.op == "call_function" and (
                not _takes_any_strides(node) or (node in self._kept and is_view(node))
            ):
                self._pinned.add(node)
                self._kept.update(node.all_input_nodes)

    def run(self, convolutions: Collection[Node]) -> None:
        for node in [*self._graph.nodes]:
            if node in convolutions:
                self._stale.add(node)
                for operand in node.all_input_nodes:
                    is_image = is_tensor(operand) and value(operand).dim() == 4
                    if is_image and not is_channels_last(operand):
                        self._convert(operand, node)
            if node in self._stale and node not in self._pinned and node.op != "output":
                self._update(node)

    def _convert(self, operand: Node, convolution: Node) -> None:
        """Have the convolution, and the later readers that can, read a channels-last copy."""
        copy = call(convolution, aten.clone.default, operand, memory_format=torch.channels_last)
        for user in [*operand.users]:
            if user.op == "output":
                takes_copy = self._saves_copies and operand not in self._kept
            else:
                takes_copy = user > copy and user not in self._pinned
            if takes_copy:
                user.replace_input_with(operand, copy)
                self._stale.add(user)

    def _update(self, node: Node) -> None:
        """Compute the fake value of `node` again, and pass on any change in its strides."""
        if node.target is aten.view.default:  # the new strides may not allow a view
            node.target = aten.reshape.default
        old = node.meta["val"]
        order = memory_order(node) if is_tensor(node) else ()
        node.meta["val"] = fake_value(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
        if node.target in _CONVOLUTIONS:
            node.meta["val"] = tree_map_only(torch.Tensor, _as_on_a_gpu, node.meta["val"])
        if is_tensor(node) and hints(old.stride()) == hints(value(node).stride()):
            node.meta["val"] = old
            return
        readers = [user for user in node.users if user in self._pinned or user.op == "output"]
        self._stale.update(node.users)
        if node in self._kept and is_tensor(node) and order != memory_order(node):
            after = node.next
            in_memory = permuted(after, node, order)
            copy = call(after, aten.clone.default, in_memory, memory_format=torch.contiguous_format)
            restored = permuted(after, copy, [*map(order.index, range(len(order)))])
            for reader in readers:
                reader.replace_input_with(node, restored)


def _as_on_a_gpu(result: torch.Tensor) -> torch.Tensor:
    """Make a convolution's result channels-last on the meta device, which ignores layouts."""
    if result.device.type != "meta" or result.dim() != 4:
        return result
    with computing_fake_values():
        return result.contiguous(memory_format=torch.channels_last)


def _takes_any_strides(node: Node) -> bool:
    """Whether the node computes the same values, at no extra cost, from operands in any layout."""
    if "unbacked_bindings" in node.meta:  # computing its fake value again would make new symbols
        return False
    if node.target in (operator.getitem, *_CONVOLUTIONS, *_SPLITS):
        return True
    if operation_of(node) or matmul_of(node):
        return True
    if not isinstance(node.target, OpOverload):
        return False
    reads_strides = node.target.is_view or any(word in node.target.name() for word in _STRIDE_WORDS)
    return not (reads_strides or runs_in_a_library(node) or node.is_impure(impure_random=False))
