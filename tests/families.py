"""Kernel families: the tilings, layouts and kinds of epilogue that are built and run."""

import torch
import torch.nn.functional as F

from epifuse.plan.planner import TILINGS


def options(m, n, consumers, cluster=(1, 1), stages=None):
    return {"tile": (m, n), "consumers": consumers, "cluster": cluster, "stages": stages}


PLANNED = [
    options(t.m, t.n, "pingpong" if t.pingpong else "cooperative", (t.cluster_m, t.cluster_n))
    for t in TILINGS
]
BY_REQUEST = [
    options(64, 16, "cooperative", stages=2),
    options(64, 256, "pingpong", (1, 2)),
    options(64, 96, "pingpong", (4, 1), stages=3),
    options(128, 176, "pingpong", (2, 2)),
    options(128, 48, "cooperative", (1, 4)),
    options(192, 160, "cooperative", (1, 2)),
    options(256, 112, "cooperative", (2, 1)),
]

# The epilogue, and the shapes of its arguments for an M by N product.
EPILOGUES = {
    "plain": (None, lambda m, n: []),
    "bias_gelu": (lambda acc, bias: F.gelu(acc + bias, approximate="tanh"), lambda m, n: [(n,)]),
    "residual": (lambda acc, bias, residual: acc + bias + residual, lambda m, n: [(n,), (m, n)]),
    "everything": (
        lambda acc, s, row, col, full: (
            (z := acc * s * row + col),
            F.silu(z) * full,
            z.float(),
            z > 0,
        ),
        lambda m, n: [(), (m, 1), (n,), (m, n)],
    ),
    "heavy": (lambda acc: torch.erf(acc) * F.softplus(acc), lambda m, n: []),
}


def label(choice):
    return "{}x{}-{}-{}x{}".format(*choice["tile"], choice["consumers"], *choice["cluster"])


def operands(make, m, n, k, majors):
    a = make(m, k) if majors[0] == "K" else make(k, m).T
    return a, make(n, k).T if majors[1] == "K" else make(k, n)
