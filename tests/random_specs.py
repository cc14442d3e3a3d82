"""Random well-typed specs, each with the result that NumPy itself gives for its formulas."""

import random

import numpy as np

from opgen.spec import reader
from opgen.testing.calls import VIEWS, Call

MODES = ("sum", "mean", "max", "min", "prod")


def _reduced(x, mode, axis=None, keepdims=False, where=True):
    where = np.broadcast_to(where, x.shape)
    options = {"axis": axis, "keepdims": keepdims, "where": where}
    count = np.sum(where, axis, keepdims=keepdims)
    if mode == "mean":
        return np.sum(x, **options) / np.maximum(count, 1)
    if mode in ("max", "min"):
        return np.where(count > 0, getattr(np, mode)(x, initial=np.inf * (1 if mode == "min" else -1), **options), 0)
    return getattr(np, mode)(x, **options)


def _scatter_reduce(values, indices, size, mode, where=True):
    where = np.broadcast_to(where, values.shape)
    return np.stack([_reduced(values[indices == row], mode, 0, where=where[indices == row]) for row in range(size)])


def _segment_ids(offsets, count):
    return np.searchsorted(offsets, np.arange(count), "right") - 1


NUMPY = {
    **{
        name: getattr(np, name)
        for name in ["tanh", "sin", "exp", "abs", "where", "maximum", "clip", "floor", "take", "argmax", "arange"]
    },
    **{
        name: getattr(np, name)
        for name in ["concatenate", "stack", "roll", "transpose", "take_along_axis", "int64", "float64"]
    },
    "stop_gradient": lambda x: x,
    "reduce": _reduced,
    "scatter_reduce": _scatter_reduce,
    "segment_ids": _segment_ids,
    "segment_reduce": lambda values, offsets, mode, where=True: _scatter_reduce(
        values, _segment_ids(offsets, len(values)), len(offsets), mode, where
    ),
}


class RandomSpec:
    def __init__(self, seed, sizes=(1, 2, 3, 4, 8, 12, 35)):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.sizes = self.rng.sample(sizes, 3)
        self.inputs, self.values, self.lines, self.floats = {}, {}, [], []
        self.new_floats(self.shape(self.rng.randint(1, 3)))
        for _ in range(self.rng.randint(2, 7)):
            x = self.rng.choice(self.floats[-2:])
            steps = [self.unary, self.binary, self.binary, self.reduction, self.normalised]
            if self.values[x].ndim and self.values[x].size:
                steps += [self.sliced, self.reshaped, self.joined, self.lookup, self.scatter, self.segments]
            formula = self.rng.choice(steps)(x, self.values[x].shape)
            value = np.asarray(eval(formula, NUMPY | self.values))
            if value.size <= 60_000:
                self.floats.append(f"v{len(self.lines)}")
                self.values[self.floats[-1]] = value
                self.lines.append(f"{self.floats[-1]} = {formula}")
        computed = [name for name in self.floats if name not in self.inputs] or self.floats
        self.outputs = {f"y{at}": name for at, name in enumerate({computed[-1]: 0, self.rng.choice(computed): 0})}

    def text(self):
        lines = ["name: drawn", "inputs:", *(f"  {name}: {kind}" for name, kind in self.inputs.items())]
        lines += ["outputs:", *(f"  {name}: T" for name in self.outputs), "compute: |"]
        return "\n".join(
            lines + [f"  {line}" for line in self.lines] + [f"  {y} = {v}" for y, v in self.outputs.items()]
        )

    def call(self, dtype):
        values = {n: self.values[n].astype(dtype) if kind == "T" else self.values[n] for n, kind in self.inputs.items()}
        views = {name: self.rng.choice(list(VIEWS)) for name in values if self.rng.random() < 0.3}
        return Call(reader.read_text(self.text(), "drawn.yaml"), values, views)

    def shape(self, rank):
        return tuple(self.rng.choice(self.sizes) for _ in range(rank))

    def new_input(self, kind, value):
        name = f"in{len(self.inputs)}"
        self.inputs[name], self.values[name] = kind, np.asarray(value)
        return name

    def new_floats(self, shape):
        self.floats.append(self.new_input("T", self.data.standard_normal(shape)))
        return self.floats[-1]

    def new_indices(self, limit, shape):
        return self.new_input("index", self.data.integers(limit, size=shape))

    def partner(self, shape):
        """An array that broadcasts to `shape`."""
        fitting = [name for name in self.floats if self.values[name].shape in (shape, shape[1:], ())]
        if fitting and self.rng.random() < 0.6:
            return self.rng.choice(fitting)
        kept = shape[self.rng.randint(0, len(shape)) :]
        return self.new_floats(tuple(size if self.rng.random() < 0.7 else 1 for size in kept))

    def mask(self, shape):
        return f", where={self.partner(shape)} > -0.3" if self.rng.random() < 0.35 else ""

    def unary(self, x, shape):
        forms = ["tanh({})", "sin({}) * 2", "abs({})", "{} ** 2", "clip({}, -0.7, 0.9)", "exp(-abs({}))"]
        return self.rng.choice([*forms, "{0} - stop_gradient({0}) * 0.5", "floor({0} * 2.1) + {0}"]).format(x)

    def binary(self, x, shape):
        forms = ["{} + {}", "{} * {}", "{} - {}", "{} / (1 + {} ** 2)", "maximum({}, {})", "where({1} > 0.1, {0}, {1})"]
        return self.rng.choice(forms).format(x, self.partner(shape))

    def reduction(self, x, shape):
        axes = tuple(axis for axis in range(len(shape)) if self.rng.random() < 0.5)
        keepdims = self.rng.random() < 0.5
        return f"reduce({x}, {self.rng.choice(MODES)!r}, {axes or None}, keepdims={keepdims}{self.mask(shape)})"

    def normalised(self, x, shape):
        axis = self.rng.choice([-1, -1, 0]) if shape else None
        shifted = f"exp({x} - reduce({x}, 'max', {axis}, keepdims=True))"
        return self.rng.choice(
            [
                f"{x} - reduce({x}, {self.rng.choice(MODES)!r}, {axis}, keepdims=True)",
                f"{shifted} / reduce({shifted}, 'sum', {axis}, keepdims=True)",
                f"reduce({shifted} * {self.partner(shape)}, 'sum', {axis})",
            ]
        )

    def sliced(self, x, shape):
        forms = [":", ":", "1:", ":-1", "::2", "::-1", "-1::-2", "0", "-1", "None, :", "1:5", "4:"]
        return f"{x}[{', '.join(self.rng.choice(forms) for _ in shape)}]"

    def reshaped(self, x, shape):
        order = tuple(self.rng.sample(range(len(shape)), len(shape)))
        divisor = self.rng.choice([d for d in (1, 2, 3, 4, 8) if np.prod(shape) % d == 0])
        forms = [f"transpose({x}, {order})", f"{x}.T.reshape({x}.shape)", f"{x}.reshape(-1, {x}.shape[0])"]
        return self.rng.choice([*forms, f"{x}.reshape({divisor}, -1)", f"{x}.reshape(-1, {divisor})"])

    def joined(self, x, shape):
        axis = self.rng.randrange(len(shape))
        other = self.new_floats((*shape[:axis], self.rng.choice(self.sizes), *shape[axis + 1 :]))
        forms = [f"concatenate([{x}, {other}, -{x}], {axis})", f"stack([{x}, 2 * {x}], {self.rng.choice([axis, -1])})"]
        return self.rng.choice([*forms, f"{x} - roll({x}, {self.rng.choice([-2, 1, 9])}, {axis})"])

    def lookup(self, x, shape):
        axis, count = self.rng.randrange(len(shape)), self.rng.choice(self.sizes)
        kind = self.rng.randrange(6)
        if kind == 0:
            return f"take({x}, {self.new_indices(shape[axis], self.shape(self.rng.randint(0, 2)))}, {axis})"
        if kind == 1:
            indices = self.new_indices(shape[axis], (*shape[:axis], self.rng.choice([1, count]), *shape[axis + 1 :]))
            return f"take_along_axis({x}, {indices}, {axis})"
        if kind == 2:
            return f"take_along_axis({x}, argmax({x}, {axis}, keepdims=True), {axis})"
        if kind == 3 and len(shape) > 1:
            first = self.rng.choice([self.new_indices(shape[0], shape[:1]), f"arange({x}.shape[0])"])
            return f"{x}[{first}, {':, ' * (len(shape) - 2)}{self.new_indices(shape[-1], shape[:1])}]"
        return f"{x}[({self.new_indices(99, count)} * 7 - 50) % {x}.shape[0]]"

    def scatter(self, x, shape):
        size = self.rng.choice(self.sizes)
        indices = self.new_indices(size, shape[: self.rng.randint(1, len(shape))])
        return f"scatter_reduce({x}, {indices}, {size}, {self.rng.choice(MODES)!r}{self.mask(shape)})"

    def segments(self, x, shape):
        starts = np.sort(self.data.integers(shape[0] + 1, size=self.rng.choice(self.sizes)))
        offsets = self.new_input("offsets", np.concatenate([[0], starts[1:]]))
        reduced = f"segment_reduce({x}, {offsets}, {self.rng.choice(MODES)!r}{self.mask(shape)})"
        ids = f"segment_ids({offsets}, {x}.shape[0])"
        pooled = f"segment_reduce(exp({x} - segment_reduce({x}, {offsets}, 'max')[{ids}]) * {x}, {offsets}, 'sum')"
        return self.rng.choice([reduced, reduced, f"{x} * {reduced}[{ids}]", pooled])
