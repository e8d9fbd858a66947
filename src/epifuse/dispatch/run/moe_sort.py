"""Sort tokens' choices of experts, directly or as the `epifuse::sort_choices` operator."""

import torch
from torch import Tensor

from epifuse.dispatch.args import checks
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.matmul_op import LIBRARY, is_traced
from epifuse.plan.problem.layout import Layout
from epifuse.plan.standalone.moe_sort import sorted_rows
from epifuse.routes.moe_sort import Sorter, bind_sort, result_shapes

LIBRARY.define(
    "sort_choices(Tensor experts, SymInt expert_count, int row_multiple=1) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def sort_choices(experts: Tensor, expert_count: int, row_multiple: int = 1) -> list[Tensor]:
    """Sort the (tokens, choices) tensor `experts`, and return the fields of `ef.moe.Routing`.

    Each expert's rows are padded to a multiple of `row_multiple`. `gather` and `order` are -1 for
    the padding, and have room for the most that any choices could need.
    """
    if torch.compiler.is_dynamo_compiling() or is_traced([experts]):
        return list(torch.ops.epifuse.sort_choices(experts, expert_count, row_multiple))
    return launch_sort(experts, expert_count, row_multiple)


def launch_sort(experts: Tensor, expert_count: int, row_multiple: int = 1) -> list[Tensor]:
    """The operator's implementation."""
    key = "sort", expert_count, row_multiple
    sorter: Sorter | None = call_cache.find(key, [experts])
    if sorter is None:
        checks.check_memory(experts)
        checks.check_extents([sorted_rows(experts.numel(), expert_count, row_multiple)])
        sorter = bind_sort(Layout.of(experts), expert_count, row_multiple, experts.device)
        call_cache.store(key, [experts], sorter)
    return sorter(experts)


LIBRARY.impl("sort_choices", launch_sort, "CompositeExplicitAutograd")


@torch.library.register_fake("epifuse::sort_choices", lib=LIBRARY)
def _results(experts: Tensor, expert_count: int, row_multiple: int = 1) -> list[Tensor]:
    tokens, choices = experts.shape
    shapes = result_shapes(tokens, choices, expert_count, row_multiple)
    return [experts.new_empty(shape, dtype=torch.int32) for shape in shapes]
