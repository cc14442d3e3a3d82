name: sgd
doc: |
  A step of gradient descent on the rows that have a gradient.

  A half table rounds at random, and needs a new `seed` at every step: the step's number will do.
dtypes: [float16, bfloat16, float32]
inputs:
  weight: T[V, D]
  g: rows[V, D]
  lr: float = 0.01
  seed: int = 0
outputs:
  weight: T[V, D]
compute: |
  assert T == float32 or seed != 0, "a half table needs a seed other than 0, and a new one at every step"
  weight = stochastic_round(weight - lr * g, T, seed)
examples:
  - inputs: {weight: [[1], [2]], g: [[1, 1], [[3], [1]]], lr: 0.25}
    outputs: {weight: [[1], [1]]}
