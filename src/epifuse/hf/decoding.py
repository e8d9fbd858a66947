"""Runs each decoding step of `generate` with a static cache as one CUDA graph.

For a static cache, `generate` asks the model for a compiled call. Transformers' own would compile
every layer anew, and again for other batches and lengths. This one runs the blocks' shared graphs,
and captures their kernels. A capture lasts for one call of `generate`, so it holds no cache
afterwards, and cannot miss a change to the model between calls.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from epifuse.hf.compiling import generating
from epifuse.hf.cuda_graphs import GraphSlot, borrow_slot, noting_synchronizations
from epifuse.hf.hooks import has_active_hook, has_global_hooks
from epifuse.hf.overrides import State, has_foreign_forward, override
from epifuse.torch_compat import dispatch_mode_count, tree_flatten, tree_map_only, tree_unflatten
from epifuse.torch_compat.shared_graphs import is_compiled_by_user

# The layers of a cache whose state is known. The second also counts its tokens on the host.
_FULL, _SLIDING = "StaticLayer", "StaticSlidingWindowLayer"
_LENGTH_READERS = "get_seq_length", "get_mask_sizes"
_CONSTANT_TYPES = (type(None), bool, int, float, str)
# Attention's kernels want an aligned mask, and cuDNN's also prepares for each new length.
_CACHE_LENGTH_STEP = 128
# The steps that may wait for the GPU before that counts as the model's habit. Compiling waits too.
_TRIALS = 3


def add_decoding(model: Module) -> None:
    """Override how `model.generate` sizes a static cache, and how it runs the steps with it."""
    if hasattr(type(model), "get_compiled_call") and hasattr(type(model), "_prepare_static_cache"):
        override(model, "get_compiled_call", _compiled_call, State())
        override(model, "_prepare_static_cache", _static_cache, State())


def _static_cache(_: Module, inner: Any, __: State, /, *args: Any, **kwargs: Any) -> Any:
    if "max_cache_len" in kwargs:
        kwargs["max_cache_len"] += -kwargs["max_cache_len"] % _CACHE_LENGTH_STEP
    return inner(*args, **kwargs)


def _compiled_call(model: Any, inner: Any, _: State, /, compile_config: Any = None) -> Any:
    """Leave the steps to transformers if the caller has said how to compile them."""
    if compile_config is not None or not _is_replayable(model):
        return inner(compile_config)
    return DecodingSteps(model, lambda: inner(None))


def _is_replayable(model: Any) -> bool:
    """Whether `model` is on one GPU, and has no code of the user's that a replay would skip."""
    if has_global_hooks() or dispatch_mode_count() or not _has_cuda_graphs(device := model.device):
        return False
    return not any(
        has_active_hook(module)
        or is_compiled_by_user(module)
        or "_hf_hook" in vars(module)
        or ("forward" in vars(module) and has_foreign_forward(module))
        or any(weight.device != device for weight in module.parameters(recurse=False))
        for module in model.modules()
    )


def _has_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


class DecodingSteps:
    """The model's call, for one `generate`.

    A first step runs the compiled blocks, and shows that the model never waits for the GPU. The
    second is captured, and later steps with the same layouts replay it.
    """

    def __init__(self, model: Any, transformers_call: Callable[[], Callable[..., Any]]) -> None:
        self._model, self._transformers_call = model, transformers_call
        self._slot: GraphSlot | None = None
        self._forget()

    def _forget(self) -> None:
        self._key: Any = None
        self._arguments: list[Any] = []  # flattened, with tensors that keep their addresses
        self._cache_tensors: list[Tensor] = []  # held, so that the key's identities stay theirs
        self._trials_left, self._can_capture, self._outputs = _TRIALS, False, None

    def __call__(self, **kwargs: Any) -> Any:
        arguments, structure = tree_flatten(kwargs)
        others = [item for item in arguments if not isinstance(item, (Tensor, *_CONSTANT_TYPES))]
        if len(others) != 1 or not _is_known(cache := others[0]):
            return self._transformers_call()(**kwargs)
        tokens = kwargs.get("input_ids")
        if tokens is None or tokens.shape[1] != 1 or not cache.is_initialized:
            return self._model(**kwargs)  # a chunk of the prompt, or an assistant's candidates
        sliding = [layer for layer in cache.layers if type(layer).__name__ == _SLIDING]
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        are_full = [layer.cumulative_length_int >= layer.max_cache_len for layer in sliding]
        key = structure, [*map(_layout, arguments)], [*map(id, tensors)], are_full
        if key != self._key:
            self._forget()
            self._key, self._cache_tensors = key, tensors
            self._arguments = tree_map_only(Tensor, Tensor.clone, arguments)
        else:
            for kept, argument in zip(self._arguments, arguments, strict=True):
                if isinstance(kept, Tensor):
                    kept.copy_(argument)

        def run() -> Any:
            with generating(is_captured=True):
                return self._model(**tree_unflatten(self._arguments, structure))

        if not self._can_capture:
            return self._try_out(run, sliding) if self._trials_left else run()
        if self._outputs is None:
            self._outputs = self._borrowed_slot().capture(run)
        else:
            for layer in sliding:
                layer.cumulative_length_int += 1
        self._borrowed_slot().replay()
        return tree_map_only(Tensor, Tensor.clone, self._outputs)  # the next replay overwrites them

    def _borrowed_slot(self) -> GraphSlot:
        if self._slot is None:
            self._slot, give_back = borrow_slot(self._model.device)
            weakref.finalize(self, give_back)
        return self._slot

    def _try_out(self, run: Callable[[], Any], sliding: list[Any]) -> Any:
        """Run a step, and note whether it did anything on the host that a replay would skip."""
        with noting_synchronizations() as places, _noting_length_reads(sliding) as reads:
            outputs = run()
        self._can_capture, self._trials_left = not (places or reads), self._trials_left - 1
        if not (self._can_capture or self._trials_left):
            habit = f"waits for the GPU at {places[0]}" if places else f"calls `{reads[0]}`"
            warnings.warn(
                f"{type(self._model).__name__} decodes without a CUDA graph, since it {habit} in "
                "each step.",
                stacklevel=1,
            )
        return outputs


def _is_known(cache: Any) -> bool:
    """Whether `cache` is a static cache whose layers stay on the GPU, and are of known kinds."""
    if type(cache).__name__ != "StaticCache" or cache.offloading:
        return False
    return all(type(layer).__name__ in (_FULL, _SLIDING) for layer in cache.layers)


def _layout(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype, argument.device
    return (type(argument), argument) if isinstance(argument, _CONSTANT_TYPES) else id(argument)


@contextlib.contextmanager
def _noting_length_reads(sliding: list[Any]) -> Iterator[list[str]]:
    """Collect the methods through which the model reads a length that only the host keeps."""
    reads: list[str] = []

    def noting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            reads.append(name)
            return method(*args, **kwargs)

        return noted

    for layer in sliding:
        vars(layer).update({name: noting(name, getattr(layer, name)) for name in _LENGTH_READERS})
    try:
        yield reads
    finally:
        for layer in sliding:
            for name in _LENGTH_READERS:
                delattr(layer, name)
