"""`GraphReport`, in which `ef.explain` shows what the backend does with each matmul of a model."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from epifuse.routes.bind.report import Plan

_FRAME = re.compile(r'File "(?P<path>.+)", line (?P<line>\d+), in .*\n(?P<code>.*)')
# Frames in these folders only pass a call on, so the user's line is an earlier one.
_FORWARDING = ("/torch/", "/epifuse/")


@dataclass(frozen=True)
class MatmulReport:
    """One matmul of a graph, or several that share a kernel.

    Attributes:
        graph: "forward", "backward" or "inference".
        sizes: The M, N and K of each matmul, after any batch size.
        sources: The user's line for each matmul. A backward matmul has that of its forward one.
        fused: The operations that the kernel's epilogue computes.
        left: The operations that read the kernel's results and stay with Inductor, each with why.
        reason: Why the matmul itself stays with Inductor, or None if it runs as a fused kernel.
        speedup: The estimated speed of the fused kernel, relative to Inductor's for the same work.
        plan: The fused call's kernels, as for `ef.matmul`.
    """

    graph: str
    sizes: tuple[tuple[int, ...], ...]
    sources: tuple[str, ...]
    fused: tuple[str, ...] = ()
    left: tuple[tuple[str, str], ...] = ()
    reason: str | None = None
    speedup: float | None = None
    plan: Plan | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        sizes = " and ".join(" x ".join(map(str, each)) for each in self.sizes)
        lines = [f"{self.graph} {sizes}", *(f"  at     {source}" for source in self.sources)]
        if self.reason:
            lines.append(f"  left   the matmul, because {self.reason}")
        else:
            estimate = f" (estimated {self.speedup:.2f}x)" if self.speedup else ""
            lines.append(f"  fused  {', '.join(self.fused) or 'the matmul alone'}{estimate}")
        return "\n".join([*lines, *(f"  left   {op}, because {why}" for op, why in self.left)])


@dataclass(frozen=True)
class GraphReport:
    """What `torch.compile(model, backend="epifuse")` does with a model. Print it for a summary.

    Attributes:
        matmuls: An entry for each kernel that multiplies, in the order of the graphs.
    """

    matmuls: tuple[MatmulReport, ...]

    def __str__(self) -> str:
        total = sum(len(entry.sizes) for entry in self.matmuls)
        fused = [entry for entry in self.matmuls if entry.reason is None]
        count = sum(len(entry.sizes) for entry in fused)
        parts = [f"{count} of {total} matmuls run in {len(fused)} fused calls."]
        for entry, repeats in Counter(self.matmuls).items():  # a model's layers are alike
            title, rest = f"{entry}\n".split("\n", 1)
            parts.append(f"{title}{f', {repeats} times' if repeats > 1 else ''}\n{rest}".rstrip())
        return "\n\n".join(parts)


def users_lines(stack_traces: Iterable[str | None]) -> tuple[str, ...]:
    """Return the distinct innermost lines of `stack_traces` that are not PyTorch's own."""
    lines = []
    for stack_trace in filter(None, stack_traces):
        frames = [*_FRAME.finditer(stack_trace)]
        own = [f for f in frames if not any(folder in f["path"] for folder in _FORWARDING)]
        lines += [f"{f['path']}:{f['line']}: {f['code'].strip()}" for f in (own or frames)[-1:]]
    return tuple(dict.fromkeys(lines))
