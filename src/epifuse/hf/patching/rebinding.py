"""Copy a function of transformers, with one of its global names bound to something else."""

from types import CellType, FunctionType
from typing import Any


def why_not_rebindable(function: Any) -> str | None:
    """Why `rebound` cannot copy `function`, or None. Decorators must wrap through a closure."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return None
    if not any(cell.cell_contents is inner for cell in function.__closure__ or ()):
        return "its code has a decorator that cannot be copied"
    return why_not_rebindable(inner)


def rebound(function: Any, name: str, meaning: Any) -> Any:
    """Copy `function` and its decorators, with the global `name` bound to `meaning`."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(
            CellType(rebound(inner, name, meaning)) if cell.cell_contents is inner else cell
            for cell in cells
        )
    else:  # Dynamo would look the globals up in the module that `__name__` names
        scope = {key: value for key, value in scope.items() if key != "__name__"} | {name: meaning}
    duplicate = FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, cells
    )
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return duplicate
