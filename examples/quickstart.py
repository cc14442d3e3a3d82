"""A bag lookup and its gradient, through the package that `opgen build` wrote. `make run` runs this."""

import numpy as np
from ops import embedding_bag

import opgen

try:
    import cupy as xp

    xp.zeros(1)
except (ImportError, RuntimeError):
    xp = np
print("Running on the", "host" if xp is np else "GPU")

weight = xp.arange(8, dtype=np.float32).reshape(4, 2)
indices, offsets = xp.array([0, 1, 3]), xp.array([0, 2])

y, pullback = opgen.vjp(embedding_bag, weight, indices, offsets, mode="mean")
print("The mean of each bag:", y, sep="\n")
print("The table's gradient:", pullback(xp.ones_like(y))["weight"], sep="\n")
