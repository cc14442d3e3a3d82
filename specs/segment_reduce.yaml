name: segment_reduce
doc: |
  Each run of slices along an axis, reduced to one. An empty run gives 0, or 1 for `prod`.

  Runs start at `offsets`, and the last goes to the end, or to the last offset with `include_last_offset`.
mode: [sum, mean, prod, max, min]
index_base: [0, 1]
inputs:
  x: T
  offsets: offsets[B]
options:
  axis: int = 0
  include_last_offset: [false, true]
outputs:
  y: T
compute: |
  y = moveaxis(segment_reduce(moveaxis(x, axis, 0), offsets, mode, include_last_offset), 0, axis)
examples:
  - inputs: {x: [1, 2, 4], offsets: [0, 2, 2], mode: max}
    outputs: {y: [2, 0, 4]}
