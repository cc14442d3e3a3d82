name: segment_softmax
doc: |
  The softmax within each run of rows, column by column.

  Runs start at `offsets`. With `include_last_offset`, rows past the last offset give 0.
index_base: [0, 1]
inputs:
  x: T[N, ...]
  offsets: offsets[B]
options:
  include_last_offset: [false, true]
outputs:
  y: T[N, ...]
compute: |
  assert B > 0 or N == 0, "offsets cannot be empty"
  run = segment_ids(offsets, N)
  top = stop_gradient(segment_reduce(x, offsets, "max"))
  e = exp(x - top[run])
  total = segment_reduce(e, offsets)
  shares = e / total[run]
  kept = (run < B - 1).reshape(N, *(1,) * (x.ndim - 1)) if include_last_offset else True
  y = where(kept, shares, 0)
gradients:
  # The derived one divides every term of its sum, twice.
  x: |
    scale = 1 / total[run]
    where(kept, e * scale * (dy - scatter_reduce(dy * e, run, B)[run] * scale), 0)
examples:
  - inputs: {x: [7, 7, -3], offsets: [0, 2]}
    outputs: {y: [0.5, 0.5, 1]}
