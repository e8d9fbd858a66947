"""A whole chain as one node of autograd, so that its backward pass can fuse across stages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

from epifuse.autodiff.fp16_range import is_moderate
from epifuse.dispatch.args.subclass_operands import WRAPPER_TYPES, unwrapped
from epifuse.dispatch.autograd.operand_grads import Products
from epifuse.dispatch.autograd.stage import Held, Kept, Needs, run_saving
from epifuse.dispatch.run.chain_forward import run_stages
from epifuse.dispatch.run.launch_replay import Tensors, repeated
from epifuse.dispatch.run.matmul_op import is_traced, plain_numbers
from epifuse.dispatch.run.traced_stage import TracedStage, numbers_of, shares_of
from epifuse.plan.config import Config
from epifuse.torch_compat import (
    is_functorch_wrapped_tensor,
    is_legacy_batched_tensor,
    is_zero_tensor,
    top_saved_tensors_hooks,
    will_engine_execute_node,
)


class _Chain(NamedTuple):
    links: Sequence[TracedStage]
    numbers: Sequence[Any]
    config: Config

    def needs(self, flags: Sequence[bool]) -> list[Needs]:
        """`flags` has one for each of the chain's tensors."""
        found: list[Needs] = []
        for link, share in zip(self.links, shares_of(self.links, flags), strict=True):
            found.append(Needs.of(link, [found[-1].any()] if found else share.lefts, share))
        return found

    def with_buffers(self, flags: Sequence[bool]) -> list[bool]:
        """A buffer asks for its B's gradient, whether that requires grad or not."""
        wanted = list(flags)
        for share in shares_of(self.links, range(len(flags))):
            for b, buffer in zip(share.rights, share.buffers, strict=True):
                wanted[b] |= buffer is not None
        return wanted

    def run_saving(
        self, tensors: Sequence[torch.Tensor], flags: Sequence[bool]
    ) -> tuple[list[torch.Tensor], list[Kept | None], list[Held]]:
        shares = list(shares_of(self.links, tensors))
        lefts, others = shares[0].lefts, list[torch.Tensor]()
        kept, held = list[Kept | None](), list[Held]()
        numbers = numbers_of(self.links, self.numbers)
        for link, share, own, needs in zip(
            self.links, shares, numbers, self.needs(flags), strict=True
        ):
            if needs.any():
                results, stage, saved = run_saving(link, lefts, share, own, needs, self.config)
            else:
                results, stage, saved = (
                    link.run(link.program, lefts, share, own, self.config),
                    None,
                    [],
                )
            kept.append(stage)
            held.append(saved)
            lefts, others = results[:1], others + results[1:]
        return lefts + others, kept, held

    def is_differentiable(self, flags: Sequence[bool]) -> list[bool]:
        """For each of the chain's results."""
        each: list[list[bool]] = []
        for link, share in zip(self.links, shares_of(self.links, flags), strict=True):
            needs = Needs.of(link, each[-1][:1] if each else share.lefts, share)
            if link.derivative and needs.are_traced(link):
                needed = needs.gradients(link.derivative)
                each.append(
                    [any(needed[at] for at in places) for places in link.derivative.reaches]
                )
            else:
                dtypes = link.program.result_dtypes
                each.append([dtype.is_floating_point and needs.any() for dtype in dtypes])
        return [each[-1][0], *(flag for own in each for flag in own[1:])]

    def saves_only_inputs(self, flags: Sequence[bool]) -> bool:
        """One kernel for two stages stores no intermediate, so the backward pass starts afresh.

        A graph that was traced without some gradient does so too, and raises only then.
        """
        traced = all(map(Needs.are_traced, self.needs(flags), self.links))
        return not traced or (bool(self.config.back_to_back) and len(self.links) > 1)


@dataclass(frozen=True, eq=False)
class _Saved:
    """What a forward pass has saved, and of which form. Calls with the same layouts share one."""

    flags: list[bool]  # which of the chain's tensors have a gradient
    buffers: list[int]  # which of them are buffers
    differentiable: list[bool]
    kept: list[Kept | None] | None  # None if it saved only its inputs
    counts: list[int]  # of the tensors that each stage holds
    holds_wrappers: bool  # some of those tensors are QTensors or K-blocked weights


def _forward(chain: _Chain, asked: Sequence[bool], tensors: Tensors) -> tuple[Tensors, _Saved]:
    """The results, followed by what is to be saved."""
    flags, places = chain.with_buffers(asked), shares_of(chain.links, range(len(tensors)))
    buffers = [place for share in places for place in share.buffers if place is not None]
    if chain.saves_only_inputs(flags):
        pairs = not is_traced(tensors)
        results, kept = run_stages(chain.links, tensors, chain.numbers, chain.config, pairs), None
        held = [[None if place in buffers else own for place, own in enumerate(tensors)]]
    else:
        results, kept, held = chain.run_saving(tensors, flags)
    to_save = [tensor for of_stage in held for tensor in of_stage]
    holds_wrappers = any(type(tensor) in WRAPPER_TYPES for tensor in to_save)
    differentiable, counts = chain.is_differentiable(flags), [*map(len, held)]
    return results + to_save, _Saved(flags, buffers, differentiable, kept, counts, holds_wrappers)


def parts_to_check(to_save: Tensors) -> Tensors:
    """The parts of saved QTensors and K-blocked weights, which are saved too.

    Each part has a version counter of its own, and autograd checks only those of saved tensors.
    Under saved-tensor hooks it checks none, and the hooks would copy each part a second time.
    """
    if top_saved_tensors_hooks(True) is not None:
        return []
    parts = unwrapped([tensor for tensor in to_save if type(tensor) in WRAPPER_TYPES])
    return [part for part in parts if not part.is_inference()]


def _backward(
    chain: _Chain, saved: _Saved, flags: list[bool], tensors: Tensors
) -> tuple[Tensors, None]:
    """It takes what was saved, the buffers and the cotangents, and frees each when it is done."""
    rest = iter(tensors)
    held = [[*islice(rest, count)] for count in saved.counts]
    buffers, cotangents = dict(zip(saved.buffers, rest, strict=False)), [*rest]
    tensors.clear()
    kept = saved.kept
    if kept is None:
        kept, held = chain.run_saving(held[0], saved.flags)[1:]
    return _gradients(chain, kept, held, cotangents, flags, buffers), None


def _run(key: Any, chain: _Chain, tensors: Tensors, work: Callable[[Tensors], Any]) -> Any:
    """What PyTorch finishes of a gradient cannot be repeated as a routine."""
    defers = any(link.derivative and link.derivative.deferred for link in chain.links)
    if defers or is_traced(tensors):
        return work(tensors)
    return repeated(key, tensors, plain_numbers(chain.numbers), work)


class FusedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: _Chain, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        asked = ctx.needs_input_grad[1:]
        key = *chain.links, chain.config, asked
        outcome, saved = _run(key, chain, [*tensors], functools.partial(_forward, chain, asked))
        ctx.chain, ctx.saved, ctx.buffers = chain, saved, [tensors[at] for at in saved.buffers]
        results = outcome[: len(saved.differentiable)]
        to_save = outcome[len(results) :]
        ctx.held_count = len(to_save)
        if saved.holds_wrappers:
            to_save += parts_to_check(to_save)
        ctx.save_for_backward(*to_save)
        if False in saved.differentiable:
            pairs = zip(results, saved.differentiable, strict=True)
            ctx.mark_non_differentiable(*(result for result, flag in pairs if not flag))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # under compiled autograd
            return torch.compiler.disable(FusedMatmul.backward)(ctx, *cotangents)  # type: ignore[no-any-return]
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "epifuse has no second derivatives, so its backward pass cannot run with "
                "create_graph=True. Use PyTorch's own operations for this layer."
            )
        tensors = [*ctx.saved_tensors[: ctx.held_count], *ctx.buffers, *map(readable, cotangents)]
        ctx.maybe_clear_saved_tensors()
        edges = zip(ctx.saved.flags, ctx.next_functions, strict=True)
        flags = [flag and (node is None or _is_awaited(node)) for flag, (node, _) in edges]
        work = functools.partial(_backward, ctx.chain, ctx.saved, flags)
        # The size of a number decides whether an fp16 gradient takes a scale.
        key = ctx.saved, *flags, *map(is_moderate, ctx.chain.numbers)
        return None, *_run(key, ctx.chain, tensors, work)[0]


def readable(cotangent: torch.Tensor | None) -> torch.Tensor | None:
    """With its values in memory, which autograd does not promise."""
    if cotangent is None:
        return None
    if is_legacy_batched_tensor(cotangent) or is_functorch_wrapped_tensor(cotangent):
        raise NotImplementedError(
            "epifuse's backward pass cannot be vectorised. Use is_grads_batched=False, and a loop."
        )
    if is_zero_tensor(cotangent):  # the gradient of `sgn`, for one
        return cotangent.new_zeros(cotangent.shape)
    # In PyTorch 2.11, `to_dense` of a tensor that is being traced loses the tracer's wrapper.
    return (cotangent if cotangent.layout is torch.strided else cotangent.to_dense()).resolve_neg()


def _is_awaited(node: Any) -> bool:
    """`backward(inputs=...)` and `autograd.grad` may want only some of the gradients."""
    try:
        return will_engine_execute_node(node)
    except RuntimeError:  # for a leaf whose gradient `autograd.grad` is to return
        return True


@functools.lru_cache(maxsize=64)
def for_backward(config: Config) -> Config:
    """The other fields describe one kernel, and the backward products have other shapes.

    The forward pass has checked every index that the backward pass reads.
    """
    return Config(
        route=config.route,
        batch_invariant=config.batch_invariant,
        checked=False,
        max_sms=config.max_sms,
    )


def _gradients(
    chain: _Chain,
    kept: Sequence[Kept | None],
    held: list[Held],
    cotangents: list[torch.Tensor | None],
    flags: Sequence[bool],
    buffers: dict[int, torch.Tensor],
) -> list[torch.Tensor | None]:
    gradients: list[torch.Tensor | None] = [None] * len(flags)
    places, config = list(shares_of(chain.links, range(len(flags)))), for_backward(chain.config)
    first, upstream = cotangents[0], Products([])
    numbers = numbers_of(chain.links, chain.numbers)
    for at, needs in reversed(list(enumerate(chain.needs(flags)))):
        if (stage := kept[at]) is None or not needs.any():
            break
        start = len(cotangents) - len(stage.link.program.results) + 1
        own, cotangents, first = [first, *cotangents[start:]], cotangents[:start], None
        into = [*map(buffers.get, places[at].buffers)]
        pulled = stage.backward(held[at], own, upstream, needs, into, numbers[at], config)
        upstream = pulled.lefts[0]
        # A gathered A's gradient needs a row for each of the product's, so it comes while B's
        # takes no memory yet. Otherwise B's comes first, which frees A.
        gathers = upstream.indices is not None and upstream.indices.gather is not None
        rights = None if gathers else pulled.rights()
        for index, place in enumerate(places[at].lefts):
            if pulled.lefts[index].terms:
                form = stage.forms[2 * stage.link.a_places.index(index)]
                gradients[place] = pulled.lefts[index].total(form, config)
        for where, found in (
            (places[at].rights, rights or pulled.rights()),
            (places[at].tensors, pulled.tensors),
        ):
            for place, gradient in zip(where, found, strict=False):
                gradients[place] = gradient
        del pulled  # which holds the products' gradients
    return gradients


def run_with_grad(
    links: Sequence[TracedStage],
    tensors: Sequence[torch.Tensor],
    numbers: Sequence[Any],
    config: Config,
) -> list[torch.Tensor]:
    return list(FusedMatmul.apply(_Chain(links, numbers, config), *tensors))  # type: ignore[no-untyped-call]
