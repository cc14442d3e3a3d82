"""Random inputs, as PyTorch tensors on the GPU."""

import torch

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}


def normal(*shape: int, dtype: str) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPES[dtype], device="cuda")


def indices(rows: int, count: int, spread: str) -> torch.Tensor:
    """`zipf` has the exponent 1.15 over shuffled rows; `same` is one row throughout."""
    if spread == "same":
        return torch.full((count,), rows // 3, device="cuda")
    if spread == "zipf":
        u = torch.rand(count, dtype=torch.float64, device="cuda")
        rank = ((u * ((rows + 1) ** -0.15 - 1) + 1) ** (-1 / 0.15)).long() - 1
        return torch.randperm(rows, device="cuda")[rank.clamp(0, rows - 1)]
    uniform = torch.randint(rows, (count,), device="cuda")
    return uniform.sort().values if spread == "sorted" else uniform


def bag_lengths(bags: int, length: int | str) -> torch.Tensor:
    """`ragged` is log-normal with mu 2 and sigma 1.7, rounded down."""
    if length == "ragged":
        return (torch.randn(bags, device="cuda") * 1.7 + 2).exp().long()
    return torch.full((bags,), int(length), device="cuda")
