"""Fit the planner's cost model. Do it again after any change to the kernel's speed.

python tools/fit_cost_model.py measure h100.json      # on each kind of GPU, about a minute
python tools/fit_cost_model.py fit h100.json h200.json

`fit` prints the rates for `plan/cost.py` that suit the first file, and how much the planner's picks
then lose to the best tiling in each file.
"""

import functools
import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import typer

import epifuse as ef
from epifuse.bench.dense import SHAPES, bias_gelu, bias_residual
from epifuse.codegen.gemm import generate_gemm
from epifuse.ops.explain import unbound_call
from epifuse.plan import planner
from epifuse.plan.cost import RATES, Rates, estimate_cycles
from epifuse.plan.hardware import HOPPER, Gpu
from epifuse.plan.kernel import GemmSpec
from epifuse.plan.problem import Problem
from epifuse.plan.tiling import Tiling
from epifuse.runtime import compiler
from epifuse.runtime.race import Race

app = typer.Typer(add_completion=False)
GPU = Gpu(HOPPER)
RIVALS = [
    *(Tiling(128, n, True, 2, 1) for n in (208, 192, 176, 160, 128)),
    *(Tiling(128, n, True, 1, 2) for n in (192, 160, 144, 128, 96)),
    *(Tiling(128, n, False, 2, 1) for n in (256, 224, 192, 128)),
    *(Tiling(128, n, False, 1, 2) for n in (96, 64)),
    Tiling(256, 128, False, 1, 2),
    Tiling(192, 192, False, 1, 2),
    Tiling(64, 256, True, 2, 1),
    Tiling(64, 128, False, 2, 1),
    *(Tiling(128, n, False) for n in (128, 64)),
    *(Tiling(64, n, False) for n in (128, 64, 32)),
]
TIMED_PER_CASE = 13


class Case(NamedTuple):
    m: int
    n: int
    k: int
    kind: str

    def arguments(self, device: str) -> tuple[Any, ...]:
        make = partial(torch.randn, device=device, dtype=torch.bfloat16)
        m, n, k, kind = self
        a = make(k, m).T if kind == "both transposed" else make(m, k)
        b = make(k, n) if "transposed" in kind else make(n, k).T
        if kind == "residual":
            return a, b, bias_residual, make(n), make(m, n)
        return (a, b, bias_gelu, make(n)) if kind == "GELU" else (a, b)

    @functools.cache  # noqa: B019
    def specs(self) -> tuple[Problem, dict[Tiling, GemmSpec]]:
        route: Any = unbound_call(*self.arguments("meta"), config=ef.Config(arch=GPU.arch)).route
        tilings = tuple(dict.fromkeys([*planner.TILINGS, *RIVALS]))
        found = planner.fitted(route.spec.demand, route.spec.epilogue, tilings)
        return route.problem, {spec.tiling: spec for spec in found}

    def ranked(self, rates: Rates = RATES) -> list[GemmSpec]:
        problem, specs = self.specs()
        return sorted(specs.values(), key=lambda spec: estimate_cycles(spec, problem, GPU, rates))


def cases(seed: int) -> Iterator[Case]:
    kinds = ["plain", "GELU", "residual", "B transposed", "both transposed"]
    yield from (Case(*shape, kind) for shape in SHAPES for kind in kinds)
    rng = random.Random(seed)
    for index in range(80):
        steps = (rng.choice([8, 128]), rng.choice([64, 256]), 64)
        ranges = ((7, 14), (9, 13.8), (8, 13))
        m, n, k = (
            math.ceil(2 ** rng.uniform(*powers) / step) * step
            for powers, step in zip(ranges, steps, strict=True)
        )
        yield Case(m, n, k, kinds[index % len(kinds)])


def _config(tiling: Tiling) -> ef.Config:
    consumers: Any = "pingpong" if tiling.pingpong else "cooperative"
    return ef.Config(tile=tiling[:2], cluster=tiling[3:], consumers=consumers)


@app.command()
def build(seed: int = 0) -> None:
    """Fill the kernel cache for `measure`. This needs no GPU."""
    specs = {spec for case in cases(seed) for spec in case.ranked()[:TIMED_PER_CASE]}
    with ThreadPoolExecutor() as pool:
        list(pool.map(compiler.build, map(generate_gemm, specs)))


@app.command()
def measure(path: Path, seed: int = 0) -> None:
    """Time the likeliest tilings beside cuBLAS, on the benchmark's shapes and on random ones."""
    build(seed)
    heater = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    with path.open("w") as lines:
        for index, case in enumerate(cases(seed)):
            arguments = case.arguments("cuda")
            out = arguments[-1] if case.kind == "residual" else heater.new_empty(case.m, case.n)
            calls: dict[Any, Callable[[], object]] = {
                spec.tiling: partial(ef.matmul, *arguments, out=out, config=_config(spec.tiling))
                for spec in case.ranked()[:TIMED_PER_CASE]
            }
            calls[None] = partial(torch.mm, *arguments[:2], out=out)
            times = Race(calls).sustained(rounds=7, heat_s=0.1 if index else 1.0)
            record = [case, times.pop(None), [[*key, round(us, 2)] for key, us in times.items()]]
            print(json.dumps(record), file=lines, flush=True)


Timings = list[tuple[Case, float, dict[Tiling, float]]]


def _read(paths: list[Path]) -> Timings:
    records = (json.loads(line) for path in paths for line in path.read_text().splitlines())
    return [
        (Case(*case), cublas_us, {Tiling(*row[:-1]): row[-1] for row in rows})
        for case, cublas_us, rows in records
    ]


def _errors(timings: Timings, rates: Rates) -> list[float]:
    """Only the order within a case matters, and most of all among its fastest tilings."""
    errors = []
    for case, _, times in timings:
        problem, specs = case.specs()
        measured = np.array(list(times.values()))
        estimated = np.array([estimate_cycles(specs[key], problem, GPU, rates) for key in times])
        nearness = np.maximum(measured.min() / measured, estimated.min() / estimated)
        ratios, weights = np.log(estimated / measured), nearness**6
        errors += list(weights * (ratios - np.average(ratios, weights=weights)))
    return errors


@app.command()
def fit(paths: list[Path]) -> None:
    from scipy.optimize import least_squares

    timings, start = _read(paths[:1]), np.log(RATES)
    found = least_squares(
        # The second part holds still any rate that the timings say nothing of.
        lambda logs: [*_errors(timings, Rates(*np.exp(logs))), *0.02 * (logs - start)],
        start,
        loss="soft_l1",
        f_scale=0.02,
        max_nfev=30,
    )
    rates = Rates(*(float(f"{rate:.3g}") for rate in np.exp(found.x)))
    print(rates)
    for path in paths:
        losses = []
        for case, _, times in _read([path]):
            usual = (spec.tiling for spec in case.ranked(rates) if spec.tiling in planner.TILINGS)
            pick = next((tiling for tiling in usual if tiling in times), None)
            losses.append(times.get(pick, max(times.values())) / min(times.values()) - 1)
        print(f"{path}: picks lose {statistics.mean(losses):.1%}, and {max(losses):.1%} at worst")


if __name__ == "__main__":
    app()
