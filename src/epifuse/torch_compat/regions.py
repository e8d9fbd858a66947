"""The private names with which `ef.accelerate` drives Dynamo. Importing them takes seconds."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from epifuse.torch_compat import patch_aot_config
from epifuse.torch_compat.lookup import require

_ACCELERATE = "epifuse.accelerate"

# Wraps a function so that it runs a graph that Dynamo has already, or else runs as Python.
without_compiling: Callable[[Any], Any] = require("torch._dynamo:run", _ACCELERATE)
# Has Dynamo trace some dimensions of a tensor as symbols, if the code allows it.
mark_dynamic: Callable[[torch.Tensor, list[int]], None] = require(
    "torch._dynamo:maybe_mark_dynamic", _ACCELERATE
)
# Calls a function while Dynamo traces the caller, and does nothing otherwise.
while_tracing: Callable[[Callable[[Any], None]], None] = require(
    "torch._dynamo.comptime:comptime", _ACCELERATE
)
_dynamo_config = require("torch._dynamo:config", _ACCELERATE)
_compiler_config: Any = torch.compiler.config
_InductorWrapper = require("torch:_TorchCompileInductorWrapper", _ACCELERATE)
_unwrapped_backend = require("torch._dynamo.eval_frame:innermost_backend", _ACCELERATE)

_FIND_DONATIONS = "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs"
require(_FIND_DONATIONS, _ACCELERATE)


@contextlib.contextmanager
def compiling_shared_graph(dynamic_sources: str, graph_limit: int) -> Iterator[None]:
    """Set up Dynamo for a graph that stands in for the eager code of many modules.

    The integers whose sources match the pattern `dynamic_sources` are traced as symbols.
    """
    dynamo = _dynamo_config.patch(
        skip_nnmodule_hook_guards=False,  # a hook may be added later
        skip_fsdp_guards=False,  # sharded layers may differ, as in their attention windows
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # they still run once
        specialize_float=True,
        optimize_ddp=False,  # DDP's all-reduces start between blocks anyway
        suppress_errors=False,
        recompile_limit=graph_limit,
    )
    # An error in compiling the backward pass must come while the forward pass can still fall back.
    autograd = patch_aot_config(force_non_lazy_backward_lowering=True)
    # If a backward pass overwrote saved tensors, `retain_graph=True` would raise. It raises too if
    # the setting `donated_buffer` is off only while the graph compiles.
    no_donation: Any = mock.patch(_FIND_DONATIONS.replace(":", "."), return_value=[])
    settings = _compiler_config.patch(
        dynamic_sources=dynamic_sources,
        cache_key_tag=f"{_compiler_config.cache_key_tag} without donated buffers",
    )
    with dynamo, autograd, no_donation, settings:
        yield


def traced_local(context: Any, name: str) -> Any:
    """Return the object in the variable `name` of the caller of `while_tracing`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


def replace_inductor(context: Any, backend: Callable[..., Any]) -> bool:
    """If the graph that is being traced is for Inductor, give it to `backend`, and return True.

    `backend` is also passed the user's settings of Inductor, as `options`.
    """
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    inductor = _unwrapped_backend(output.compiler_fn)
    if isinstance(inductor, _InductorWrapper):
        output.compiler_fn = lambda *graph: backend(*graph, options=inductor.config)
    return isinstance(inductor, _InductorWrapper)
