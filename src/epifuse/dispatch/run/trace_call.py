"""Record a call's epilogue on a Tape, and lower the Tape to a Program.

Recording is cheap, and happens on every call. Lowering happens only on a cache miss.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.operands import sizes_under
from epifuse.dispatch.args.precision import Precision
from epifuse.dispatch.args.subclass_operands import unwrapped
from epifuse.errors import StepError
from epifuse.frontend.recorder import NO_STAGE_CONTEXT, StageContext, Tape
from epifuse.frontend.self_contained import run_or_recall
from epifuse.frontend.trace import Trace, trace
from epifuse.ir.graph import ConvParams, Program
from epifuse.lowering.subclass_results import FlattenSpec
from epifuse.lowering.values.inputs import SEED_WORDS
from epifuse.plan.config import Config
from epifuse.routes.compile_ahead import Ahead
from epifuse.torch_compat import is_jit_tracing

Epilogue = Callable[..., Any]


def record(
    operands: list[torch.Tensor],
    epilogue: Epilogue,
    args: tuple[Any, ...],
    rows: Any = None,
    conv_params: ConvParams | None = None,
    stage_context: StageContext = NO_STAGE_CONTEXT,
    precision: Precision | None = None,
) -> Tape:
    """Call `epilogue` on proxies, and return the Tape. Only a grouped matmul passes `rows`."""
    tape = Tape(operands, sizes_under(conv_params, precision), rows, stage_context)
    try:
        run_or_recall(tape, epilogue, args)
    except StepError as error:
        tape.blame(error, epilogue, args)
    return tape


def check_invariance(tape: Tape, config: Config | None) -> None:
    """Refuse a computed global scale in a batch-invariant call.

    Dropping the global scale instead would silently clip large values, and flush small ones to
    zero.
    """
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
    """Lower `tape`. If `wanted` says which tensors require grad, differentiate it too."""
    if not Ahead.runs_a_model and (wanted is not None or tape.is_in_a_model):
        Ahead.runs_a_model = True
    try:
        lowered = trace(tape.script(), tape.results, wanted)
    except StepError as error:
        tape.blame(error, epilogue, args)
    quantized = tuple(flatten_spec.place for flatten_spec in tape.flatten_specs)
    return replace(lowered, visible=tape.visible, quantized=quantized) if quantized else lowered


def outs_of(tape: Tape, out: Any) -> tuple[Any, ...]:
    return outs_for(out, tape.visible, len(tape.results), tape.flatten_specs)


def outs_for(
    out: Any, visible: int, count: int, flatten_specs: Sequence[FlattenSpec]
) -> tuple[Any, ...]:
    """Expand `out` to one entry for each of a Program's `count` results.

    The caller sees only the first `visible` results. The rest are parts of quantized results.
    """
    outs = checks.for_each_result("out", out, visible)
    if any(outs[flatten_spec.place] is not None for flatten_spec in flatten_specs):
        raise TypeError("A quantized result cannot be written to `out`. Give None in its place.")
    return outs + (None,) * (count - visible)


def checked_trace(
    operands: list[torch.Tensor], tape: Tape, epilogue: Epilogue, args: tuple[Any, ...]
) -> Trace:
    """Check a call whose tensors are real, not fake or symbolic, and lower its tape."""
    if is_jit_tracing():
        raise NotImplementedError("torch.jit.trace cannot record ef.matmul. Use torch.export.")
    tape.sizes  # noqa: B018 (it checks the operands)
    checks.check_epilogue_tensors(tape.tensors, operands[0].device)
    lowered = traced(tape, epilogue, args)
    for tensor in unwrapped(operands + tape.tensors):
        checks.check_memory(tensor)
    return lowered


def stored(lowered: Trace, default: torch.dtype, out: Any, out_dtype: Any) -> Program:
    """The Program with its results in their final dtypes, given `out` and `out_dtype`."""
    natural = lowered.result_dtypes(default)
    chosen = checks.chosen_dtypes(out, out_dtype, [dtype.is_floating_point for dtype in natural])
    pairs = zip(chosen, natural, strict=True)
    dtypes = lowered.floating_if_quantized([asked or dtype for asked, dtype in pairs])
    return lowered.program.stored_as([*dtypes, *lowered.program.result_dtypes[len(dtypes) :]])


def blank_seed(device: torch.device) -> torch.Tensor:
    """An uninitialized seed, for a call that is only planned."""
    return torch.empty(SEED_WORDS, dtype=torch.int64, device=device)


def draw_seed(device: torch.device) -> torch.Tensor:
    """Draw a seed from PyTorch's generator, which gives each replay of a CUDA graph a new one."""
    return torch.randint(2**62, (SEED_WORDS,), device=device)
