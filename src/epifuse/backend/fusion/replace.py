"""Replaces an Epilogue's nodes with one call of the operator `epifuse::matmul`."""

import operator

import torch
from torch.fx import Node

from epifuse.backend.fusion.epilogues import Epilogue
from epifuse.backend.graph.edits import call, erase_unused, hoist, permuted, reshaped, sink
from epifuse.backend.graph.fp8_operators import read_copies
from epifuse.backend.graph.operations import memory_order, shape, value
from epifuse.dispatch.args.config_json import config_text
from epifuse.dispatch.args.subclass_operands import wrappings_text
from epifuse.plan.config import Config

_CLONE = torch.ops.aten.clone.default


def insert_call(epilogue: Epilogue, place: Node, config: Config) -> None:
    """Put the fused call ahead of `place`, and have the graph read its results.

    All that can fail comes before the first use is redirected, so an error leaves a valid graph.
    """
    arguments = [*epilogue.operands, *epilogue.tensors]
    hoist((argument.node for argument in arguments), place)
    # Matmuls that share an A must get the same node for it.
    nodes = {
        argument: permuted(place, reshaped(place, argument.node, argument.sizes), argument.order)
        for argument in dict.fromkeys(arguments)
    }
    operands, tensors = (
        [nodes[each] for each in part] for part in (epilogue.operands, epilogue.tensors)
    )
    texts = epilogue.program.text, config_text(config), wrappings_text(epilogue.wrappings)
    results = call(place, torch.ops.epifuse.matmul.default, operands, tensors, [], [], *texts)
    replacements = {}
    for index, (node, order) in enumerate(epilogue.outputs):
        result = call(place, operator.getitem, results, index)
        in_memory = reshaped(place, result, tuple(shape(node)[dim] for dim in order))
        if (expected := memory_order(node)) != order:
            reordered = permuted(place, in_memory, [*map(order.index, expected)])
            in_memory = call(place, _CLONE, reordered, memory_format=torch.contiguous_format)
        replacements[node] = permuted(place, in_memory, [*map(expected.index, range(len(order)))])
    copies = (items for node in epilogue.quantizers for items in read_copies(node).values())
    for index, items in enumerate(copies):
        for item in items:
            position = len(epilogue.outputs) + 2 * index + (value(item).dtype is torch.float32)
            replacements[item] = call(place, operator.getitem, results, position)
    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    sink(replacements.values(), place)  # the first terms of a sum had earlier users
    erase_unused([*replacements, *epilogue.computed])
