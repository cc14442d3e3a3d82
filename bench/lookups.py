"""Lookups, bags and scatters: fixed cases with targets, and a random sweep."""

import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

import inputs
from opgen import ops
from races import Case, Problem, case

M = 10**6
# Rows, width, indices, dtype and spread; then the forward and backward targets.
LOOKUPS = [
    ((M, 128, 2**20, "f32", "uniform"), 370, 450),
    ((M, 128, 2**20, "f16", "zipf"), 115, 230),
    ((M, 32, 2**21, "f16", "uniform"), 108, 190),
    ((128256, 4096, 16384, "f16", "zipf"), 66, 410),
    ((50257, 768, 65536, "f16", "zipf"), 46, 95),
    ((100000, 128, 2**20, "f16", "same"), 92, 160),
    ((16, 256, 2**19, "f32", "uniform"), 172, 200),
    ((30000, 256, 512, "f32", "zipf"), 11, 16),
]
# Rows, width, bags, their length, dtype and spread.
BAGS = [
    ((10 * M, 128, 32768, 64, "f16", "uniform"), 190, 1000),
    ((M, 128, 32768, 64, "f16", "zipf"), 50, 200),
    ((M, 128, 32768, 16, "f32", "uniform"), 95, 250),
    ((M, 32, 131072, 16, "f16", "zipf"), 24, 140),
    ((M, 32, 131072, 16, "f32", "uniform"), 85, 190),
    ((M, 128, 1024, 16, "f32", "zipf"), 12, 180),
    ((M, 64, 32768, "ragged", "f32", "zipf"), 60, 140),
    ((M, 64, 16, 65536, "f32", "uniform"), 110, 160),
]


def share_read(indices: torch.Tensor, rows: int) -> float:
    return len(indices.unique()) / rows


def _cupy_table_gradient(dy: Any, weight: Any, at: Any) -> Any:
    import cupy

    gradient = cupy.zeros_like(weight)
    cupy.add.at(gradient, at, dy)
    return gradient


def embedding(rows: int, width: int, count: int, dtype: str, spread: str, kind: str = "") -> Problem:
    weight, at = inputs.normal(rows, width, dtype=dtype), inputs.indices(rows, count, spread)
    share = share_read(at, rows)
    if kind == "bias":
        arrays = [weight, at, inputs.normal(width, dtype=dtype)]
        return Problem(ops.embedding, arrays, lambda w, at, bias: F.embedding(at, w) + bias, {}, share)
    peers = {
        "forward": {"CuPy": lambda w, at: w.take(at, 0)},
        "backward": {"index_add_": lambda dy, w, at: torch.zeros_like(w).index_add_(0, at, dy)},
    }
    # CuPy's atomic float16 additions take seconds on a row that many indices share.
    if dtype == "f32" or spread == "uniform":
        peers["backward"]["CuPy"] = _cupy_table_gradient
    if kind == "into":
        total = torch.zeros_like(weight)
        peers = {"into": {"eager": lambda dy, w, at: total.index_add_(0, at, dy)}}
    return Problem(
        ops.embedding, [weight, at], lambda w, at: F.embedding(at, w), {}, share, {} if kind == "plain" else peers
    )


def bag(rows: int, width: int, count: int, length: int | str, dtype: str, spread: str, kind: str = "sum") -> Problem:
    at, offsets = inputs.bags(rows, count, length, spread)
    arrays = [inputs.normal(rows, width, dtype=dtype), at, offsets]
    arrays += [inputs.normal(len(at), dtype=dtype)] if kind == "weighted" else []
    options = {"weighted": {"mode": "sum"}, "padded": {"mode": "mean", "padding_idx": int(at[0])}}.get(
        kind, {"mode": kind}
    )

    def eager(weight: torch.Tensor, at: torch.Tensor, offsets: torch.Tensor, scale: Any = None) -> torch.Tensor:
        return F.embedding_bag(at, weight, offsets, per_sample_weights=scale, **options)

    return Problem(ops.embedding_bag, arrays, eager, options, share_read(at, rows))


def inner_gather(rows: int, width: int, count: int, dtype: str, spread: str) -> Problem:
    x, at = inputs.normal(width, rows, dtype=dtype), inputs.indices(rows, count, spread)
    return Problem(ops.gather, [x, at], lambda x, at: x.index_select(1, at), {"axis": 1}, share_read(at, rows))


def scatter(rows: int, width: int, count: int, dtype: str, spread: str, mode: str) -> Problem:
    x, source = inputs.normal(rows, width, dtype=dtype), inputs.normal(count, width, dtype=dtype)
    arrays = [x, inputs.indices(rows, count, spread), source]
    if mode == "add":
        return Problem(ops.index_add, arrays, lambda x, at, source: x.index_add(0, at, source))

    def eager(x: torch.Tensor, at: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return x.scatter_reduce(0, at[:, None].expand_as(source), source, mode)

    return Problem(ops.scatter_reduce, arrays, eager, {"mode": mode})


def label(*parts: object) -> str:
    return " ".join(map(str, parts))


def fixed(seed: int, largest: int) -> Iterator[Case]:
    for group, make, table in (("embedding", embedding, LOOKUPS), ("embedding_bag", bag, BAGS)):
        for sizes, forward, backward in table:
            targets = {"forward": forward, "backward": backward}
            yield case(group, label(*sizes), functools.partial(make, *sizes), targets, compiles=True)


def growth(seed: int, largest: int) -> Iterator[Case]:
    """Two table gradients, each also at ten times the size."""
    for times in (1, 10):
        sizes = (times * M // 2, 64, times * M, "f32", "zipf", "plain")
        yield case("growth", label("embedding", *sizes[:-1]), functools.partial(embedding, *sizes), ["backward"])
        sizes = (times * M // 2, 64, times * 32768, 32, "f16", "uniform")
        yield case("growth", label("bag", *sizes), functools.partial(bag, *sizes), ["backward"])


def sweep(seed: int, largest: int) -> Iterator[Case]:
    draw = random.Random(seed)
    kinds = [
        "plain",
        "bias",
        "into",
        "sum",
        "mean",
        "max",
        "weighted",
        "padded",
        "inner",
        "add",
        "scatter mean",
        "plain",
    ]
    for kind in itertools.islice(itertools.cycle(kinds), 60):
        width = draw.choice([1, 3, 17, 100, 1000, 8, 64, 128])
        count, rows = (min(int(10 ** draw.uniform(1, 7)), max(10, largest // width)) for _ in range(2))
        # PyTorch has no bfloat16 gradient for these two.
        dtype = draw.choice([each for each in inputs.DTYPES if each != "bf16" or kind not in ("weighted", "max")])
        spread = draw.choice(["uniform", "zipf", "sorted"])
        sizes: tuple[Any, ...] = (rows, width, count, dtype, spread)
        if kind in ("plain", "bias", "into"):
            name, make = f"embedding {kind}", functools.partial(embedding, *sizes, kind)
        elif kind == "inner":
            name, make = "gather inner", functools.partial(inner_gather, *sizes)
        elif kind in ("add", "scatter mean"):
            name, make = f"scatter {kind.split()[-1]}", functools.partial(scatter, *sizes, kind.split()[-1])
        else:
            length = draw.choice(["ragged", "ragged", 1, 5, 20, 200])
            sizes = (rows, width, -(-count // (31 if length == "ragged" else length)), length, dtype, spread)
            name, make = f"bag {kind}", functools.partial(bag, *sizes, kind)
        yield case("lookup sweep", label(name, *sizes), make, ["into"] if kind == "into" else ["forward", "backward"])
