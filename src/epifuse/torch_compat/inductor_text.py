"""Keeps the text of Inductor's nodes for epifuse's operators short.

The text of an operator's node includes that of its inputs, as far back as the nearest generated
kernel. A fused model has few of those, so the text grows exponentially with its layers. Inductor
formats it for an error, and PyTorch 2.11 also does for the first use of any custom operator.
"""

from typing import Any

from epifuse.torch_compat.lookup import find

INDUCTOR_IR_MODULE = "torch._inductor.ir"


def shorten_node_text(_: Any) -> None:
    """Leave the inputs out of the text of epifuse's nodes. `INDUCTOR_IR_MODULE` must be loaded."""
    kind = find(f"{INDUCTOR_IR_MODULE}:FallbackKernel", "compiling a deep model with Inductor")
    usual_text = kind.__str__

    def text(node: Any) -> Any:
        operator = getattr(node, "op_overload", None)
        if getattr(operator, "namespace", None) == "epifuse":
            return f"{kind.__name__}({operator}, name={node.name})"
        return usual_text(node)

    kind.__str__ = kind.__repr__ = text
