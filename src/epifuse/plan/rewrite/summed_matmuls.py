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
from epifuse.plan.problem.problem import MatmulOperands, Problem, Rewriter
from epifuse.plan.tile.operand_specs import operand_spec_of

_MAX_TAIL_DEPTH = 256  # a tail's steps are short, so a longer matmul is faster in a loop of its own


def with_shared_accumulators(problem: Problem, config: Config) -> Problem:
    """Return `problem` with its `sums` set, and without the additions that they replace."""
    # An A with one row has no layout, so the matmuls that can be summed would depend on M.
    if len(problem.matmuls) == 1 or problem.groups or config.batch_invariant:
        return problem
    alike: dict[Hashable, list[int]] = defaultdict(list)
    uses = {source: frozenset(counts.items()) for source, counts in _uses(problem).items()}
    # A tail is a short 16-bit matmul that runs in the loop of a quantized one, which is its base.
    bases = {uses[source]: source for source in uses if _takes_tails(problem.matmuls[source])}
    for source in uses:
        base = bases.get(uses[source], source)
        if not _is_tail(problem.matmuls[source], problem.matmuls[base]):
            base = source
        # A base that has no kind is keyed by its index, so that only its own tails join it.
        alike[_kind(problem, base) or base, uses[source]].append(source)

    def order_in_sum(source: int) -> tuple[bool, int, int]:
        """The deepest matmul, which is the likeliest to share its A, goes first, and tails last."""
        matmul = problem.matmuls[source]
        return not matmul.is_weight_only, -matmul.a.cols, source

    summed = (sources for sources in alike.values() if len(sources) > 1)
    sums = tuple(tuple(sorted(sources, key=order_in_sum)) for sources in summed)
    return _without_addends(replace(problem, sums=sums)) if sums else problem


def _takes_tails(matmul: MatmulOperands) -> bool:
    """Whether 16-bit lines fit in the place of the matmul's codes in a pipeline stage."""
    return matmul.is_weight_only and operand_spec_of(matmul.b).bits in (4, 8)


def _is_tail(matmul: MatmulOperands, base: MatmulOperands) -> bool:
    """Whether `matmul` is in 16 bits, and short enough to run in the mixed-input loop of `base`."""
    a, b = matmul
    is_alike = a.dtype == b.dtype == base.a.dtype and b.rows == base.b.rows
    is_plain = not (a.quant or b.quant or b.block_stride)
    return _takes_tails(base) and is_alike and is_plain and 0 < a.cols <= _MAX_TAIL_DEPTH


def _kind(problem: Problem, source: int) -> Hashable:
    """Return what matmuls must have in common to share a main loop, or None if this one cannot."""
    a, b = operands = problem.matmuls[source]
    if any(view.quant or view.dtype.itemsize == 1 for view in operands):
        specs = operand_spec_of(a), operand_spec_of(b)
        is_fp8 = all(spec.dtype in FP8 and not spec.sparse for spec in specs)
        # A main loop finds the scales of one sum, and not those of several that share an A.
        has_own_a = sum(matmul.a == a for matmul in problem.matmuls) == 1
        if operands.is_weight_only and has_own_a:
            return specs, b.rows, access_of(a, problem.batch).order, b.quant and b.quant.across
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
