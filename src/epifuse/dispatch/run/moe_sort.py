"""Sort tokens' choices of experts, directly or as the `epifuse::sort_choices` operator."""

import torch
from torch import Tensor

from epifuse.caching import Memo
from epifuse.dispatch.args import checks
from epifuse.dispatch.run.matmul_op import LIBRARY, is_traced
from epifuse.dispatch.run.prepared_call import signature
from epifuse.plan.problem.layout import Layout
from epifuse.routes.moe_sort import Sorter, bind_sort, result_shapes

LIBRARY.define(
    "sort_choices(Tensor experts, SymInt expert_count) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_sorters: Memo[Sorter] = Memo(4096)


def sort_choices(experts: Tensor, expert_count: int) -> list[Tensor]:
    """Sort the (tokens, choices) tensor `experts`, and return the fields of `ef.moe.Routing`."""
    if torch.compiler.is_dynamo_compiling() or is_traced([experts]):
        return list(torch.ops.epifuse.sort_choices(experts, expert_count))
    return _launch(experts, expert_count)


def _launch(experts: Tensor, expert_count: int) -> list[Tensor]:
    key = expert_count, signature(experts)
    sorter = _sorters.get(key)
    if sorter is None:
        checks.check_memory(experts)
        checks.check_extents([experts.numel()])
        sorter = _sorters.put(key, bind_sort(Layout.of(experts), expert_count, experts.device))
    return sorter(experts)


LIBRARY.impl("sort_choices", _launch, "CompositeExplicitAutograd")


@torch.library.register_fake("epifuse::sort_choices", lib=LIBRARY)
def _results(experts: Tensor, expert_count: int) -> list[Tensor]:
    tokens, choices = experts.shape
    shapes = result_shapes(tokens, choices, expert_count)
    return [experts.new_empty(shape, dtype=torch.int32) for shape in shapes]
