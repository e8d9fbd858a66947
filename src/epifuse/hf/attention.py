"""Has one token's grouped-query attention read the cache itself, and not a copy for each head.

Beside a mask, transformers copies the keys and values for each query head that shares them. While
decoding, those copies cost more than the rest of the block. cuDNN's kernel needs no copy. For the
other kernels, a single token's query heads can take the place of a sequence of queries.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend

from epifuse.backend.graph.dynamo_nodes import (
    bound,
    called_name,
    example,
    insert_call,
    may_write,
    readers,
)
from epifuse.torch_compat.backend import outside_dispatch_modes
from epifuse.torch_compat.shared_graphs import attention_backend_for

_SAMPLE_LENGTH = 128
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
    attend = F.scaled_dot_product_attention
    shared = [insert_call(node, "select", each, 2, 0) for each in (keys, values)]
    if _cudnn_groups_heads(example(query), example(shared[0]), example(shared[1]), mask):
        by_head = insert_call(node, attend, query, *shared, **arguments | {"enable_gqa": True})
    else:
        queries = insert_call(node, "unflatten", insert_call(node, "squeeze", query, 2), 1, heads)
        by_group = insert_call(node, attend, queries, *shared, **arguments)
        by_head = insert_call(node, "unsqueeze", insert_call(node, "flatten", by_group, 1, 2), 2)
    node.replace_all_uses_with(by_head)
    node.graph.erase_node(node)
    return True


def _cudnn_groups_heads(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> bool:
    """Whether PyTorch gives cuDNN a grouped-query attention like that of these fake tensors.

    cuDNN then also divides a long cache among the SMs, which it does not for several queries.
    """
    if not query.is_cuda or any(type(each.shape[3]) is not int for each in (query, keys, values)):
        return False

    def real(like: Tensor, *sizes: int) -> Tensor:
        return torch.empty(1, *sizes, dtype=like.dtype, device=like.device)

    with outside_dispatch_modes():
        choice = attention_backend_for(
            real(query, *query.shape[1:]),
            *(real(each, each.shape[1], _SAMPLE_LENGTH, each.shape[3]) for each in (keys, values)),
            None if mask is None else real(mask, 1, 1, _SAMPLE_LENGTH),
            enable_gqa=True,
        )
    return bool(choice == SDPBackend.CUDNN_ATTENTION.value)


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
