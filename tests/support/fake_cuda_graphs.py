"""CUDA graphs for CPU tensors: a replay repeats the captured operators, and none of the Python."""

import contextlib
import types
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from epifuse.hf import cuda_graphs, decoding


class FakeGraph(TorchDispatchMode):
    """Its capture runs the operators, so that the first replay has nothing left to do."""

    def __init__(self, log):
        super().__init__()
        self._log, self._calls, self._has_run = log, [], True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "A capture cannot wait."
        results = func(*args, **kwargs or {})
        # In inference mode, operators such as `reshape` arrive whole, and may copy.
        if not (func.is_view and torch._C._is_alias_of(args[0], tree_leaves(results)[0])):
            self._calls.append((func, args, kwargs or {}, tree_leaves(results)))
        return results

    def register_generator_state(self, generator):
        assert not torch.is_inference_mode_enabled()

    def capture_begin(self, pool, capture_error_mode):
        self._pool = pool or object()
        self._log.pools.append(self._pool)
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return self._pool

    def replay(self):
        self._log.replays += 1
        for func, args, kwargs, results in () if self._has_run else self._calls:
            for old, new in zip(results, tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)
        self._has_run = False


def use_fake_cuda_graphs(patch):
    """Have accelerated models decode as on a GPU. The result notes `pools` and counts `replays`."""
    from transformers import GenerationMixin

    log, to_bool = types.SimpleNamespace(pools=[], replays=0, sync_mode=0), torch.Tensor.__bool__

    def waits(tensor):
        if log.sync_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        return to_bool(tensor)

    def compiles(model, _, config):
        is_static = config.cache_implementation == "static" and not config.disable_compile
        return is_static and "get_compiled_call" in vars(model)

    patch.setattr(torch.Tensor, "__bool__", waits)
    patch.setattr(GenerationMixin, "_valid_auto_compile_criteria", compiles)
    patch.setattr(decoding, "_has_cuda_graphs", lambda device: True)
    patch.setattr(cuda_graphs, "_idle_slots", type(cuda_graphs._idle_slots)(list))
    for name, fake in {
        "CUDAGraph": lambda: FakeGraph(log),
        "default_generators": {None: torch.default_generator},
        "Stream": lambda device: None,
        "stream": lambda stream: contextlib.nullcontext(),
        "current_stream": lambda device: types.SimpleNamespace(cuda_stream=0),
        "get_sync_debug_mode": lambda: log.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(log, "sync_mode", mode),
    }.items():
        patch.setattr(torch.cuda, name, fake)
    return log
