"""One stage of a chain under autograd: what its forward pass keeps, and its backward pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from epifuse.formats.dtypes import without_fp64
from epifuse.formats.qtensor import QTensor
from epifuse.ops.contraction import Factors, Form, narrowed, summed_products, transposed
from epifuse.ops.custom_op import run_program
from epifuse.ops.link import Link, Share
from epifuse.ops.operands import is_narrow, product_sizes, working_dtype
from epifuse.ops.phantom import phantom_operands
from epifuse.plan.config import Config
from epifuse.program.backward import FED, Cotangents, backward_step, can_be_fed
from epifuse.program.derivative import RESULT, Derivative
from epifuse.program.saving import Passes, split_passes

Held = list[Any]  # the operands, the Derivative's tensors and what was saved, or None for each


class Needs(NamedTuple):
    """Whose gradients are wanted."""

    lefts: tuple[bool, ...]  # of each product
    rights: tuple[bool, ...]
    tensors: tuple[bool, ...]

    @classmethod
    def of(cls, link: Link, lefts: Sequence[bool], flags: Share) -> "Needs":
        return cls(tuple(lefts[at] for at in link.a_places), (*flags.rights,), (*flags.tensors,))

    def any(self) -> bool:
        return True in self.lefts + self.rights + self.tensors

    def are_traced(self, link: Link) -> bool:
        if link.derivative is None:
            return not self.any()
        pairs = zip(self.tensors, link.derivative.wanted, strict=False)
        return all(traced or not need for need, traced in pairs)

    def gradients(self, derivative: Derivative) -> tuple[bool, ...]:
        products = (a or b for a, b in zip(self.lefts, self.rights, strict=True))
        return (*products, *self.tensors[: len(derivative.wanted)])


class _Saving(NamedTuple):
    passes: Passes
    held: tuple[bool, ...]  # which of the operands and the Derivative's tensors are kept
    can_be_fed: bool


@functools.lru_cache(maxsize=1024)
def _saving(link: Link, needs: Needs, rank: int, dtype: torch.dtype) -> _Saving:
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
    return _Saving(passes, held, can_be_fed(backward, first, rank))


class Pulled(NamedTuple):
    """What a stage's backward pass gives."""

    lefts: list[list[Factors]]  # for each distinct A, the products whose sum is its gradient
    rights: list[torch.Tensor | None]
    tensors: list[torch.Tensor | None]


@dataclass
class Kept:
    """All but the tensors, which autograd must hold, so that hooks and checkpoints see them."""

    link: Link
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
        upstream: list[Factors],
        needs: Needs,
        buffers: Sequence[torch.Tensor | None],
        numbers: Sequence[Any],
        config: Config,
    ) -> Pulled:
        """The sum of the `upstream` products is the first cotangent. It empties both lists."""
        count = len(self.link.a_places)
        gradients = self._through_epilogue(held, cotangents, upstream, needs, numbers, config)
        upstream.clear()
        del held[2 * count :]

        pulled = Pulled([[] for _ in set(self.link.a_places)], [None] * count, gradients[count:])
        # A sum over the batch has no rows to keep apart, and is too slow unless K is split.
        summing = _without_invariance(config)
        for source, gradient in enumerate(gradients[:count]):
            if gradient is None:
                continue
            a, b, buffer = *held[2 * source : 2 * source + 2], buffers[source]
            if needs.rights[source]:
                form = self.forms[2 * source + 1] if buffer is None else Form.of(buffer)
                term = narrowed((transposed(a, self.dtype), gradient), form, self.link.narrowing)
                total = summed_products([term], form, summing, buffer)
                pulled.rights[source] = total if buffer is None else None
            if needs.lefts[source]:
                term, form = (gradient, transposed(b, self.dtype)), self.forms[2 * source]
                term = narrowed(term, form, self.link.narrowing)
                pulled.lefts[self.link.a_places[source]].append(term)
        held.clear()
        return pulled

    def _through_epilogue(
        self,
        held: Held,
        cotangents: list[torch.Tensor | None],
        upstream: list[Factors],
        needs: Needs,
        numbers: Sequence[Any],
        config: Config,
    ) -> list[torch.Tensor | None]:
        """The gradients of the products and of the epilogue's tensors."""
        derivative, passes, count = self.link.derivative, self.saving.passes, len(needs.lefts)
        assert derivative
        fed = None
        if upstream and self.saving.can_be_fed and self._can_take(upstream[-1]):
            *upstream, fed = upstream
        if upstream:
            form = self.first_result._replace(dtype=torch.float32) if fed else self.first_result
            cotangents[0] = summed_products(upstream, form, config)

        needed = needs.gradients(derivative)
        targets = [self.dtype] * count + self.tensor_dtypes
        given = Cotangents(
            derivative.first_cotangent,
            tuple(None if own is None else own.dtype for own in cotangents),
            int(self.first_result.shape[-1]) if fed else None,
        )
        dtypes = _result_dtypes(derivative, passes, needed, tuple(targets))
        step = backward_step(passes.backward, given, dtypes, not derivative.defers(needed))

        everything = held[2 * count :]
        everything[given.first : given.first + len(cotangents)] = cotangents
        values = [everything[source] for source in step.tensors]
        if step.program:
            pairs = (fed if own == FED else held[2 * own : 2 * own + 2] for own in step.products)
            operands = [operand for pair in pairs for operand in pair or ()]
            operands = operands or phantom_operands(self.rows, 1, self.device)
            if product_sizes(operands)[0] != self.rows:  # a product that is not read had the batch
                operands[0] = _with_batch(operands[0], self.rows[:-1])
            values = values + run_program(step.program, operands, values, numbers, config)
        places = zip(passes.outputs, step.places, strict=True)
        results = {index: values[place] for index, place in places if place is not None}
        gradients = derivative.finished(results, needed, self.device)
        return [
            own if own is None or own.dtype == dtype else own.to(dtype)
            for own, dtype in zip(gradients, targets, strict=False)
        ]

    def _can_take(self, fed: Factors) -> bool:
        """The product must have this stage's rows, and pair with any that it computes again."""
        if self.dtype is torch.float32 and any(map(is_narrow, fed)):
            return False
        return self.first_result.shape[:-1] == self.rows == fed[0].shape[:-1]


def _with_batch(a: torch.Tensor, batch: Sequence[Any]) -> torch.Tensor:
    def expanded(part: torch.Tensor) -> torch.Tensor:
        return part.expand(*batch, *part.shape[a.dim() - 2 :]) if part.dim() else part

    return a._mapped(expanded) if isinstance(a, QTensor) else expanded(a)


@functools.lru_cache(maxsize=1024)
def _result_dtypes(
    derivative: Derivative,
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


@functools.lru_cache(maxsize=64)
def _without_invariance(config: Config) -> Config:
    return Config(route=config.route, max_sms=config.max_sms)


def run_saving(
    link: Link,
    lefts: Sequence[torch.Tensor],
    share: Share,
    numbers: Sequence[Any],
    needs: Needs,
    config: Config,
) -> tuple[list[torch.Tensor], Kept, Held]:
    operands = link.operands(lefts, share.rights)
    (rows, _), dtype = product_sizes(operands), working_dtype(operands)
    saving = _saving(link, needs, len(rows), dtype)
    results = run_program(saving.passes.forward, operands, share.tensors, numbers, config)
    count = len(link.program.results)
    results, saved = results[:count], results[count:]

    absent = [None] * (len(saving.passes.backward.tensors) - len(share.tensors) - len(saved))
    everything = zip([*operands, *share.tensors, *absent, *saved], saving.held, strict=True)
    kept = Kept(
        *(link, saving, rows),
        [*map(Form.of, operands)],
        Form(tuple(results[0].shape), False, results[0].dtype),
        dtype,
        [without_fp64(tensor.dtype) for tensor in share.tensors],
        operands[0].device,
    )
    return results, kept, [own if keeps else None for own, keeps in everything]
