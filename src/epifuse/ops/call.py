"""A Program bound to the layouts of a call's tensors: all that can be done before the addresses."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from epifuse.ops import checks
from epifuse.ops.aliasing import AliasCheck
from epifuse.ops.checks import PLAIN_TYPES
from epifuse.plan.config import Config
from epifuse.plan.hardware import Gpu, gpu_of
from epifuse.plan.problem import TMA_ALIGNMENT_BYTES, Layout, describe
from epifuse.program.graph import Program
from epifuse.routes.plan import Runner
from epifuse.routes.select import select_route


def signature(tensor: Any) -> Any:
    """All that the checks and the plan depend on. Raises for what is not an ordinary tensor."""
    if type(tensor) not in PLAIN_TYPES:
        if tensor is None:
            return None
        raise TypeError(f"{type(tensor).__name__} is not a plain tensor.")
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.data_ptr() % TMA_ALIGNMENT_BYTES,
        tensor.requires_grad,
        tensor.is_neg(),
    )


class Call:
    def __init__(
        self,
        program: Program,
        tensors: Sequence[torch.Tensor],
        outs: Sequence[torch.Tensor | None],
        config: Config | None,
    ) -> None:
        """`tensors` are A, B and the epilogue's. `outs` has None for each result to allocate."""
        a, b, *_ = tensors
        self.device, self.shape = a.device, checks.product_shape(a, b)
        self.dtypes = program.result_dtypes
        self.config = config or Config()
        checks.check_extents([*self.shape, a.shape[-1]])
        for out in outs:
            if out is not None:
                checks.check_out(out, self.shape, self.device)

        inputs = [
            Layout.of(tensor, checks.is_host_scalar(tensor, self.device)) for tensor in tensors
        ]
        self._strides = Layout.contiguous(torch.float32, self.shape).strides
        outputs = [
            Layout.contiguous(dtype, self.shape) if out is None else Layout.of(out)
            for out, dtype in zip(outs, self.dtypes, strict=True)
        ]
        problem = describe(program, inputs[0], inputs[1], inputs[2:], outputs)
        given = [out is not None and not out.is_meta for out in outs]
        self._check_aliases = AliasCheck(problem, inputs + outputs, given) if any(given) else None
        self.route = select_route(problem, self.device, self.config)

    @cached_property
    def _runner(self) -> Runner:
        gpu, arch = gpu_of(self.device), self.config.arch
        if arch and (gpu is None or gpu.capability != Gpu.named(arch).capability):
            raise ValueError(
                f"Config(arch={arch!r}) does not match the tensors' device, "
                f"{gpu.arch if gpu else self.device}. "
                "Only ef.explain can plan for another device: leave `arch` out."
            )
        return self.route.bind(self.device)

    def _allocate(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(self.shape, self._strides, dtype=dtype, device=self.device)

    def __call__(
        self,
        tensors: list[torch.Tensor],
        numbers: Sequence[Any],
        outs: Sequence[torch.Tensor | None] = (),
    ) -> list[torch.Tensor]:
        if not outs:
            results = [*map(self._allocate, self.dtypes)]
            self._runner(tensors + results, numbers)
            return results

        results = [
            self._allocate(dtype) if out is None else out
            for out, dtype in zip(outs, self.dtypes, strict=True)
        ]
        if self._check_aliases:
            self._check_aliases(tensors + results)
        self._runner(tensors + results, numbers)
        # Autograd must learn of the write, in case it has saved one of these tensors.
        torch.autograd.graph.increment_version(results)
        return results
