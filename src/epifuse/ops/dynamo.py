"""`ef.matmul` under `torch.compile`. All use of Dynamo's private interfaces is in this file.

Dynamo traces the epilogue as the body of a higher-order operator, which lifts the tensors and
numbers that it captured into inputs. When the operator is called, it replays that body through
the same recorder as an eager call, and leaves one custom op in the graph.
"""

import dataclasses
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables.higher_order_ops import BaseHOPVariable, _hop_name_to_variable_class
from torch._higher_order_ops.base_hop import BaseHOP
from torch.utils._pytree import tree_map_only

from epifuse.errors import UnsupportedEpilogue
from epifuse.ops import checks
from epifuse.ops.custom_op import copied_out, empty_results, run_as_op, traced_with_symbols
from epifuse.ops.eager import run_eagerly
from epifuse.ops.operands import paired, product_sizes
from epifuse.ops.recording import Epilogue, identity, stored
from epifuse.plan.config import Config
from epifuse.program.dtypes import compute_dtype
from epifuse.program.proxy import Proxy

# If Dynamo gives up on a call and runs it eagerly, it must not go on to compile the recorder.
set_code_exec_strategy(
    run_eagerly.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
)

# Three markers stand in the traced body. They run only to tell Dynamo of shapes and dtypes.


@torch.compiler.allow_in_graph
def _accumulators(*operands: torch.Tensor) -> list[torch.Tensor]:
    rows, widths = product_sizes(operands)
    return [operands[0].new_empty((*rows, width), dtype=torch.float32) for width in widths]


@torch.compiler.allow_in_graph
def _argument(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(compute_dtype(tensor.dtype), copy=True)


@torch.compiler.allow_in_graph
def _results(dtypes: tuple[torch.dtype | None, ...], *tensors: torch.Tensor) -> list[torch.Tensor]:
    """The results' dtypes and strides follow from the steps, so this traces the body so far."""
    node: Any = get_current_node()
    inputs = {each: each.meta["example_value"] for each in node.graph.find_nodes(op="placeholder")}
    replay = _Replay(node.graph, inputs)
    _, found = traced_with_symbols(replay.operands, replay, ())
    return empty_results(stored(found, replay.operands[0].dtype, None, dtypes), replay.operands)


class _Replay:
    """Runs a traced body as an epilogue. Work on captured tensors alone is ordinary PyTorch."""

    def __init__(self, graph: torch.fx.Graph, inputs: dict[torch.fx.Node, Any]) -> None:
        self._graph, self._inputs = graph, inputs
        (products,) = graph.find_nodes(op="call_function", target=_accumulators)
        self.operands = [inputs[operand] for operand in products.args]

    def __call__(self, *products: Proxy) -> Any:
        tape = products[0].pool.tape
        tape.watch()  # Dynamo has answered for `acc.shape` and `acc.device`, which would start it
        interpreter = torch.fx.Interpreter(torch.nn.Module(), False, self._graph)
        values = interpreter.env = dict(self._inputs)
        for node in (node for node in self._graph.nodes if node not in self._inputs):
            if node.target is _results:
                return tuple(values[result] for result in node.args[1:])
            if node.target is _accumulators:
                values[node] = products
            elif node.target is _argument:
                values[node] = tape.argument(values[node.args[0]])
            else:
                try:
                    values[node] = interpreter.run_node(node)
                except (UnsupportedEpilogue, ValueError) as error:
                    # The user's line is no longer on the stack, but the node remembers it.
                    reason = str(error).partition("\n")[0]
                    error.args = (f"{reason}\n{node.meta.get('stack_trace', '')}",)
                    raise
        raise AssertionError("A traced body ends with `_results`.")


class _FusedMatmul(BaseHOP):
    def __init__(self) -> None:
        super().__init__("epifuse_matmul")

    def __call__(self, body: Any, *lifted: Any, options: Any = ()) -> Any:
        if not isinstance(body, torch.fx.GraphModule):
            return torch.compiler.disable(body)()
        graph = body.graph
        replay = _Replay(graph, dict(zip(graph.find_nodes(op="placeholder"), lifted, strict=True)))
        (results,) = graph.find_nodes(op="call_function", target=_results)
        return run_as_op(
            replay.operands, replay, (), None, results.args[0], Config(**dict(options))
        )


class _FusedMatmulVariable(BaseHOPVariable):
    supports_aliasing = True  # The operator only reads its inputs, so `a` and `a.T` may both be.


_fused_matmul = _FusedMatmul()
_hop_name_to_variable_class[_fused_matmul.__name__] = _FusedMatmulVariable
_CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(Config))


def run_in_dynamo(
    a: Any,
    b: Any,
    epilogue: Epilogue | None,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> Any:
    checks.check_options(epilogue, args, config)
    operands, function = paired(a, b), identity if epilogue is None else epilogue

    def body() -> Any:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo could not trace the epilogue
            eager = run_eagerly(a, b, epilogue, args, out, out_dtype, config)
            return (False, eager) if isinstance(eager, tuple) else (True, [eager])
        outcome = function(*_accumulators(*operands), *tree_map_only(torch.Tensor, _argument, args))
        single = not isinstance(outcome, (tuple, list))
        results = [outcome] if single else outcome
        floating = [isinstance(own, torch.Tensor) and own.is_floating_point() for own in results]
        return single, _results(tuple(checks.chosen_dtypes(out, out_dtype, floating)), *results)

    options = (
        tuple((name, getattr(config, name)) for name in _CONFIG_FIELDS)
        if config is not None
        else ()
    )
    single, results = _fused_matmul(body, options=options)
    results = copied_out(results, out)
    return results[0] if single else tuple(results)
