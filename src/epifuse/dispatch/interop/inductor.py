"""Have Inductor's Python code call epifuse directly, and allocate the results of its matmuls.

Only the line that Inductor writes for an operator changes. Until then, Inductor treats the operator
as any other custom operator, so its scheduling, its CUDA graphs and its C++ wrapper are unaffected.
For `y = ef.matmul(x, w.T, epilogue, bias)` it writes:

    epifuse_call_0 = GraphMatmul((program, config, wrappings), (), 2, 3)  # once, in the module
    ...
    buf1 = empty_strided_cuda((64, 256), (256, 1), torch.bfloat16)  # or a buffer that is free
    buf0 = epifuse_call_0.run([x, reinterpret_tensor(w, ...), bias, buf1], [])
    buf1 = buf0[0]
"""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from epifuse.dispatch.interop.after_import import after_import
from epifuse.torch_compat import INDUCTOR_CODEGEN_MODULE
from epifuse.torch_compat.inductor_text import INDUCTOR_IR_MODULE, shorten_node_text

if TYPE_CHECKING:
    from epifuse.torch_compat.inductor import CallSite


def call_directly(names: Iterable[str], graph_call: type, graph_matmul: type) -> None:
    """Have Inductor call the operators in `names` through the classes of `graph_calls`."""

    def register(_: Any) -> None:
        from epifuse.torch_compat.inductor import replace_call_line  # Inductor is slow to import

        for name in names:
            write = functools.partial(_call_code, name, graph_call, graph_matmul)
            replace_call_line(f"torch.ops.epifuse.{name}.default", write)

    after_import(INDUCTOR_CODEGEN_MODULE, register)
    after_import(INDUCTOR_IR_MODULE, shorten_node_text)


def _call_code(name: str, graph_call: type, graph_matmul: type, site: "CallSite") -> str:
    """Return the expression that calls the operator `name` at `site`."""
    count = len(site.values)
    while isinstance(site.values[count - 1], str):  # the JSON arguments come last
        count -= 1
    code, texts = site.code[:count], tuple(site.values[count:])
    if name != "matmul":
        return f"{site.define_once(graph_call, (name, texts))}.run({', '.join(code)})"

    operands, tensors, _, live = ([*map(repr, values)] for values in site.values[:count])
    # Inductor builds a view anew for each use, which would hide that two matmuls share an A.
    repeats = tuple(
        (slot, operands.index(operand))
        for slot, operand in enumerate(operands)
        if operands.index(operand) != slot
    )
    if any(scalar != "None" for scalar in live):
        return f"{site.define_once(graph_call, (name, texts, repeats))}.run({', '.join(code)})"
    options = texts, repeats, len(operands), len(operands + tensors)
    variable = site.define_once(graph_matmul, options, variant=site.input_layouts)
    slots = [*operands, *tensors, *map(str, site.allocate_results())]
    return f"{variable}.run([{', '.join(slots)}], {code[2]})"
