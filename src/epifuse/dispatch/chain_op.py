"""The operator that a traced graph holds for a chain, or for one product that has a gradient."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from epifuse.dispatch.args.config_json import config_from_text, config_text
from epifuse.dispatch.args.shapes import empty_results
from epifuse.dispatch.args.subclass_operands import WRAPPER_TYPES
from epifuse.dispatch.autograd.function import run_with_grad
from epifuse.dispatch.interop.cuda_graph_scalars import (
    has_device_numbers,
    read_numbers_from_tensors,
    with_device_scalars,
    without_tensors,
)
from epifuse.dispatch.interop.dispatch_modes import Matmul, program_matmuls, register_matmuls
from epifuse.dispatch.run.chain_forward import run_links, run_stages
from epifuse.dispatch.run.matmul_op import LIBRARY, joined_numbers, split_numbers
from epifuse.dispatch.run.traced_stage import (
    TracedStage,
    links_from_text,
    links_text,
    numbers_of,
    shares_of,
)
from epifuse.ir.graph import Program
from epifuse.plan.config import Config
from epifuse.torch_compat import (
    AFTER_AUTOGRAD_KEYS,
    FunctionalTensor,
    base_of,
    dispatch_below_autograd,
    get_fx_proxies,
)

LIBRARY.define(
    "chain(Tensor[] tensors, float[] numbers, Tensor?[] live_numbers, str links, str config) "
    "-> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def run_as_op(
    links: Sequence[TracedStage],
    tensors: list[torch.Tensor],
    numbers: Sequence[Any],
    config: Config,
) -> list[torch.Tensor]:
    tensors, numbers = with_device_scalars(tensors, numbers)
    texts = links_text(links), config_text(config)
    return list(torch.ops.epifuse.chain(tensors, *split_numbers(numbers), *texts))


def _parsed(
    tensors: list[torch.Tensor], fixed: list[float], live: Sequence[Any], links: str, config: str
) -> tuple[Sequence[TracedStage], list[torch.Tensor], list[Any], Config]:
    return links_from_text(links), tensors, joined_numbers(fixed, live), config_from_text(config)


def _run(
    tensors: list[torch.Tensor], fixed: list[float], live: list[Any], *texts: str
) -> list[torch.Tensor]:
    links, tensors, numbers, config = _parsed(tensors, fixed, live, *texts)
    if has_device_numbers(live):
        links, tensors = _reading_device_numbers(links, tensors, numbers)
        numbers = without_tensors(numbers)
    return run_links(links, tensors, numbers, config)


def _reading_device_numbers(
    links: Sequence[TracedStage], tensors: list[torch.Tensor], numbers: Sequence[Any]
) -> tuple[list[TracedStage], list[torch.Tensor]]:
    """The forward pass of a chain, with each number that is a tensor among its stage's tensors."""
    new_links, new_tensors = [], [*tensors]
    places = shares_of(links, range(len(tensors)))
    for link, place, stage_numbers in zip(links, places, numbers_of(links, numbers), strict=True):
        program, scalars = read_numbers_from_tensors(link.program, stage_numbers)
        end = (place.rights + place.tensors)[-1] + 1 + len(new_tensors) - len(tensors)
        new_tensors[end:end] = scalars
        new_links.append(_with_program(link, program))
    return new_links, new_tensors


@functools.lru_cache(maxsize=1024)
def _with_program(link: TracedStage, program: Program) -> TracedStage:
    """Cached, because a chain's launches are remembered by the identity of its Links."""
    return replace(link, program=program, derivative=None)


def _run_with_grad(
    keys: Any, tensors: list[torch.Tensor], fixed: list[float], live: list[Any], *texts: str
) -> Any:
    # An exported graph reaches the compiler with its scalars still on the host.
    tensors, live_numbers = with_device_scalars(tensors, live)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        chain = _parsed(tensors, fixed, live_numbers, *texts)
        for share in shares_of(chain[0], tensors):
            _allow_changes(own for own in share.buffers if isinstance(own, FunctionalTensor))
        return run_with_grad(*chain)
    with dispatch_below_autograd():
        below = keys & AFTER_AUTOGRAD_KEYS
        return torch.ops.epifuse.chain.default.redispatch(
            below, tensors, fixed, live_numbers, *texts
        )


def _allow_changes(buffers: Iterable[torch.Tensor]) -> None:
    """Other backward passes may add to a buffer first, which a compiled graph would refuse."""
    for buffer in buffers:
        for own in (buffer, base_of(buffer)):
            for proxy in () if own is None else get_fx_proxies(own):
                proxy.node.meta["saved_tensor_with_no_vc_check"] = True


LIBRARY.impl("chain", _run, "CompositeExplicitAutograd")
LIBRARY.impl("chain", _run_with_grad, "Autograd", with_keyset=True)


@torch.library.register_fake("epifuse::chain", lib=LIBRARY)
def _results(*args: Any) -> list[torch.Tensor]:
    links, tensors, _, _ = _parsed(*args)
    lefts, others = list[torch.Tensor](), list[torch.Tensor]()
    for link, share in zip(links, shares_of(links, tensors), strict=True):
        program, operands, own = link.bound(link.program, lefts or share.lefts, share)
        results = share.summed(empty_results(program, operands + own))
        lefts, others = results[:1], others + results[1:]
    return lefts + others


def _matmuls(*args: Any) -> list[Matmul]:
    links, tensors, _, _ = _parsed(*args)
    shares = list(shares_of(links, tensors))
    lefts, matmuls = shares[0].lefts, list[Matmul]()
    for link, share in zip(links, shares, strict=True):
        program, operands, others = link.bound(link.program, lefts, share)
        matmuls += program_matmuls(program, operands + others)
        lefts = [link.stand_in(lefts, share)]
    return matmuls


register_matmuls(torch.ops.epifuse.chain.default, _matmuls)


def _unwrap(_: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator for one product knows how to leave only plain tensors in a graph."""
    return run_stages(*_parsed(*args), pairs=False)


for _kind in WRAPPER_TYPES:
    torch.library.register_torch_dispatch("epifuse::chain", _kind, _unwrap, lib=LIBRARY)
