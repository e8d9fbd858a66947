"""`ef.tune`."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from epifuse.api.explain import RECORDERS, Recorded, check_function
from epifuse.dispatch.args.subclass_operands import unwrapped
from epifuse.dispatch.run.prepared_call import Call, CallMemo
from epifuse.dispatch.run.trace_call import draw_seed
from epifuse.plan.config import Config
from epifuse.plan.problem.layout import Layout
from epifuse.progress import shown
from epifuse.routes.async_compile import Warming
from epifuse.routes.bind.report import Plan
from epifuse.routes.fused import HopperRoute
from epifuse.routes.tuned_configs import remember
from epifuse.torch_compat import tree_leaves
from epifuse.tuning.pick import fastest
from epifuse.tuning.trial_tensors import exact_operands, memory_of, rotated_operands, twin
from epifuse.tuning.verify import disagreement

Item = TypeVar("Item")


def tune(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """Find the fastest kernel for `function(*args, **kwargs)`, and use it from now on.

    The choice is kept on disk, for calls with the same epilogue, shapes, strides, dtypes and
    `config` on the same model of GPU. No tensor of the call is written, not even `out`.

    Returns:
        The winner's plan. Only the `hopper` route has a choice, so the others return theirs.

    Example:
        >>> ef.tune(ef.matmul, x, weight.T, torch.relu)
    """
    check_function("tune", function, *RECORDERS)
    if Warming.current:
        raise RuntimeError("Within ef.warm_up no kernel runs. Call ef.tune before the block.")
    recorded = RECORDERS[function]
    leaves = tree_leaves((args, kwargs))
    gpus = {own.get_device() for own in leaves if isinstance(own, torch.Tensor) and own.is_cuda}
    if gpus and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "ef.tune times kernels, which it cannot do while a CUDA graph is being captured. "
            "Call it before the capture."
        )
    with torch.random.fork_rng(sorted(gpus)), torch.no_grad():
        own = recorded(*args, **kwargs)
        if not isinstance(own.call.route, HopperRoute):
            return own.plan()
        with torch.cuda.device_of(own.tensors[0]):
            winner = _search(own, own.call.route.rivals())
        remember(own.call.tuned_config_key, winner)
        CallMemo.forget_all()
        return recorded(*args, **kwargs).plan()


def _search(own: Recorded, rivals: Sequence[Config]) -> Config:
    program, numbers = own.call.program, own.numbers
    tensors = own.tensors + [draw_seed(own.call.device)] * own.draws
    count = 2 * len(program.widths)
    operands, others = tensors[:count], tensors[count:]

    probes = unwrapped(exact_operands(operands) + others)
    # The probes are not the caller's data, so an index that follows from them may be out of range.
    library = Config(route="library", arch=own.call.config.arch, checked=False)
    expected = Call(program, tensors, [None] * len(own.outs), library)(probes, numbers)
    outs = [
        twin(new if out is None else out) if result.pieces and not result.swizzled else None
        for out, new, result in zip(own.outs, expected, program.results, strict=True)
    ]
    calls = {
        config: Call(program, tensors, outs, dataclasses.replace(config, checked=False))
        for config in rivals
    }
    _compile(calls)

    for config in _shown("Checking", rivals, len(rivals)):
        for out in (out for out in outs if out is not None):
            # NaN in every float type, so that an unwritten element cannot pass.
            memory_of(out).view(torch.uint8).fill_(0xFF)
        if fault := disagreement(program, calls[config](probes, numbers, outs), expected):
            del calls[config]
            warnings.warn(
                f"ef.tune drops {config}, because {fault} from the library route's.", stacklevel=3
            )
    if not calls:
        raise RuntimeError(
            f"None of {len(rivals)} kernels agrees with the library route, so nothing was tuned. "
            "If the epilogue's result is mostly rounding error, tune without that result."
        )
    del probes, expected

    rows_per_b = math.prod(own.call.rows) // math.prod(own.tensors[1].shape[:-2])
    l2_bytes = torch.cuda.get_device_properties(own.call.device).L2_cache_size
    weight_bytes = sum(Layout.of(part).span_bytes for part in unwrapped(operands[1::2]))
    rotated = rotated_operands(operands, weight_bytes, rows_per_b, l2_bytes)
    turns = [unwrapped(turn + others) for turn in rotated]

    def run(call: Call, turn: Iterator[list[torch.Tensor]]) -> None:
        call(next(turn), numbers, outs)

    contestants = {key: partial(run, call, itertools.cycle(turns)) for key, call in calls.items()}
    (winner,) = _shown("Timing", map(fastest, [contestants]), 1)
    return winner


def _compile(calls: Mapping[Config, Call]) -> None:
    """Into the disk cache, where each first launch finds its kernels."""
    from epifuse.runtime.nvrtc import build_all  # cuda-bindings is absent where CUDA is

    routes = (call.route for call in calls.values() if isinstance(call.route, HopperRoute))
    sources = (source for route in routes for source in route.sources)
    build_all(sources, partial(_shown, "Compiling"))


def _shown(stage: str, items: Iterable[Item], count: int) -> Iterable[Item]:
    return shown(f"ef.tune: {stage:<9}", items, count)
