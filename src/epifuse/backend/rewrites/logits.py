"""Follows the logits of a loss back to their linear layer, and says what happens on the way.

Everything that may happen commutes with the matmul. Rearranging the tokens can be done to the
layer's input instead, and so can a scale. What remains is at most a soft cap.
"""

import enum
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from epifuse.backend.graph.dynamo_nodes import bound, called_name, example, readers
from epifuse.backend.graph.roles import Unfusable
from epifuse.backend.graph.sizes import shape_of
from epifuse.formats.numerics.recipes import VALUE_DTYPES


class Step(enum.Enum):
    """What a node between the linear layer and the loss does to the logits."""

    COPY = enum.auto()  # a cast, or a change of layout
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    INDEX = enum.auto()
    ADD = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    TANH = enum.auto()
    LOG_SOFTMAX = enum.auto()


_NAMES = {
    Step.COPY: "contiguous clone to type type_as float bfloat16 half",
    Step.RESHAPE: "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
    Step.PERMUTE: "transpose permute movedim moveaxis swapaxes swapdims t T mT numpy_T",
    Step.INDEX: "getitem",
    Step.ADD: "add add_ iadd",
    Step.MULTIPLY: "mul mul_ imul",
    Step.DIVIDE: "div div_ truediv itruediv",
    Step.TANH: "tanh tanh_",
    Step.LOG_SOFTMAX: "log_softmax",
}
_STEPS = {name: step for step, names in _NAMES.items() for name in names.split()}
_ARITHMETIC = {Step.ADD, Step.MULTIPLY, Step.DIVIDE, Step.TANH}


@dataclass
class Logits:
    """The logits at one point on their way to the loss.

    Attributes:
        nodes: The linear layer, and then each node up to this point.
        class_axis: Which of the last node's dimensions has the classes.
        rearranged: The nodes that move or select tokens, with the step that each is.
        inner_factors: The numbers that multiply the logits before any tanh, with exponents of 1 or
            -1. A symbolic number is a node.
        outer_factors: Those that multiply the tanh, or None if there is no tanh.
        returned: The one of `nodes` that the graph returns, if any. It holds the logits that the
            loss takes, for all the layer's tokens and in their order.
    """

    x: Node
    weight: Node
    bias: Node | None
    is_weight_transposed: bool
    nodes: list[Node]
    class_axis: int
    rearranged: list[tuple[Node, Step]] = field(default_factory=list)
    inner_factors: list[tuple[Any, int]] = field(default_factory=list)
    outer_factors: list[tuple[Any, int]] | None = None
    is_normalized: bool = False  # whether they have been through `log_softmax`
    returned: Node | None = None

    @property
    def operands(self) -> list[Node]:
        return [self.x, self.weight, *filter(None, [self.bias])]


def path_to(end: Node) -> list[Node]:
    """Return the nodes from a linear layer to `end`, or none if no layer comes shortly before it.

    One of them may be a node that cannot be fused, so that `follow` can name it.
    """
    path, unknown = [end], 0
    while not _is_linear(node := path[0]):
        unknown += called_name(node) not in _STEPS
        tensors = [item for item in node.all_input_nodes if _is_floating(example(item))]
        if unknown > 1 or not tensors:
            return []
        path.insert(0, max(tensors, key=lambda item: example(item).dim()))
    return path


def _is_linear(node: Node) -> bool:
    is_matmul = called_name(node) in ("linear", "matmul", "mm") and "out" not in node.kwargs
    return is_matmul and _is_floating(example(node)) and example(node).dim() > 0


def _is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_nested


def follow(path: list[Node]) -> Logits:
    """Return the logits at the end of `path`. Raises `Unfusable` if no fused loss fits."""
    linear = path[0]
    is_matmul = called_name(linear) != "linear"
    arguments = bound(linear, "input", "weight", "bias")
    weight = arguments.get("weight") or arguments.get("other") or arguments["mat2"]
    x, bias = arguments["input"], arguments.get("bias")
    if example(weight).dim() != 2 or example(x).dim() < 2:
        raise Unfusable("it does not multiply a batch of tokens by one matrix")
    logits = Logits(x, weight, None, is_matmul, [linear], example(linear).dim() - 1)
    if bias is not None:
        _add_bias(logits, bias)
    for node in path[1:]:
        _advance(logits, node)
        logits.nodes.append(node)
    for position, node in enumerate(path):
        others = [reader for reader in readers(node) if reader.op != "output"]
        if len(others) > 1:
            raise Unfusable("something else reads its logits")
        if len(others) < len(readers(node)):
            _take_return(logits, position)
    return logits


def _take_return(logits: Logits, position: int) -> None:
    """Note that the graph returns the node at that position among `logits.nodes`."""
    steps = [_STEPS.get(called_name(node) or "") for node in logits.nodes]
    before, after, node = {*steps[: position + 1]}, {*steps[position + 1 :]}, logits.nodes[position]
    is_whole = not before & {Step.PERMUTE, Step.INDEX} and example(node).is_contiguous()
    is_final = Step.LOG_SOFTMAX not in before and not after & _ARITHMETIC
    if logits.returned or not (is_whole and is_final):
        raise Unfusable("the graph returns its logits in another form than the loss takes")
    logits.returned = node


def _advance(logits: Logits, node: Node) -> None:
    """Update `logits` for the next node."""
    name, source = called_name(node), logits.nodes[-1]
    step, before, after = _STEPS.get(name or ""), example(source), example(node)
    others = [argument for argument in node.args if argument is not source]
    is_first_argument = node.args[:1] == (source,) and len(others) == len(node.args) - 1
    is_binary = len(node.args) == 2 and len(others) == 1 and not node.kwargs
    is_fusable = False
    if after.dtype not in VALUE_DTYPES or after.device != before.device or "out" in node.kwargs:
        pass
    elif step in (Step.ADD, Step.MULTIPLY) or (step is Step.DIVIDE and is_first_argument):
        is_fusable = is_binary and _take_arithmetic(logits, step, others[0])
    elif step is Step.TANH:
        is_fusable = logits.outer_factors is None and not logits.is_normalized
        logits.outer_factors = []
    elif step is Step.LOG_SOFTMAX:
        dim = bound(node, "input", "dim").get("dim")
        is_fusable = isinstance(dim, int) and dim % before.dim() == logits.class_axis
        logits.is_normalized = True
    elif step is Step.COPY:
        is_fusable = is_first_argument
    elif step and is_first_argument:
        is_fusable = _take_rearrangement(logits, step, node)
    if not is_fusable:
        raise Unfusable(f"its logits go through `{name or node.name}` before the loss")


def _take_arithmetic(logits: Logits, step: Step, operand: Any) -> bool:
    if logits.is_normalized:
        return False
    if step is Step.ADD:
        is_plain = not (logits.bias or logits.inner_factors) and logits.outer_factors is None
        if is_plain and isinstance(example(operand), torch.Tensor):
            _add_bias(logits, operand)
        return logits.bias is operand and is_plain
    is_number = isinstance(operand, int | float) and operand != 0 and math.isfinite(operand)
    if not (is_number or isinstance(example(operand), torch.SymFloat)):
        return False
    factors = logits.inner_factors if logits.outer_factors is None else logits.outer_factors
    factors.append((operand, -1 if step is Step.DIVIDE else 1))
    return True


def _add_bias(logits: Logits, bias: Node) -> None:
    sizes = shape_of(example(logits.nodes[-1]))
    if shape_of(example(bias)) != sizes[-1:] or logits.class_axis != len(sizes) - 1:
        raise Unfusable("its bias does not have one entry for each class")
    logits.bias = bias


def _take_rearrangement(logits: Logits, step: Step, node: Node) -> bool:
    """Note a node that moves or selects tokens. Returns False if it mixes up the classes."""
    source = example(logits.nodes[-1])
    before, after = shape_of(source), shape_of(example(node))
    logits.rearranged.append((node, step))
    if step is Step.PERMUTE:
        axis = _permuted_axis(node, len(before), logits.class_axis)
        logits.class_axis = axis or 0
        return axis is not None
    was_last, logits.class_axis = logits.class_axis == len(before) - 1, len(after) - 1
    if not was_last or before[-1:] != after[-1:]:
        return False
    if step is Step.INDEX:
        return _keeps_last_axis(node.args[1], len(before))
    return bool(example(node).dtype == source.dtype)  # `view` can also reinterpret the bits


def _permuted_axis(node: Node, rank: int, axis: int) -> int | None:
    """Return where `node` puts the dimension `axis`, by running it on a probe."""
    if len(node.all_input_nodes) > 1:
        return None
    probe = torch.empty([1 + (dim == axis) for dim in range(rank)], device="meta")
    args, kwargs = map_arg((node.args, node.kwargs), lambda _: probe)
    target: Any = (
        getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    )
    return int(target(*args, **kwargs).shape.index(2))


def _keeps_last_axis(index: Any, rank: int) -> bool:
    """Whether `index` takes a view that has all of the last dimension, as its last."""
    items = [*index] if isinstance(index, tuple) else [index]
    if not all(item in (None, ...) or type(item) in (slice, int) for item in items):
        return False
    indexed = sum(item not in (None, ...) for item in items)
    return items[-1:] == [slice(None)] or (indexed < rank and ... not in items[:-1])
