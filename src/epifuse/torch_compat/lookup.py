"""Look up a private name of PyTorch, and report clearly when the installed release lacks it.

A path has the form `module:attribute.attribute`, and `Class().attribute` is an attribute of the
instances. A feature completes the error message: "epifuse needs `path` for `feature`".
"""

import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

T = TypeVar("T")

# Every path that has been declared, with the feature that needs it. A test checks that all exist.
FEATURES: dict[str, str] = {}

# An instance of each class whose private attributes are set in `__init__`.
_INSTANCES = {
    "torch.nn:Module().": torch.nn.Module(),
    "torch._ops:OpOverload().": torch.ops.aten.mm.default,
}


class Missing(type):
    """The type of a placeholder for a missing name, which raises an error when it is called.

    A placeholder is itself a class, so it can be a base class, an annotation, a dictionary key or
    the second argument of `isinstance`. Making an instance of a subclass raises the error too.
    """

    message: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(cls.message)


def find(path: str, feature: str, *, fallback: Callable[..., Any] | None = None) -> Any:
    """PyTorch's own object at `path`. If there is none, `fallback`, or else a placeholder.

    A fallback must give the same answers through public interfaces, and may be slower.
    """
    FEATURES[path] = feature
    try:
        for prefix, instance in _INSTANCES.items():
            if path.startswith(prefix):
                return getattr(instance, path.removeprefix(prefix))
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        message = (
            f"epifuse needs `{path.replace(':', '.')}` for {feature}, but PyTorch "
            f"{torch.__version__} does not have that private name ({error}). Upgrade epifuse, or "
            "install an earlier PyTorch."
        )
        return fallback or Missing("Placeholder", (), {"message": message})


def require(path: str, feature: str) -> Any:
    """The object at `path`, for code that runs only once `feature` is in use. It raises at once."""
    target = find(path, feature)
    return target() if isinstance(target, Missing) else target


def find_on_call(path: str, feature: str) -> Callable[..., Any]:
    """A function that calls the one at `path`, whose module is slow to import or is optional."""
    FEATURES[path] = feature
    return lambda *args, **kwargs: find(path, feature)(*args, **kwargs)


def find_or_warn(path: str, feature: str) -> Any:
    """Like `find`, for a class that only PyTorch uses, whose placeholder would never raise."""
    target = find(path, feature)
    if isinstance(target, Missing):
        warnings.warn(target.message, RuntimeWarning, stacklevel=2)
    return target


def needs(feature: str, *paths: str) -> Callable[[T], T]:
    """A decorator that leaves a function as it is, or gives a placeholder if a path is missing."""
    targets = [find(path, feature) for path in paths]
    placeholder: Any = next((target for target in targets if isinstance(target, Missing)), None)
    return lambda function: placeholder or function
