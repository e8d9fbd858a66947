"""Checks that a function is still the one that transformers published.

A fused module replaces such code instead of running it, so a patch would be silently lost.
"""

from typing import Any

_PACKAGES = ("transformers", "kernels")


def is_unpatched(function: Any) -> bool:
    """Whether `function`, and each function that it wraps, was defined by transformers.

    This goes by the function's globals, because a wrapper copies the names of what it wraps.
    """
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home.partition(".")[0] in _PACKAGES and (inner is None or is_unpatched(inner))
