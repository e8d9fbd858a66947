"""`ef.explain`, for one of epifuse's own calls or for a whole model."""

from collections.abc import Callable
from typing import Any

from epifuse.api.recorders import PLANNERS
from epifuse.backend.report import GraphReport
from epifuse.dispatch.args.precision import checked_precision
from epifuse.plan.config import Config


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Show what `function(*args, **kwargs)` would run, without compiling or running any kernel.

    For one of epifuse's own calls, this is the plan of the forward pass as it runs when no tensor
    requires grad. For any other function or module, it is what
    `torch.compile(function, backend="epifuse")` would fuse, forward and backward. Such a function
    is called once, as eager PyTorch, so that Dynamo can find its graphs.

    With `config=ef.Config(arch="sm_90")` no GPU is needed, and the tensors may be on the CPU or the
    meta device.

    Args:
        function: `ef.matmul`, `ef.grouped_matmul`, `ef.conv2d`, `ef.conv2d_weight_grad`,
            `ef.chain`, or any function or module.
        *args: The positional arguments of `function`.
        **kwargs: The keyword arguments of `function`. A `config` that is an `ef.Config` is not
            passed to a model. Nor is `precision="fp8"`, which shows the backend's plan for fp8.

    Returns:
        For one of epifuse's calls, an `ef.Plan`. Print it to see the route and the kernels, or read
            its `source` for the generated CUDA. For a model, a report whose `matmuls` say what was
            fused into each matmul, and what was left and why. Print it for a summary.

    Raises:
        TypeError: If `function` cannot be called.
        ValueError: If a model's inputs are on no H100 or H200, and `config` names no `arch`.

    Examples:
        >>> print(ef.explain(ef.matmul, x, weight.T, torch.relu))
        >>> print(ef.explain(model, x, config=ef.Config(arch="sm_90")))
    """
    if not callable(function):
        raise TypeError(
            "explain takes a function or a module and then its arguments, not a "
            f"{type(function).__name__}."
        )
    for known, planner in PLANNERS.items():
        if function is known:
            return planner(*args, **kwargs)
    return _report(function, args, kwargs)


def _report(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> GraphReport:
    from epifuse.backend.survey import survey  # importing Inductor takes seconds

    config = kwargs.pop("config") if isinstance(kwargs.get("config"), Config) else Config()
    is_fp8 = isinstance(kwargs.get("precision"), str) and kwargs["precision"] == "fp8"
    precision = checked_precision(kwargs.pop("precision") if is_fp8 else None)
    return survey(function, args, kwargs, config, precision)
