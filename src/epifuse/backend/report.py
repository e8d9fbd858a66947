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
        in_fp8: Whether `precision="fp8"` runs the matmul in fp8.
        why_not_fp8: Why it does not, if that precision was asked for.
    """

    graph: str
    sizes: tuple[tuple[int, ...], ...]
    sources: tuple[str, ...]
    fused: tuple[str, ...] = ()
    left: tuple[tuple[str, str], ...] = ()
    reason: str | None = None
    speedup: float | None = None
    plan: Plan | None = field(default=None, compare=False, repr=False)
    in_fp8: bool = False
    why_not_fp8: str | None = None

    def __str__(self) -> str:
        title = f"{self.graph} {_sizes_text(self.sizes)}{', in fp8' if self.in_fp8 else ''}"
        lines = [title, *(f"  at     {source}" for source in self.sources)]
        if self.why_not_fp8:
            lines.append(f"  not    in fp8, because {self.why_not_fp8}")
        if self.reason:
            lines.append(f"  left   the matmul, because {self.reason}")
        else:
            estimate = f" (estimated {self.speedup:.2f}x)" if self.speedup else ""
            lines.append(f"  fused  {', '.join(self.fused) or 'the matmul alone'}{estimate}")
        return "\n".join([*lines, *(f"  left   {op}, because {why}" for op, why in self.left)])


@dataclass(frozen=True)
class QuantizerReport:
    """A kernel that makes the fp8 copies which no matmul's epilogue stores.

    Attributes:
        graph: "forward", "backward" or "inference".
        sizes: The rows and columns of each matrix that it quantizes.
        sources: The user's line for the first matmul that reads each matrix.
        copies: The copies of each matrix: "by_rows", "by_squares" or "transposed".
        fused: The operations that the kernel computes first.
        plan: The call's kernels, as for `ef.matmul`.
    """

    graph: str
    sizes: tuple[tuple[int, ...], ...]
    sources: tuple[str, ...]
    copies: tuple[str, ...]
    fused: tuple[str, ...]
    plan: Plan = field(compare=False, repr=False)

    def __str__(self) -> str:
        title = f"{self.graph} quantizer of {_sizes_text(self.sizes)}"
        lines = [title, *(f"  at     {source}" for source in self.sources)]
        lines += [f"  fused  {', '.join(self.fused)}"] if self.fused else []
        return "\n".join([*lines, f"  stores {', '.join(self.copies)}"])


def _sizes_text(sizes: Iterable[Iterable[int]]) -> str:
    return " and ".join(" x ".join(map(str, each)) for each in sizes)


@dataclass(frozen=True)
class GraphReport:
    """What `torch.compile(model, backend="epifuse")` does with a model. Print it for a summary.

    Attributes:
        matmuls: An entry for each kernel that multiplies, in the order of the graphs.
        quantizers: With `precision="fp8"`, an entry for each kernel that only quantizes.
    """

    matmuls: tuple[MatmulReport, ...]
    quantizers: tuple[QuantizerReport, ...] = ()

    def __str__(self) -> str:
        total = sum(len(entry.sizes) for entry in self.matmuls)
        fused = [entry for entry in self.matmuls if entry.reason is None]
        count = sum(len(entry.sizes) for entry in fused)
        parts = [f"{count} of {total} matmuls run in {len(fused)} fused calls."]
        if in_fp8 := sum(len(entry.sizes) for entry in self.matmuls if entry.in_fp8):
            parts[0] += f" {in_fp8} run in fp8, with {len(self.quantizers)} standalone quantizers."
        alike = Counter[object]([*self.matmuls, *self.quantizers])  # as a model's layers are
        for entry, repeats in alike.items():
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
