name: table_bags
doc: |
  A batch of bags for each of several tables of one width, pooled side by side.

  A line of `tables` has the table's size, the first and the end of the rows that `weight` holds of it, and where in
  `weight` those start. Other rows add nothing, so the results of shards sum to the whole. A line of `offsets` counts
  from that table's first entry. `like` gives the result its dtype.
dtypes:
  T: [float16, bfloat16, float32]
  U: [float16, bfloat16, float32]
mode: [sum, mean]
inputs:
  weight: T[V, D]
  indices: index[N]
  offsets: offsets[F, B]
  first_entries: int64[F]
  tables: int64[F, 4]
  like: U[()]
  per_sample_weights: float32[N] = 1
options:
  sharded: [false, true]
outputs:
  y: U[B, F, D]
compute: |
  starts = where((arange(B) > 0) | (offsets == 0), offsets + first_entries[:, None], -1).reshape(-1)
  table = segment_ids(starts, N) // maximum(B, 1)
  size, first, end, start = tables[table, 0], tables[table, 1], tables[table, 2], tables[table, 3]
  is_inside = (indices >= 0) & (indices < size)
  is_elsewhere = is_inside & ((indices < first) | (indices >= end)) if sharded else False
  at = where(is_inside, indices - first + start if sharded else indices + start, -1)
  rows = weight[where(is_elsewhere, 0, at)] * per_sample_weights[:, None]
  pooled = segment_reduce(where(reshape(is_elsewhere, -1, 1), 0, rows), starts, mode)
  y = pooled.reshape(F, B, D).transpose(1, 0, 2)
