"""A call's epilogue, recorded and then turned into a Program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.operands import sizes_under
from epifuse.dispatch.args.subclass_operands import unwrapped
from epifuse.errors import StepError
from epifuse.frontend.recorder import ALONE, Surroundings, Tape
from epifuse.frontend.trace import Trace, trace
from epifuse.ir.graph import ConvParams, Program
from epifuse.lowering.subclass_results import FlattenSpec
from epifuse.lowering.values.inputs import SEED_WORDS
from epifuse.plan.config import Config
from epifuse.torch_compat import is_jit_tracing

Epilogue = Callable[..., Any]


def identity(*products: Any) -> Any:
    return products if len(products) > 1 else products[0]


def record(
    operands: list[torch.Tensor],
    epilogue: Epilogue,
    args: tuple[Any, ...],
    rows: Any = None,
    window: ConvParams | None = None,
    surroundings: Surroundings = ALONE,
) -> Tape:
    """A grouped product has its `rows` given."""
    tape = Tape(operands, sizes_under(window), rows, surroundings)
    try:
        tape.run(epilogue, args)
    except StepError as error:
        tape.blame(error, epilogue, args)
    return tape


def check_invariance(tape: Tape, config: Config | None) -> None:
    """Dropping the global scale instead would silently clip large values, and flush small ones."""
    if tape.computes_global_scale and config is not None and config.batch_invariant:
        raise ValueError(
            "The epilogue's ef.quantize computes a global scale from all the rows, but "
            "Config(batch_invariant=True) keeps rows independent. Pass it a fixed `global_scale=`: "
            "a calibrated one, such as amax / (448 * 6) for nvfp4, or 1.0 for none, which suits "
            "only block scales between 2^-6 and 448."
        )


def traced(
    tape: Tape, epilogue: Epilogue, args: tuple[Any, ...], wanted: tuple[bool, ...] | None = None
) -> Trace:
    try:
        found = trace(tape.script(), tape.results, wanted)
    except StepError as error:
        tape.blame(error, epilogue, args)
    quantized = tuple(own.place for own in tape.assemblies)
    return replace(found, visible=tape.visible, quantized=quantized) if quantized else found


def outs_of(tape: Tape, out: Any) -> tuple[Any, ...]:
    return outs_for(out, tape.visible, len(tape.results), tape.assemblies)


def outs_for(
    out: Any, visible: int, count: int, assemblies: Sequence[FlattenSpec]
) -> tuple[Any, ...]:
    """One entry for each of a Program's `count` results, of which the caller sees the first."""
    outs = checks.for_each_result("out", out, visible)
    if any(outs[own.place] is not None for own in assemblies):
        raise TypeError("A quantised result cannot be written to `out`. Give None in its place.")
    return outs + (None,) * (count - visible)


def checked_trace(
    operands: list[torch.Tensor], tape: Tape, epilogue: Epilogue, args: tuple[Any, ...]
) -> Trace:
    """For tensors that are real."""
    if is_jit_tracing():
        raise NotImplementedError("torch.jit.trace cannot record ef.matmul. Use torch.export.")
    tape.sizes  # noqa: B018 (it checks the operands)
    checks.check_epilogue_tensors(tape.tensors, operands[0].device)
    found = traced(tape, epilogue, args)
    for tensor in unwrapped(operands + tape.tensors):
        checks.check_memory(tensor)
    return found


def stored(found: Trace, default: torch.dtype, out: Any, out_dtype: Any) -> Program:
    """The Program with its results in their final dtypes."""
    natural = found.result_dtypes(default)
    chosen = checks.chosen_dtypes(out, out_dtype, [own.is_floating_point for own in natural])
    pairs = zip(chosen, natural, strict=True)
    dtypes = found.floating_if_quantized([asked or own for asked, own in pairs])
    return found.program.stored_as([*dtypes, *found.program.result_dtypes[len(dtypes) :]])


def blank_seed(device: torch.device) -> torch.Tensor:
    return torch.empty(SEED_WORDS, dtype=torch.int64, device=device)


def draw_seed(device: torch.device) -> torch.Tensor:
    """From PyTorch's generator, which also gives each replay of a CUDA graph a new one."""
    return torch.randint(2**62, (SEED_WORDS,), device=device)
