"""Finds the hooks that keep a module from being one graph.

A compiled hook would lose its side effects, or compile again for each of them. But the first call
that asks transformers for hidden states gives every attention and router a *recorder*: a hook that
stays for good, and does nothing unless a call asks for its output. A graph may skip an idle one.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from epifuse.torch_compat import has_own_hooks
from epifuse.torch_compat.shared_graphs import hooks_of, traced_as_constant

_RECORDING = "transformers.utils.output_capturing"
_WITHOUT_HOOKS = Module()


def has_global_hooks() -> bool:
    return has_own_hooks(_WITHOUT_HOOKS)


def hooked_part(module: Module) -> str | None:
    """Return the name of a submodule with a hook that no graph of `module` may skip."""
    # A whole model inside the graph could start recording while that runs.
    has_model = any(hasattr(each, "can_record_outputs") for each in module.modules())
    return _first_part(module, lambda hook: has_model or _recorded_key(hook) is None)


def has_active_hook(module: Module) -> bool:
    """Whether `module` itself has a hook other than a recorder."""
    return any(_recorded_key(hook) is None for hook in hooks_of(module))


def recorded_part(module: Module) -> str | None:
    """Return the name of a submodule whose output the running call has asked for."""
    collector = _collector()
    asked = collector and collector.get()
    return _first_part(module, lambda hook: _recorded_key(hook) in asked) if asked else None


@contextlib.contextmanager
def skipping_recorders() -> Iterator[None]:
    """Have Dynamo trace every recorder as idle. It cannot trace the `ContextVar` that they read."""
    if (collector := _collector()) is None:
        yield
        return
    token = collector.context_var.set(None)
    try:
        with traced_as_constant(type(collector).get):
            yield
    finally:
        collector.context_var.reset(token)


def _collector() -> Any:
    """Return what the recorders write to, or None if this release of transformers differs."""
    collector = getattr(sys.modules.get(_RECORDING), "_active_collector", None)
    return collector if hasattr(collector, "context_var") else None


def _recorded_key(hook: Any) -> str | None:
    """Return the name of the output that `hook` records, or None if it is no recorder."""
    if getattr(hook, "__module__", None) != _RECORDING or _collector() is None:
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return cells["key"].cell_contents if "key" in cells else None


def _first_part(module: Module, matches: Callable[[Any], bool]) -> str | None:
    parts = itertools.islice(module.named_modules(), 1, None)
    return next((name for name, part in parts if any(map(matches, hooks_of(part)))), None)
