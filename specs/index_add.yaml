name: index_add
doc: "`x`, with `alpha` times each slice of `source` added at its index along an axis."
index_base: [0, 1]
inputs:
  x: T
  indices: index[N]
  source: T
options:
  axis: int = 0
  alpha: float = 1.0
outputs:
  y: T
compute: |
  base, slices = moveaxis(x, axis, 0), moveaxis(source, axis, 0)
  assert slices.shape == (N, *base.shape[1:]), "source needs one slice, shaped like those of x, for each index"
  y = moveaxis(base + alpha * scatter_reduce(slices, indices, len(base)), 0, axis)
examples:
  - inputs: {x: [1, 1, 1], indices: [2, 0, 2], source: [10, 20, 30]}
    outputs: {y: [21, 1, 41]}
