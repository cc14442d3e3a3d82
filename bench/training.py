"""Whole SGD steps on embedding tables: forward, backward and update."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

import inputs
import opgen.torch
from lookups import BAGS, M, label
from opgen import ops
from races import OURS, Call, Case, Race, bytes_in, check

RATE = 2.0**-7


def pytorch_step(weights: Sequence[Tensor], bags: Sequence[tuple[Tensor, Tensor]], dy: Tensor, sparse: bool) -> Call:
    tables = [nn.EmbeddingBag.from_pretrained(each, freeze=False, mode="sum", sparse=sparse) for each in weights]
    optimizer = torch.optim.SGD([each.weight for each in tables], RATE)
    parts = [part.contiguous() for part in dy.chunk(len(tables), 1)]

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward([table(*own) for table, own in zip(tables, bags, strict=True)], parts)
        optimizer.step()

    return step


def races_of(
    tables: int, rows: int, width: int, count: int, length: int | str, dtype: str, spread: str, with_peers: bool
) -> Iterator[Race]:
    collection = opgen.torch.EmbeddingBagCollection(
        [(rows, width)] * tables, dtype=inputs.DTYPES[dtype], device=inputs.DEVICE, lr=RATE
    )
    bags = [inputs.bags(rows, count, length, spread) for _ in range(tables)]
    weight, dy, seeds = collection.weights[-1], inputs.normal(count, tables * width, dtype=dtype), itertools.count(1)

    given = [at[:, None] for at, _ in bags] if length == 1 else bags

    def by_module() -> None:
        collection(given).backward(dy)
        collection.optimizer.step()

    def by_functions() -> None:
        pullback = opgen.vjp(ops.embedding_bag, weight, *bags[0])[1]
        seed = 0 if dtype == "f32" else next(seeds)
        pullback(dy, update={"weight": functools.partial(ops.sgd, weight, lr=RATE, seed=seed)})

    steps = {"collection": by_module} | ({"vjp and update": by_functions} if tables == 1 else {})
    for step in steps.values():
        expected = weight.to(torch.float32, copy=True)
        pytorch_step([expected], bags[-1:], dy[:, -width:].float(), sparse=False)()
        step()
        touched = bags[-1][0].unique()
        check(weight[touched], expected[touched])
    kinds = {"eager": False, "eager, sparse": True} if with_peers else {}
    peers = {name: pytorch_step(collection.weights, bags, dy, sparse) for name, sparse in kinds.items()}
    size = 3 * sum(len(at.unique()) for at, _ in bags) * width * weight.itemsize + 2 * bytes_in([bags, dy])
    for name, step in steps.items():
        yield Race(name, {OURS: step}, peers, size)


def fixed(seed: int, largest: int) -> Iterator[Case]:
    for sizes in (BAGS[at][0] for at in (1, 2, 3, 5, 6, 7)):
        yield Case("SGD step", label(*sizes), functools.partial(races_of, 1, *sizes))
    sizes = M, 128, 8192, 1, "f32", "uniform"
    yield Case("SGD step, 26 tables", label(*sizes), functools.partial(races_of, 26, *sizes))
