"""Trains one model with PyTorch's layers and with opgen's, and prints the two side by side."""

import contextlib
import functools
from collections.abc import Callable

import torch

import opgen
from opgen.tools.timing import microseconds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# As opgen's host runtime has. More would make the times on a busy machine meaningless.
torch.set_num_threads(1)


def milliseconds(call: Callable[[], object]) -> float:
    device, seconds = (torch.cuda, 0.1) if DEVICE == "cuda" else (torch.cpu, 0)
    return microseconds(call, device.synchronize, seconds) / 1e3


def compare(
    models: dict[str, torch.nn.Module],
    loss_at: Callable[[torch.nn.Module, int], torch.Tensor],
    layer: Callable[[torch.nn.Module], object],
    steps: int,
    optimizers_of: Callable[[torch.nn.Module], list[torch.optim.Optimizer]],
) -> None:
    """`layer` runs the forward and backward pass of just the part that differs."""
    losses, times = {}, {}

    def train(model: torch.nn.Module, optimizers: list[torch.optim.Optimizer], number: int = 0) -> torch.Tensor:
        loss = loss_at(model, number)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    for name, model in models.items():
        step = functools.partial(train, model, optimizers_of(model))
        with opgen.deferred_checks():
            losses[name] = [step(number) for number in range(steps)]
        checks = {name: opgen.deferred_checks, f"{name}, default checks": contextlib.nullcontext}
        for label, context in checks.items() if name != "PyTorch" else [(name, contextlib.nullcontext)]:
            with context():
                times[label] = milliseconds(step), milliseconds(functools.partial(layer, model))

    print(f"{'loss at step':>26}", *(f"{name:>10}" for name in losses))
    for number in (*range(0, steps - 1, max(1, steps // 5)), steps - 1):
        print(f"{number:>26}", *(f"{each[number].item():10.5f}" for each in losses.values()))
    print(f"\n{f'ms on {DEVICE}':>26} {'step':>10} {'layer':>10}")
    for label, (step_time, layer_time) in times.items():
        print(f"{label:>26} {step_time:10.3f} {layer_time:10.3f}  {times['PyTorch'][1] / layer_time:.1f}x")
