name: adagrad
doc: |
  An Adagrad step on the rows that have a gradient.

  A half table rounds at random, and needs a new `seed` at every step: the step's number will do.
dtypes: [float16, bfloat16, float32]
inputs:
  weight: T[V, D]
  g: rows[V, D]
  accum: float32[V, D]
  lr: float = 0.01
  eps: float = 1e-10
  seed: int = 0
outputs:
  weight: T[V, D]
  accum: float32[V, D]
compute: |
  assert T == float32 or seed != 0, "a half table needs a seed other than 0, and a new one at every step"
  accum = accum + g * g
  weight = stochastic_round(weight - lr * g / (sqrt(accum) + eps), T, seed)
tests:
  values: {accum: [0, 2]}
examples:
  - inputs: {weight: [[1], [2]], g: [[1], [[3]]], accum: [[7], [16]], lr: 1}
    outputs: {weight: [[1], [1.4]], accum: [[7], [25]]}
