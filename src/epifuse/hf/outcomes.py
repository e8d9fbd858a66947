"""Puts into words what each changed module did in its last call."""

from collections import defaultdict
from collections.abc import Iterator

from torch.nn import Module

from epifuse.backend.tally import Tally
from epifuse.hf.activations import input_scheme
from epifuse.hf.changes import Request, has_matrix, head_of
from epifuse.hf.compiling import Compiled, Uncompiled, UnderUsersCompile
from epifuse.hf.heads import Head
from epifuse.hf.logits import Usage
from epifuse.hf.overrides import states_of
from epifuse.hf.quantized_layers import quantized_weights
from epifuse.hf.report import Entry
from epifuse.hf.weights import format_name

_UNDER_USERS_COMPILE = (
    "it is part of your own torch.compile, where `ef.explain` shows what is fused"
)


def entries_of(model: Module) -> Iterator[Entry]:
    """Yield an entry for each state, head and quantized layer, and for each other matmul."""
    requests = [request for module in model.modules() for request in states_of(module, Request)]
    if not requests:
        return
    heads: dict[Module | None, Head] = {}
    for module in model.modules():  # an outer model is called first, and its head is the same
        for state in states_of(module, Head):
            if head_of(module) not in heads or heads[head_of(module)].outcome is None:
                heads[head_of(module)] = state
    yield from _visit("", model, heads, any(request.precision for request in requests))
    for name, module in model.named_modules():
        if weights := quantized_weights(module):
            formats = " and ".join(sorted({*map(format_name, weights.values())}))
            scheme = input_scheme(module, next(iter(weights)))
            inputs = f", and its input, in {scheme.format}" if scheme else ""
            yield Entry(name, is_fused=True, text=f"its weights, in {formats}{inputs}")


def _visit(
    name: str,
    module: Module,
    heads: dict[Module | None, Head],
    wants_fp8: bool,
    is_in_compiled: bool = False,
) -> Iterator[Entry]:
    if module in heads:
        is_fused, text = _of_head(heads[module])
        yield Entry(name, is_fused, f"{text}. A head is not in fp8" if wants_fp8 else text)
        return
    if state := next(states_of(module, Compiled), None):
        is_in_compiled = True
        if has_matrix(module):
            is_fused, text = _of_compiled(state)
            yield Entry(name, is_fused, ". ".join([text, *_of_precision(state)]))
        if not (isinstance(state.outcome, Uncompiled) and state.outcome.is_split):
            return
    elif not is_in_compiled and _multiplies(module):
        precision = ", and is not in fp8" if wants_fp8 else ""
        yield Entry(name, is_fused=False, text=f"it is outside the repeated blocks{precision}")
    for key, child in module.named_children():
        yield from _visit(
            f"{name}.{key}".removeprefix("."), child, heads, wants_fp8, is_in_compiled
        )


def _multiplies(module: Module) -> bool:
    is_lookup = "Embedding" in type(module).__name__
    return has_matrix(module, recurse=False) and not is_lookup and not quantized_weights(module)


def _of_compiled(state: Compiled) -> tuple[bool, str]:
    match state.outcome:
        case Uncompiled(reason, is_split):
            return False, f"{reason}, so it is compiled in parts" if is_split else reason
        case Tally() as tally:
            return _of_tally(tally)
        case UnderUsersCompile():
            return True, _UNDER_USERS_COMPILE
    return True, "it has not run yet"


def _of_tally(tally: Tally) -> tuple[bool, str]:
    count, operations, left, has_experts, *_ = tally
    because = f", because {', or '.join(sorted(left))}" if left else ""
    parts = ["the experts' grouped matmuls"] if has_experts else []
    if count:
        epilogues = f" ({', '.join(operations)})" if operations else ""
        parts.append(f"{count} of {count + left.total()} matmuls{epilogues}")
    if not parts:
        return False, f"Inductor compiles it, and no matmul is fused{because}"
    return True, ", and ".join(parts) + (f". The rest are not fused{because}" if left else "")


def _of_precision(state: Compiled) -> Iterator[str]:
    """Yield the sentences that say what ran in fp8, if that was asked for."""
    match state.precision and state.outcome:
        case Uncompiled(is_split=True):
            yield "What is outside those parts is not in fp8"
        case Uncompiled() | UnderUsersCompile(in_fp8=False):
            yield "It is not in fp8"
        case UnderUsersCompile():
            yield "It is compiled for fp8"
        case Tally() as tally:
            parts = ["the experts"] if tally.has_fp8_experts else []
            if tally.in_fp8:
                names = ", ".join(filter(None, tally.in_fp8))
                parts.append(f"{tally.in_fp8.total()} matmuls{f' ({names})' if names else ''}")
            yield f"In fp8: {', and '.join(parts) or 'nothing'}"
            by_reason = defaultdict(list)
            for name, reason in tally.not_in_fp8:
                by_reason[reason].append(name or "a matmul")
            for reason, layers in by_reason.items():
                yield f"Not in fp8: {', '.join(layers)}, because {reason}"


def _of_head(head: Head) -> tuple[bool, str]:
    match head.outcome:
        case str(reason):
            return False, f"the loss is not fused, because {reason}"
        case Usage(is_loss_fused=True, is_computed=True):
            return True, "the matmul and the loss. The logits were computed too, for other code"
        case Usage(is_loss_fused=True):
            return True, "the matmul and the loss, without the logits"
        case Usage(is_computed=True):
            return False, "it computed the logits, because the loss has no fused form"
        case Usage():
            return False, "no loss has been computed from its logits"
        case UnderUsersCompile():
            return True, _UNDER_USERS_COMPILE
    return True, "it has not run yet"
