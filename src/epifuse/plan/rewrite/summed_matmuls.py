"""Gives one accumulator to the matmuls that an epilogue reads only through their sum.

`a0 @ b0 + a1 @ b1` is one matmul over the concatenated K. Its kernel then has the tiles and the
speed of a single matmul, and only the producer knows that there are several.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

from epifuse.formats.numerics.dtypes import FP8
from epifuse.ir.column_map import Columns
from epifuse.plan.config import Config
from epifuse.plan.problem.addressing import access_of
from epifuse.plan.problem.problem import Problem, Rewriter
from epifuse.plan.tile.operand_specs import operand_spec_of


def with_shared_accumulators(problem: Problem, config: Config) -> Problem:
    """Return `problem` with its `sums` set, and without the additions that they replace."""
    # An A with one row has no layout, so the matmuls that can be summed would depend on M.
    if len(problem.matmuls) == 1 or problem.groups or config.batch_invariant:
        return problem
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for source, uses in _uses(problem).items():
        if kind := _kind(problem, source):
            alike[kind, frozenset(uses.items())].append(source)
    # The deepest matmul goes first, because it is the likeliest to share its A with other sums.
    sums = tuple(
        tuple(sorted(sorted(sources), key=lambda source: -problem.matmuls[source].a.cols))
        for sources in alike.values()
        if len(sources) > 1
    )
    return _without_addends(replace(problem, sums=sums)) if sums else problem


def _kind(problem: Problem, source: int) -> Hashable:
    """Return what matmuls must have in common to share a main loop, or None if this one cannot."""
    a, b = operands = problem.matmuls[source]
    if any(view.quant or view.dtype.itemsize == 1 for view in operands):
        specs = operand_spec_of(a), operand_spec_of(b)
        is_fp8 = all(spec.dtype in FP8 and not spec.sparse for spec in specs)
        # A main loop finds the scales of one sum, and not those of several that share an A.
        has_own_a = sum(matmul.a == a for matmul in problem.matmuls) == 1
        return (specs, b.rows) if is_fp8 and has_own_a else None
    # Wider operands are copied to the one layout that wgmma takes for them.
    orders = [access_of(view, problem.batch).order for view in operands if view.dtype.itemsize == 2]
    return a.dtype, b.rows, *orders


def _uses(problem: Problem) -> dict[int, Counter[tuple[int, Columns]]]:
    """Return, for each matmul, how often each of its ranges of columns is a term of each sum.

    A sum here is a tree of `add` nodes, or a lone `acc` node, that is stored or that another op
    reads. Matmuls with equal counts are therefore never seen apart.
    """
    terms: list[Counter[int]] = []
    roots = {store.node for store in problem.stores}
    for index, node in enumerate(problem.nodes):
        if node.op == "add":
            terms.append(sum((terms[operand] for operand in node.operands), Counter()))
        else:
            terms.append(Counter([index] if node.op == "acc" else []))
            roots.update(node.operands)
    uses: dict[int, Counter[tuple[int, Columns]]] = defaultdict(Counter)
    for root in sorted(roots):
        for index, count in terms[root].items():
            uses[problem.nodes[index].source][root, problem.nodes[index].columns] = count
    return uses


def _without_addends(problem: Problem) -> Problem:
    """Drop the nodes that read an addend, and the additions of those nodes."""
    rewriter = Rewriter(problem.views)
    for index, node in enumerate(problem.nodes):
        kept = [operand for operand in node.operands if operand in rewriter.moved]
        if node.op == "acc" and node.source in problem.addends:
            continue
        if len(kept) == len(node.operands):
            rewriter.moved[index] = rewriter.copy(node)
        elif kept:
            rewriter.moved[index] = rewriter.moved[kept[0]]
    stores = [store._replace(node=rewriter.moved[store.node]) for store in problem.stores]
    return replace(rewriter.problem(stores, problem.sizes, problem.matmuls), sums=problem.sums)
