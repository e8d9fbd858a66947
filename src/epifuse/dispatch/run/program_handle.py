"""`ProgramHandle`, which stands for a Program and its Config in the call cache.

Equal Programs share one handle, whether they come from a chain, a backward pass or a compiled
graph. They therefore share their prepared calls too. A handle compares by identity, so whoever
holds one never parses or hashes the Program again.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.config_json import config_from_text
from epifuse.dispatch.args.shapes import call_sizes, tensor_shapes
from epifuse.dispatch.args.subclass_operands import Wrapping, wrapped
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.launch_replay import launched
from epifuse.dispatch.run.prepared_call import Call
from epifuse.frontend.trace import fits
from epifuse.ir.graph import Program


class ProgramHandle:
    """Runs one Program on unwrapped tensors of any layout. Get one from `program_handle`."""

    def __init__(
        self, program_text: str, config_text: str, wrappings: tuple[Wrapping, ...]
    ) -> None:
        self.program, self._config = Program.from_text(program_text), config_from_text(config_text)
        self._wrappings = wrappings

    def launch(
        self, plain: list[torch.Tensor], scalars: Sequence[Any], outs: Sequence[Any] = ()
    ) -> list[torch.Tensor]:
        """Return the Program's results. `outs` is empty, or has a tensor or None for each."""
        call = self.call_for(plain, outs)
        return launched(call, plain, scalars, outs, needs_views=not call.reads_only_addresses)

    def call_for(self, plain: list[torch.Tensor], outs: Sequence[Any] = ()) -> Call:
        """Return the cached Call for the layouts of these tensors, which is planned on a miss."""
        work, tensors = (self, plain[0].shape, plain[1].shape), [*plain, *outs]
        call: Call | None = call_cache.find(work, tensors)
        if call is not None:
            return call
        for tensor in plain:
            checks.check_memory(tensor)
        inputs = wrapped(plain, self._wrappings)
        program = sized(self.program, inputs)
        call = Call(program, inputs, [*outs] or [None] * len(program.results), self._config)
        return call_cache.store(work, tensors, call)


program_handle = functools.lru_cache(maxsize=4096)(ProgramHandle)


def sized(program: Program, tensors: Sequence[torch.Tensor]) -> Program:
    """Fit `program` to the sizes of `tensors`, which a graph may have been traced without."""
    (rows, widths), shapes = call_sizes(program, tensors), tensor_shapes(program, tensors)
    if not fits(program, rows, widths, shapes):
        raise ValueError(
            f"The epilogue's tensors {shapes} and matmuls {[(*rows, n) for n in widths]} do "
            "not have the shapes that it was traced with."
        )
    needs_resizing = program.resizable and program.widths[0] != widths[0]
    return program.resized(widths[0]) if needs_resizing else program
