"""Overrides a method of one module, which keeps its class.

An override is a bound method in the module's own dictionary. Accelerate and TRL wrap `forward` in
the same way, so their wrappers and these can be stacked in any order.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

from torch.nn import Module

from epifuse.torch_compat import REPLICATE_METHOD

T = TypeVar("T")
# It takes the module, the overridden method and a `State`, and then the method's own arguments.
Behavior = Callable[..., Any]

_OVERRIDES = "_epifuse_overrides"
_BEFORE_ACCELERATE = "_original_forward"  # set when Accelerate wraps `forward` in an autocast
_INSIDE_HOOK = "_old_forward"  # what a hook of Accelerate's calls, as one for a `device_map` does


class State:
    """What an override knows about its module. A deep copy of the module has a copy of it."""


@dataclass
class _Override:
    state: State | None  # None once undone, since someone else's wrapper may still call `function`
    name: str = ""
    function: Callable[..., Any] | None = None
    previous: Callable[..., Any] | None = None  # what the module's own dictionary held before


def override(
    module: Module, name: str, behavior: Behavior, state: State, is_innermost: bool = False
) -> None:
    """Have `behavior` run in place of the method `name` of `module`.

    A `forward` that `is_innermost` runs inside any hook of Accelerate's, which first moves the
    weights and the arguments to their device.
    """
    index = len(vars(module).get(_OVERRIDES, ()))
    key = _INSIDE_HOOK if is_innermost and _INSIDE_HOOK in vars(module) else name

    # This closes over nothing of one module's, so Dynamo's guards on it hold for every layer.
    def function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        entries = getattr(self, _OVERRIDES, ())
        entry = entries[index] if index < len(entries) else None
        if entry is None or entry.previous is None:
            inner: Any = functools.partial(getattr(type(self), name), self)
        else:
            inner = entry.previous
        if entry is None or entry.state is None:
            return inner(*args, **kwargs)
        return behavior(self, inner, entry.state, *args, **kwargs)

    # `generate` and `Trainer` read the signature. Accelerate would strip a `functools.wraps`.
    original = getattr(type(module), name)
    function.__name__, function.__doc__ = name, original.__doc__
    function.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    previous = vars(module).get(key)
    if _BEFORE_ACCELERATE in vars(module) and hasattr(previous, "__wrapped__"):
        # `unwrap_model` follows these links, and would bind this method twice if they ended here.
        function.__wrapped__ = previous.__wrapped__  # type: ignore[attr-defined,union-attr]
    _add(module, _Override(state, key, function, previous))
    vars(module)[key] = MethodType(function, module)


def attach(module: Module, state: State) -> None:
    """Keep `state` with `module`, as an override of no method."""
    _add(module, _Override(state))


def set_flag(module: Module, name: str) -> None:
    """Give `module` the attribute `name`, which is True until the overrides are removed."""
    _add(module, _Override(State(), name))
    vars(module)[name] = True


def _add(module: Module, entry: _Override) -> None:
    vars(module).setdefault(_OVERRIDES, []).append(entry)
    vars(module).update({name: MethodType(method, module) for name, method in _COPYING.items()})


def states_of(module: Module, kind: type[T]) -> Iterator[T]:
    """Yield the states of that `kind` among the overrides of `module`."""
    entries = vars(module).get(_OVERRIDES, ())
    return (entry.state for entry in entries if isinstance(entry.state, kind))


def has_foreign_forward(module: Module) -> bool:
    """Whether other code has given `module` a `forward` of its own, besides Accelerate's hook."""
    attributes = _without_overrides(vars(module))
    forward = attributes.get(_INSIDE_HOOK, attributes.get("forward"))
    for entry in reversed(vars(module).get(_OVERRIDES, ())):  # a later hook has wrapped these
        if entry.function is not None and getattr(forward, "__func__", None) is entry.function:
            forward = entry.previous
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def undo_all(model: Module) -> None:
    """Remove every override from `model` and its submodules."""
    for module in model.modules():
        if _OVERRIDES not in vars(module):
            continue
        entries, attributes = vars(module)[_OVERRIDES], _without_overrides(vars(module))
        for entry in entries:
            entry.state = None
        vars(module).clear()
        vars(module).update(attributes)
        if any(entry.name in attributes for entry in entries):
            vars(module)[_OVERRIDES] = entries  # a later wrapper may still call one of them


def _without_overrides(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a module's `attributes` without the overrides that nobody else has wrapped."""
    plain = {key: item for key, item in attributes.items() if key not in (_OVERRIDES, *_COPYING)}
    for entry in reversed(attributes.get(_OVERRIDES, ())):
        if entry.function is None:
            plain.pop(entry.name, None)
        elif getattr(plain.get(entry.name), "__func__", None) is entry.function:
            del plain[entry.name]
            if entry.previous is not None:
                plain[entry.name] = entry.previous
    return plain


def _attributes(module: Module) -> dict[str, Any]:
    kind: Any = type(module)
    return kind.__getstate__(module)  # type: ignore[no-any-return]


def _pickled_state(module: Any) -> dict[str, Any]:
    """A pickle holds no override, so that loading it needs epifuse only for a QTensor."""
    return _without_overrides(_attributes(module))


def _deep_copy(module: Any, memo: dict[int, Any]) -> Any:
    """A deep copy keeps the overrides. `copy` binds each method to the copy of its module."""
    if hasattr(type(module), "__deepcopy__"):
        return type(module).__deepcopy__(module, memo)
    duplicate = memo[id(module)] = object.__new__(type(module))
    vars(duplicate).update(copy.deepcopy(_attributes(module), memo))
    return duplicate


def _replica(module: Any) -> Any:
    """`DataParallel` makes shallow copies, whose overrides would run on the first GPU's module."""
    replica = getattr(type(module), REPLICATE_METHOD)(module)
    replica.__dict__ = _without_overrides(vars(replica))
    return replica


_COPYING: dict[str, Callable[..., Any]] = {
    "__getstate__": _pickled_state,
    "__deepcopy__": _deep_copy,
    REPLICATE_METHOD: _replica,
}
