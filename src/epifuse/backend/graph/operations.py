"""Classifies the nodes of an ATen graph by the part that they could play in an epilogue."""

import enum
import math
import operator
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from epifuse.backend.graph.sizes import Shape, hints, shape_of
from epifuse.torch_compat import OpOverload, schema_of

aten, prims = torch.ops.aten, torch.ops.prims


class Kind(enum.Enum):
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    EXPAND = enum.auto()
    SLICE = enum.auto()  # a view of some positions along `dim`
    JOIN = enum.auto()  # a new tensor, whose positions along `dim` come from several operands
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    FILL = enum.auto()  # a constant
    LOOKUP = enum.auto()  # `table[indices]`

    @property
    def is_whole_view(self) -> bool:
        """Whether the result is a view that shows all of its operand."""
        return self in (Kind.RESHAPE, Kind.PERMUTE, Kind.EXPAND)

    @property
    def is_view(self) -> bool:
        return self.is_whole_view or self is Kind.SLICE


CAST = prims.convert_element_type.default

_NAMES = {
    Kind.RESHAPE: ("reshape", "view", "_unsafe_view", "squeeze", "unsqueeze", "alias"),
    Kind.PERMUTE: ("permute",),
    Kind.EXPAND: ("expand",),
    Kind.SLICE: ("slice", "select", "split", "split_with_sizes", "unbind"),
    Kind.JOIN: ("cat", "slice_scatter", "select_scatter"),
    Kind.POINTWISE: ("clone", "gelu", "gelu_backward", "silu", "silu_backward"),
    Kind.REDUCTION: ("sum", "mean", "amax", "amin", "var", "var_mean", "logsumexp"),
    Kind.FILL: ("full", "scalar_tensor"),
    Kind.LOOKUP: ("index",),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}
_STEP_FUNCTIONS = frozenset(
    [
        *("eq", "ne", "lt", "le", "gt", "ge", "isinf"),
        *("floor", "ceil", "round", "trunc", "floor_divide", "remainder", "fmod"),
    ]
)
# Inductor calls a library for these operators, so their operands must be in memory.
_LIBRARY_WORDS = ("mm", "convolution", "attention", "sort", "topk", "histc")


class Operation(NamedTuple):
    """A node that an epilogue may be able to compute.

    An operator with several results has an Operation for each `getitem` node, and none of its own.
    """

    kind: Kind
    target: OpOverload
    arguments: dict[str, Any]  # by name, in the schema's order, with defaults filled in
    item: int | None  # which of several results this is

    @property
    def operands(self) -> list[Node]:
        """The distinct tensors that the operator reads."""
        nodes = (node for argument in self.arguments.values() for node in nodes_in(argument))
        return [node for node in dict.fromkeys(nodes) if is_tensor(node)]

    @property
    def is_discontinuous(self) -> bool:
        """Whether the smallest change in an operand can change the result by a whole step."""
        name = self.target.overloadpacket.__name__
        is_to_integer = self.target is CAST and not self.arguments["dtype"].is_floating_point
        return name in _STEP_FUNCTIONS or is_to_integer or bool(self.arguments.get("rounding_mode"))

    def call_arguments(
        self, convert: Callable[[str, Any], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and the keyword arguments, each as `convert(name, argument)`."""
        args, kwargs = [], {}
        for formal in schema_of(self.target).arguments:
            if not formal.kwarg_only:
                args.append(convert(formal.name, self.arguments[formal.name]))
            elif formal.name != "memory_format":  # an epilogue lays out only what it stores
                kwargs[formal.name] = convert(formal.name, self.arguments[formal.name])
        return args, kwargs

    @property
    def fill(self) -> Any:
        """The value of a constant."""
        return self.arguments.get("fill_value", self.arguments.get("s"))

    @property
    def dims(self) -> list[int]:
        """The dimensions of the first operand that are sliced, joined or reduced."""
        rank, dim = value(self.operands[0]).dim(), self.arguments.get("dim")
        chosen = [dim] if isinstance(dim, int) else dim or range(rank)
        return sorted(axis % rank for axis in chosen) if rank else []


def operation_of(node: Node) -> Operation | None:
    """Return the node's Operation, or None if no epilogue can compute the node."""
    if not is_tensor(node):
        return None
    call, item = node.args if node.target is operator.getitem else (node, None)
    assert isinstance(call, Node)
    kind = _kind_of(call.target)
    return kind and Operation(kind, call.target, arguments_of(call), item)  # type: ignore[arg-type]


def _kind_of(target: Any) -> Kind | None:
    if target is CAST:
        return Kind.POINTWISE
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return None
    if target is aten.view.dtype or schema_of(target).is_mutable:
        return None
    if torch.Tag.pointwise in target.tags:
        return None if torch.Tag.nondeterministic_seeded in target.tags else Kind.POINTWISE
    return _KINDS.get(target.overloadpacket.__name__)


def arguments_of(node: Node) -> dict[str, Any]:
    """Return all the arguments of an operator's call by name."""
    formals = schema_of(node.target).arguments  # type: ignore[arg-type]
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
    return {formal.name: given.get(formal.name, formal.default_value) for formal in formals}


def nodes_in(argument: Any) -> list[Node]:
    items = argument if isinstance(argument, list | tuple) else [argument]
    return [item for item in items if isinstance(item, Node)]


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_forward(node: Node) -> bool:
    """Whether a node of a joint graph belongs to the forward pass."""
    return node.meta.get("partitioner_tag") == "is_forward"


def value(node: Node) -> torch.Tensor:
    """Return the fake tensor that stands for the node's value."""
    return node.meta["val"]  # type: ignore[no-any-return]


def shape(node: Node) -> Shape:
    return shape_of(value(node))


def memory_order(node: Node) -> tuple[int, ...]:
    """Return the node's dimensions from the outermost in memory to the innermost."""
    sizes, strides = hints(value(node).shape), hints(value(node).stride())
    long = [dim for dim, size in enumerate(sizes) if size > 1]
    by_stride = iter(sorted(long, key=lambda dim: -strides[dim]))
    return tuple(next(by_stride) if dim in long else dim for dim in range(len(sizes)))


def element_count(node: Node) -> int:
    """Return how many distinct elements the node had in the traced call. Broadcasts count once."""
    sizes, strides = hints(value(node).shape), hints(value(node).stride())
    return math.prod(size for size, stride in zip(sizes, strides, strict=True) if stride)


def size_bytes(node: Node) -> int:
    return element_count(node) * value(node).dtype.itemsize


def users(node: Node) -> Iterator[Node]:
    """Yield the nodes that read the node's elements. An Operation's `getitem`s stand for it."""
    for user in node.users:
        if _kind_of(user.target) and not is_tensor(user):
            yield from user.users
        elif user.target is not aten.sym_size.int:
            yield user


def users_through_views(node: Node) -> Iterator[Node]:
    """Yield the users of the node and of its whole views, apart from those views."""
    for user in users(node):
        if (kind := _kind_of(user.target)) and kind.is_whole_view:
            yield from users_through_views(user)
        else:
            yield user


def viewed(node: Node) -> Node:
    """Follow whole views back from `node`, and return the node that holds the elements."""
    while (kind := _kind_of(node.target)) and kind.is_whole_view:
        node = node.all_input_nodes[0]
    return node


def producing_call(node: Node) -> Node:
    """Return the call whose result a `getitem` node selects, or else the node itself."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def runs_in_a_library(node: Node) -> bool:
    """Whether the node is a kernel of its own, such as a matmul, attention or a custom operator."""
    if not isinstance(node.target, OpOverload):
        return callable(node.target) and hasattr(node.target, "namespace")  # a higher-order one
    name = node.target.overloadpacket.__name__
    is_builtin = node.target.namespace in ("aten", "prims")
    return not is_builtin or any(
        word in name.split("_") or name.endswith(word) for word in _LIBRARY_WORDS
    )


def needs_memory(node: Node, apart_from: Container[Node] = ()) -> bool:
    """Whether Inductor stores the node: for a library's kernel, for pooling or as an output."""
    readers = (user for user in users_through_views(node) if user not in apart_from)
    return any(
        reader.op == "output" or runs_in_a_library(reader) or "_pool" in str(reader.target)
        for reader in readers
    )


def operator_name(node: Node) -> str:
    """Return the name of the node's operator without its overload, or "" if it calls none."""
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def name_of(node: Node) -> str:
    """Return the name of the operator that the user called, of which the node may be a part."""
    target = node.meta.get("original_aten", node.target)
    name = getattr(getattr(target, "overloadpacket", target), "__name__", str(target))
    return "cast" if name in ("_to_copy", "convert_element_type") else name.lstrip("_")
