name: fm_score
doc: A factorization machine's score, the sum of a bias, a linear term and all pairwise interactions.
inputs:
  factors: T[V, K]
  linear: T[V]
  bias: T[()]
  features: index[B, F]
  values: T[B, F] = 1
outputs:
  y: T[B]
compute: |
  v = factors[features] * values[..., None]
  pairs = 0.5 * (v.sum(axis=1) ** 2 - (v ** 2).sum(axis=1)).sum(axis=-1)
  y = bias + (linear[features] * values).sum(axis=1) + pairs
examples:
  - inputs: {factors: [[1, 2], [3, 4], [5, 6]], linear: [0.1, 0.2, 0.3], bias: 1, features: [[0, 2]], values: [[1, 2]]}
    outputs: {y: [35.7]}
