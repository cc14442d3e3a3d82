"""A small DLRM-style click model on generated data, trained with PyTorch's bags and with opgen's."""

import copy

import torch
from torch import Tensor, nn

import opgen.torch
from comparison import DEVICE, compare

TABLES, ROWS, WIDTH, BATCH, BAG, STEPS = (
    (8, 200_000, 64, 16384, 24, 100) if DEVICE == "cuda" else (2, 500, 16, 256, 4, 30)
)
DENSE_FEATURES = 13

Bags = list[tuple[Tensor, Tensor]]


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

    def embeddings(model: Recommender) -> object:
        return torch.autograd.grad(model.pooled(batches[0][1]), list(model.tables.parameters()), dy)

    compare(
        {"PyTorch": plain, "opgen": opgen.torch.accelerate(copy.deepcopy(plain))}, loss_at, embeddings, STEPS, 0.005
    )


if __name__ == "__main__":
    main()
