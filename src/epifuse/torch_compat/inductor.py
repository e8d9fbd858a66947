"""Inductor's private names, with which epifuse writes the line that calls one of its operators.

This module is imported while Inductor is, as soon as `INDUCTOR_CODEGEN_MODULE` has been. If a
release of PyTorch lacks that module, generated code calls the operators, which is only slower.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from epifuse.torch_compat import INDUCTOR_CODEGEN_MODULE
from epifuse.torch_compat.lookup import Missing, find, find_on_call, require

_FEATURE = "direct calls from Inductor's code"

_line_writers = find(f"{INDUCTOR_CODEGEN_MODULE}:CUSTOM_EXTERN_KERNEL_CODEGEN", _FEATURE)
_LineWriter = find(f"{INDUCTOR_CODEGEN_MODULE}:CustomCodegen", _FEATURE)
# These modules may still be half imported.
_GRAPH_HOLDER = "torch._inductor.virtualized:V"
_usual_line = find_on_call("torch._inductor.codegen.wrapper:ExternKernelAllocLine", _FEATURE)


class _Code(NamedTuple):
    """An expression, which is its own `repr`."""

    text: str

    def __repr__(self) -> str:
        return self.text


class CallSite:
    """One call of an operator, for which Inductor is writing Python.

    Attributes:
        code: The expression for each of the operator's arguments.
        values: The arguments themselves. The `repr` of a tensor among them is its expression.
    """

    def __init__(self, node: Any, graph: Any) -> None:
        self._node, self._graph = node, graph
        self.code: list[str] = node.codegen_args()
        tensors = [_Code(tensor.codegen_reference()) for tensor in node.inputs]
        self.values: list[Any] = node.unflatten_args(tensors, node.constant_args)[0]

    @property
    def input_layouts(self) -> str:
        """Text that differs between call sites whose inputs have different layouts."""
        layouts = (tensor.get_layout() for tensor in self._node.inputs)
        return repr([(layout.dtype, layout.size, layout.stride) for layout in layouts])

    def define_once(self, kind: type, args: tuple[Any, ...], variant: str = "") -> str:
        """Return a variable that holds `kind(*args)`, which is built when the module is loaded.

        Call sites share the variable if their arguments here are equal.
        """
        module = self._graph.wrapper_code
        while hasattr(module, "parent_wrapper"):  # a subgraph is a function of the module
            module = module.parent_wrapper
        expression = f"{kind.__name__}{args!r}"
        digest = hashlib.sha256((expression + variant).encode()).hexdigest()[:12]
        variable = f"epifuse_call_{digest}"
        for line in (
            f"from {kind.__module__} import {kind.__name__}",
            f"{variable} = {expression}",
        ):
            if not module.header.contains(line):
                module.header.writeline(line)
        return variable

    def allocate_results(self) -> list[str | None]:
        """Allocate the results ahead of the call. Return their names, or None for an unused one."""
        names: list[str | None] = []
        for result in self._node.outputs:
            is_used = result.get_name() in self._graph.scheduler.name_to_buf and (
                result.get_name() not in self._graph.removed_buffers
            )
            if is_used:  # Inductor would skip a buffer that an operator is to return
                result.should_allocate = lambda: True
                self._graph.wrapper_code.codegen_allocation(result)
                del result.should_allocate
            names.append(result.get_name() if is_used else None)
        return names


def replace_call_line(operator: str, write_call: Callable[[CallSite], str]) -> None:
    """Have Inductor's Python code call `operator` by the expression that `write_call` returns."""

    def write_line(node: Any, writeline: Callable[[Any], None]) -> None:
        graph = require(_GRAPH_HOLDER, _FEATURE).graph
        if graph.cpp_wrapper or graph.fx_wrapper:  # these do not generate Python
            writeline(_usual_line(graph.wrapper_code, node))
        else:
            writeline(f"{node.get_name()} = {write_call(CallSite(node, graph))}")

    if not isinstance(_line_writers, Missing) and not isinstance(_LineWriter, Missing):
        _line_writers[operator] = _LineWriter(python=write_line)
