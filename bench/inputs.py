"""Random inputs, as PyTorch tensors on the GPU. Without one they are on the CPU, which tests the benchmarks."""

import os

import torch

# Asks without starting CUDA, which would not survive the fork into workers.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
LAYOUTS = ("plain", "shifted", "transposed", "sliced")


def normal(*shape: int, dtype: str, layout: str = "plain") -> torch.Tensor:
    """`shifted` starts one element into its memory, and `sliced` is some of a wider array's columns."""
    if layout == "shifted":
        return normal(torch.Size(shape).numel() + 1, dtype=dtype)[1:].view(shape)
    if layout == "transposed":
        return normal(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    if layout == "sliced":
        return normal(*shape[:-1], shape[-1] + 8, dtype=dtype)[..., :-8]
    return torch.randn(shape, dtype=DTYPES[dtype], device=DEVICE)


def indices(rows: int, count: int, spread: str = "uniform") -> torch.Tensor:
    """`zipf` has the exponent 1.15 over shuffled rows; `same` is one row throughout."""
    if spread == "same":
        return torch.full((count,), rows // 3, device=DEVICE)
    if spread == "zipf":
        u = torch.rand(count, dtype=torch.float64, device=DEVICE)
        rank = ((u * ((rows + 1) ** -0.15 - 1) + 1) ** (-1 / 0.15)).long() - 1
        return torch.randperm(rows, device=DEVICE)[rank.clamp(0, rows - 1)]
    uniform = torch.randint(rows, (count,), device=DEVICE)
    return uniform.sort().values if spread == "sorted" else uniform


def bags(rows: int, count: int, length: int | str, spread: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and offsets. `ragged` lengths are log-normal with mu 2 and sigma 1.7, rounded down."""
    if length == "ragged":
        lengths = (torch.randn(count, device=DEVICE) * 1.7 + 2).exp().long()
        lengths[0] += 1
    else:
        lengths = torch.full((count,), int(length), device=DEVICE)
    return indices(rows, int(lengths.sum()), spread), lengths.cumsum(0) - lengths
