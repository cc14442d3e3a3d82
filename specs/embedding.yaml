name: embedding
doc: |
  The rows of a table at the given indices, plus a bias.

  The row `padding_idx` (negative counts from the end) is returned like any other, and gets no gradient.
  `scale_grad_by_freq` divides a row's gradient by how often the call uses it.
dtypes: [float16, bfloat16, float32, float64]
index_base: [0, 1]
inputs:
  weight: T[V, D]
  indices: index[...] | float[...]
  bias: T[D] = None
options:
  padding_idx: int = None
  scale_grad_by_freq: [false, true]
outputs:
  y: T[..., D]
compute: |
  pad = None if padding_idx is None else where(padding_idx < 0, padding_idx + V, padding_idx - index_base)
  assert pad is None or 0 <= pad < V, "padding_idx is not a row of weight, counted from either end"
  found = weight[indices]
  rows = found if pad is None else where((indices == pad)[..., None], stop_gradient(found), found)
  y = rows if bias is None else rows + bias
  count = scatter_reduce(1, indices, V, where=pad is None or indices != pad)
gradients:
  weight: grad(weight) / maximum(count, 1)[:, None] if scale_grad_by_freq else grad(weight)
examples:
  - inputs: {weight: [[1, 2], [3, 4]], indices: [1, 1], bias: [10, 0]}
    outputs: {y: [[13, 4], [13, 4]]}
    gradients: {weight: [[0, 0], [2, 2]], bias: [2, 2]}
