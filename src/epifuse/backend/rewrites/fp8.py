"""Runs the three matmuls of each linear layer in fp8. This rewrite changes the graph's results.

| Matmul | A | B |
|---|---|---|
| Forward | The input, by rows | The weight, in squares |
| dgrad | The gradient, by rows | The weight, in squares and in the other orientation |
| wgrad | The gradient, transposed | The input, transposed |

One call makes all the copies of a tensor. The partitioner does not repeat an unknown operator, so
it saves the input's transposed copy in place of the input, except under a checkpoint. The backward
pass quantizes the weight again, so that copy costs no memory and is never stale.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.matmuls import Matmul, matmul_of
from epifuse.backend.forms.recognition import multiplies
from epifuse.backend.graph.edits import call, erase_unused, permuted
from epifuse.backend.graph.fp8_operators import (
    FP8_COPIES,
    FP8_MM,
    copies_text,
    label,
    read_copies,
    source_of,
)
from epifuse.backend.graph.matrices import Matrix, earliest_form
from epifuse.backend.graph.operations import memory_order, shape, value
from epifuse.backend.graph.ordering import number_segments, segment_of
from epifuse.backend.rewrites.fp8_layers import (
    Fp8Request,
    Layer,
    backward_nodes,
    layer_name,
    linear_layers,
    why_other_is_not_fp8,
)
from epifuse.backend.rewrites.saving import is_recomputed
from epifuse.dispatch.args.config_json import config_text
from epifuse.ir.graph import COPY_BLOCK, QuantizedCopy
from epifuse.ir.passes.quantized_copies import BY_ROWS, BY_SQUARES, TRANSPOSED
from epifuse.plan.config import Config

_CHECKPOINT_TAGS: tuple[str, ...] = "recompute", "ac_graph_id"

_Parts = tuple[Node, Node]  # the codes and the scales


class _Side(NamedTuple):
    """An operand of a matmul, or else its transpose."""

    operand: Node
    is_transposed: bool = False

    @property
    def matrix(self) -> Matrix:
        matrix = Matrix.of(self.operand)
        return matrix.transposed if self.is_transposed else matrix

    @property
    def transposed(self) -> "_Side":
        return _Side(self.operand, not self.is_transposed)


class _Copy(NamedTuple):
    """A quantized copy that a matmul needs."""

    side: _Side
    kind: QuantizedCopy
    after: Node | None = None  # a gradient, if the backward pass must make this copy for itself

    @property
    def key(self) -> tuple[Matrix, bool]:
        """What the copies that one call makes have in common."""
        return self.side.matrix, self.after is not None


class _Product(NamedTuple):
    """The fp8 form of a matmul. Its result may be the transpose of the matmul's."""

    matmul: Matmul
    a: _Copy
    b: _Copy
    is_transposed: bool = False


def to_fp8(joint_graph: Graph, config: Config, request: Fp8Request) -> None:
    """Replace the matmuls of the layers that gain, and label every matmul with its precision."""
    backward = backward_nodes(joint_graph)
    layers = linear_layers(joint_graph, backward, request)
    by_node = {layer.matmul.node: layer for layer in layers}
    by_operand = defaultdict(list)
    for layer in layers:
        by_operand[layer.x].append(layer)
        by_operand[layer.weight].append(layer)
    products = []
    for node in filter(multiplies, joint_graph.nodes):
        matmul, found = matmul_of(node), []
        if node in by_node:
            found = [(by_node[node], _forward(by_node[node].matmul))]
        elif matmul and node in backward and node.target is torch.ops.aten.mm.default:
            found = [*_gradients(matmul, by_operand, backward)]
        if not found:
            label(node, layer_name(node), why_other_is_not_fp8(node))
            continue
        # Layers with one input and one width are told apart by autograd's sequence numbers.
        number = node.meta.get("seq_nr")
        layer, product = max(found, key=lambda f: f[0].matmul.node.meta.get("seq_nr") == number)
        label(node, layer.name, layer.why_not_fp8)
        if not layer.why_not_fp8:
            products.append(product)
    _replace(products, config_text(config))


def _forward(matmul: Matmul) -> _Product:
    return _Product(matmul, _Copy(_Side(matmul.a), BY_ROWS), _weight_copy(_Side(matmul.b)))


def _weight_copy(b: _Side, after: Node | None = None) -> _Copy:
    """Return the copy of the (K, N) matrix `b` that has K last. It reads `b` in memory's order."""
    has_k_last = (memory_order(b.operand) == (1, 0)) != b.is_transposed
    return _Copy(b.transposed, BY_SQUARES, after) if has_k_last else _Copy(b, TRANSPOSED, after)


def _gradients(
    matmul: Matmul, by_operand: dict[Matrix, list[Layer]], backward: Collection[Node]
) -> Iterator[tuple[Layer, _Product]]:
    """Yield each layer of which `matmul` may be a gradient, with the fp8 form that it then has.

    Autograd computes a gradient or its transpose, whichever has the layout of the forward operand.
    """
    a, b = _Side(matmul.a), _Side(matmul.b)
    for gradient, saved, is_transposed in (a, b, False), (b.transposed, a.transposed, True):
        if gradient.operand not in backward:
            continue
        rows = shape(gradient.operand)[gradient.is_transposed]
        for layer in by_operand.get(saved.matrix.transposed, ()):
            if layer.weight == saved.matrix.transposed:
                weight = _weight_copy(saved, after=gradient.operand)
                yield layer, _Product(matmul, _Copy(gradient, BY_ROWS), weight, is_transposed)
        for layer in by_operand.get(saved.matrix, ()):
            if layer.x == saved.matrix and rows == layer.matmul.sizes[1]:
                copies = _Copy(a.transposed, TRANSPOSED), _Copy(b, TRANSPOSED)
                yield layer, _Product(matmul, *copies)


def _replace(products: Sequence[_Product], config: str) -> None:
    kinds = defaultdict[tuple[Matrix, bool], dict[QuantizedCopy, None]](dict)
    keys = {copy: copy.key for product in products for copy in (product.a, product.b)}
    for copy, key in keys.items():
        kinds[key][copy.kind] = None
    made: dict[tuple[Matrix, bool], dict[QuantizedCopy, _Parts]] = {}
    replacements = {}
    for matmul, a, b, is_transposed in products:
        node = matmul.node
        for copy in a, b:
            if keys[copy] not in made:
                made[keys[copy]] = _quantize(node, copy, sorted(kinds[keys[copy]]), config)
        left, (codes, scales) = (made[keys[copy]][copy.kind] for copy in (a, b))
        depth = matmul.sizes[-1].hint
        if a.kind is BY_ROWS and b.kind is TRANSPOSED and depth % COPY_BLOCK:  # only B is padded
            codes = call(node, torch.ops.aten.slice.Tensor, codes, 1, 0, depth)
        options = matmul.bias, a.kind.block_rows, value(node).dtype, config
        result = call(node, FP8_MM, *left, codes, scales, *options)
        if is_transposed:  # the nodes that read it may rely on its strides
            result = permuted(node, result, (1, 0))
            contiguous = torch.contiguous_format
            result = call(node, torch.ops.aten.clone.default, result, memory_format=contiguous)
        replacements[node] = result
    for node, result in replacements.items():
        node.replace_all_uses_with(result)
    erase_unused(replacements)


def _quantize(
    before: Node, copy: _Copy, kinds: Sequence[QuantizedCopy], config: str
) -> dict[QuantizedCopy, _Parts]:
    """Add the call that makes all the `kinds` of copies of the matrix that `copy` is of."""
    operand, is_transposed = copy.side
    source = earliest_form(operand, is_transposed)
    if source is None:
        source = permuted(before, earliest_form(operand, is_transposed=False) or operand, (1, 0))
    quantize = call(before, FP8_COPIES, source, copy.after, copies_text(kinds), config)
    parts = [call(before, operator.getitem, quantize, index) for index in range(2 * len(kinds))]
    # A selective checkpoint may save a matmul's result, and still compute its input again.
    if is_recomputed(source) and not (copy.after or is_recomputed(quantize)):
        tags = {key: tag for key, tag in source.meta.items() if key in _CHECKPOINT_TAGS}
        for node in quantize, *parts:
            node.meta.update(tags)
    return dict(zip(kinds, zip(parts[::2], parts[1::2], strict=True), strict=True))


def merge_quantizers(graph: Graph) -> None:
    """After partitioning, leave each matrix one call of `fp8_copies`, which waits for nothing.

    Under a checkpoint, the backward graph quantizes a weight for the forward matmul and for dgrad.
    """
    number_segments(graph)
    calls = defaultdict(list)
    for quantize in graph.find_nodes(op="call_function", target=FP8_COPIES):
        waited_for = quantize.all_input_nodes[1:]
        quantize.update_arg(1, None)
        erase_unused(waited_for)
        calls[Matrix.of(source_of(quantize)), segment_of(quantize)].append(quantize)
    for first, *others in (nodes for nodes in calls.values() if len(nodes) > 1):
        read = [read_copies(quantize) for quantize in (first, *others)]
        kinds = sorted({kind for copies in read for kind in copies})
        merged = call(first, FP8_COPIES, source_of(first), None, copies_text(kinds), first.args[3])
        parts = [call(first, operator.getitem, merged, index) for index in range(2 * len(kinds))]
        for kind, items in (pair for copies in read for pair in copies.items()):
            for item in items:
                is_scales = value(item).dtype is torch.float32
                item.replace_all_uses_with(parts[2 * kinds.index(kind) + is_scales])
            erase_unused(items)
