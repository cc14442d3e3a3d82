"""A graph network that finds communities in a generated graph, with PyTorch's ops and with opgen's."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from comparison import DEVICE, compare
from opgen.ops import message_passing

NODES, EDGES, WIDTH, STEPS = (200_000, 3_000_000, 128, 60) if DEVICE == "cuda" else (400, 4000, 16, 30)
COMMUNITIES = 8


def pytorch_message_passing(x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, targets, x.index_select(0, sources) * weights[:, None])


class Network(nn.Module):
    def __init__(self, aggregate: Callable[..., Tensor]) -> None:
        super().__init__()
        self.aggregate = aggregate
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, COMMUNITIES)

    def forward(self, x: Tensor, *edges: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.aggregate(layer(x), *edges).relu()
        return self.head(x)


def make_graph() -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Most edges stay inside a community, and a node's own features are too noisy to tell which."""
    community = torch.arange(NODES) % COMMUNITIES
    sources, anywhere = torch.randint(NODES, (2, EDGES))
    targets = torch.where(torch.rand(EDGES) < 0.6, anywhere - anywhere % COMMUNITIES + community[sources], anywhere)
    weights = 1 / targets.bincount(minlength=NODES)[targets]
    features = torch.randn(NODES, WIDTH) + torch.randn(COMMUNITIES, WIDTH)[community] * WIDTH**-0.5
    return features, community, (sources, targets, weights)


def main() -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        features, community, edges = make_graph()
        plain = Network(pytorch_message_passing)
    fused = copy.deepcopy(plain)
    fused.aggregate = message_passing
    x = features.clone().requires_grad_()

    def loss_at(model: nn.Module, step: int) -> Tensor:
        return nn.functional.cross_entropy(model(features, *edges), community)

    def graph_layer(model: Network) -> object:
        return torch.autograd.grad(model.aggregate(x, *edges), x, features)

    def optimizers_of(model: nn.Module) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(model.parameters(), 0.01, fused=DEVICE == "cuda")]

    compare({"PyTorch": plain, "opgen": fused}, loss_at, graph_layer, STEPS, optimizers_of)


if __name__ == "__main__":
    main()
