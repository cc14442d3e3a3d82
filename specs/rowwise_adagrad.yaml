name: rowwise_adagrad
doc: |
  An Adagrad step with one accumulator per row, on the rows that have a gradient.

  A half table rounds at random, and needs a new `seed` at every step: the step's number will do.
dtypes: [float16, bfloat16, float32]
inputs:
  weight: T[V, D]
  g: rows[V, D]
  accum: float32[V]
  lr: float = 0.01
  eps: float = 1e-8
  seed: int = 0
outputs:
  weight: T[V, D]
  accum: float32[V]
compute: |
  assert T == float32 or seed != 0, "a half table needs a seed other than 0, and a new one at every step"
  accum = accum + mean(g * g, axis=1)
  rate = lr / (sqrt(accum) + eps)
  weight = stochastic_round(weight - rate[:, None] * g, T, seed)
tests:
  values: {accum: [0, 2]}
examples:
  - inputs: {weight: [[0, 0], [0, 0]], g: [[0], [[1, 7]]], accum: [0, 3], lr: 1}
    outputs: {weight: [[-0.2, -1.4], [0, 0]], accum: [25, 3]}
