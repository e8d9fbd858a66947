"""Seeded random functions of matmuls and glue, for the `torch.compile` backend.

They have views, aliases, writes in place, values with several users, broadcasts and square shapes.
Every step is smooth, so a rounding error stays small.
"""

import random

import torch
import torch.nn.functional as F

WIDTHS = (8, 16, 16, 32, 48)
UNARY = (torch.tanh, torch.sigmoid, F.gelu, F.silu, torch.neg, torch.sin, lambda x: x * 0.75)
BINARY = (torch.add, torch.add, torch.mul, torch.sub, lambda x, y: torch.add(x, y, alpha=0.5))


class RandomGraph:
    """A function of `inputs()`. Each of its values has the shape (batch, tokens, width)."""

    def __init__(self, seed):
        self._random = rng = random.Random(seed)
        # The first two are square, and so a row can be mistaken for a column.
        self.leading = rng.choice([(1, 16), (4, 4), (2, 16), (3, 8), (2, 12), (1, 1)])
        self._shapes = [lambda batch, tokens: (batch, tokens, 16)]
        self._widths, self._steps = [16], []
        makers = [
            *[self._linear] * 5,
            *[self._unary, self._binary, self._broadcast] * 2,
            *(self._gate, self._rotate, self._norm, self._heads, self._slice, self._join),
            *(self._flat, self._in_place, self._through_a_view, self._over_rows, self._cast),
            *(self._tail, self._bmm, self._transposed, self._roll),
        ]
        self._linear()
        for _ in range(rng.randint(4, 11)):
            rng.choice(makers)()
        count = len(self._widths)
        self._returned = sorted({count - 1, *rng.sample(range(1, count), 2)})
        self._views = [rng.choice([lambda x: x, lambda x: x, lambda x: x.mT]) for _ in range(3)]

    def inputs(self, leading=None):
        """Return bf16 inputs. The matrices are scaled so that a product keeps its size."""
        shapes = [shape(*(leading or self.leading)) for shape in self._shapes]
        scales = [shape[1] ** -0.5 if len(shape) == 2 else 1 for shape in shapes]
        return [
            (torch.randn(shape) * s).bfloat16() for shape, s in zip(shapes, scales, strict=True)
        ]

    def __call__(self, *inputs):
        values = [inputs[0] * 1]
        for step in self._steps:
            values.append(step(values, inputs))
        return [view(values[i]) for i, view in zip(self._returned, self._views, strict=False)]

    def _pick(self, width=None):
        """Return an earlier value, most often a recent one, and its width."""
        fitting = [i for i, own in enumerate(self._widths) if width in (None, own)]
        index = self._random.choice(fitting[-2:] * 3 + fitting)
        return index, self._widths[index]

    def _input(self, shape):
        self._shapes.append(shape if callable(shape) else lambda batch, tokens: shape)
        return len(self._shapes) - 1

    def _add(self, width, step):
        self._widths.append(width)
        self._steps.append(step)

    def _linear(self):
        (x, k), n = self._pick(), self._random.choice(WIDTHS)
        w, b = self._input((n, k)), self._random.random() < 0.5 and self._input((n,))
        self._add(n, lambda v, t: F.linear(v[x], t[w], t[b] if b else None))

    def _tail(self):
        (x, k), n = self._pick(), self._random.choice(WIDTHS)
        w, a, b = self._input((n, k)), self._input((2, k)), self._input((n, 2))
        self._add(n, lambda v, t: v[x] @ t[w].T + (v[x] @ t[a].T @ t[b].T) * 0.3)

    def _bmm(self):
        x, k = self._pick()
        w = self._input(lambda batch, tokens: (batch, k, 16))
        self._add(16, lambda v, t: v[x] @ t[w] / k**0.5)

    def _unary(self):
        (x, n), function = self._pick(), self._random.choice(UNARY)
        self._add(n, lambda v, t: function(v[x]))

    def _binary(self):
        (x, n), function = self._pick(), self._random.choice(BINARY)
        y, _ = self._pick(n)
        self._add(n, lambda v, t: function(v[x], v[y]))

    def _broadcast(self):
        (x, n), function = self._pick(), self._random.choice(BINARY)
        kept = [self._random.random() < 0.5 for _ in range(3)]
        y = self._input(
            lambda *leading: [size if k else 1 for size, k in zip((*leading, n), kept, strict=True)]
        )
        before = self._random.choice([torch.cos, lambda y: y, lambda y: y + 1])
        self._add(n, lambda v, t: function(v[x], before(t[y])))

    def _gate(self):
        x, n = self._pick()
        if n >= 16:
            self._add(n // 2, lambda v, t: F.silu(v[x][..., : n // 2]) * v[x].chunk(2, -1)[1])

    def _rotate(self):
        (x, n), interleaved = self._pick(), self._random.random() < 0.5
        angles = self._input(lambda batch, tokens: (1, tokens, 4))

        def step(v, t):
            heads = v[x].unflatten(-1, (-1, 4)).transpose(1, 2)
            if interleaved:
                turned = torch.stack([-heads[..., 1::2], heads[..., ::2]], -1).flatten(-2)
            else:
                turned = torch.cat([-heads[..., 2:], heads[..., :2]], -1)
            return (heads * t[angles].cos() + turned * t[angles].sin()).transpose(1, 2).flatten(2)

        self._add(n, step)

    def _norm(self):
        (x, n), norm = self._pick(), self._random.choice([F.layer_norm, F.rms_norm])
        gain = self._input((n,))
        self._add(n, lambda v, t: norm(v[x], (n,), t[gain], eps=0.5))

    def _heads(self):
        x, n = self._pick()
        self._add(n, lambda v, t: v[x].unflatten(-1, (-1, 4)).softmax(-1).flatten(-2))

    def _slice(self):
        x, n = self._pick()
        start = self._random.randrange(0, n - 4 + 1, 4)
        width = self._random.randrange(4, n - start + 1, 4)
        self._add(
            width - width % 8 or 4, lambda v, t: v[x][..., start:][..., : width - width % 8 or 4]
        )

    def _join(self):
        (x, n), (y, m) = self._pick(), self._pick()
        if (n + m) % 8 == 0:
            self._add(n + m, lambda v, t: torch.cat([v[x], v[y]], -1))

    def _flat(self):
        x, n = self._pick()
        y = self._input(lambda batch, tokens: (batch * tokens, 1))
        self._add(n, lambda v, t: (v[x].flatten(0, 1) * t[y]).view_as(v[x]))

    def _in_place(self):
        x, n = self._pick()
        y, _ = self._pick(n)
        self._add(n, lambda v, t: (v[x] + 0).mul_(0.5).add_(v[y]))

    def _through_a_view(self):
        x, n = self._pick()

        def step(v, t):
            copy = v[x].clone()
            copy[..., : n // 2].mul_(-2)
            copy[:, :1] += 1
            return copy

        self._add(n, step)

    def _over_rows(self):
        (x, n), dims = self._pick(), self._random.choice([(0, 1), (1,), (0,)])
        self._add(n, lambda v, t: v[x] + 0.5 * v[x].mean(dims, keepdim=True))

    def _cast(self):
        x, n = self._pick()
        wide = lambda x: x.to(torch.promote_types(x.dtype, torch.float32))  # noqa: E731
        self._add(n, lambda v, t: (wide(v[x]) * 1.1).to(v[x].dtype))

    def _transposed(self):
        x, n = self._pick()
        if self.leading[1] == n:
            self._add(n, lambda v, t: v[x] + v[x].mT if v[x].shape[1] == n else v[x])

    def _roll(self):
        (x, n), dim = self._pick(), self._random.choice([1, 2])
        self._add(n, lambda v, t: v[x] + v[x].roll(1, dim))
