"""Element types. Everything outside this module names them by string."""

from typing import Any

import ml_dtypes
import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
ALL = (*FLOATS, *INTEGERS, "bool")

# Sizes and addresses: unbounded on the host, 32 or 64 bits in a kernel as its arrays require.
INDEX = "index"

NUMPY: dict[str, np.dtype[Any]] = {name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in ALL}


def itemsize(dtype: str) -> int:
    return 8 if dtype == INDEX else NUMPY[dtype].itemsize


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def convert(values: Any, dtype: str) -> Any:
    """`astype`, made total: a float saturates on its way to an integer, and NaN becomes 0."""
    array = np.asarray(values)
    target = NUMPY[dtype]
    with np.errstate(all="ignore"):
        if dtype not in INTEGERS or array.dtype.name not in FLOATS:
            return array.astype(target)
        limits = np.iinfo(target)
        wide = np.nan_to_num(array.astype(np.float64))
        inside = np.maximum(wide, limits.min).astype(target)
        return np.where(wide >= limits.max, target.type(limits.max), inside)
