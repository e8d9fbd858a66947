"""Dynamo's private names. Importing this module imports Dynamo, which takes seconds.

Only a call under `torch.compile` imports the module, so a missing name raises its error at once.
"""

from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

from epifuse.torch_compat.lookup import require

_COMPILE = "torch.compile"
_EVAL_FRAME = "torch._C:_dynamo.eval_frame"
_OPERATOR_VARIABLES = "torch._dynamo.variables.higher_order_ops"

if TYPE_CHECKING:
    from torch._dynamo.variables.higher_order_ops import BaseHOPVariable as BaseHOPVariable
    from torch._higher_order_ops.base_hop import BaseHOP as BaseHOP
else:
    BaseHOP = require("torch._higher_order_ops.base_hop:BaseHOP", _COMPILE)
    BaseHOPVariable = require(f"{_OPERATOR_VARIABLES}:BaseHOPVariable", _COMPILE)

get_current_node: Callable[[], Any] = require("torch._dynamo.utils:get_current_node", _COMPILE)
# The class with which Dynamo traces each higher-order operator, by the operator's name.
hop_variable_classes: dict[str, type] = require(
    f"{_OPERATOR_VARIABLES}:_hop_name_to_variable_class", _COMPILE
)

# The placeholders of these classes are only compared with, so they would never raise.
require("torch._subclasses.fake_tensor:FakeTensor", _COMPILE)
require("torch._subclasses.functional_tensor:FunctionalTensor", _COMPILE)


def never_compile(code: CodeType) -> None:
    """Make Dynamo skip every frame that runs `code`, and every frame that such a frame calls."""
    skip = require(f"{_EVAL_FRAME}._FrameAction.SKIP", _COMPILE)
    strategy = require(f"{_EVAL_FRAME}._FrameExecStrategy", _COMPILE)(skip, skip)
    require(f"{_EVAL_FRAME}.set_code_exec_strategy", _COMPILE)(code, strategy)
