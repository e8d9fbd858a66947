"""Fit the planner's cost model to timings. Fit it again after any change to the kernel's speed.

    python tools/fit_cost_model.py measure h100.json --seed 1   # ten minutes on each kind of GPU
    python tools/fit_cost_model.py fit h100.json h200.json

`fit` prints the rates for `plan/search/cost_model.py`, and how much slower the planner's choices
are than the best launches in each file. The shapes are random, so that the model is not fitted to
the benchmarks' shapes.
"""

import functools
import itertools
import json
import math
import random
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import typer

import epifuse as ef
from epifuse.api.recorders import unbound_call
from epifuse.arch import HOPPER, Gpu, gpu_of
from epifuse.bench.gemm.dense import bias_residual
from epifuse.bench.operands import bias_gelu, in_turn
from epifuse.plan.search import planner
from epifuse.plan.search.cost_features import Features, features_of, stacked
from epifuse.plan.search.cost_model import RATES, Rates, cycles_of
from epifuse.runtime import nvrtc
from epifuse.runtime.timing import Benchmark

app = typer.Typer(add_completion=False)
TIMED_PER_CASE = 18
KINDS = ["plain", "GELU", "plain", "residual", "plain", "B transposed"]
_ROTATED_BYTES, _MOST_ROTATED_ROWS = 2**27, 750
_REGIME_WEIGHTS = {"burst": 2, "sustained": 1}  # a real step is nearer to a rested card


def _gelu_and_residual(acc: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> Any:
    return torch.nn.functional.gelu(acc + bias + residual)


class Case(NamedTuple):
    """One matmul to time. `kind` names its epilogue or its operands' layout."""

    batch: int
    m: int
    n: int
    k: int
    kind: str

    def arguments(self, device: str) -> tuple[Any, ...]:
        make = partial(torch.randn, device=device, dtype=torch.bfloat16)
        batch, m, n, k, kind = self
        a = make(batch, k, m).mT if kind == "both transposed" else make(batch, m, k)
        b = make(batch, k, n) if "transposed" in kind else make(batch, n, k).mT
        if "residual" in kind:
            return (
                a,
                b,
                bias_residual if kind == "residual" else _gelu_and_residual,
                make(n),
                make(batch, m, n),
            )
        return (a, b, bias_gelu, make(n)) if kind == "GELU" else (a, b)

    def route(self, config: ef.Config) -> Any:
        return unbound_call(*self.arguments("meta"), config=config).route

    @functools.cache  # noqa: B019
    def launches(self, gpu: Gpu) -> dict[str, tuple[ef.Config, Features]]:
        """Return every launch's config and cost features by name, the most promising first."""
        config = ef.Config(arch=gpu.arch)
        problem = self.route(config).problem
        return {
            name_of(choice): (
                choice.config(config, gpu),
                *features_of(choice.spec, [(problem.extent, choice.grid)], gpu),
            )
            for choice in planner.every_choice(problem, config, gpu)
        }

    def likeliest(self, gpu: Gpu) -> dict[str, ef.Config]:
        """Return the configs to time: the planner's choice, then the most promising others.

        No kernel appears with more than two split-K factors.
        """
        launches = self.launches(gpu)
        names = [self.pick(gpu)]
        for name in launches:
            if sum(other.split()[0] == name.split()[0] for other in names) < 2:
                names.append(name)
        return {name: launches[name][0] for name in list(dict.fromkeys(names))[:TIMED_PER_CASE]}

    def pick(self, gpu: Gpu) -> str:
        """Return the name of the launch that the planner chooses."""
        config = ef.Config(arch=gpu.arch)
        return name_of(planner.plan_gemm(self.route(config).problem, config, gpu))


def name_of(choice: planner.Choice) -> str:
    """Return a launch's key in the timing files, such as "128x256c21 1".

    The key has the tile, "c" (cooperative) or "p" (ping-pong), the cluster's shape, "s" if the
    operands are swapped, the split-K mode if any, and the split-K factor.
    """
    m, n, pingpong, down, across, swapped, _ = choice.spec.tiling
    split = choice.spec.schedule.split or ""
    mode = ("p" if pingpong else "c") + f"{down}{across}" + ("s" if swapped else "")
    return f"{m}x{n}{mode}{split} {choice.grid.slices}"


def cases(seed: int) -> Iterator[Case]:
    """Yield random cases: each range of M, training, long K, costly epilogues, and batches."""
    rng, kinds = random.Random(f"fit {seed}"), itertools.cycle(KINDS)

    def size(least: int, most: int, step: int = 64) -> int:
        return math.ceil(least * (most / least) ** rng.random() / step) * step

    for _ in range(12):
        for most_rows in (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384):
            m = size(max(most_rows // 2, 1), most_rows, 1) if most_rows > 32 else size(1, 32, 1)
            n, k = (rng.choice([size(512, 16384), 64 * rng.randint(8, 256)]) for _ in "nk")
            yield Case(1, m, n, min(k, 2**32 // (m * n) * 64), next(kinds))
        for _ in range(4):
            yield Case(1, size(130, 750, 1), size(2048, 16384), size(1024, 16384), next(kinds))
        # The three matmuls of a layer in training.
        tokens, outputs, inputs = size(2048, 16384, 1), size(768, 12288, 256), size(768, 8192, 256)
        yield Case(1, tokens, outputs, inputs, "plain")
        yield Case(1, tokens, inputs, outputs, "B transposed")
        yield Case(1, outputs, inputs, tokens, "both transposed")
        yield Case(1, size(128, 2048), size(128, 2048), size(8192, 131072), "both transposed")
        for kind in ("GELU", "GELU and residual"):
            yield Case(1, size(3000, 20000, 1), size(1024, 8192), size(256, 1536), kind)
        yield Case(size(4, 96, 1), size(128, 2048), size(64, 1024), size(128, 2048), "B transposed")


@app.command()
def build(seed: int = 0, bytes_per_ns: int = HOPPER.default_memory_bytes_per_ns) -> None:
    """Fill the kernel cache for `measure`, in parallel. This needs no GPU."""
    gpu = Gpu.of(HOPPER.capability, memory_bytes_per_ns=bytes_per_ns)
    routes = (case.route(config) for case in cases(seed) for config in case.likeliest(gpu).values())
    nvrtc.build_all(source for route in routes for source in route.sources)


@app.command()
def measure(path: Path, seed: int = 0) -> None:
    """Time the most promising launches and cuBLAS, on a rested card and on a hot one.

    Weights that would stay in L2 are rotated.
    """
    gpu = gpu_of(torch.device("cuda", 0))
    with path.open("w") as lines:
        print(json.dumps([gpu.capability, gpu.sm_count, gpu.memory_bytes_per_ns]), file=lines)
        for case in cases(seed):
            a, b, *rest = case.arguments("cuda")
            copies = min(_ROTATED_BYTES // b.nbytes, 32) if case.m <= _MOST_ROTATED_ROWS else 0
            weights = [b, *(b.clone() for _ in range(copies))]
            calls = {
                name: in_turn(partial(ef.matmul, config=config), a, weights, *rest)
                for name, config in case.likeliest(gpu).items()
            }
            calls["cuBLAS"] = in_turn(torch.matmul, a, weights)
            benchmark, is_large = Benchmark(calls, replay_ms=1), case.m > _MOST_ROTATED_ROWS
            regimes = {
                "burst": benchmark.bursts(rounds=3, rest_s=0.005),
                "sustained": benchmark.sustained(rounds=5, heat_s=0.7 if is_large else 0),
            }
            rounded = {
                regime: {name: round(time_us, 2) for name, time_us in times.items()}
                for regime, times in regimes.items()
            }
            print(json.dumps([case, rounded], separators=(",", ":")), file=lines, flush=True)


class Timed(NamedTuple):
    """The measured times of one case's launches in one regime, by name."""

    gpu: Gpu
    case: Case
    regime: str
    cublas_us: float
    times_us: dict[str, float]


def read(path: Path) -> list[Timed]:
    """Read a file that `measure` wrote, dropping launches that the planner no longer offers."""
    gpu_fields, *records = map(json.loads, path.read_text().splitlines())
    timings = []
    for fields, regimes in records:
        gpu, case = Gpu.of(*gpu_fields), Case(*fields)
        for regime, times in regimes.items():
            known = {name: time_us for name, time_us in times.items() if name in case.launches(gpu)}
            timings.append(Timed(gpu, case, regime, times["cuBLAS"], known))
    return timings


def fitted_rates(timings: list[Timed]) -> Rates:
    """Fit the cost model's rates to `timings` by least squares, from the current rates."""
    from scipy.optimize import least_squares

    loads = stacked(
        [timed.case.launches(timed.gpu)[n][1] for timed in timings for n in timed.times_us]
    )
    measured = np.log([time_us for timed in timings for time_us in timed.times_us.values()])
    counts = [len(timed.times_us) for timed in timings]
    starts, start = np.cumsum([0, *counts[:-1]]), np.log(RATES)
    regime_weights = np.repeat([_REGIME_WEIGHTS[timed.regime] for timed in timings], counts)

    def by_case(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
        return np.repeat(reduce.reduceat(values, starts), counts)

    def errors(logs: np.ndarray) -> np.ndarray:
        """Return the residuals, given the logarithms of the rates.

        Only the order within a case matters, most of all among its fastest launches. So each case
        has a free offset, and slow launches have small weights.
        """
        estimated = np.log(cycles_of(loads, Rates(*np.exp(logs))))
        behind = (log_times - by_case(np.minimum, log_times) for log_times in (measured, estimated))
        weights, ratios = np.exp(-5 * np.minimum(*behind)), estimated - measured
        offsets = by_case(np.add, weights * ratios) / by_case(np.add, weights)
        # The second term keeps a rate at its current value if the timings do not constrain it.
        return np.concatenate(
            [regime_weights * weights * (ratios - offsets), 0.02 * (logs - start)]
        )

    solution = least_squares(errors, start, loss="soft_l1", f_scale=0.02, max_nfev=60)
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(solution.x)))


@app.command()
def fit(paths: list[Path]) -> None:
    """Print the rates that fit the timing files, and how well the current rates choose."""
    files = {path: read(path) for path in paths}
    print(fitted_rates([timed for timings in files.values() for timed in timings]))
    print("With the rates in plan/search/cost_model.py, and leaving out picks that were not timed:")
    for (path, timings), regime in itertools.product(files.items(), _REGIME_WEIGHTS):
        in_regime = (timed for timed in timings if timed.regime == regime)
        picks = ((timed.times_us, timed.case.pick(timed.gpu)) for timed in in_regime)
        losses = [times[pick] / min(times.values()) - 1 for times, pick in picks if pick in times]
        if losses:
            mean, worst = statistics.mean(losses), max(losses)
            print(f"{path}, {regime}: {len(losses)} picks lose {mean:.1%}, {worst:.1%} at worst")


if __name__ == "__main__":
    app()
