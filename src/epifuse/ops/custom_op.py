"""The one operator that a traced graph holds for a whole fused call."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import torch

from epifuse.memo import Memo
from epifuse.ops import checks
from epifuse.ops.call import Call, signature
from epifuse.ops.recording import Epilogue, record, stored, traced
from epifuse.plan.config import Config
from epifuse.program.graph import Program
from epifuse.program.record import Tape
from epifuse.program.trace import fits

# Not `custom_op`, whose wrappers would double the host time of a call.
_library = torch.library.Library("epifuse", "DEF")
_library.define(
    "matmul(Tensor a, Tensor b, Tensor[] tensors, float[] numbers, Tensor?[] live_numbers, "
    "str program, str config) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_calls: Memo[Call] = Memo(4096)


def _run(
    a: torch.Tensor,
    b: torch.Tensor,
    tensors: list[torch.Tensor],
    numbers: list[float],
    live_numbers: list[torch.Tensor | None],
    program: str,
    config: str,
) -> list[torch.Tensor]:
    """A number that the graph computes is a 0-d CPU tensor, and replaces that in `numbers`."""
    everything = [a, b, *tensors]
    key = (program, config, *map(signature, everything))
    call = _calls.get(key)
    if call is None:
        parsed = Program.from_text(program)
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if not fits(parsed, checks.product_shape(a, b), shapes):
            raise ValueError(
                f"The epilogue's tensors {shapes} do not broadcast to the product, "
                f"{checks.product_shape(a, b)}."
            )
        call = _calls.put(
            key,
            Call(parsed, everything, [None] * len(parsed.results), Config(**json.loads(config))),
        )
    pairs = zip(numbers, live_numbers, strict=True)
    return call(everything, [fixed if live is None else live.item() for fixed, live in pairs])


_library.impl("matmul", _run, "CompositeExplicitAutograd")


@torch.library.register_fake("epifuse::matmul", lib=_library)
def _results(
    a: torch.Tensor,
    b: torch.Tensor,
    tensors: list[torch.Tensor],
    numbers: list[float],
    live_numbers: list[torch.Tensor | None],
    program: str,
    config: str,
) -> list[torch.Tensor]:
    shape = checks.product_shape(a, b)
    return [a.new_empty(shape, dtype=dtype) for dtype in Program.from_text(program).result_dtypes]


def run_as_op(
    a: torch.Tensor,
    b: torch.Tensor,
    epilogue: Epilogue | None,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> Any:
    """`ef.matmul` on tensors that are being traced, and whose sizes and numbers may be symbols."""
    checks.check_options(epilogue, args, config)
    checks.product_shape(a, b)
    tape = record(a, b, epilogue, args)
    checks.check_epilogue_tensors(tape.tensors, a.device)
    program = stored(_traced_with_symbols(tape, epilogue, args), a.dtype, out, out_dtype)
    read = {node.source for _, node in program.find("number")}
    # PyTorch keeps a float symbolic through a multiplication, but not through `scalar_tensor`.
    live = [
        torch.ones((), dtype=torch.float32, device="cpu") * number
        if _is_symbol(number) and slot in read
        else None
        for slot, number in enumerate(tape.numbers)
    ]
    fixed = [0.0 if _is_symbol(number) else float(number) for number in tape.numbers]
    options = json.dumps(dataclasses.asdict(config or Config()))
    results = torch.ops.epifuse.matmul(a, b, tape.tensors, fixed, live, program.text, options)
    results = copied_out(results, out)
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


def _traced_with_symbols(tape: Tape, epilogue: Epilogue | None, args: tuple[Any, ...]) -> Any:
    """A Program holds no sizes, so tracing with one value of each symbol serves for all."""
    found = traced(tape, tape.script(_example, _example), epilogue, args)
    if any(_is_symbol(tape.numbers[slot]) for slot in found.constant_slots):
        for slot in found.constant_slots:
            number = tape.numbers[slot]
            # Converting a symbol makes the graph guard on its value.
            tape.numbers[slot] = (
                int(number) if isinstance(number, int | torch.SymInt) else float(number)
            )
        found = traced(tape, tape.script(_example, _example), epilogue, args)
    return found


def _is_symbol(number: Any) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat)


def _example(number: Any) -> Any:
    """A value that a symbol may have, found without a guard. Data-dependent ones have no hint."""
    if not _is_symbol(number):
        return number
    if number.node.hint is not None:
        return number.node.hint
    return 2 if isinstance(number, torch.SymInt) else 0.5
