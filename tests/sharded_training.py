"""Trains one model on several numbers of ranks in turn, through checkpoints, and beside that in one process."""

import contextlib
import datetime
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn

import opgen.torch
from opgen import ops
from torch_helpers import TABLES, random_bags

STEPS = 3


class Model(nn.Module):
    def __init__(self, device, **sharding):
        super().__init__()
        self.tables = opgen.torch.EmbeddingBagCollection(TABLES, ops.rowwise_adagrad, mode="mean", lr=0.1, **sharding)
        self.bag, self.words = (
            opgen.torch.EmbeddingBag(TABLES[0][0], 1),
            opgen.torch.Embedding(9, 1, sparse=device == "cpu"),
        )
        self.head = nn.Linear(sum(width for _, width in TABLES), 1)
        self.to(device)
        self.dense = torch.optim.SGD(self.parameters(), 0.1)

    def forward(self, bags):
        return (self.head(self.tables(bags)) + self.bag(*bags[0]) + self.words(bags[0][1] % 9)).sin().mean()

    def step(self):
        self.dense.step()
        self.dense.zero_grad()
        self.tables.optimizer.step()


def batch(phase, step, rank, device):
    bags = random_bags(100 * phase + 10 * step + rank, 4 + rank, device)
    # In one step, the tables of one width have no entries on any rank.
    return [
        (at[:0], offsets * 0) if step == 1 and number % 2 else (at, offsets)
        for number, (at, offsets) in enumerate(bags)
    ]


def train_on_rank(folder, device, counts, phase, rank):
    torch.set_num_threads(1)
    dist.init_process_group(
        {"cpu": "gloo", "cuda": "nccl"}[device],
        f"file://{folder}/meeting{phase}",
        datetime.timedelta(seconds=120),
        counts[phase],
        rank,
    )
    torch.manual_seed(0)
    model, alone = Model(device), Model(device, process_group=False)
    if phase == 0:
        model.load_state_dict(alone.state_dict())
    else:
        checkpoint.load(stored := model.state_dict(), checkpoint_id=f"{folder}/{phase - 1}")
        model.load_state_dict(stored)
        alone.load_state_dict(torch.load(f"{folder}/alone{phase - 1}"))
    parallel = nn.parallel.DistributedDataParallel(model)

    for fault, error, text in (("index", IndexError, "table 1: indices"), ("count", ValueError, "but bags for 1")):
        bags = batch(phase, 0, rank, device)
        if rank == counts[phase] - 1:
            bags[1][0][0] = 10**6
            del bags[1 if fault == "count" else len(bags) :]
        with pytest.raises(error, match=f"rank {counts[phase] - 1}.*{text}"), opgen.deferred_checks():
            model.tables(bags)

    if counts[phase] > 1:
        shared = [opgen.torch.EmbeddingBagCollection([(6, 1)]).state_dict()]
        dist.broadcast_object_list(received := shared.copy(), 0)
        with pytest.raises(RuntimeError, match="another rank's shard") if rank else contextlib.nullcontext():
            opgen.torch.EmbeddingBagCollection([(6, 1)]).load_state_dict(received[0])
        with pytest.raises(ValueError, match="disagree"):
            opgen.torch.EmbeddingBagCollection([(6 + rank, 1)])([torch.tensor([[1]])])

    for step in range(STEPS):
        parallel(batch(phase, step, rank, device)).backward()
        model.step()
        (sum(alone(batch(phase, step, each, device)) for each in range(counts[phase])) / counts[phase]).backward()
        alone.step()
    whole = {
        key: value.full_tensor() if hasattr(value, "full_tensor") else value
        for key, value in model.state_dict().items()
    }
    torch.testing.assert_close(whole, dict(alone.state_dict()))
    assert int(whole["tables.steps"]) == STEPS * (phase + 1)
    assert len(model.tables.weights[0]) <= -(-TABLES[0][0] // counts[phase])
    checkpoint.save(model.state_dict(), checkpoint_id=f"{folder}/{phase}")
    if rank == 0:
        torch.save(alone.state_dict(), f"{folder}/alone{phase}")
    dist.destroy_process_group()


def main(folder, device, counts):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    fork = multiprocessing.get_context("fork")
    for phase, count in enumerate(counts):
        ranks = [
            fork.Process(target=train_on_rank, args=(folder, device, counts, phase, rank)) for rank in range(count)
        ]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        assert [each.exitcode for each in ranks] == [0] * count
    print("done")
