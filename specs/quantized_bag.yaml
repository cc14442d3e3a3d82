name: quantized_bag
doc: Bags over a table of 8-bit integers, whose row `i` stands for `table[i] * scale[i] + bias[i]`.
dtypes:
  T: [float16, bfloat16, float32, float64]
  Q: [int8, uint8]
mode: [sum, mean, max]
index_base: [0, 1]
inputs:
  table: Q[V, D]
  scale: T[V]
  bias: T[V]
  indices: index[N]
  offsets: offsets[B]
  per_sample_weights: T[N] = 1
outputs:
  y: T[B, D]
compute: |
  rows = table[indices] * scale[indices, None] + bias[indices, None]
  y = segment_reduce(rows * per_sample_weights[:, None], offsets, mode)
examples:
  - inputs: {table: [[1, -2], [4, 8]], scale: [2, 0.5], bias: [0, 1], indices: [0, 1], offsets: [0]}
    outputs: {y: [[5, 1]]}
