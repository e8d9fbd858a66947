"""Whether code that would be replaced, rather than run, is still what transformers published."""

import importlib
import inspect
from collections.abc import Collection
from typing import Any

_PACKAGES = ("transformers", "kernels")


def is_unpatched(function: Any) -> bool:
    """By where each layer of it was defined, since a wrapper copies the names of what it wraps."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return is_published(home) and (inner is None or is_unpatched(inner))


def is_published(module_name: str) -> bool:
    return module_name.partition(".")[0] in _PACKAGES


def published(module_name: str, name: str) -> Any:
    """That function of a module of transformers, or None if it is missing or patched."""
    function: Any = getattr(importlib.import_module(f"transformers.{module_name}"), name, None)
    return function if is_unpatched(function) and function.__name__ == name else None


def names_read(function: Any) -> set[str]:
    """The attributes and globals that its code names."""
    return set(inspect.unwrap(function).__code__.co_names)


def unfamiliar(function: Any, known: Collection[str]) -> str | None:
    """Why it may no longer do what it did, after a patch or in a new release."""
    if not is_unpatched(function):
        return "its code is patched"
    others = sorted(names_read(function).difference(known))
    return f"its code also uses `{others[0]}`" if others else None
