"""The operator that a traced graph holds for a fused product without a gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.config_json import config_from_text, config_text
from epifuse.dispatch.args.shapes import call_sizes, empty_results, tensor_shapes
from epifuse.dispatch.args.subclass_operands import (
    WRAPPER_TYPES,
    Wrapping,
    unwrapped,
    wrapped,
    wrappings_from_text,
    wrappings_of,
    wrappings_text,
)
from epifuse.dispatch.interop.cuda_graph_scalars import (
    has_device_numbers,
    read_numbers_from_tensors,
    with_device_scalars,
    without_tensors,
)
from epifuse.dispatch.interop.dispatch_modes import Matmul, program_matmuls, register_matmuls
from epifuse.dispatch.run.launch_replay import launched
from epifuse.dispatch.run.prepared_call import Call, CallMemo, shares_a, signature
from epifuse.dispatch.run.trace_call import Epilogue, traced
from epifuse.frontend.recorder import Tape
from epifuse.frontend.symbolic_sizes import is_symbol
from epifuse.frontend.trace import Trace, fits
from epifuse.ir.graph import Program
from epifuse.plan.config import Config
from epifuse.routes.select import allows_tf32
from epifuse.torch_compat import check_symbolic, dispatch_mode_count

# Not `custom_op`, whose wrappers would double the host time of a call.
LIBRARY = torch.library.Library("epifuse", "DEF")
LIBRARY.define(
    "matmul(Tensor[] operands, Tensor[] tensors, float[] numbers, Tensor?[] live_numbers, "
    "str program, str config, str wrappings) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_UNTRACED_TYPES = frozenset([*checks.PLAIN_TYPES, *WRAPPER_TYPES, type(None)])
_NO_WRAPPINGS = wrappings_text([])
_calls: CallMemo[Call] = CallMemo()
_parse_program = functools.lru_cache(maxsize=1024)(Program.from_text)


def is_traced(tensors: Sequence[Any]) -> bool:
    """Whether a tracer, a dispatch mode or a tensor subclass must see the call as an operator."""
    plain = _UNTRACED_TYPES.issuperset(map(type, tensors))
    return not plain or bool(dispatch_mode_count())


def run_program(
    program: Program,
    operands: list[torch.Tensor],
    tensors: list[torch.Tensor],
    numbers: Sequence[Any],
    config: Config,
    outs: Sequence[Any] = (),
) -> list[torch.Tensor]:
    """A number that a graph computes is a 0-d tensor."""
    texts, everything = (program.text, config_text(config)), operands + tensors
    if not is_traced(everything):
        values, wrappings = plain_numbers(numbers), wrappings_of(operands)
        return _launch(unwrapped(everything), len(operands), values, *texts, wrappings, outs)
    # The operator has no gradient of its own. An A that stands twice must stay one tensor.
    detached = {id(own): own.detach() if own.requires_grad else own for own in everything}
    everything, numbers = with_device_scalars([detached[id(t)] for t in everything], numbers)
    lists = everything[: len(operands)], everything[len(operands) :]
    results = torch.ops.epifuse.matmul(*lists, *split_numbers(numbers), *texts, _NO_WRAPPINGS)
    return copied_out(results, outs or None)


def plain_numbers(numbers: Sequence[Any]) -> list[Any]:
    return [own.item() if isinstance(own, torch.Tensor) else own for own in numbers]


def split_numbers(numbers: Sequence[Any]) -> tuple[list[float], list[torch.Tensor | None]]:
    live = [own if isinstance(own, torch.Tensor) else None for own in numbers]
    return [0.0 if isinstance(own, torch.Tensor) else float(own) for own in numbers], live


def joined_numbers(fixed: Sequence[float], live: Sequence[torch.Tensor | None]) -> list[Any]:
    return [number if own is None else own for number, own in zip(fixed, live, strict=True)]


def graph_numbers(numbers: Sequence[Any], programs: Sequence[Program]) -> list[Any]:
    read = {node.source for program in programs for _, node in program.find("number")}
    return [
        (_symbol_as_tensor(number) if slot in read else 0.0) if is_symbol(number) else number
        for slot, number in enumerate(numbers)
    ]


def _symbol_as_tensor(symbol: Any) -> torch.Tensor:
    dtype = torch.int64 if isinstance(symbol, torch.SymInt) else torch.float64
    # PyTorch keeps a float symbolic through a multiplication, but not through `scalar_tensor`.
    return torch.ones((), dtype=dtype, device="cpu").mul(symbol)


def sized(program: Program, tensors: Sequence[torch.Tensor]) -> Program:
    """For these operands and epilogue's tensors, which a graph may have been traced without."""
    (rows, widths), shapes = call_sizes(program, tensors), tensor_shapes(program, tensors)
    if not fits(program, rows, widths, shapes):
        raise ValueError(
            f"The epilogue's tensors {shapes} and products {[(*rows, n) for n in widths]} do "
            "not have the shapes that it was traced with."
        )
    return program.resized(widths[0]) if program.resizable else program


def _launch(
    plain: list[torch.Tensor],
    operand_count: int,
    numbers: Sequence[Any],
    program: str,
    config: str,
    wrappings: tuple[Wrapping, ...],
    outs: Sequence[torch.Tensor] = (),
) -> list[torch.Tensor]:
    key = (
        program,
        config,
        operand_count > 2 and shares_a(plain[:operand_count]),
        plain[0].dtype is torch.float32 and allows_tf32(),
        wrappings,
        *map(signature, [*plain, *outs] if outs else plain),
    )
    call = _calls.get(key)
    if call is None:
        for tensor in plain:
            checks.check_memory(tensor)
        whole = wrapped(plain, wrappings)
        parsed = sized(Program.from_text(program), whole)
        each_out: Sequence[torch.Tensor | None] = [*outs] or [None] * len(parsed.results)
        call = _calls.put(key, Call(parsed, whole, each_out, config_from_text(config)))
    return launched(call, plain, numbers, outs)


def _run(
    operands: list[torch.Tensor],
    tensors: list[torch.Tensor],
    numbers: list[float],
    live_numbers: list[torch.Tensor | None],
    program: str,
    config: str,
    wrappings: str,
) -> list[torch.Tensor]:
    """The two lists of tensors are what `unwrapped` gives, and `wrappings` what it drops."""
    values = joined_numbers(numbers, live_numbers)
    if has_device_numbers(live_numbers):
        original = _parse_program(program)
        rewritten, scalars = read_numbers_from_tensors(original, values)
        end = len(original.tensors)  # any indices and quantized operands' parts follow
        tensors = [*tensors[:end], *scalars, *tensors[end:]]
        program, values = rewritten.text, without_tensors(values)
    else:
        values = plain_numbers(values)
    parsed = wrappings_from_text(wrappings)
    return _launch(operands + tensors, len(operands), values, program, config, parsed)


LIBRARY.impl("matmul", _run, "CompositeExplicitAutograd")


@torch.library.register_fake("epifuse::matmul", lib=LIBRARY)
def _results(operands: list[torch.Tensor], tensors: list[torch.Tensor], *rest: Any) -> Any:
    *_, program, _, wrappings = rest
    whole = wrapped(operands + tensors, wrappings_from_text(wrappings))
    return empty_results(Program.from_text(program), whole)


def _matmuls(operands: list[torch.Tensor], tensors: list[torch.Tensor], *rest: Any) -> list[Matmul]:
    *_, program, _, wrappings = rest
    whole = wrapped(operands + tensors, wrappings_from_text(wrappings))
    return program_matmuls(_parse_program(program), whole)


register_matmuls(torch.ops.epifuse.matmul.default, _matmuls)


def _unwrap(_: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs while a graph is lowered, which leaves only plain tensors in it."""
    operands, tensors, *rest, _ = args
    plain, count = unwrapped([*operands, *tensors]), len(operands)
    return op(plain[:count], plain[count:], *rest, wrappings_text(operands))


for _kind in WRAPPER_TYPES:
    torch.library.register_torch_dispatch("epifuse::matmul", _kind, _unwrap, lib=LIBRARY)


def copied_out(results: Sequence[torch.Tensor], out: Any) -> list[torch.Tensor]:
    """A traced graph is functional, so `out` is filled by a copy that the compiler can see."""
    filled = []
    for result, target in zip(
        results, checks.for_each_result("out", out, len(results)), strict=True
    ):
        if target is not None:
            if torch.is_grad_enabled() and (result.requires_grad or target.requires_grad):
                checks.refuse_out_with_grad()
            checks.check_out(target, tuple(result.shape), result.device)
        filled.append(result if target is None else target.copy_(result))
    return filled


def traced_with_symbols(
    operands: list[torch.Tensor],
    tape: Tape,
    epilogue: Epilogue,
    args: tuple[Any, ...],
    wanted: tuple[bool, ...] | None = None,
) -> Trace:
    """Trace with one value of each symbol. Converting a symbol makes the graph guard on it."""
    rows, widths = tape.sizes
    checks.check_epilogue_tensors(tape.tensors, operands[0].device)
    found = traced(tape, epilogue, args, wanted)
    for slot in found.constant_slots:
        number = tape.numbers[slot]
        tape.numbers[slot] = (
            int(number) if isinstance(number, int | torch.SymInt) else float(number)
        )
    program = found.program
    for size in (*(() if found.any_rows else rows), *(() if program.resizable else widths)):
        int(size)
    for dims, shape in zip(program.tensors, tape.shapes, strict=False):
        check_symbolic(len(shape) == len(dims))
        for size, expected in zip(shape, program.shape(dims, rows, widths), strict=True):
            check_symbolic(size == expected)
    return found
