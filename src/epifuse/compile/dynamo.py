"""Turn an epifuse call that Dynamo is tracing into one custom operator. Start at `run_in_dynamo`.

Dynamo traces the epilogues as the body of a higher-order operator, which lifts the tensors and
scalars that they captured into inputs. When that operator is called, it replays the body through
the same recorder as an eager call, and leaves one custom operator in the graph.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.config_json import CONFIG_FIELDS
from epifuse.dispatch.args.group_indices import Indices, stage_indices
from epifuse.dispatch.args.operands import (
    fp8_stage_dtype,
    intermediate_dtype,
    is_several,
    paired,
    result_dtype,
    sizes_under,
    under_autocast,
)
from epifuse.dispatch.args.precision import Precision
from epifuse.dispatch.args.shapes import empty_results
from epifuse.dispatch.args.stage import (
    Fp8Stage,
    Grad,
    Stage,
    StageWithConv,
    backward_options,
    buffers_of,
)
from epifuse.dispatch.eager import (
    run_chain_eagerly,
    run_eagerly,
    run_grouped_eagerly,
    run_stage_eagerly,
)
from epifuse.dispatch.run.matmul_op import copied_out, traced_with_symbols
from epifuse.dispatch.run.standalone_quantize import quantize_eagerly
from epifuse.dispatch.run.trace_call import Epilogue, record, stored
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage
from epifuse.dispatch.run.transposed_gemm import transposed_if_useful
from epifuse.dispatch.trace_chain import requires_grad, trace_chain
from epifuse.errors import UnsupportedEpilogue
from epifuse.formats.numerics.dtypes import compute_dtype
from epifuse.frontend.proxy import Proxy
from epifuse.frontend.self_contained import identity
from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.grouping import PerGroup
from epifuse.lowering.subclass_results import unflatten_results
from epifuse.plan.config import Config
from epifuse.torch_compat import tree_map_only
from epifuse.torch_compat.dynamo import (
    BaseHOP,
    BaseHOPVariable,
    get_current_node,
    hop_variable_classes,
    never_compile,
)

# If Dynamo gives up on a call and runs it eagerly, it must not go on to compile the recorder.
for _function in (run_eagerly, run_chain_eagerly, run_grouped_eagerly):
    never_compile(_function.__code__)

# The `allow_in_graph` functions below are markers. In the traced body, each stage starts with
# `_accumulators` and ends with `_results`. The markers run only to tell Dynamo the shapes and
# dtypes, and what requires grad.


def _like_a_result(tensor: torch.Tensor, sources: Iterable[Any]) -> torch.Tensor:
    """Make `tensor` a non-leaf that requires grad, if any of `sources` requires grad."""
    if torch.is_grad_enabled() and tensor.is_floating_point() and requires_grad(list(sources)):
        return tensor.requires_grad_().clone()
    return tensor


def _conv_params(fields: Any) -> ConvParams | None:
    """Rebuild the ConvParams, which a graph holds as plain sequences."""
    return (
        ConvParams._make(tuple(field) if is_several(field) else field for field in fields)
        if fields
        else None
    )


@torch.compiler.allow_in_graph
def _accumulators(
    operands: list[torch.Tensor],
    buffers: list[Any],
    options: Any,
    indices: list[Any],
    conv_params: Any,
    precision: Precision | None,
) -> list[torch.Tensor]:
    """Mark the start of a stage, and return an empty fp32 accumulator for each matmul.

    The node's arguments carry the stage's description to `_FusedMatmul`, which reads `options`.
    """
    rows, widths = sizes_under(_conv_params(conv_params), precision)(operands)
    rows = (Indices(*indices).row_count(operands[0]),) if indices else rows
    device = operands[0].device
    accumulators = (torch.empty(*rows, n, dtype=torch.float32, device=device) for n in widths)
    sources = zip(accumulators, operands[::2], operands[1::2], buffers, strict=True)
    return [
        acc.requires_grad_().clone()
        if buffer is not None and torch.is_grad_enabled()
        else _like_a_result(acc, (a, b))
        for acc, a, b, buffer in sources
    ]


@torch.compiler.allow_in_graph
def _argument(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a tensor argument of the epilogue, which sees it widened."""
    return tensor.to(compute_dtype(tensor.dtype), copy=True)


@torch.compiler.allow_in_graph
def _group_argument(tensor: torch.Tensor) -> torch.Tensor:
    """Mark an `ef.per_group` argument, of which the epilogue sees one group's entry."""
    return tensor[0].to(compute_dtype(tensor.dtype), copy=True)


def _marked(item: torch.Tensor | PerGroup) -> Any:
    return _group_argument(item.tensor) if isinstance(item, PerGroup) else _argument(item)


@torch.compiler.allow_in_graph
def _results(dtypes: tuple[torch.dtype | None, ...], *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Mark the end of a stage, and return empty tensors like its results.

    The results' dtypes and strides follow from the epilogue's operations, so this traces the stage
    from its `_accumulators` node.
    """
    node: Any = get_current_node()
    nodes = node.graph.find_nodes(op="placeholder")
    inputs = {graph_input: graph_input.meta["example_value"] for graph_input in nodes}
    *_, start = node.graph.find_nodes(op="call_function", target=_accumulators)
    operands, replay = [arg.meta["example_value"] for arg in start.args[0]], _Replay(start, inputs)
    index_tensors = map_arg(start.args[3], lambda arg: arg.meta["example_value"])
    indices, conv_params = (
        Indices(*index_tensors) if index_tensors else None,
        _conv_params(start.args[4]),
    )
    epilogue: Epilogue = replay
    rows, precision = indices and indices.row_count(operands[0]), start.args[5]
    tape = record(operands, replay, (), rows, conv_params, precision=precision)
    if not (indices or conv_params or precision):
        operands, tape, epilogue = transposed_if_useful(operands, tape, replay, (), grad=None)
    trace = traced_with_symbols(operands, tape, epilogue, ())
    dtype = fp8_stage_dtype(operands) if precision else result_dtype(operands, trace)
    program = stored(trace, dtype, out=None, out_dtype=dtypes)
    stage = TracedStage(
        program,
        joint_graph=None,
        a_indices=(*range(len(program.widths)),),
        scalar_count=0,
        accumulates=(),
        recomputes=False,
        grad_quant=None,
        conv_params=conv_params,
        precision=precision,
    )
    # The seed, which may follow the tensors, has no bearing on any shape.
    stage_args = StageArgs(
        [], operands[1::2], (tape.tensors + operands)[: len(program.tensors)], [], indices
    )
    program, operands, others = stage.bound(program, operands[::2], stage_args)
    results = stage_args.summed(empty_results(program, operands + others))
    results[: len(tensors)] = map(_like_a_result, results, zip(tensors))
    return unflatten_results(results, tape.flatten_specs)


@torch.compiler.allow_in_graph
def quantize_in_dynamo(x: torch.Tensor, *options: Any) -> Any:
    """`ef.quantize` as one graph node, so that an epilogue records it as in an eager call."""
    return quantize_eagerly(x, *options)


class _Replay:
    """An epilogue that interprets one stage of a traced body, from the node `start`.

    Operations on captured tensors alone run as ordinary PyTorch.
    """

    def __init__(self, start: torch.fx.Node, inputs: dict[torch.fx.Node, Any]) -> None:
        self._start, self._inputs = start, inputs

    def __call__(self, *accumulators: Proxy) -> Any:
        tape = accumulators[0].pool.tape
        # Eagerly, reading `acc.shape` or `acc.device` starts the function mode. Here Dynamo has
        # already answered those reads.
        tape.enable_function_mode()
        interpreter = torch.fx.Interpreter(
            torch.nn.Module(), garbage_collect_values=False, graph=self._start.graph
        )
        values = interpreter.env = {**self._inputs, self._start: accumulators}
        node: Any = self._start
        while (node := node.next).target is not _results:
            if node.target is _argument:
                values[node] = tape.argument(values[node.args[0]])
            elif node.target is _group_argument:
                values[node] = tape.argument(PerGroup(values[node.args[0]]))
            elif node.op == "get_attr":
                raise UnsupportedEpilogue(
                    "Cannot fuse an `autograd.Function`, or another higher-order operator, inside "
                    f"an epilogue.\n{node.meta.get('stack_trace', '')}"
                )
            elif node not in values:
                try:
                    values[node] = interpreter.run_node(node)
                except (UnsupportedEpilogue, ValueError) as error:
                    # The user's line is no longer on the stack, but the node remembers it.
                    reason = str(error).partition("\n")[0]
                    error.args = (f"{reason}\n{node.meta.get('stack_trace', '')}",)
                    raise
        return tuple(values[result] for result in node.args[1:])


class _FusedMatmul(BaseHOP):
    """The higher-order operator whose body holds the epilogues of one call."""

    def __init__(self) -> None:
        super().__init__("epifuse_matmul")

    def __call__(self, body: Any, *lifted: Any, options: Any = ()) -> Any:
        """Rebuild the stages from the markers in `body`, and run them as a symbolic chain."""
        # Dynamo gave up, so the body is still a function.
        if not isinstance(body, torch.fx.GraphModule):
            return torch.compiler.disable(body)()
        graph, config = body.graph, Config(**dict(options))
        inputs = dict(zip(graph.find_nodes(op="placeholder"), lifted, strict=True))
        starts, ends = (
            graph.find_nodes(op="call_function", target=marker)
            for marker in (_accumulators, _results)
        )
        stages = []
        for start in starts:
            operands, buffers, (recompute, grad_quant), indices, conv_params, precision = map_arg(
                start.args, inputs.get
            )
            format, block = grad_quant or (None, None)
            grad = Grad(format=format, block=block, b_into=buffers, recompute=recompute)
            groups = Indices(*indices).options() if indices else {}
            replay = _Replay(start, inputs)
            stages.append(
                Fp8Stage(operands[1::2], replay, **groups)
                if precision
                else StageWithConv(
                    _conv_params(conv_params), operands[1::2], replay, grad=grad, **groups
                )
            )
        a = [inputs[node] for node in starts[0].args[0][::2]]
        dtypes = [ends[-1].args[0][0], *(dtype for end in ends for dtype in end.args[0][1:])]
        return trace_chain(a, stages, dtypes, config, symbolic=True).run()


class _FusedMatmulVariable(BaseHOPVariable):
    """Tells Dynamo how to trace `_FusedMatmul`."""

    # The operator only reads its inputs, so both `a` and `a.T` may be among them.
    supports_aliasing = True

    def _call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        with _floats_read_in_root_graph(tx.output):
            return super()._call_function(tx, args, kwargs)


@contextlib.contextmanager
def _floats_read_in_root_graph(output: Any) -> Iterator[None]:
    """Keep a changing float usable after the epilogue that is the first to use it.

    Dynamo passes such a float as a tensor, and puts one `item` call wherever it is first used. In
    an epilogue's body, that node would be out of reach of other epilogues and of the code after.
    """
    create_proxy = output.create_proxy

    def create_in_scope(kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> Any:
        is_item = kind == "call_method" and target == "item"
        graph_input = args[0].node.meta.get("grapharg") if is_item else None
        is_float = graph_input is not None and graph_input.pass_arg_as_tensor
        create = output.root_tracer.create_proxy if is_float else create_proxy
        return create(kind, target, args, *rest, **options)

    output.create_proxy = create_in_scope
    try:
        yield
    finally:
        del output.create_proxy


_fused_matmul = _FusedMatmul()
hop_variable_classes[_fused_matmul.__name__] = _FusedMatmulVariable


def run_in_dynamo(
    a: Any, stages: Sequence[Stage], out: Any, out_dtype: Any, config: Config | None
) -> Any:
    """Trace a call as one `_FusedMatmul`. Only a chain of one stage may have an `out`."""
    checks.check_stages(stages)
    for stage in stages:
        checks.check_options(stage.f, stage.args, stage.grad, config)
    # The body may only pass its operands on, so they are converted out here.
    precision = stages[0].precision
    converted = list if precision else under_autocast
    first = converted(paired(a, stages[0].b))
    rights = [first[1::2], *(converted(paired(first[0], stage.b))[1::2] for stage in stages[1:])]

    indices = [list(stage_indices(stage) or ()) for stage in stages]

    def body() -> Any:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo could not trace an epilogue
            eager = _run_eagerly(a, stages, out, out_dtype, config)
            return (False, eager) if isinstance(eager, tuple) else (True, [eager])
        lefts: Any = first[::2]
        others: list[torch.Tensor] = []
        for position, stage in enumerate(stages):
            grad, function = stage.grad, identity if stage.f is None else stage.f
            buffers = list(buffers_of(grad, len(rights[position])))
            operands = paired(lefts, rights[position])
            options = backward_options(grad), indices[position], tuple(stage.conv_params or ())
            accumulators = _accumulators(operands, buffers, *options, precision)
            arguments = tree_map_only((torch.Tensor, PerGroup), _marked, stage.args)
            outcome = function(*accumulators, *arguments)
            single = not isinstance(outcome, (tuple, list))
            results = [outcome] if single else outcome
            floating = [
                isinstance(result, torch.Tensor) and result.is_floating_point()
                for result in results
            ]
            if len(stages) == 1:
                dtypes = tuple(checks.chosen_dtypes(out, out_dtype, floating))
            else:
                later = rights[position + 1 :]
                next_a_dtype = intermediate_dtype(operands, later[0], precision) if later else None
                dtypes = checks.stage_dtypes(out_dtype, floating, len(others), next_a_dtype)
            lefts, *rest = _results(dtypes, *results)
            others += rest
        if isinstance(out_dtype, (tuple, list)):
            checks.for_each_result("out_dtype", out_dtype, 1 + len(others))
        return single and not others, [lefts, *others]

    options = (
        tuple((name, getattr(config, name)) for name in CONFIG_FIELDS) if config is not None else ()
    )
    single, results = _fused_matmul(body, options=options)
    results = copied_out(results, out)
    return results[0] if single else tuple(results)


def _run_eagerly(
    a: Any, stages: Sequence[Stage], out: Any, out_dtype: Any, config: Config | None
) -> Any:
    if len(stages) > 1 or stages[0].precision:
        return run_chain_eagerly(a, stages, out_dtype, config)
    (stage,) = stages
    if stage.offsets is not None:
        return run_grouped_eagerly(a, stage, out, out_dtype, config)
    return run_stage_eagerly(a, stage, out, out_dtype, config)
