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
from torch._higher_order_ops.base_hop import BaseHOP

from epifuse.errors import UnsupportedEpilogue
from epifuse.ops import checks
from epifuse.ops.custom_op import copied_out, run_as_op
from epifuse.ops.eager import run_eagerly
from epifuse.ops.recording import Epilogue
from epifuse.plan.config import Config
from epifuse.program.dtypes import compute_dtype
from epifuse.program.record import Proxy
from epifuse.program.steps import is_cast
from epifuse.program.trace import result_dtype

# If Dynamo gives up on a call and runs it eagerly, it must not go on to compile the recorder.
set_code_exec_strategy(
    run_eagerly.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
)

# Three markers stand in the traced body. They run only to tell Dynamo of shapes and dtypes.


@torch.compiler.allow_in_graph
def _accumulator(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.new_empty(checks.product_shape(a, b), dtype=torch.float32)


@torch.compiler.allow_in_graph
def _argument(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(compute_dtype(tensor.dtype), copy=True)


@torch.compiler.allow_in_graph
def _result(tensor: torch.Tensor, chosen: torch.dtype | None, default: torch.dtype) -> torch.Tensor:
    # Only the graph can tell `acc.float()` from `acc`.
    node = get_current_node()
    maker: Any = node.args[0] if node else None
    cast = (
        maker is not None
        and maker.op == "call_method"
        and is_cast(
            maker.target,
            [*maker.args[1:], *maker.kwargs.values()],
            lambda item: isinstance(item, torch.fx.Node),
        )
    )
    return tensor.new_empty(tensor.shape, dtype=chosen or result_dtype(tensor.dtype, cast, default))


class _Replay(torch.fx.Interpreter):
    """Runs a traced body as an epilogue. Work on captured tensors alone is ordinary PyTorch."""

    def __init__(self, body: torch.fx.GraphModule, acc: Proxy) -> None:
        super().__init__(body)
        self.extra_traceback = False
        self._acc = acc

    def run_node(self, node: torch.fx.Node) -> Any:
        if node.target is _accumulator:
            return self._acc
        if node.target is _argument or node.target is _result:
            tensor: Any = self.env[node.args[0]]  # type: ignore[index]
            return self._acc._tape.argument(tensor) if node.target is _argument else tensor
        try:
            return super().run_node(node)
        except (UnsupportedEpilogue, ValueError) as error:
            # The user's line is no longer on the stack, but the node remembers it.
            error.args = (
                f"{str(error).partition(chr(10))[0]}\n{node.meta.get('stack_trace', '')}",
            )
            raise


class _FusedMatmul(BaseHOP):
    def __init__(self) -> None:
        super().__init__("epifuse_matmul")

    def __call__(self, body: Any, *lifted: Any, options: Any = ()) -> Any:
        if not isinstance(body, torch.fx.GraphModule):
            return torch.compiler.disable(body)()
        inputs = dict(zip(body.graph.find_nodes(op="placeholder"), lifted, strict=True))
        (product,) = body.graph.find_nodes(op="call_function", target=_accumulator)
        a, b = (inputs[operand] for operand in product.args)
        results: Any = body.graph.output_node().args[0]
        dtypes = tuple(result.meta["example_value"].dtype for result in results)
        return run_as_op(
            a,
            b,
            lambda acc: _Replay(body, acc).run(*lifted),
            (),
            None,
            dtypes,
            Config(**dict(options)),
        )


_fused_matmul = _FusedMatmul()
_CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(Config))


def _marked(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return _argument(item)
    if type(item) in (tuple, list):
        return type(item)([_marked(inner) for inner in item])
    return item


def run_in_dynamo(
    a: torch.Tensor,
    b: torch.Tensor,
    epilogue: Epilogue | None,
    args: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> Any:
    checks.check_options(epilogue, args, config)

    def body() -> Any:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo could not trace the epilogue
            eager = run_eagerly(a, b, epilogue, args, out, out_dtype, config)
            return (False, eager) if isinstance(eager, tuple) else (True, [eager])
        acc = _accumulator(a, b)
        outcome = acc if epilogue is None else epilogue(acc, *_marked(args))
        single = not isinstance(outcome, (tuple, list))
        results = [outcome] if single else outcome
        dtypes = checks.chosen_dtypes(out, out_dtype, len(results))
        return single, [
            _result(result, dtype, a.dtype) for result, dtype in zip(results, dtypes, strict=True)
        ]

    options = (
        tuple((name, getattr(config, name)) for name in _CONFIG_FIELDS)
        if config is not None
        else ()
    )
    single, results = _fused_matmul(body, options=options)
    results = copied_out(results, out)
    return results[0] if single else tuple(results)
