"""Finds a graph's linear layers, and decides which of them run in fp8.

The decision never depends on the number of tokens, so a layer has one precision at every length.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.matmuls import Matmul, matmul_of
from epifuse.backend.graph.matrices import Matrix
from epifuse.backend.graph.operations import (
    CAST,
    Kind,
    arguments_of,
    name_of,
    operation_of,
    operator_name,
    producing_call,
    runs_in_a_library,
    shape,
    users,
    users_through_views,
    value,
)
from epifuse.backend.rewrites.snapshots import SNAPSHOT
from epifuse.formats.numerics.dtypes import FP8, dtype_name
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.ir.graph import COPY_BLOCK
from epifuse.torch_compat.backend import input_position

_NO_LINEAR_LAYER = "it is not a linear layer's"
_OWN_CALL = "it is a call of epifuse's own, and a layer of ef.nn needs its own precision='fp8'"
_HEAD_OR_ROUTER = "it is an output head or a router"
_TOO_SMALL = "it is too small to gain"

# Below these sizes of a weight, quantizing takes longer than fp8 saves.
_LEAST_SIDE, _LEAST_ELEMENTS = 256, 512 * 512
_ALIGNMENT = 16  # TMA needs rows of codes that are a multiple of 16 bytes long
# A last layer with this many outputs, or this many for each input, computes a vocabulary's logits.
_VOCABULARY, _VOCABULARY_PER_INPUT = 30_000, 12
_HEAD_NAMES = frozenset(["lm_head", "head", "embed_out", "classifier", "score", "router"])
# These operators compare the elements of a row, which magnifies their errors.
_COMPARISONS = frozenset(
    ["softmax", "log_softmax", "logsumexp", "topk", "sort", "argmax", "max", "amax"]
)
_MODULE_NAME = re.compile(r"[A-Za-z]\w*(?:\W+\d+)*(?=\W*$)")  # the last name, with any indices
_WRAPPED_LAYER = re.compile(r"\W+(base_layer|default)\W*$")  # as peft names its parts


class Fp8Request(NamedTuple):
    """Which of a graph's layers the caller wants in fp8."""

    # A caller who names a route wants it to run, even where it gains nothing.
    includes_small: bool
    # The positions of the weights among the graph's inputs, or None for all of them.
    weights: tuple[int, ...] | None = None


class Layer(NamedTuple):
    """A forward matmul whose B is a weight."""

    matmul: Matmul
    x: Matrix  # (tokens, K)
    weight: Matrix  # (K, N)
    name: str
    why_not_fp8: str | None


def backward_nodes(graph: Graph) -> set[Node]:
    """Return the nodes that depend on a gradient. An inference graph has none."""
    nodes = {node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name}
    for node in graph.nodes:
        if not nodes.isdisjoint(node.all_input_nodes):
            nodes.add(node)
    return nodes


def linear_layers(graph: Graph, backward: Collection[Node], request: Fp8Request) -> list[Layer]:
    """Return the layers of a joint or inference graph, in its order."""
    forward = [node for node in graph.nodes if node not in backward]
    compared, multiplied = _compared(forward), _multiplied(forward)
    layers = []
    for matmul in filter(None, map(matmul_of, forward)):
        if value(matmul.node).dim() != 2 or not (parameter := _parameter(matmul.b)):
            continue
        name, (depth, width) = layer_name(matmul.node), (size.hint for size in shape(matmul.b))
        is_vocabulary = width >= min(_VOCABULARY, _VOCABULARY_PER_INPUT * depth)
        # LoRA's B is as wide for its depth as a vocabulary is.
        is_adapter = depth < COPY_BLOCK or name.startswith("lora_")
        is_head = is_vocabulary and not is_adapter and matmul.node not in multiplied
        if is_head or matmul.node in compared or name in _HEAD_NAMES or _is_looked_up(parameter):
            reason: str | None = _HEAD_OR_ROUTER
        else:
            reason = _why_unsupported(matmul, parameter, request)
        layers.append(Layer(matmul, Matrix.of(matmul.a), Matrix.of(matmul.b), name, reason))
    return layers if request.includes_small else _without_small(layers)


def why_other_is_not_fp8(node: Node) -> str | None:
    """Return the reason for a matmul that belongs to no Layer, or None if it is in fp8 already."""
    call = producing_call(node)
    if call.target is not torch.ops.epifuse.matmul.default:
        return _NO_LINEAR_LAYER
    operands, *_ = arguments_of(call).values()
    return None if all(value(operand).dtype in FP8 for operand in operands) else _OWN_CALL


def layer_name(node: Node) -> str:
    """Return the last name in the path of the innermost module that ran `node`, or ""."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = re.sub(r"\._modules\b", "", paths[-1]) if paths else ""
    found = _MODULE_NAME.search(_WRAPPED_LAYER.sub("", path))
    return re.sub(r"\W+", ".", found[0]) if found else ""


def _parameter(operand: Node) -> Node | None:
    """Return the input matrix of which `operand` is a view or a cast, if there is one."""
    node = operand
    while node.op != "placeholder":
        operation = operation_of(node)
        is_view = operation and operation.kind.is_view and operation.kind is not Kind.EXPAND
        if not is_view and node.target not in (CAST, SNAPSHOT, torch.ops.aten.clone.default):
            return None
        node = node.all_input_nodes[0]
    return node if value(node).dim() == 2 and value(node).dtype in VALUE_DTYPES else None


def _why_unsupported(matmul: Matmul, parameter: Node, request: Fp8Request) -> str | None:
    sizes, dtype, position = shape(matmul.b), value(matmul.node).dtype, input_position(parameter)
    if request.weights is not None and position not in (None, *request.weights):
        return "it is outside the accelerated blocks"
    if not all(size.is_static for size in sizes):
        return "the sizes of its weight change from call to call"
    if min(size.hint for size in sizes) < COPY_BLOCK or shape(matmul.a)[0].expr == 0:
        return _TOO_SMALL
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it is in {dtype_name(dtype)}, and fp8 replaces only 16 bits, as under autocast"
    if any(size.hint % _ALIGNMENT for size in sizes):
        return f"the sizes of its weight are not multiples of {_ALIGNMENT}"
    if (matmul.alpha, matmul.beta) != (1, 1):
        return "it has an `alpha` or a `beta`"
    return None


def _without_small(layers: Sequence[Layer]) -> list[Layer]:
    """Leave the small layers in 16 bits. Those with one input share its copies, so they add up."""
    widths = Counter[Matrix]()
    for layer in layers:
        widths[layer.x] += 0 if layer.why_not_fp8 else layer.matmul.sizes[1].hint

    def is_small(layer: Layer) -> bool:
        width, depth = widths[layer.x], layer.matmul.sizes[2].hint
        return min(width, depth) < _LEAST_SIDE or width * depth < _LEAST_ELEMENTS

    return [
        layer._replace(why_not_fp8=layer.why_not_fp8 or _TOO_SMALL) if is_small(layer) else layer
        for layer in layers
    ]


def _is_looked_up(parameter: Node) -> bool:
    """Whether the parameter is an embedding's table too."""
    return any(operator_name(user) == "embedding" for user in users_through_views(parameter))


def _compared(forward: Sequence[Node]) -> set[Node]:
    """Return the nodes whose elements reach a softmax or a top-k through pointwise work alone."""
    compared: set[Node] = set()
    for node in reversed(forward):
        for user in users(node):
            call, operation = producing_call(user), operation_of(user)
            passes_on = operation and operation.kind is not Kind.REDUCTION
            if name_of(call) in _COMPARISONS or (passes_on and user in compared):
                compared.add(node)
    return compared


def _multiplied(forward: Sequence[Node]) -> set[Node]:
    """Return the nodes on which a later matmul or attention of the forward pass depends."""
    multiplied: set[Node] = set()
    for node in reversed(forward):
        if node in multiplied or runs_in_a_library(node):
            multiplied.update(node.all_input_nodes)
    return multiplied
