"""The one operator that a traced graph holds for a whole fused call."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import torch

from epifuse.formats.k_blocked import KBlocked
from epifuse.ops import checks
from epifuse.ops.call import Call, CallMemo, shares_a, signature
from epifuse.ops.formats import blocked_slots, unwrapped, wrapped
from epifuse.ops.operands import product_sizes
from epifuse.ops.recording import Epilogue, draw_seed, record, stored, traced
from epifuse.plan.config import Config
from epifuse.program.graph import Program
from epifuse.program.record import Tape
from epifuse.program.symbols import is_symbol
from epifuse.program.trace import Trace, fits
from epifuse.routes.select import allows_tf32

# Not `custom_op`, whose wrappers would double the host time of a call.
_library = torch.library.Library("epifuse", "DEF")
_library.define(
    "matmul(Tensor[] operands, Tensor[] tensors, float[] numbers, Tensor?[] live_numbers, "
    "str program, str config, int[] k_blocked=[]) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_calls: CallMemo[Call] = CallMemo()


def _run(
    operands: list[torch.Tensor],
    tensors: list[torch.Tensor],
    numbers: list[float],
    live_numbers: list[torch.Tensor | None],
    program: str,
    config: str,
    k_blocked: Sequence[int] = (),
) -> list[torch.Tensor]:
    """A number that the graph computes is a 0-d CPU tensor, and replaces that in `numbers`.

    The operands in the slots `k_blocked` are the blocks of K-blocked weights.
    """
    everything = operands + tensors
    key = (
        program,
        config,
        len(operands) > 2 and shares_a(operands),
        operands[0].dtype is torch.float32 and allows_tf32(),
        *k_blocked,
        *map(signature, everything),
    )
    call = _calls.get(key)
    if call is None:
        operands = wrapped(operands, k_blocked)
        parsed, (rows, widths) = Program.from_text(program), product_sizes(operands)
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if not fits(parsed, rows, widths, shapes):
            raise ValueError(
                f"The epilogue's tensors {shapes} and products {[(*rows, n) for n in widths]} do "
                "not have the shapes that it was traced with."
            )
        parsed = parsed.resized(widths[0]) if parsed.resizable else parsed
        outs = [None] * len(parsed.results)
        call = _calls.put(key, Call(parsed, operands + tensors, outs, Config(**json.loads(config))))
    pairs = zip(numbers, live_numbers, strict=True)
    return call(everything, [fixed if live is None else live.item() for fixed, live in pairs])


_library.impl("matmul", _run, "CompositeExplicitAutograd")


@torch.library.register_fake("epifuse::matmul", lib=_library)
def _results(
    operands: list[torch.Tensor],
    tensors: list[torch.Tensor],
    numbers: list[float],
    live_numbers: list[torch.Tensor | None],
    program: str,
    config: str,
    k_blocked: Sequence[int] = (),
) -> list[torch.Tensor]:
    return empty_results(Program.from_text(program), wrapped(operands, k_blocked))


@torch.library.register_torch_dispatch("epifuse::matmul", KBlocked, lib=_library)
def _unwrap(_: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs while a graph is lowered, which leaves only plain tensors in it."""
    operands, *rest = args
    return op(unwrapped(operands), *rest, k_blocked=blocked_slots(operands))


def empty_results(program: Program, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    sizes, device = product_sizes(operands), operands[0].device
    return [
        torch.empty_permuted(
            program.shape(result.dims, *sizes),
            result.memory_order,
            dtype=result.dtype,
            device=device,
        )
        for result in program.results
    ]


def run_as_op(
    operands: list[torch.Tensor],
    epilogue: Epilogue,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> Any:
    """`ef.matmul` on tensors that are being traced, and whose sizes and numbers may be symbols."""
    tape, found = traced_with_symbols(operands, epilogue, args)
    program = stored(found, operands[0].dtype, out, out_dtype)
    read = {node.source for _, node in program.find("number")}
    # PyTorch keeps a float symbolic through a multiplication, but not through `scalar_tensor`.
    live = [
        torch.ones((), dtype=torch.float64, device="cpu") * number
        if is_symbol(number) and slot in read
        else None
        for slot, number in enumerate(tape.numbers)
    ]
    fixed = [0.0 if is_symbol(number) else float(number) for number in tape.numbers]
    tensors = tape.tensors + [draw_seed(operands[0].device) for _ in range(found.draws)]
    options = json.dumps(dataclasses.asdict(config or Config()))
    results = copied_out(
        torch.ops.epifuse.matmul(operands, tensors, fixed, live, program.text, options), out
    )
    return results[0] if tape.single else tuple(results)


def copied_out(results: Sequence[torch.Tensor], out: Any) -> list[torch.Tensor]:
    """A traced graph is functional, so `out` is filled by a copy that the compiler can see."""
    filled = []
    for result, target in zip(
        results, checks.for_each_result("out", out, len(results)), strict=True
    ):
        if target is not None:
            checks.check_out(target, tuple(result.shape), result.device)
        filled.append(result if target is None else target.copy_(result))
    return filled


def traced_with_symbols(
    operands: list[torch.Tensor], epilogue: Epilogue, args: tuple[Any, ...]
) -> tuple[Tape, Trace]:
    """Trace with one value of each symbol. Converting a symbol makes the graph guard on it."""
    rows, widths = product_sizes(operands)
    tape = record(operands, epilogue, args)
    checks.check_epilogue_tensors(tape.tensors, operands[0].device)
    found = traced(tape, epilogue, args)
    for slot in found.constant_slots:
        number = tape.numbers[slot]
        tape.numbers[slot] = (
            int(number) if isinstance(number, int | torch.SymInt) else float(number)
        )
    program = found.program
    for size in (*(() if found.any_rows else rows), *(() if program.resizable else widths)):
        int(size)
    for dims, tensor in zip(program.tensors, tape.tensors, strict=False):
        torch._check(tensor.dim() == len(dims))
        for size, expected in zip(tensor.shape, program.shape(dims, rows, widths), strict=True):
            torch._check(size == expected)
    return tape, found
