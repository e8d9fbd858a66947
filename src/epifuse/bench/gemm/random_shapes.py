"""The planner on shapes that its cost model was not fitted to."""

import random
from collections.abc import Callable
from functools import partial

import torch

import epifuse as ef
from epifuse.api.explain import unbound_call
from epifuse.bench.products import checked, label, normal
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.routes.fused import HopperRoute
from epifuse.runtime.timing import Benchmark

TITLE = "Speed relative to the peer, sustained. M x N x K"
SUMMARISED = True
FLAGS = ("--shape", "--tune")


def shapes(seed: int = 0, count: int = 100) -> list[Shape]:
    """M is log-uniform from 1 to 16,384. N and K are uniform multiples of 64 from 512 to there."""
    rng = random.Random(seed)
    return [
        (round(16384 ** rng.random()), 64 * rng.randint(8, 256), 64 * rng.randint(8, 256))
        for _ in range(count)
    ]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [partial(_measure, shape, options) for shape in options.shapes or shapes()]


def _measure(shape: Shape, options: Options) -> list[Measurement]:
    m, n, k = shape
    a, b = normal(options, m, k), normal(options, n, k, fan_in=k).T
    peers = {"cuBLAS": partial(torch.mm, a, b)}
    rival = {"tuned": checked(a, [b], _best_rival(a, b))} if options.tune else {}
    times = Benchmark({"ours": checked(a, [b]), **peers, **rival}).sustained(rounds=11, heat_s=0.3)
    # Tuning keeps the default if its best rival turns out slower.
    best = {"tuned": min(times["ours"], times["tuned"])} if rival else {}
    return [
        Measurement(label(shape), f"default / {peer}", times["ours"], (times | best)[peer])
        for peer in (*peers, *rival)
    ]


def _best_rival(a: torch.Tensor, b: torch.Tensor) -> ef.Config | None:
    """Of those that `ef.tune` tries. That would also remember it, and so change the default."""
    from epifuse.runtime.nvrtc import build_all  # cuda-bindings is absent where CUDA is

    route = unbound_call(a, b).route
    if not isinstance(route, HopperRoute):
        return None
    rivals = route.rivals()
    routes = (HopperRoute(route.problem, route.gpu, config, 0) for config in rivals)
    build_all(source for own in routes for source in own.sources)
    calls = {config: partial(ef.matmul, a, b, config=config) for config in rivals}
    times = Benchmark(calls, replay_ms=1).sustained(rounds=5, heat_s=0.1)
    return min(rivals, key=times.__getitem__)
