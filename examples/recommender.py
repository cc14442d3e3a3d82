"""A small DLRM-style click model on generated data, trained with PyTorch's bags, with opgen's in their place, and with
a collection whose optimizer runs inside the backward pass."""

import copy
import functools

import torch
from torch import Tensor, nn

import opgen.ops
import opgen.torch
from comparison import DEVICE, compare

TABLES, ROWS, WIDTH, BATCH, BAG, STEPS = (
    (8, 200_000, 64, 16384, 24, 100) if DEVICE == "cuda" else (2, 500, 16, 256, 4, 30)
)
DENSE_FEATURES = 13
TABLE_RATE, TABLE_EPS = 0.02, 1e-7

type Bags = list[tuple[Tensor, Tensor]]


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(ROWS, WIDTH, mode="sum") for _ in range(TABLES))
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.01)
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.top = nn.Sequential(nn.Linear(WIDTH + (TABLES + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1))

    def pooled(self, bags: Bags) -> list[Tensor]:
        return [table(indices, offsets) for table, (indices, offsets) in zip(self.tables, bags, strict=True)]

    def forward(self, dense: Tensor, bags: Bags) -> Tensor:
        vectors = torch.stack([self.bottom(dense), *self.pooled(bags)], 1)
        interactions = (vectors @ vectors.mT).flatten(1)
        return self.top(torch.cat([vectors[:, 0], interactions], 1))[:, 0]


class FusedRecommender(Recommender):
    def __init__(self, plain: Recommender) -> None:
        nn.Module.__init__(self)
        self.bottom, self.top = copy.deepcopy(plain.bottom), copy.deepcopy(plain.top)
        self.tables = opgen.torch.EmbeddingBagCollection(
            [(ROWS, WIDTH)] * TABLES, opgen.ops.adagrad, device=DEVICE, lr=TABLE_RATE, eps=TABLE_EPS
        )
        for weight, table in zip(self.tables.weights, plain.tables, strict=True):
            weight.copy_(table.weight.detach())

    def pooled(self, bags: Bags) -> list[Tensor]:
        return list(self.tables(bags).split(WIDTH, 1))


def make_batch(appeal: Tensor) -> tuple[Tensor, Bags, Tensor]:
    """Popular items are drawn more often, and a click depends on the hidden `appeal` of those drawn."""
    dense, bags = torch.randn(BATCH, DENSE_FEATURES), []
    score = dense[:, 0].clone()
    for table_appeal in appeal:
        lengths = torch.randint(1, 2 * BAG, (BATCH,))
        indices = (ROWS ** torch.rand(int(lengths.sum()))).long() - 1
        score += torch.segment_reduce(table_appeal[indices], "mean", lengths=lengths)
        bags.append((indices, lengths.cumsum(0) - lengths))
    return dense, bags, torch.bernoulli(score.mul(2).sigmoid())


def main() -> None:
    torch.set_default_device(DEVICE)
    torch.manual_seed(0)
    appeal = torch.randn(TABLES, ROWS)
    batches = [make_batch(appeal) for _ in range(STEPS)]
    plain, dy = Recommender(), [torch.randn(BATCH, WIDTH)] * TABLES
    torch.set_default_device(None)

    def loss_at(model: nn.Module, step: int) -> Tensor:
        dense, bags, clicks = batches[step]
        return nn.functional.binary_cross_entropy_with_logits(model(dense, bags), clicks)

    weights_of = functools.cache(lambda model: list(model.tables.parameters()))

    def embeddings(model: Recommender) -> None:
        pooled = model.pooled(batches[0][1])
        if isinstance(model, FusedRecommender):
            # Its backward pass runs inside the step, so this time includes the update.
            torch.autograd.backward(pooled, dy)
            model.tables.optimizer.step()
        else:
            torch.autograd.grad(pooled, weights_of(model), dy)

    def optimizers_of(model: Recommender) -> list[torch.optim.Optimizer]:
        dense = torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], 0.005, fused=DEVICE == "cuda")
        if isinstance(model, FusedRecommender):
            return [dense, model.tables.optimizer]
        return [dense, torch.optim.Adagrad(model.tables.parameters(), TABLE_RATE, eps=TABLE_EPS)]

    models = {
        "PyTorch": plain,
        "opgen": opgen.torch.accelerate(copy.deepcopy(plain)),
        "collection": FusedRecommender(plain),
    }
    compare(models, loss_at, embeddings, STEPS, optimizers_of)


if __name__ == "__main__":
    main()
