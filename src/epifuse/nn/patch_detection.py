"""Checks that a function is still the one that transformers published.

A fused module replaces such code instead of running it, so a patch would be silently lost.
"""

import importlib
import inspect
from collections.abc import Collection
from typing import Any

_PACKAGES = ("transformers", "kernels")


def is_unpatched(function: Any) -> bool:
    """Whether `function`, and each function that it wraps, was defined by transformers.

    This goes by the function's globals, because a wrapper copies the names of what it wraps.
    """
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return is_published(home) and (inner is None or is_unpatched(inner))


def is_published(module_name: str) -> bool:
    """Whether the module belongs to transformers or to Hugging Face's `kernels` package."""
    return module_name.partition(".")[0] in _PACKAGES


def published(module_name: str, name: str) -> Any:
    """Return the function `transformers.<module_name>.<name>`, or None if missing or patched."""
    function: Any = getattr(importlib.import_module(f"transformers.{module_name}"), name, None)
    return function if is_unpatched(function) and function.__name__ == name else None


def names_read(function: Any) -> set[str]:
    """Return the names of the attributes and globals that the code of `function` uses."""
    return set(inspect.unwrap(function).__code__.co_names)


def unfamiliar(function: Any, known: Collection[str]) -> str | None:
    """Return a reason why `function` may differ from the code that epifuse replaces, or None.

    The function may be patched or, in a new release, use a name that is not in `known`.
    """
    if not is_unpatched(function):
        return "its code is patched"
    others = sorted(names_read(function).difference(known))
    return f"its code also uses `{others[0]}`" if others else None
