name: take_along_axis
doc: For each index, the element of `x` there along an axis, at the index's own position along the others.
dtypes: [float16, bfloat16, float32, float64, bool, int32, int64]
index_base: [0, 1]
inputs:
  x: T
  indices: index
  axis: int = -1
outputs:
  y: T
compute: |
  y = take_along_axis(x, indices, axis)
examples:
  - inputs: {x: [[1, 2], [3, 4]], indices: [[1], [0]]}
    outputs: {y: [[2], [3]]}
