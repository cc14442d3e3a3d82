name: lazy_adam
doc: |
  An Adam step on the rows that have a gradient, as PyTorch's `SparseAdam` takes it. `step` counts from 1.

  A half table rounds at random, and needs a new `seed` at every step: the step's number will do.
dtypes: [float16, bfloat16, float32]
inputs:
  weight: T[V, D]
  g: rows[V, D]
  m: float32[V, D]
  v: float32[V, D]
  step: int
  lr: float = 1e-3
  beta1: float = 0.9
  beta2: float = 0.999
  eps: float = 1e-8
  seed: int = 0
outputs:
  weight: T[V, D]
  m: float32[V, D]
  v: float32[V, D]
compute: |
  assert T == float32 or seed != 0, "a half table needs a seed other than 0, and a new one at every step"
  assert step >= 1, "step counts from 1"
  m = m + (1 - beta1) * (g - m)
  v = v + (1 - beta2) * (g * g - v)
  rate = lr * sqrt(1 - beta2 ** step) / (1 - beta1 ** step)
  weight = stochastic_round(weight - rate * m / (sqrt(v) + eps), T, seed)
tests:
  values: {v: [0, 2]}
examples:
  - inputs: {weight: [[1], [1]], g: [[0], [[5]]], m: [[0], [1]], v: [[0], [1]], step: 1, lr: 0.5}
    outputs: {weight: [[0.5], [1]], m: [[0.5], [1]], v: [[0.025], [1]]}
