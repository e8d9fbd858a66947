"""Has one token's grouped-query attention read each key and value once.

Beside a mask, transformers copies the keys and values for each query head that shares them. While
decoding, those copies cost more than the rest of the block. But a single token's query heads can
take the place of a sequence of queries, which shares its keys without a copy.
"""

import math

import torch.nn.functional as F
from torch.fx import GraphModule, Node

from epifuse.backend.graph.dynamo_nodes import (
    bound,
    called_name,
    example,
    insert_call,
    may_write,
    readers,
)

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def share_keys_between_heads(module: GraphModule) -> None:
    """Rewrite each such attention in Dynamo's graph `module`."""
    nodes = module.graph.nodes
    attentions = [node for node in nodes if called_name(node) == "scaled_dot_product_attention"]
    if any([*map(_rewrite, attentions)]):
        module.recompile()


def _rewrite(node: Node) -> bool:
    arguments = bound(node, *_PARAMETERS)
    query, mask = arguments.pop("query"), example(arguments.get("attn_mask"))
    keys, values = (_repeated_heads(arguments.pop(name)) for name in ("key", "value"))
    if keys is None or values is None or arguments.get("dropout_p") or arguments.get("is_causal"):
        return False
    heads = tuple(example(keys).shape[1:3])
    sizes = *heads, *example(values).shape[1:3], *example(query).shape[1:-1]
    if any(type(size) is not int for size in sizes) or sizes[2:] != (*heads, math.prod(heads), 1):
        return False
    # The attention is to read the cache itself, which must still hold what was copied from it.
    if any(
        min(keys, values) < each < node and may_write(each, [keys, values])
        for each in node.graph.nodes
    ):
        return False
    if mask is not None and not all(type(size) is int and size == 1 for size in mask.shape[-3:-1]):
        return False
    queries = insert_call(node, "unflatten", insert_call(node, "squeeze", query, 2), 1, heads)
    shared = (insert_call(node, "select", each, 2, 0) for each in (keys, values))
    by_group = insert_call(node, F.scaled_dot_product_attention, queries, *shared, **arguments)
    by_head = insert_call(node, "unsqueeze", insert_call(node, "flatten", by_group, 1, 2), 2)
    node.replace_all_uses_with(by_head)
    node.graph.erase_node(node)
    return True


def _repeated_heads(node: Node) -> Node | None:
    """Return the (batch, heads, repeats, length, width) broadcast, if `node` merges its heads."""
    if called_name(node) != "reshape" or len(readers(node)) != 1:
        return None
    source = node.all_input_nodes[0]
    before, after = example(source), example(node)
    if before.dim() != 5 or str(before.stride(2)) != "0":
        return None
    # Sizes are compared as text, since comparing symbols would add guards.
    batch, heads, repeats, *rest = before.shape
    is_merged = str([*after.shape]) == str([batch, heads * repeats, *rest])
    return source if is_merged else None
