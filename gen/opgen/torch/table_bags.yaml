name: table_bags
doc: |
  A batch of bags for each of several tables of one width, pooled side by side.

  A line of `tables` has the table's size, the first and the end of the rows that `weight` holds of it, and where in
  `weight` those start. Other rows add nothing, so the results of shards sum to the whole. A line of `offsets` counts
  from that table's first entry; without offsets, every bag has `length` entries. `like` gives the result its dtype.
dtypes:
  T: [float16, bfloat16, float32]
  U: [float16, bfloat16, float32]
mode: [sum, mean]
inputs:
  weight: T[V, D]
  indices: index[N]
  tables: int64[F, 4]
  like: U[()]
  offsets: offsets[F, B] = None
  first_entries: int64[F] = None
  per_sample_weights: float32[N] = 1
options:
  length: int = None
  sharded: [false, true]
outputs:
  y: U
compute: |
  even = offsets is None
  starts = None if even else where((arange(B) > 0) | (offsets == 0), offsets + first_entries[:, None], -1).reshape(-1)
  table = arange(N) // indices.reshape(F, -1).shape[1] if even else segment_ids(starts, N) // B
  size, first, end, start = tables[table, 0], tables[table, 1], tables[table, 2], tables[table, 3]
  row = checked_index(indices, size)
  is_elsewhere = (row >= 0) & ((row < first) | (row >= end)) if sharded else False
  at = where(row < 0, -1, row - first + start if sharded else row + start)
  found = weight[where(is_elsewhere, 0, at)] * per_sample_weights[:, None]
  rows = where(reshape(is_elsewhere, -1, 1), 0, found)
  pooled = reduce(rows.reshape(F, -1, length, D), mode, 2) if even else segment_reduce(rows, starts, mode).reshape(F, B, D)
  y = pooled.transpose(1, 0, 2).reshape(pooled.shape[1], F * D)
