"""Trains one model with PyTorch's layers and with opgen's, and prints the two side by side."""

import contextlib
import statistics
import time
from collections.abc import Callable

import torch

import opgen

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def milliseconds(call: Callable[[], object], repeats: int) -> float:
    def loop() -> float:
        synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) / repeats * 1e3

    call()
    return statistics.median(loop() for _ in range(3))


def compare(
    models: dict[str, torch.nn.Module],
    loss_at: Callable[[torch.nn.Module, int], torch.Tensor],
    layer: Callable[[torch.nn.Module], object],
    steps: int,
    learning_rate: float,
) -> None:
    """`layer` runs the forward and backward pass of just the part that differs."""
    losses, times = {}, {}
    for name, model in models.items():
        optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=DEVICE == "cuda")

        def step(
            number: int = 0, model: torch.nn.Module = model, optimizer: torch.optim.Adam = optimizer
        ) -> torch.Tensor:
            optimizer.zero_grad()
            loss = loss_at(model, number)
            loss.backward()
            optimizer.step()
            return loss.detach()

        with opgen.deferred_checks():
            losses[name] = [step(number) for number in range(steps)]
        repeats = 20 if DEVICE == "cuda" else 1
        checks = {"opgen": opgen.deferred_checks, "opgen, default checks": contextlib.nullcontext}
        for label, context in checks.items() if name == "opgen" else [(name, contextlib.nullcontext)]:
            with context():
                times[label] = milliseconds(step, repeats), milliseconds(lambda model=model: layer(model), repeats)

    print(f"{'loss at step':>24}", *(f"{name:>10}" for name in losses))
    for number in (*range(0, steps - 1, max(1, steps // 5)), steps - 1):
        print(f"{number:>24}", *(f"{each[number].item():10.5f}" for each in losses.values()))
    print(f"\n{f'ms on {DEVICE}':>24} {'step':>10} {'layer':>10}")
    for label, (step_time, layer_time) in times.items():
        print(f"{label:>24} {step_time:10.3f} {layer_time:10.3f}  {times['PyTorch'][1] / layer_time:.1f}x")
