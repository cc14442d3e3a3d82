name: softmax_bag
doc: Each bag of table rows, averaged with the softmax of the bag's scores as weights. An empty bag gives zeros.
index_base: [0, 1]
inputs:
  weight: T[V, D]
  indices: index[N]
  offsets: offsets[B]
  scores: T[N]
outputs:
  y: T[B, D]
compute: |
  top = stop_gradient(segment_reduce(scores, offsets, "max"))
  e = exp(scores - top[segment_ids(offsets, N)])
  total = segment_reduce(e, offsets)
  pooled = segment_reduce(weight[indices] * e[:, None], offsets)
  y = pooled / where(total == 0, 1, total)[:, None]
examples:
  - inputs: {weight: [[2], [4]], indices: [0, 1, 1], offsets: [0, 3], scores: [500, 500, -.inf]}
    outputs: {y: [[3], [0]]}
