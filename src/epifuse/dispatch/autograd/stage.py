"""One stage of a chain under autograd: what its forward pass keeps, and its backward pass."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from epifuse.autodiff.fp16_range import is_moderate, scaled_tensor
from epifuse.autodiff.partition import Passes, split_passes
from epifuse.autodiff.specialize import Cotangents, backward_step, can_be_fed
from epifuse.dispatch.args.operands import sizes_under, working_dtype
from epifuse.dispatch.autograd.operand_grads import Form, Gradient, Products, Term
from epifuse.dispatch.autograd.stage_launches import (
    ConvStageBackward,
    GroupedStageBackward,
    StageBackward,
)
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage
from epifuse.formats.numerics.dtypes import without_fp64
from epifuse.ir.graph import UPSTREAM_MATMUL
from epifuse.ir.joint_graph import RESULT, JointGraph
from epifuse.plan.config import Config

# The operands, the Derivative's tensors and what was saved, or None for each. Then a grouped stage
# has its indices, last first.
Held = list[Any]


class Needs(NamedTuple):
    """Whose gradients are wanted."""

    lefts: tuple[bool, ...]  # of each product
    rights: tuple[bool, ...]
    tensors: tuple[bool, ...]

    @classmethod
    def of(cls, link: TracedStage, lefts: Sequence[bool], flags: StageArgs) -> "Needs":
        return cls(tuple(lefts[at] for at in link.a_places), (*flags.rights,), (*flags.tensors,))

    def any(self) -> bool:
        return True in self.lefts + self.rights + self.tensors

    def are_traced(self, link: TracedStage) -> bool:
        if link.derivative is None:
            return not self.any()
        pairs = zip(self.tensors, link.derivative.wanted, strict=False)
        return all(traced or not need for need, traced in pairs)

    def gradients(self, derivative: JointGraph) -> tuple[bool, ...]:
        products = (a or b for a, b in zip(self.lefts, self.rights, strict=True))
        return (*products, *self.tensors[: len(derivative.wanted)])


class _Saving(NamedTuple):
    passes: Passes
    held: tuple[bool, ...]  # which of the operands and the Derivative's tensors are kept
    can_be_fed: bool
    recomputes: bool  # some product


@functools.lru_cache(maxsize=1024)
def _saving(link: TracedStage, needs: Needs, rank: int, dtype: torch.dtype) -> _Saving:
    derivative = link.derivative
    if derivative is None or not needs.are_traced(link):
        raise NotImplementedError(
            "A tensor requires grad that did not when this graph was traced, so the graph has no "
            "gradient for it. Export the model again, with grad enabled for that tensor."
        )
    needed = needs.gradients(derivative)
    passes = split_passes(
        derivative, link.program, needed, rank, None if link.recomputes else dtype
    )
    backward, first = passes.backward, derivative.first_cotangent
    products, tensors = ({node.source for _, node in backward.find(op)} for op in ("acc", "input"))
    operands = (
        source in products or other[source]
        for source in range(len(link.a_places))
        for other in (needs.rights, needs.lefts)
    )
    held = (*operands, *(source in tensors for source in range(len(backward.tensors))))
    return _Saving(passes, held, can_be_fed(backward, first, rank), bool(products))


class Pulled(NamedTuple):
    """What a stage's backward pass gives."""

    lefts: list[Products]  # for each distinct A
    rights: Callable[[], list[torch.Tensor | None]]  # computes them, and empties what was held
    tensors: list[torch.Tensor | None]


@dataclass
class Kept:
    """All but the tensors, which autograd must hold, so that hooks and checkpoints see them."""

    link: TracedStage
    saving: _Saving
    rows: tuple[Any, ...]
    forms: list[Form]  # of the operands
    first_result: Form
    dtype: torch.dtype  # of the products' gradients
    tensor_dtypes: list[torch.dtype]
    device: torch.device

    def backward(
        self,
        held: Held,
        cotangents: list[torch.Tensor | None],
        upstream: Products,
        needs: Needs,
        buffers: Sequence[torch.Tensor | None],
        numbers: Sequence[Any],
        config: Config,
    ) -> Pulled:
        """The sum of the `upstream` products is the first cotangent. It empties that."""
        count, indices = (
            len(self.link.a_places),
            self.link.indices(held.pop() for _ in itertools.count()),
        )
        context = self.link, self.rows, self.first_result, self.dtype, self.device, config
        stage = GroupedStageBackward(*context, indices) if indices else StageBackward(*context)
        if self.link.window:
            stage = ConvStageBackward(*context, self.link.window, upstream.window)
        gradients, of_tensors = self._through_epilogue(
            stage, held, cotangents, upstream, needs, numbers
        )
        upstream.terms.clear()
        del held[2 * count :]
        lefts = [stage.products() for _ in set(self.link.a_places)]
        for source, gradient in enumerate(gradients):
            if gradient is not None and needs.lefts[source]:
                b, form = held[2 * source + 1], self.forms[2 * source]
                term = Term(stage.left_factors(gradient.values, b, form), gradient.scale)
                lefts[self.link.a_places[source]].terms.append(term)

        def rights() -> list[torch.Tensor | None]:
            found: list[torch.Tensor | None] = [None] * count
            for source, (gradient, buffer) in enumerate(zip(gradients, buffers, strict=False)):
                if gradient is not None and needs.rights[source]:
                    form = self.forms[2 * source + 1] if buffer is None else Form.of(buffer)
                    total = stage.right_gradient(held[2 * source], gradient, form, buffer)
                    found[source] = total if buffer is None else None
            held.clear()
            return found

        return Pulled(lefts, rights, of_tensors)

    def _through_epilogue(
        self,
        stage: StageBackward,
        held: Held,
        cotangents: list[torch.Tensor | None],
        upstream: Products,
        needs: Needs,
        numbers: Sequence[Any],
    ) -> tuple[list[Gradient | None], list[torch.Tensor | None]]:
        """The gradients of the products and of the epilogue's tensors."""
        derivative, passes, count = self.link.derivative, self.saving.passes, len(needs.lefts)
        assert derivative
        arrived = [cotangent is not None for cotangent in cotangents]
        arrived[0] |= bool(upstream.terms)
        needed = derivative.among_reached(needs.gradients(derivative), arrived)
        scaled = self._scaled_products(needed, arrived, numbers, stage.config)
        fed = None
        # Finding a scale takes two passes, between which a fed gradient would wait in fp32.
        if (
            upstream.terms
            and not scaled
            and self.saving.can_be_fed
            and stage.can_take(upstream, self.saving.recomputes)
        ):
            fed = upstream.terms.pop()
        if upstream.terms:
            form = self.first_result._replace(dtype=torch.float32) if fed else self.first_result
            cotangents[0] = upstream.total(form, stage.config)

        targets = [self.dtype] * count + self.tensor_dtypes
        given = Cotangents(
            derivative.first_cotangent,
            tuple(None if own is None else own.dtype for own in cotangents),
            int(self.first_result.shape[-1]) if fed else None,
            fed_is_scaled=bool(fed and fed.scales),
        )
        dtypes = _result_dtypes(derivative, passes, needed, tuple(targets))
        shares = not derivative.defers(needed)
        # The kernel scales the gradients that it finishes. These are their places in its results.
        places = {
            source: passes.outputs.index(reference[1])
            for source in scaled
            if (reference := derivative.gradients[source]) and reference[0] == RESULT
        }
        grouped = stage.grouped(passes.outputs)
        step = backward_step(passes.backward, given, dtypes, shares, grouped, (*places.values(),))

        everything = held[2 * count :] + (fed.scales if fed else [])
        everything[given.first : given.first + len(cotangents)] = cotangents
        operands: list[Any] = []
        for source in step.products:
            operands += (
                fed.factors
                if fed and source == UPSTREAM_MATMUL
                else held[2 * source : 2 * source + 2]
            )
        stored = stage.run(step, operands, [everything[source] for source in step.tensors], numbers)
        scales = dict(zip(places, stored[len(passes.outputs) :], strict=True))
        results = dict(zip(passes.outputs, stored, strict=False))
        gradients = derivative.finished(results, needed, self.device)
        for source in scaled:
            if source not in scales and (unscaled := gradients[source]) is not None:
                gradients[source], scales[source] = scaled_tensor(unscaled)
        gradients = stage.finished(gradients, targets)
        of_products = [
            None if values is None else Gradient(values, scales.get(source))
            for source, values in enumerate(gradients[:count])
        ]
        return of_products, gradients[count:]

    def _scaled_products(
        self,
        needed: Sequence[bool],
        arrived: Sequence[bool],
        numbers: Sequence[Any],
        config: Config,
    ) -> list[int]:
        """The products whose gradients could leave fp16's range without a scale.

        A scale depends on every row, which a batch-invariant gradient must not.
        """
        if self.dtype is not torch.float16 or config.batch_invariant:
            return []
        cotangent_dtypes = itertools.compress(self.link.program.result_dtypes, arrived)
        has_wide_cotangent = any(dtype is not torch.float16 for dtype in cotangent_dtypes)
        return [
            source
            for source, slots in enumerate(self.saving.passes.slope_numbers)
            if needed[source]
            and (
                has_wide_cotangent
                or slots is None
                or not all(is_moderate(numbers[slot]) for slot in slots)
            )
        ]


@functools.lru_cache(maxsize=1024)
def _result_dtypes(
    derivative: JointGraph,
    passes: Passes,
    needed: tuple[bool, ...],
    targets: tuple[torch.dtype, ...],
) -> tuple[torch.dtype | None, ...]:
    """A gradient is stored as its tensor is, and what PyTorch goes on with as it was computed."""
    results = derivative.program.results
    dtypes = {index: results[index].dtype for index in derivative.results_behind(needed)}
    for reference, need, dtype in zip(derivative.gradients, needed, targets, strict=False):
        if reference and need and reference[0] == RESULT:
            dtypes[reference[1]] = dtype
    return tuple(map(dtypes.get, passes.outputs))


def run_saving(
    link: TracedStage,
    lefts: Sequence[torch.Tensor],
    share: StageArgs,
    numbers: Sequence[Any],
    needs: Needs,
    config: Config,
) -> tuple[list[torch.Tensor], Kept, Held]:
    operands = link.operands(lefts, share.rights)
    dtype, indices = working_dtype(operands), share.indices
    rows = (indices.row_count(operands[0]),) if indices else sizes_under(link.window)(operands)[0]
    forms = [*map(Form.of, operands)]
    if link.window:  # an image's gradient is channels-last
        forms[0] = forms[0]._replace(by_columns=False)
    saving = _saving(link, needs, len(rows), dtype)
    results = link.run(saving.passes.forward, lefts, share, numbers, config)
    count = len(link.program.results)
    results, saved = results[:count], results[count:]

    absent = [None] * (len(saving.passes.backward.tensors) - len(share.tensors) - len(saved))
    everything = zip([*operands, *share.tensors, *absent, *saved], saving.held, strict=True)
    kept = Kept(
        *(link, saving, rows, forms),
        Form(tuple(results[0].shape), False, results[0].dtype),
        dtype,
        [without_fp64(tensor.dtype) for tensor in share.tensors],
        operands[0].device,
    )
    held = [own if keeps else None for own, keeps in everything]
    return results, kept, held + (indices.present()[::-1] if indices else [])
