"""Gives the fp8 copies that no epilogue stores their own kernels, each with a fused prologue.

The prologue computes the pointwise work that leads to the matrix, such as a norm's scaling, so
Inductor does not store the matrix. Neighbours with equally many rows share a kernel.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.quantizers import Quantizer
from epifuse.backend.fusion.choice import Choice
from epifuse.backend.fusion.epilogues import Epilogue, LoweringFailed, epilogue_of
from epifuse.backend.fusion.estimates import Estimate, planned_route
from epifuse.backend.fusion.fuse import Observer, compile_early
from epifuse.backend.fusion.grouping import Group
from epifuse.backend.fusion.regions import Region
from epifuse.backend.fusion.replace import insert_call
from epifuse.backend.graph.edits import call, dependents_before, size_node
from epifuse.backend.graph.fp8_operators import FP8_COPIES, read_copies, source_of
from epifuse.backend.graph.operations import (
    runs_in_a_library,
    shape,
    users_through_views,
    value,
    viewed,
)
from epifuse.backend.graph.ordering import number_segments, segment_of
from epifuse.backend.graph.roles import Unfusable
from epifuse.backend.target import Target
from epifuse.dispatch.args.operands import MAX_MATMULS
from epifuse.plan.config import Config
from epifuse.torch_compat.backend import inductor_config, outside_dispatch_modes

aten = torch.ops.aten


def fuse_quantizers(graph: Graph, config: Config, observer: Observer) -> None:
    """Replace the calls of `fp8_copies` that remain after the matmuls have been fused."""
    number_segments(graph)
    for quantize in graph.find_nodes(op="call_function", target=FP8_COPIES):
        if viewed(source_of(quantize)).op == "placeholder":
            _delay(quantize)
    empties: dict[tuple[object, ...], Node] = {}
    for quantizers in [*_neighbours(graph)]:
        sizes, device = shape(source_of(quantizers[0])), value(source_of(quantizers[0])).device
        if (target := Target.of(device, config)) and all(size.hint for size in sizes):
            if config.dynamic is None and sizes[0].is_static:
                target = replace(target, config=replace(config, dynamic=False))
            _fuse(_as_group(quantizers, empties), quantizers, target, observer)


def _delay(quantize: Node) -> None:
    """Move the call to just ahead of its first reader, where the call's other weights will be."""
    first = min(reader for item in quantize.users for reader in users_through_views(item))
    if first.op != "output" and segment_of(first) == segment_of(quantize):
        for node in dependents_before([quantize], first):
            first.prepend(node)


def _neighbours(graph: Graph) -> Iterator[list[Node]]:
    """Yield runs of calls that make like copies of equally many rows, with only glue between."""
    runs: dict[tuple[object, ...], list[Node]] = {}
    for node in graph.nodes:
        if node.target is FP8_COPIES:
            source = source_of(node)
            key = shape(source)[0], value(source).device, *read_copies(node), segment_of(node)
            runs.setdefault(key, []).append(node)
            if len(runs[key]) == MAX_MATMULS:
                yield runs.pop(key)
        elif runs_in_a_library(node):
            yield from runs.values()
            runs = {}
    yield from runs.values()


def _as_group(quantizers: Sequence[Node], empties: dict[tuple[object, ...], Node]) -> Group:
    """Have each call read a Quantizer's node. All of those come just ahead of the last call."""
    last, device = quantizers[-1], value(source_of(quantizers[0])).device

    def empty(*sizes: Any) -> Node:
        if (key := (sizes, device, segment_of(last))) not in empties or empties[key] > last:
            layout = [size_node(last, size) for size in sizes], [max(sizes[1], 1), 1]
            options = {"dtype": torch.bfloat16, "device": device}
            empties[key] = call(last, aten.empty_strided.default, *layout, **options)
        return empties[key]

    sources = [*map(source_of, quantizers)]
    operands = [(empty(m.expr, 0), empty(0, n.expr)) for m, n in map(shape, sources)]
    matmuls = []
    for quantize, source, (a, b) in zip(quantizers, sources, operands, strict=True):
        node = call(last, aten.clone.default, source)
        node.meta["stack_trace"] = quantize.meta.get("stack_trace")
        quantize.update_arg(0, node)
        matmuls.append(Quantizer(node, a, b, source))
    return Group(tuple(matmuls), matmuls[-1].node)


def _fuse(group: Group, quantizers: Sequence[Node], target: Target, observer: Observer) -> None:
    with outside_dispatch_modes():
        region, epilogue = _with_longest_prologue(group, quantizers)
        route = planned_route(epilogue, target)
    # There is no other way to run the call, so its time is not estimated.
    choice = Choice(region, epilogue, Estimate(route, math.nan), math.nan, math.nan)
    observer(group.matmuls, choice, None)
    insert_call(epilogue, group.place, target.config)
    compile_early(route, target)


def _with_longest_prologue(group: Group, quantizers: Sequence[Node]) -> tuple[Region, Epilogue]:
    """Leave the nodes that the kernel cannot compute to Inductor, and at worst all of them."""
    nodes, excluded = [matmul.node for matmul in group.matmuls], dict[Node, str]()
    while True:
        region = Region(group, excluded)
        try:
            rounds = inductor_config.emulate_precision_casts
            return region, epilogue_of(region, nodes, rounds, quantizers)
        except (LoweringFailed, Unfusable) as failure:
            producers = {term.node for term in region.operands}.difference(nodes)
            if not producers:
                raise
            is_one = isinstance(failure, LoweringFailed) and failure.node in producers
            excluded |= dict.fromkeys([failure.node] if is_one else producers, "")  # type: ignore[union-attr]
