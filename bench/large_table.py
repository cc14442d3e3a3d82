"""Trains a 40 GB table, and shows how much other memory that takes: `python bench/large_table.py`."""

import gc

import torch

import inputs
import opgen.torch
from opgen import ops
from timing import microseconds

ROWS, WIDTH, BAGS, LENGTH = 78_125_000, 128, 65536, 32


def train(optimizer: object) -> None:
    torch.cuda.reset_peak_memory_stats()
    collection = opgen.torch.EmbeddingBagCollection([(ROWS, WIDTH)], optimizer, device="cuda", lr=0.5)
    (weight,), (indices, offsets) = collection.weights, inputs.bags(ROWS - 1, BAGS, LENGTH, "uniform")
    indices[0] = ROWS - 1
    dy = torch.ones(BAGS, WIDTH, device="cuda")

    def step() -> None:
        collection([(indices, offsets)]).backward(dy)
        collection.optimizer.step()

    before = weight[-1].clone()
    step()
    torch.testing.assert_close(weight[-1], before - 0.5)
    with opgen.deferred_checks():
        time = microseconds(step)
    other = torch.cuda.max_memory_reserved() - weight.nbytes
    print(f"{optimizer.__name__}: {weight.nbytes / 1e9:.0f} GB, {other / 1e9:.2f} GB more, {time:.0f} us a step")


if __name__ == "__main__":
    for each in (ops.sgd, ops.rowwise_adagrad):
        train(each)
        gc.collect()
        torch.cuda.empty_cache()
