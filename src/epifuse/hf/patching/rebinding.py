"""Copies of transformers' functions, in which one global name means something of ours."""

from types import CellType, FunctionType
from typing import Any


def rebinding_obstacle(function: Any) -> str | None:
    """Each decorator must reach what it wraps through its closure."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return None
    if not any(cell.cell_contents is inner for cell in function.__closure__ or ()):
        return "its code has a decorator that cannot be copied"
    return rebinding_obstacle(inner)


def rebound(function: Any, name: str, meaning: Any) -> Any:
    """The copy stands inside copies of its decorators."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(
            CellType(rebound(inner, name, meaning)) if own.cell_contents is inner else own
            for own in cells
        )
    else:  # Dynamo would look the globals up in the module that `__name__` names
        scope = {key: own for key, own in scope.items() if key != "__name__"} | {name: meaning}
    made = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made
