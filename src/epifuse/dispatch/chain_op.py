"""The `epifuse::chain` operator, which holds a chain, or a matmul with gradients, in a graph.

Its schema is stored in exported graphs. `tensors` is the chain's flat list (see `StageArgs`),
`scalars` and `live_numbers` are its scalars (see `split_scalars`), `links` is the JSON of the
traced stages, and `config` is the JSON of the Config.
"""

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
    has_device_scalars,
    read_scalars_from_tensors,
    with_device_scalars,
    without_tensors,
)
from epifuse.dispatch.interop.dispatch_modes import Matmul, program_matmuls, register_matmuls
from epifuse.dispatch.run.chain_forward import run_chain_forward, run_stages
from epifuse.dispatch.run.matmul_op import LIBRARY, joined_scalars, split_scalars
from epifuse.dispatch.run.traced_stage import (
    TracedStage,
    scalars_by_stage,
    split_by_stage,
    stages_from_text,
    stages_text,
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
    stages: Sequence[TracedStage],
    tensors: list[torch.Tensor],
    scalars: Sequence[Any],
    config: Config,
) -> list[torch.Tensor]:
    """Run a chain through the operator, so that the active tracer records it."""
    tensors, scalars = with_device_scalars(tensors, scalars)
    texts = stages_text(stages), config_text(config)
    return list(torch.ops.epifuse.chain(tensors, *split_scalars(scalars), *texts))


def _parsed(
    tensors: list[torch.Tensor],
    fixed: list[float],
    live: Sequence[Any],
    stages_json: str,
    config: str,
) -> tuple[Sequence[TracedStage], list[torch.Tensor], list[Any], Config]:
    """Convert the operator's arguments back to those of `run_as_op`."""
    return (
        stages_from_text(stages_json),
        tensors,
        joined_scalars(fixed, live),
        config_from_text(config),
    )


class ChainHandle:
    """The operator's implementation below autograd, for one value of its JSON arguments."""

    def __init__(self, stages_json: str, config: str) -> None:
        self._stages, self._config = stages_from_text(stages_json), config_from_text(config)

    def __call__(
        self, tensors: list[torch.Tensor], fixed: list[float], live: list[Any]
    ) -> list[torch.Tensor]:
        stages: Sequence[TracedStage] = self._stages
        scalars = joined_scalars(fixed, live) if fixed else []
        if has_device_scalars(live):
            stages, tensors = _reading_device_scalars(stages, tensors, scalars)
            scalars = without_tensors(scalars)
        return run_chain_forward(stages, tensors, scalars, self._config)


chain_handle = functools.lru_cache(maxsize=1024)(ChainHandle)


def _run(*args: Any) -> list[torch.Tensor]:
    return chain_handle(*args[-2:])(*args[:-2])


def _reading_device_scalars(
    stages: Sequence[TracedStage], tensors: list[torch.Tensor], scalars: Sequence[Any]
) -> tuple[list[TracedStage], list[torch.Tensor]]:
    """Rewrite the stages to read each scalar that is a device tensor from memory.

    Such a scalar is inserted after its stage's epilogue tensors. The result is only good for the
    forward pass.
    """
    new_stages, new_tensors = [], [*tensors]
    slots_by_stage = split_by_stage(stages, range(len(tensors)))
    for stage, slots, stage_scalars in zip(
        stages, slots_by_stage, scalars_by_stage(stages, scalars), strict=True
    ):
        program, scalar_tensors = read_scalars_from_tensors(stage.program, stage_scalars)
        end = (slots.rights + slots.tensors)[-1] + 1 + len(new_tensors) - len(tensors)
        new_tensors[end:end] = scalar_tensors
        new_stages.append(_with_program(stage, program))
    return new_stages, new_tensors


@functools.lru_cache(maxsize=1024)
def _with_program(stage: TracedStage, program: Program) -> TracedStage:
    """Replace the Program. Cached, as launch lists are keyed by the identity of the stages."""
    return replace(stage, program=program, joint_graph=None)


def _run_with_grad(
    keys: Any, tensors: list[torch.Tensor], fixed: list[float], live: list[Any], *texts: str
) -> Any:
    """The operator's implementation for the Autograd dispatch key."""
    # An exported graph reaches the compiler with its scalars still on the host.
    tensors, live_scalars = with_device_scalars(tensors, live)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        chain = _parsed(tensors, fixed, live_scalars, *texts)
        for stage_args in split_by_stage(chain[0], tensors):
            _allow_changes(
                buffer for buffer in stage_args.buffers if isinstance(buffer, FunctionalTensor)
            )
        return run_with_grad(*chain)
    with dispatch_below_autograd():
        below = keys & AFTER_AUTOGRAD_KEYS
        return torch.ops.epifuse.chain.default.redispatch(
            below, tensors, fixed, live_scalars, *texts
        )


def _allow_changes(buffers: Iterable[torch.Tensor]) -> None:
    """Exempt the `b_into` buffers from the version check on saved tensors.

    Other backward passes may add to a buffer first, which a compiled graph would otherwise refuse.
    """
    for buffer in buffers:
        for tensor in (buffer, base_of(buffer)):
            for proxy in () if tensor is None else get_fx_proxies(tensor):
                proxy.node.meta["saved_tensor_with_no_vc_check"] = True


LIBRARY.impl("chain", _run, "CompositeExplicitAutograd")
LIBRARY.impl("chain", _run_with_grad, "Autograd", with_keyset=True)


@torch.library.register_fake("epifuse::chain", lib=LIBRARY)
def _results(*args: Any) -> list[torch.Tensor]:
    """The operator's fake implementation: empty results with the right shapes and strides."""
    stages, tensors, _, _ = _parsed(*args)
    lefts, others = list[torch.Tensor](), list[torch.Tensor]()
    for stage, stage_args in zip(stages, split_by_stage(stages, tensors), strict=True):
        program, operands, epilogue_tensors = stage.bound(
            stage.program, lefts or stage_args.lefts, stage_args
        )
        results = stage_args.summed(empty_results(program, operands + epilogue_tensors))
        lefts, others = results[:1], others + results[1:]
    return lefts + others


def _matmuls(*args: Any) -> list[Matmul]:
    """List the chain's matmuls, for the FLOP counter and selective checkpointing."""
    stages, tensors, _, _ = _parsed(*args)
    args_by_stage = list(split_by_stage(stages, tensors))
    lefts, matmuls = args_by_stage[0].lefts, list[Matmul]()
    for stage, stage_args in zip(stages, args_by_stage, strict=True):
        program, operands, others = stage.bound(stage.program, lefts, stage_args)
        matmuls += program_matmuls(program, operands + others)
        lefts = [stage.placeholder(lefts, stage_args)]
    return matmuls


register_matmuls(torch.ops.epifuse.chain.default, _matmuls)


def _unwrap(_: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handle QTensors and K-blocked weights by running each stage as an `epifuse::matmul`.

    That operator unwraps them, which leaves only plain tensors in the graph.
    """
    return run_stages(*_parsed(*args), allow_b2b=False)


for _kind in WRAPPER_TYPES:
    torch.library.register_torch_dispatch("epifuse::chain", _kind, _unwrap, lib=LIBRARY)
