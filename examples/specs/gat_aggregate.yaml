name: gat_aggregate
doc: Multi-head graph attention, in which each node averages its sources' features with softmax weights.
inputs:
  h: T[V, H, D]
  a_src: T[H, D]
  a_dst: T[H, D]
  src: index[E]
  dst: index[E]
  slope: float = 0.2
outputs:
  y: T[V, H, D]
compute: |
  s = (h * a_src).sum(-1)[src] + (h * a_dst).sum(-1)[dst]
  e = where(s > 0, s, slope * s)
  p = exp(e - scatter_reduce(e, dst, V, "max")[dst])
  attention = p / scatter_reduce(p, dst, V, "sum")[dst]
  y = scatter_reduce(attention[:, :, None] * h[src], dst, V, "sum")
examples:
  - inputs: {h: [[[1]], [[2]], [[-3]]], a_src: [[1]], a_dst: [[0.5]], src: [1, 2, 0], dst: [0, 0, 1]}
    outputs: {y: [[[1.7628706]], [[1]], [[0]]]}
