"""Every private name of PyTorch that epifuse uses, each with the feature that needs it.

PyTorch may rename these in any release. A missing name becomes a placeholder that raises a clear
error when it is used, so `import epifuse` and the other features go on working. A name that exists
is PyTorch's own object, looked up once, so a call costs nothing extra and Dynamo recognizes it.

- `lookup`: finds a name, and makes the placeholder and its message.
- `dynamo`: Dynamo's names, kept apart because Dynamo takes seconds to import.
- `inductor`: Inductor's names, likewise. `inductor_text` shortens the text of its nodes.
- `backend`: the names that only the `torch.compile` backend uses.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules import module as every_module

from epifuse.torch_compat.lookup import Missing, find, find_on_call, find_or_warn, needs

Guard = Callable[..., AbstractContextManager[Any]]

_CALLS = "every call"
_EPILOGUES = "tracing an epilogue"
_GRADIENTS = "gradients"
_GRAPHS = "torch.compile and torch.export"
_CHECKPOINTS = "saving its matmuls in selective checkpointing"
_SUBCLASSES = "QTensor and KBlocked"
_LAYERS = "epifuse.nn and epifuse.accelerate"
_DISTRIBUTED = "epifuse.distributed"
_BENCHMARKS = "a benchmark"

# Classes. The type checker needs the real imports.

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    OpOverload = find("torch._ops:OpOverload", "type annotations")
    FakeTensor = find("torch._subclasses.fake_tensor:FakeTensor", _GRAPHS)
    FunctionalTensor = find("torch._subclasses.functional_tensor:FunctionalTensor", _GRAPHS)
    TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", _EPILOGUES)

# The state that surrounds a call.

is_jit_tracing: Callable[[], bool] = find(
    "torch._C:_is_tracing",
    _CALLS,
    fallback=torch.jit.is_tracing,  # type: ignore[attr-defined]
)
is_any_autocast_enabled: Callable[[], bool] = find(
    "torch._C:_is_any_autocast_enabled",
    _CALLS,
    fallback=lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
)
current_raw_stream: Callable[[int], int] = find(
    "torch._C:_cuda_getCurrentRawStream",
    "launching a kernel",
    fallback=lambda device_index: torch.cuda.current_stream(device_index).cuda_stream,
)
current_device: Callable[[], int] = find(
    "torch._C:_cuda_getDevice", "launching a kernel", fallback=torch.cuda.current_device
)
# It takes a backend and an operation.
fp32_precision_of: Callable[[str, str], str] = find(
    "torch._C:_get_fp32_precision_getter",
    _CALLS,
    fallback=lambda backend, op: getattr(getattr(torch.backends, backend), op).fp32_precision,
)
dispatch_mode_count: Callable[[], int] = find("torch._C:_len_torch_dispatch_stack", _CALLS)
are_functorch_transforms_active: Callable[[], bool] = find(
    "torch._C:_are_functorch_transforms_active", _CALLS
)
is_functorch_wrapped_tensor: Callable[[Tensor], bool] = find(
    "torch._C:_functorch.is_functorch_wrapped_tensor", _CALLS
)
is_zero_tensor: Callable[[Tensor], bool] = find("torch:Tensor._is_zerotensor", _CALLS)


@needs(_CALLS, "torch.autograd.forward_ad:_current_level")
def is_transformed() -> bool:
    """Whether forward-mode autograd, a `torch.func` transform or `torch.jit.trace` is active.

    Tangents and transforms do not show in a call's signature, so then every call is checked.
    """
    return forward_ad._current_level >= 0 or are_functorch_transforms_active() or is_jit_tracing()


# The shortcuts that `torch.compile` uses in place of slower public functions.

# It takes sizes and strides, which must be exact tuples, and a dtype. It uses the current device.
empty_strided_cuda: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = find(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    "launching a kernel",
    fallback=lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device="cuda"
    ),
)
_TensorGuards = find("torch._C:_dynamo.guards.TensorGuards", _CALLS)


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A test, in C++, of whether as many other tensors are like `tensors`. It keeps no tensor.

    The test compares types, dispatch keys, dtypes, devices, `requires_grad`, sizes and strides. It
    also fails if a tensor is passed twice, or if the thread's dispatch state has changed. A caller
    therefore needs a slower way to decide, and so this PyTorch may lack the test altogether.
    """
    if isinstance(_TensorGuards, Missing):
        return lambda *_: False
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


# Tracing and lowering an epilogue.

tree_leaves: Callable[[Any], list[Any]] = find("torch.utils._pytree:tree_leaves", _EPILOGUES)
tree_flatten: Callable[..., Any] = find("torch.utils._pytree:tree_flatten", _LAYERS)
tree_unflatten: Callable[..., Any] = find("torch.utils._pytree:tree_unflatten", _LAYERS)
tree_map_only: Callable[..., Any] = find("torch.utils._pytree:tree_map_only", _EPILOGUES)
make_wrapper_subclass: Callable[..., Any] = find("torch:Tensor._make_wrapper_subclass", _EPILOGUES)
is_alias_of: Callable[[Tensor, Tensor], bool] = find(
    "torch._C:_is_alias_of", "an epilogue that writes to a tensor"
)
is_torch_function_enabled: Callable[[], bool] = find(
    "torch._C:_is_torch_function_enabled", _EPILOGUES
)
is_function_mode_enabled: Callable[[], bool] = find(
    "torch._C:_is_torch_function_mode_enabled", _EPILOGUES, fallback=lambda: True
)
enable_torch_function: Guard = find("torch._C:_EnableTorchFunction", _EPILOGUES)
disable_torch_function: Guard = find("torch._C:DisableTorchFunction", "`arange` in an epilogue")
push_function_mode: Callable[[Any], None] = find("torch.overrides:_push_mode", _EPILOGUES)
pop_function_mode: Callable[[], Any] = find("torch.overrides:_pop_mode", _EPILOGUES)
no_dispatch: Guard = find("torch.utils._mode_utils:no_dispatch", _EPILOGUES)
# It takes an operator and a default, as `dict.get` does.
get_decomposition: Callable[[Any, Any], Any] = find(
    "torch._decomp:decomposition_table.get", _EPILOGUES
)
is_forward_grad_enabled: Callable[[], bool] = find(
    "torch._C:_is_fwd_grad_enabled", "an epilogue that changes the grad mode"
)
assert_async: Callable[[Tensor, str], None] = find(
    "torch:_assert_async", "checking values on the device"
)
version_of: Callable[[Tensor], int] = needs(_EPILOGUES, "torch:Tensor._version")(
    attrgetter("_version")
)
schema_of: Callable[[OpOverload], Any] = needs(_EPILOGUES, "torch._ops:OpOverload()._schema")(
    attrgetter("_schema")
)
# These modules of PyTorch, one of which `FlopCounterMode` uses, hook whatever requires grad only to
# learn which module's backward pass is running. A fused module has no backward pass of its own.
MODULE_TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.mod_tracker")

# Autograd.

force_view_replay: Guard = find(
    "torch.autograd.grad_mode:_force_original_view_tracking", _GRADIENTS
)
is_legacy_batched_tensor: Callable[[Tensor], bool] = find(
    "torch._C:_functorch.is_legacy_batchedtensor", _GRADIENTS
)
will_engine_execute_node: Callable[[Any], bool] = find(
    "torch._C:_will_engine_execute_node", _GRADIENTS
)
# False under `autograd.grad` and `backward(inputs=...)`, which run only some nodes of the graph.
runs_whole_graph: Callable[[], bool] = find(
    "torch.autograd:Variable._execution_engine.is_checkpoint_valid",
    _GRADIENTS,
    fallback=lambda: False,
)
top_saved_tensors_hooks: Callable[[bool], Any] = find(
    "torch._C:_autograd._top_saved_tensors_default_hooks", _GRADIENTS
)
backward_keeps_graph: Callable[[], bool] = find(
    "torch._C:_autograd._get_current_graph_task_keep_graph", "the gradients of linear_cross_entropy"
)
overload_name_of: Callable[[OpOverload], str] = needs(
    _GRADIENTS, "torch._ops:OpOverload()._overloadname"
)(attrgetter("_overloadname"))
SELECTIVE_CHECKPOINT_MODES: tuple[type, type] = (
    find_or_warn("torch.utils.checkpoint:_CachingTorchDispatchMode", _CHECKPOINTS),
    find_or_warn("torch.utils.checkpoint:_CachedTorchDispatchMode", _CHECKPOINTS),
)
aten_grouped_mm: OpOverload = find("torch:ops.aten._grouped_mm.default", _CHECKPOINTS)

# Operators in traced graphs.

AFTER_AUTOGRAD_KEYS: Any = find("torch._C:_after_autograd_keyset", _GRAPHS)
# A set of keys is never called, so the guard under which it is used raises the error for it.
dispatch_below_autograd: Guard = needs(_GRAPHS, "torch._C:_after_autograd_keyset")(
    find("torch._C:_AutoDispatchBelowAutograd", _GRAPHS)
)
INDUCTOR_CODEGEN_MODULE = "torch._inductor.codegen.custom_extern_kernel_codegen"
check_symbolic: Callable[[Any], None] = find("torch:_check", _GRAPHS)
base_of: Callable[[Tensor], Tensor | None] = needs(_GRAPHS, "torch:Tensor._base")(
    attrgetter("_base")
)
get_fx_proxies = find_on_call("torch.fx.experimental.proxy_tensor:_get_proxies", _GRAPHS)


@needs(_GRAPHS, "torch._C:_get_dispatch_mode", "torch._C:_TorchDispatchModeKey.PROXY")
def _is_tracing_fx_graph() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_tracing_for_cuda_graph() -> bool:
    """Whether a graph is being traced that Inductor will capture as a CUDA graph."""
    inductor_config = sys.modules.get("torch._inductor.config")  # importing it would be slow
    return (
        inductor_config is not None
        and _is_tracing_fx_graph()
        and inductor_config.triton.cudagraphs
        and not torch.compiler.is_exporting()
    )


# Tensor subclasses.

disable_subclass_functions: Guard = find("torch._C:DisableTorchFunctionSubclass", _LAYERS)
disabled_torch_function: Any = find("torch._C:_disabled_torch_function_impl", _SUBCLASSES)
aten_to_copy: OpOverload = find("torch:ops.aten._to_copy.default", _SUBCLASSES)
aten_pin_memory: OpOverload = find("torch:ops.aten._pin_memory.default", _SUBCLASSES)
# PyTorch excludes the key that counts versions inside `__torch_dispatch__`. This guard restores it.
track_versions: Guard = needs(_SUBCLASSES, "torch._C:DispatchKey.ADInplaceOrView")(
    partial(
        find("torch._C:_SetExcludeDispatchKeyGuard", _SUBCLASSES),
        find("torch._C:DispatchKey.ADInplaceOrView", _SUBCLASSES),
        False,
    )
)

# The insides of modules. These are Python functions so that Dynamo can trace them.


@needs(_LAYERS, "torch.nn:Module()._modules")
def children_of(module: Module) -> dict[str, Any]:
    """The module's own dictionary of children, in which None and duplicates appear too."""
    return module._modules


@needs(_LAYERS, "torch.nn:Module()._modules")
def order_children_like(module: Module, model: Module) -> None:
    """Put the children of `module` in the order of the children of `model` with the same names."""
    module._modules = {name: module._modules[name] for name in model._modules}


@needs(_LAYERS, "torch.nn:Module()._parameters")
def parameters_of(module: Module) -> dict[str, Any]:
    """The module's own dictionary of parameters. Writing to it runs no check and no hook."""
    return module._parameters


def is_sharded_between_calls(module: Module) -> bool:
    """Whether FSDP or DeepSpeed's ZeRO-3 may free the weights of `module` once it has run."""
    is_zero_3 = any(hasattr(weight, "ds_id") for weight in module.parameters())
    return is_zero_3 or getattr(module, "_is_fsdp_managed_module", False)


aten_log_softmax: OpOverload = find("torch:ops.aten._log_softmax.default", _LAYERS)
aten_unsafe_view: Any = find("torch:ops.aten._unsafe_view", _LAYERS)
# The methods through which a module is replicated, moved or cast, and loaded.
REPLICATE_METHOD, APPLY_METHOD, LOAD_METHOD = (
    find(f"torch.nn:Module.{name}", _LAYERS) and name
    for name in ("_replicate_for_data_parallel", "_apply", "_load_from_state_dict")
)

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@needs(
    _LAYERS,
    *(f"torch.nn:Module().{name}" for name in _HOOKS),
    *(f"torch.nn.modules.module:_global{name}" for name in _HOOKS),
)
def has_own_hooks(module: Module) -> bool:
    """Whether calling `module` runs a hook, of its own or global. Its children's do not count."""
    return (
        bool(module._forward_pre_hooks or module._forward_hooks)
        or bool(module._backward_pre_hooks or module._backward_hooks)
        or bool(every_module._global_forward_pre_hooks or every_module._global_forward_hooks)
        or bool(every_module._global_backward_pre_hooks or every_module._global_backward_hooks)
    )


# Several GPUs. Not every build of PyTorch has these names.

# The operators behind a DTensor's `full_tensor`, as `str` spells them.
ALL_GATHER_OP = "_c10d_functional.all_gather_into_tensor.default"
ASYNC_RESULT_OPS = (
    "_c10d_functional.wait_tensor.default",
    "_c10d_functional._wrap_tensor_autograd.default",
)
wait_tensor = find_on_call("torch.distributed._functional_collectives:wait_tensor", _DISTRIBUTED)
# The modules whose frames lie between the code that calls an operator and a QTensor's rule for it.
_DISPATCHING = ("epifuse.formats.", "epifuse.torch_compat", "torch._", "torch.nn.functional")


def is_called_by_distributed() -> bool:
    """Whether the running operator was called by a part of `torch.distributed`, or by DDP."""
    frame: Any = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")).startswith(_DISPATCHING):
        if (frame := frame.f_back) is None:
            return False
    return bool(name.startswith(("torch.distributed.", "torch.nn.parallel.")))


symmetric_empty = find_on_call("torch.distributed._symmetric_memory:empty", _DISTRIBUTED)
symmetric_rendezvous = find_on_call("torch.distributed._symmetric_memory:rendezvous", _DISTRIBUTED)


@needs(
    _DISTRIBUTED,
    "torch._C:_distributed_c10d._detect_dma_connectivity",
    "torch._C:_autograd.DeviceType.CUDA",
)
def nvlink_counts() -> Any:
    """A matrix of the number of NVLinks between each two visible GPUs, direct or by switches."""
    native: Any = torch._C
    detect = native._distributed_c10d._detect_dma_connectivity
    return detect(native._autograd.DeviceType.CUDA, "nvlink").matrix


# The kernels that the benchmarks compare with, and a setting that they change.

addmm_activation: Callable[..., Tensor] = find("torch:_addmm_activation", _BENCHMARKS)
grouped_mm: Callable[..., Tensor] = find("torch:_grouped_mm", _BENCHMARKS)
int_mm: Callable[..., Tensor] = find("torch:_int_mm", _BENCHMARKS)
scaled_mm: Callable[..., Tensor] = find("torch:_scaled_mm", _BENCHMARKS)
cusparselt_mm: Callable[..., Tensor] = find("torch:_cslt_sparse_mm", _BENCHMARKS)
cusparselt_search: Callable[..., Any] = find("torch._C:_cusparselt.mm_search", _BENCHMARKS)
foreach_sub_: Callable[..., Any] = find("torch:_foreach_sub_", _BENCHMARKS)
patch_aot_config: Guard = find_on_call("torch._functorch.config:patch", _BENCHMARKS)
