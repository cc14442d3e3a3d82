name: embedding_bag
doc: |
  Each bag of table rows, reduced to one row. An empty bag gives zeros.

  Bags start at `offsets`, and the last runs to the end, or to the last offset with `include_last_offset`.
  Without offsets, each row of 2-D indices is a bag. Entries equal to `padding_idx` are left out.
  `per_sample_weights` scale the rows in every mode, and `mean` divides by the number of entries.
dtypes: [float16, bfloat16, float32, float64]
mode: [sum, mean, max]
index_base: [0, 1]
inputs:
  weight: T[V, D]
  indices: index[...]
  offsets: offsets[B] = None
  per_sample_weights: T[...] = None
options:
  include_last_offset: [false, true]
  padding_idx: int = None
  scale_grad_by_freq: [false, true]
outputs:
  y: T
compute: |
  assert indices.ndim == (2 if offsets is None else 1), "give 1-D indices with offsets, or 2-D without"
  closed = include_last_offset and offsets is not None
  assert not closed or B > 0, "with include_last_offset, offsets cannot be empty"
  pad = None if padding_idx is None else where(padding_idx < 0, padding_idx + V, padding_idx - index_base)
  assert pad is None or 0 <= pad < V, "padding_idx is not a row of weight, counted from either end"
  starts = arange(indices.shape[0]) * indices.shape[1] if offsets is None else offsets
  live = arange(indices.size) < offsets[-1] if closed else True
  ids = where(live, indices.reshape(-1), 0)
  keep = pad is None or ids != pad
  rows = weight[ids] if per_sample_weights is None else weight[ids] * per_sample_weights.reshape(-1, 1)
  y = segment_reduce(rows, starts, mode, closed, where=reshape(keep, -1, 1))
  count = scatter_reduce(1, ids, V, where=live & keep)
gradients:
  weight: grad(weight) / maximum(count, 1)[:, None] if scale_grad_by_freq else grad(weight)
examples:
  - inputs: {weight: [[1, 2], [3, 4]], indices: [0, 1, 1], offsets: [0, 0, 2], mode: mean}
    outputs: {y: [[0, 0], [2, 3], [3, 4]]}
