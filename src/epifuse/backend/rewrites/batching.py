"""Runs a graph's many small, independent kernels as a few, through the `_foreach_` operators.

A launch takes the host longer than such a kernel takes the GPU. Inductor generates one kernel for
all the tensors of a `_foreach_` call. Three kinds of work are batched:

- The casts of inputs, such as weights under autocast. A batch runs in the place of its first.
- The results that nothing else reads, such as the casts of those weights' gradients, and pointwise
  work on small tensors. A batch runs in the place of its last.
- The updates of small inputs, such as running statistics. These too run in the place of the last.
"""

import operator
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from epifuse.backend.forms.convolutions import is_channels_last
from epifuse.backend.graph.aliases import is_view, storages
from epifuse.backend.graph.edits import call, hoist, sink
from epifuse.backend.graph.memory import Headroom, is_library_result, storage_bytes
from epifuse.backend.graph.operations import (
    CAST,
    Kind,
    is_tensor,
    needs_memory,
    operation_of,
    operator_name,
    shape,
    size_bytes,
    users_through_views,
    value,
)
from epifuse.backend.graph.ordering import number_segments, segment_of
from epifuse.backend.target import Target
from epifuse.plan.config import Config
from epifuse.torch_compat.backend import FOREACH_COPY, FOREACH_COPY_IN_PLACE

aten = torch.ops.aten

# Triton's time to compile a kernel grows faster than the number of tensors in it.
_MIN_COUNT, _MAX_COUNT = 3, 24
# The most that one cast may write, and that a batch may. A larger kernel hides its own launch.
_CAST_BYTES, _BATCH_BYTES = 10 * 2**20, 32 * 2**20
# The size of a tensor whose life may be lengthened at will.
_SMALL_BYTES = 2**16
_COPIES = (CAST, aten.clone.default)
_UPDATE = aten.copy_.default
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def batch_small_kernels(graph: Graph, config: Config) -> None:
    """Replace the small values and updates that would each be a kernel with `_foreach_` calls."""
    number_segments(graph)
    for batch, place in _value_batches(graph, config):
        _compute_together(batch, place)
    for batch in _batches(_private_updates(graph, config), _only_copies_between):
        states, sources = zip(*(update.args[:2] for update in batch), strict=True)
        call(batch[-1], FOREACH_COPY_IN_PLACE, [*states], [*sources])
        for update in batch:
            graph.erase_node(update)


def _value_batches(graph: Graph, config: Config) -> list[tuple[list[Node], Node]]:
    """Return each batch of casts or results, and the member in whose place it is to run."""
    early, late = [], {}  # `late` has the bytes that each of its nodes reads
    for node in graph.nodes:
        if not _is_static(node, _CAST_BYTES) or not Target.of(value(node).device, config):
            continue
        origin = _origin_of_cast(node)
        if origin and origin.op == "placeholder" and _may_run_early(node):
            early.append(node)
        elif (read_bytes := _bytes_held_until_late(node, origin)) is not None:
            late[node] = read_bytes
    if max(len(early), len(late)) < _MIN_COUNT:
        return []
    headroom = Headroom(graph)

    def fits_early(batch: list[Node], node: Node) -> bool:
        return _joins(batch, node) and headroom.take(size_bytes(node), batch[0], node)

    def fits_late(batch: list[Node], node: Node) -> bool:
        # Operands stand in for their results until the batch runs, and then both exist. Inductor
        # may put that off until the graph's end.
        spare_bytes = min(headroom.at(node), headroom.at(graph.output_node()))
        held_bytes = sum(late[member] for member in batch)
        return _joins(batch, node) and held_bytes <= max(spare_bytes, _SMALL_BYTES)

    return [
        *((batch, batch[0]) for batch in _batches(early, fits_early)),
        *((batch, batch[-1]) for batch in _batches(late, fits_late)),
    ]


def _batches(nodes: Iterable[Node], fits: Callable[[list[Node], Node], bool]) -> list[list[Node]]:
    """Divide `nodes` into runs on one device. `fits` says whether a run may take the next node."""
    batches: list[list[Node]] = []
    latest: dict[torch.device, list[Node]] = {}
    for node in nodes:
        batch = latest.get(value(node).device, [])
        if not (0 < len(batch) < _MAX_COUNT and fits(batch, node)):
            batch = latest[value(node).device] = []
            batches.append(batch)
        batch.append(node)
    return [batch for batch in batches if len(batch) >= _MIN_COUNT]


def _is_static(node: Node, most_bytes: int) -> bool:
    """Whether the node has elements and a constant layout, within `most_bytes` of memory."""
    if not is_tensor(node) or value(node).layout != torch.strided:
        return False
    tensor = value(node)
    numbers = (*tensor.shape, *tensor.stride(), tensor.untyped_storage().nbytes())
    is_constant = all(type(number) is int for number in numbers)
    return is_constant and tensor.numel() > 0 and numbers[-1] <= most_bytes


def _origin_of_cast(node: Node) -> Node | None:
    """If `node` is a cast or a change of layout that is stored, return the tensor that it reads."""
    if node.target not in _COPIES or value(node).dtype not in _FLOATS or not needs_memory(node):
        return None
    origin = node.all_input_nodes[0]
    while origin.target in _COPIES or _kind_of(origin) in (Kind.RESHAPE, Kind.PERMUTE):
        # A step with another reader may be stored, even by the same batch.
        if len(origin.users) > 1 or origin.all_input_nodes[1:]:
            return None
        origin = origin.all_input_nodes[0]
    is_plain = _is_static(origin, 2 * _CAST_BYTES) and value(origin).dtype in _FLOATS
    return origin if is_plain and value(origin).numel() == value(node).numel() else None


def _kind_of(node: Node) -> Kind | None:
    operation = operation_of(node)
    return operation.kind if operation else None


def _may_run_early(cast: Node) -> bool:
    """Whether the cast is kept to the end anyway or is small, and has its final layout."""
    readers = [*users_through_views(cast)]
    is_convolved = any("convolution" in operator_name(reader) for reader in readers)
    if is_convolved and value(cast).dim() == 4 and not is_channels_last(cast):
        return False  # Inductor may yet choose another layout
    return size_bytes(cast) <= _SMALL_BYTES or any(reader.op == "output" for reader in readers)


def _bytes_held_until_late(node: Node, origin: Node | None) -> int | None:
    """If `node` is only returned and may be computed later, return the bytes that it reads."""
    if _kind_of(node) is not Kind.POINTWISE or value(node).is_complex():
        return None
    if {reader.op for reader in users_through_views(node)} != {"output"}:
        return None
    if origin and is_library_result(origin) and storage_bytes(origin) <= size_bytes(node):
        return storage_bytes(origin)
    steps = _steps_to(node, value(node).device)
    if steps is None:
        return None
    read = (step for step in steps if step.op == "placeholder" or is_library_result(step))
    return sum(map(storage_bytes, read))


def _joins(batch: list[Node], node: Node) -> bool:
    total_bytes = sum(map(size_bytes, [*batch, node]))
    return segment_of(node) == segment_of(batch[0]) and total_bytes <= _BATCH_BYTES


def _compute_together(nodes: list[Node], place: Node) -> None:
    """Have one call copy `nodes`, in the place of one of them, and all their readers read that.

    The call is then their only reader, so Inductor computes them within its kernel.
    """
    layouts = [([*value(node).shape], [*value(node).stride()]) for node in nodes]
    # These only give the copies their types. Inductor does not allocate them.
    models = [
        call(place, aten.empty_strided.default, *layout, dtype=fake.dtype, device=fake.device)
        for layout, fake in zip(layouts, map(value, nodes), strict=True)
    ]
    batch = call(place, FOREACH_COPY, models, nodes)
    # Without `as_strided`, Inductor would choose the strides, and might pad them.
    copies = [
        call(place, aten.as_strided.default, call(place, operator.getitem, batch, index), *layout)
        for index, layout in enumerate(layouts)
    ]
    hoist(nodes, batch)
    for node, copy in zip(nodes, copies, strict=True):
        node.replace_all_uses_with(copy, lambda user: user is not batch)
    sink(copies, copies[-1].next)


def _private_updates(graph: Graph, config: Config) -> Iterator[Node]:
    """Yield the writes to small inputs that may run at any later time, and in any order.

    The tensors of a batch are written at once, and Inductor does not order a `_foreach_` write
    after the reads that it has yet to generate. So nothing else may read such an input.
    """
    inputs = graph.find_nodes(op="placeholder")
    owners: dict[StorageWeakRef, list[Node]] = {}
    for node in inputs:
        for storage in storages(node):
            owners.setdefault(storage, []).append(node)
    written: set[StorageWeakRef] = set()
    for node in graph.nodes:
        if node.op == "call_function" and node.is_impure():
            written |= storages(*node.all_input_nodes[: 1 if node.target is _UPDATE else None])
    for update in graph.find_nodes(op="call_function", target=_UPDATE):
        state, source = update.args[:2]
        if update.users or state not in inputs or not isinstance(source, Node):
            continue
        if not _is_static(state, _SMALL_BYTES) or not Target.of(value(state).device, config):
            continue
        steps = _steps_to(source, value(state).device)
        if not steps or shape(source) != shape(state) or value(state).is_complex():
            continue
        others = storages(*(step for step in steps if step in inputs and step is not state))
        is_unaliased = all(owners[storage] == [state] for storage in storages(state))
        if is_unaliased and not others & written and _is_private(state, update, steps):
            yield update


def _steps_to(source: Node, device: torch.device) -> set[Node] | None:
    """Return the nodes that a kernel for `source` would compute or read, if all of them are small.

    Returns None if they include other work of Inductor's, whose kernel `source` can join.
    """
    steps, pending = set(), [source]
    while pending:
        if (node := pending.pop()) in steps or _is_known_number(node):
            continue
        if not _is_static(node, _SMALL_BYTES) or value(node).device != device:
            return None
        steps.add(node)
        if node.op != "placeholder" and not is_library_result(node):
            if _kind_of(node) not in (Kind.POINTWISE, Kind.FILL) and not is_view(node):
                return None
            pending += node.all_input_nodes
    return steps


def _is_known_number(node: Node) -> bool:
    """Whether the node is a number that follows from the inputs' sizes."""
    number = node.meta.get("val")
    return isinstance(number, torch.SymInt | torch.SymFloat) and number.node.hint is not None


def _is_private(state: Node, update: Node, steps: set[Node]) -> bool:
    """Whether each element of `state` is read only to compute that element's new value."""
    seen, pending = {update}, [*state.users]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        if node not in steps or _kind_of(node) is not Kind.POINTWISE or shape(node) != shape(state):
            return False
        seen.add(node)
        pending += node.users
    return True


def _only_copies_between(batch: list[Node], update: Node) -> bool:
    """Whether `update` is on the batch's stream, with no effect but a `copy_` ahead of it."""
    node = batch[-1].next
    while node is not update and (node.target is _UPDATE or not node.is_impure()):
        node = node.next
    return node is update and segment_of(update)[1] == segment_of(batch[0])[1]
