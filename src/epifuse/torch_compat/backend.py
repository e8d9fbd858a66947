"""The private names with which the `torch.compile` backend drives Inductor, and edits its graphs.

Importing this module imports Inductor, which takes seconds. Only the backend imports the module, so
a missing name raises its error at once.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from epifuse.torch_compat import tree_leaves
from epifuse.torch_compat.lookup import require

_BACKEND = "the torch.compile backend"
_COMPILE_FX = "torch._inductor.compile_fx"
_POST_GRAD = "torch._inductor.fx_passes.post_grad"
_PASSES = "torch._inductor.custom_graph_pass"

if TYPE_CHECKING:
    GraphPass = object
else:
    # The base of a pass that is also given `is_inference`, in the releases that have one.
    GraphPass = getattr(
        require("torch._inductor:custom_graph_pass", _BACKEND),
        "CustomInferenceAwareGraphPass",
        require(f"{_PASSES}:CustomGraphPass", _BACKEND),
    )

hash_files: Callable[[tuple[str, ...]], bytes] = require(f"{_PASSES}:get_hash_for_files", _BACKEND)
compile_fx: Callable[..., Any] = require(f"{_COMPILE_FX}:compile_fx", _BACKEND)
inductor_config: Any = require("torch._inductor:config", _BACKEND)
# Statistics by category. A graph in Inductor's cache keeps what it added under "inductor".
counters: dict[str, Counter[str]] = require("torch._dynamo.utils:counters", _BACKEND)
outside_dispatch_modes: Callable[[], AbstractContextManager[Any]] = require(
    "torch.utils._python_dispatch:_disable_current_modes", _BACKEND
)
outside_saved_tensor_hooks: Callable[[], AbstractContextManager[Any]] = require(
    "torch._dynamo.utils:_disable_saved_tensors_hooks_during_tracing", _BACKEND
)
ENTER_DUAL_LEVEL = "_enter_dual_level"  # the name of the function that begins forward-mode AD
# It removes the clones, casts and views that change nothing, from a graph.
remove_identities: Callable[[torch.fx.Graph], None] = require(
    f"{_POST_GRAD}:remove_noop_ops", _BACKEND
)
GROUPED_MM, SCALED_MM, SCALED_MM_V2 = (
    require(f"torch:ops.aten.{name}.default", _BACKEND)
    for name in ("_grouped_mm", "_scaled_mm", "_scaled_mm_v2")
)
FOREACH_COPY, FOREACH_COPY_IN_PLACE = (
    require(f"torch:ops.aten.{name}.default", _BACKEND)
    for name in ("_foreach_copy", "_foreach_copy_")
)
_InductorWrapper = require("torch:_TorchCompileInductorWrapper", _BACKEND)
_decompositions = require("torch._inductor.decomposition:select_decomp_table", _BACKEND)
_state = require("torch._inductor.virtualized:V", _BACKEND)
_python_dispatcher = require("torch._dispatch.python:enable_python_dispatcher", _BACKEND)
_make_fx = require("torch.fx.experimental.proxy_tensor:make_fx", _BACKEND)
_autograd_config = require("torch._functorch:config", _BACKEND)
_Translator = require("torch._dynamo.symbolic_convert:InstructionTranslator", _BACKEND)


def inductor_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Check `torch.compile`'s `mode` and `options`, and return the settings that they stand for."""
    return _InductorWrapper(mode, options, None).config  # type: ignore[no-any-return]


def reset_cuda_graphs() -> None:
    require("torch._inductor.cudagraph_trees:reset_cudagraph_trees", _BACKEND)()


class DecompositionsExcept(dict[Any, Any]):
    """Inductor's decompositions, without those of the operators that have one of `names`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__(
            (op, rule) for op, rule in _decompositions().items() if str(op) not in names
        )
        self._names = names

    def __reduce__(self) -> Any:
        """Inductor pickles the table for its cache key, and could not pickle the entries."""
        return type(self), (self._names,)


@contextlib.contextmanager
def computing_fake_values() -> Iterator[None]:
    """Run operators on the fake tensors of the graph that Inductor is compiling."""
    with _state.fake_mode, _python_dispatcher(), torch.no_grad():
        yield


def trace_with_decompositions(
    function: Callable[..., Any], inputs: Sequence[Any]
) -> torch.fx.GraphModule:
    """Trace `function` on fake `inputs`, into the operators that Inductor expects."""
    return _make_fx(function, _decompositions())(*inputs)  # type: ignore[no-any-return]


def inductor_converts_layouts(graph: torch.fx.Graph, is_inference: bool) -> bool:
    """Whether Inductor would make the convolutions of `graph` channels-last on a GPU."""
    decide = require("torch._inductor.graph:GraphLowering.decide_layout_opt", _BACKEND)
    # With oneDNN, it converts every graph that is on the CPU.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return bool(decide(graph.owning_module, is_inference=is_inference))


def visible_outputs(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Return the results of `graph` whose strides the user sees, unlike those of saved tensors."""
    output = graph.output_node()
    results = tree_leaves(output.args)
    visible = output.meta.get("user_visible_output_idxs", range(len(results)))
    return [results[index] for index in visible]


@contextlib.contextmanager
def knowing_row_major_matrices_are_dense() -> Iterator[None]:
    """Keep Inductor from guarding on whether a row-major matrix that it returns has one column.

    It adds that guard to find out if the matrix is dense, which it is either way. The scales of a
    saved fp8 copy have a column for each 128 tokens, so a short batch would compile again.
    """
    prims = require("torch:_prims_common", _BACKEND)
    is_known = require("torch.fx.experimental.symbolic_shapes:statically_known_true", _BACKEND)

    def is_dense(usual: Callable[[torch.Tensor], bool], x: torch.Tensor) -> bool:
        if x.layout == torch.strided and x.dim() == 2 and is_known(x.stride(1) == 1):
            row_lengths = x.shape[1], torch.sym_max(x.shape[1], 1)
            return any(is_known(x.stride(0) == length) for length in row_lengths) or usual(x)
        return usual(x)

    with contextlib.ExitStack() as patches:
        for name in "is_non_overlapping_and_dense", "is_non_overlapping_and_dense_or_false":
            if usual := getattr(prims, name, None):  # releases differ in the name
                patches.enter_context(mock.patch.object(prims, name, partial(is_dense, usual)))
        yield


def input_position(placeholder: torch.fx.Node) -> int | None:
    """Return which input of Dynamo's graph an input of an ATen graph comes from, if it is known."""
    origin = placeholder.meta.get("desc")
    while hasattr(origin, "base"):  # it is a part of a tensor subclass
        origin = origin.base  # type: ignore[union-attr]
    return getattr(origin, "idx", None)


def without_codegen(module: torch.fx.GraphModule, example_inputs: Sequence[Any], **_: Any) -> Any:
    """An `inner_compile` for `compile_fx`, which runs the custom pass and interprets the graph."""
    require(f"{_POST_GRAD}:view_to_reshape", _BACKEND)(module)
    with torch.no_grad():
        fake_mode = require(f"{_COMPILE_FX}:fake_tensor_prop", _BACKEND)(module, example_inputs)
    graphs = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    with _state.set_fake_mode(fake_mode):
        for graph in graphs if inductor_config.post_grad_custom_pre_pass else ():
            inductor_config.post_grad_custom_pre_pass(graph.graph)
            graph.graph.lint()
            graph.recompile()
    context = require("torch._guards:TracingContext", _BACKEND).try_get()
    if context and context.output_strides is not None:  # the backward graph is traced with these
        results = tree_leaves(module.graph.output_node().args)
        context.output_strides += [_constant_strides(result) for result in results]
    compiled = require("torch._inductor.output_code:MockFXGraphCacheOutput", _BACKEND)
    return compiled(lambda inputs: module(*inputs))


def _constant_strides(result: Any) -> tuple[int, ...] | None:
    fake = result.meta.get("val") if isinstance(result, torch.fx.Node) else None
    if isinstance(fake, torch.Tensor) and all(type(step) is int for step in fake.stride()):
        return fake.stride()
    return None


@contextlib.contextmanager
def compiling_once(backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yield `backend`, for graphs that compile at once, backward too, and are not kept.

    Dynamo allows a function only a few graphs, which must stay free for the user's own backend.
    """
    traced_code = []

    def noting_code(*args: Any) -> Any:
        traced_code.append(_Translator.current_tx().f_code)
        return backend(*args)

    uncached = _autograd_config.patch(
        enable_autograd_cache=False, force_non_lazy_backward_lowering=True
    )
    try:
        with uncached:
            yield noting_code
    finally:
        for code in traced_code:
            require("torch._dynamo.eval_frame:reset_code", _BACKEND)(code)
