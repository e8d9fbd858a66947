"""`compile_graph`, which `torch.compile(model, backend="epifuse")` calls for each graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from epifuse.backend.forms.quantized_linears import fuse_quantized_linears
from epifuse.backend.fusion.fuse import Observer
from epifuse.backend.passes import with_passes
from epifuse.backend.precision import prepare_for_fp8
from epifuse.backend.rewrites.activations import KEPT_WHOLE
from epifuse.backend.rewrites.cross_entropy import fuse_cross_entropy
from epifuse.backend.rewrites.embeddings import EMBEDDING_GRADIENT
from epifuse.backend.rewrites.quantized_inputs import share_quantized_inputs
from epifuse.backend.rewrites.returned_logits import ReturnedLogits, reattaching
from epifuse.backend.rewrites.snapshots import snapshot_clones
from epifuse.backend.tally import count
from epifuse.backend.target import Target
from epifuse.dispatch.args.precision import Precision, checked_precision
from epifuse.plan.config import Config
from epifuse.torch_compat import tree_leaves
from epifuse.torch_compat.backend import (
    DecompositionsExcept,
    compile_fx,
    inductor_config,
    inductor_options,
    knowing_row_major_matrices_are_dense,
    reset_cuda_graphs,
)

# Inductor must run its passes, and generate Python, which alone can call epifuse's operators.
_NEEDED_SETTINGS = {"use_post_grad_passes": True, "cpp_wrapper": False, "fx_wrapper": False}


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs with Inductor, with fused kernels wherever they are faster.

    `mode` and `options` are Inductor's. There are two more options: "config" is an `ef.Config` for
    the fused calls, and a "precision" of "fp8" runs the linear layers' matmuls in fp8.
    """
    options = dict(options or {})
    config = options.pop("config", None) or Config()
    precision = checked_precision(options.pop("precision", None))
    if not isinstance(config, Config):
        raise TypeError(f'The option "config" must be an ef.Config, not {config!r}.')
    settings = inductor_options(mode, options)
    return compile_with(module, example_inputs, settings, config, precision=precision)


# `torch.compiler.reset` calls this, as it does for Inductor.
compile_graph.reset = reset_cuda_graphs  # type: ignore[attr-defined]


def compile_with(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any],
    config: Config,
    observer: Observer = count,
    loss_observer: Callable[[Node, str | None], None] = lambda *_: None,
    precision: Precision | None = None,
    fp8_weights: tuple[int, ...] | None = None,
    **hooks: Any,
) -> Callable[..., Any]:
    """Run Inductor with the backend's passes. `hooks` are further arguments of its `compile_fx`.

    If `fp8_weights` has positions in `example_inputs`, `precision` is only for those weights.
    """
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    tensors = [item for item in [*example_inputs, *values] if isinstance(item, torch.Tensor)]
    fp8 = None
    if precision:
        _check_allows_fp8(options)
        config, fp8 = prepare_for_fp8(module, tensors, config, fp8_weights)
    targets = Target.all_of((tensor.device for tensor in tensors), config)
    returned: list[ReturnedLogits] = []
    if targets and _allows_fusion(options):
        outcomes, returned = fuse_cross_entropy(module, config)
        for linear, reason in outcomes:
            loss_observer(linear, reason)
        fuse_quantized_linears(module, config)
        share_quantized_inputs(module)
        snapshot_clones(module)
        options = with_passes(options, config, targets, observer, fp8)
        with inductor_config.patch(options):  # some options change the decompositions
            whole = (*KEPT_WHOLE, EMBEDDING_GRADIENT)
            hooks["decompositions"] = DecompositionsExcept(tuple(map(str, whole)))
    with knowing_row_major_matrices_are_dense() if fp8 else contextlib.nullcontext():
        compiled = compile_fx(module, example_inputs, config_patches=options, **hooks)
    return reattaching(compiled, returned)


def _check_allows_fp8(options: dict[str, Any]) -> None:
    for name, needed in (_NEEDED_SETTINGS | {"use_joint_graph_passes": True}).items():
        if options.get(name, getattr(inductor_config, name, needed)) != needed:
            raise ValueError(f"precision='fp8' needs Inductor's setting `{name}` to be {needed}.")


def _allows_fusion(options: dict[str, Any]) -> bool:
    return all(
        options.get(name, getattr(inductor_config, name)) == needed
        for name, needed in _NEEDED_SETTINGS.items()
    )
