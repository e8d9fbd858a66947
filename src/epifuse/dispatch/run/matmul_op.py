"""Run one Program without autograd: directly, or as the `epifuse::matmul` operator if traced.

The operator's schema is stored in exported graphs. `scalars` and `live_numbers` are the scalars
(see `split_scalars`). `program`, `config` and `wrappings` are JSON.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.config_json import config_text
from epifuse.dispatch.args.shapes import empty_results
from epifuse.dispatch.args.subclass_operands import (
    WRAPPER_TYPES,
    unwrapped,
    wrapped,
    wrappings_from_text,
    wrappings_of,
    wrappings_text,
)
from epifuse.dispatch.interop.cuda_graph_scalars import (
    has_device_scalars,
    read_scalars_from_tensors,
    with_device_scalars,
    without_tensors,
)
from epifuse.dispatch.interop.dispatch_modes import Matmul, program_matmuls, register_matmuls
from epifuse.dispatch.run.program_handle import program_handle
from epifuse.dispatch.run.trace_call import Epilogue, traced
from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.frontend.recorder import Tape
from epifuse.frontend.symbolic_sizes import is_symbol
from epifuse.frontend.trace import Trace
from epifuse.ir.graph import Program
from epifuse.plan.config import Config
from epifuse.torch_compat import check_symbolic, dispatch_mode_count

# Not `custom_op`, whose wrappers would double the host time of a call.
LIBRARY = torch.library.Library("epifuse", "DEF")
LIBRARY.define(
    "matmul(Tensor[] operands, Tensor[] tensors, float[] numbers, Tensor?[] live_numbers, "
    "str program, str config, str wrappings) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_UNTRACED_TYPES = frozenset([*PLAIN_TYPES, *WRAPPER_TYPES, type(None)])
_NO_WRAPPINGS = wrappings_text([])
_parse_program = functools.lru_cache(maxsize=1024)(Program.from_text)


def is_traced(tensors: Sequence[Any]) -> bool:
    """Whether a tracer, a dispatch mode or a tensor subclass must see the call as an operator."""
    plain = _UNTRACED_TYPES.issuperset(map(type, tensors))
    return not plain or bool(dispatch_mode_count())


def run_program(
    program: Program,
    operands: list[torch.Tensor],
    tensors: list[torch.Tensor],
    scalars: Sequence[Any],
    config: Config,
    outs: Sequence[Any] = (),
) -> list[torch.Tensor]:
    """Run `program` and return its results. A scalar that a graph computes is a 0-d tensor."""
    texts, inputs = (program.text, config_text(config)), operands + tensors
    if not is_traced(inputs):
        handle = program_handle(*texts, wrappings_of(operands))
        return handle.launch(unwrapped(inputs), plain_scalars(scalars), outs)
    # The operator has no gradient of its own. An A that two matmuls share must stay one tensor.
    detached = {
        id(tensor): tensor.detach() if tensor.requires_grad else tensor for tensor in inputs
    }
    inputs, scalars = with_device_scalars([detached[id(t)] for t in inputs], scalars)
    lists = inputs[: len(operands)], inputs[len(operands) :]
    results = torch.ops.epifuse.matmul(*lists, *split_scalars(scalars), *texts, _NO_WRAPPINGS)
    return copied_out(results, outs or None)


def plain_scalars(scalars: Sequence[Any]) -> list[Any]:
    """Convert any 0-d tensors among `scalars` to Python values."""
    return [scalar.item() if isinstance(scalar, torch.Tensor) else scalar for scalar in scalars]


def split_scalars(scalars: Sequence[Any]) -> tuple[list[float], list[torch.Tensor | None]]:
    """Split `scalars` into two lists of the same length, as the operators take them.

    The first has the constants, with 0.0 for a tensor. The second has the *live* scalars, which a
    graph computes at run time as 0-d tensors, with None for a constant.
    """
    live = [scalar if isinstance(scalar, torch.Tensor) else None for scalar in scalars]
    return [0.0 if isinstance(scalar, torch.Tensor) else float(scalar) for scalar in scalars], live


def joined_scalars(fixed: Sequence[float], live: Sequence[torch.Tensor | None]) -> list[Any]:
    """Undo `split_scalars`."""
    return [
        constant if tensor is None else tensor for constant, tensor in zip(fixed, live, strict=True)
    ]


def graph_scalars(scalars: Sequence[Any], programs: Sequence[Program]) -> list[Any]:
    """Replace each symbol in `scalars` with a 0-d tensor, or with 0.0 if no Program reads it."""
    read = {node.source for program in programs for _, node in program.find("number")}
    return [
        (_symbol_as_tensor(scalar) if slot in read else 0.0) if is_symbol(scalar) else scalar
        for slot, scalar in enumerate(scalars)
    ]


def _symbol_as_tensor(symbol: Any) -> torch.Tensor:
    dtype = torch.int64 if isinstance(symbol, torch.SymInt) else torch.float64
    # PyTorch keeps a float symbolic through a multiplication, but not through `scalar_tensor`.
    return torch.ones((), dtype=dtype, device="cpu").mul(symbol)


class MatmulHandle:
    """The operator's implementation for one value of its JSON arguments.

    It takes unwrapped tensors.
    """

    def __init__(self, program: str, config: str, wrappings: str) -> None:
        self._options = config, wrappings_from_text(wrappings)
        self.program_handle = program_handle(program, *self._options)

    def __call__(
        self,
        operands: list[torch.Tensor],
        tensors: list[torch.Tensor],
        fixed: list[float],
        live: list[torch.Tensor | None],
    ) -> list[torch.Tensor]:
        handle, scalars = self.program_handle, joined_scalars(fixed, live)
        if not has_device_scalars(live):
            return handle.launch(operands + tensors, plain_scalars(scalars))
        rewritten, scalar_tensors = read_scalars_from_tensors(handle.program, scalars)
        end = len(handle.program.tensors)  # any indices and quantized operands' parts follow
        inputs = [*operands, *tensors[:end], *scalar_tensors, *tensors[end:]]
        handle = program_handle(rewritten.text, *self._options)
        return handle.launch(inputs, without_tensors(scalars))


matmul_handle = functools.lru_cache(maxsize=4096)(MatmulHandle)


def _run(*args: Any) -> list[torch.Tensor]:
    return matmul_handle(*args[-3:])(*args[:-3])


LIBRARY.impl("matmul", _run, "CompositeExplicitAutograd")


@torch.library.register_fake("epifuse::matmul", lib=LIBRARY)
def _results(operands: list[torch.Tensor], tensors: list[torch.Tensor], *rest: Any) -> Any:
    """The operator's fake implementation: empty results with the right shapes and strides."""
    *_, program, _, wrappings = rest
    inputs = wrapped(operands + tensors, wrappings_from_text(wrappings))
    return empty_results(Program.from_text(program), inputs)


def _matmuls(operands: list[torch.Tensor], tensors: list[torch.Tensor], *rest: Any) -> list[Matmul]:
    *_, program, _, wrappings = rest
    inputs = wrapped(operands + tensors, wrappings_from_text(wrappings))
    return program_matmuls(_parse_program(program), inputs)


register_matmuls(torch.ops.epifuse.matmul.default, _matmuls)


def _unwrap(_: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the operator again on unwrapped tensors, so that a lowered graph has only plain ones."""
    operands, tensors, *rest, _ = args
    plain, count = unwrapped([*operands, *tensors]), len(operands)
    return op(plain[:count], plain[count:], *rest, wrappings_text(wrappings_of(operands)))


for _kind in WRAPPER_TYPES:
    torch.library.register_torch_dispatch("epifuse::matmul", _kind, _unwrap, lib=LIBRARY)


def copied_out(results: Sequence[torch.Tensor], out: Any) -> list[torch.Tensor]:
    """Copy `results` into `out`. A traced graph is functional, so the compiler must see a copy."""
    if out is None:
        return list(results)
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
    """Trace a tape whose sizes and scalars may be symbols, using the current value of each.

    The graph must guard on each symbol that the Program depends on. Converting a symbol to an int
    or a float adds that guard.
    """
    rows, widths = tape.sizes
    checks.check_epilogue_tensors(tape.tensors, operands[0].device)
    trace = traced(tape, epilogue, args, wanted)
    for slot in trace.constant_slots:
        scalar = tape.scalars[slot]
        tape.scalars[slot] = (
            int(scalar) if isinstance(scalar, int | torch.SymInt) else float(scalar)
        )
    program = trace.program
    for size in (*(() if trace.any_rows else rows), *(() if program.resizable else widths)):
        int(size)
    for dims, shape in zip(program.tensors, tape.shapes, strict=False):
        check_symbolic(len(shape) == len(dims))
        for size, expected in zip(shape, program.shape(dims, rows, widths), strict=True):
            check_symbolic(size == expected)
    return trace
