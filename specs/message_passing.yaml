name: message_passing
doc: |
  For each node of a graph, the reduction over its incoming edges of the source's row times the edge's weight.

  A node with no incoming edge gets zeros. By default there are as many target nodes as rows of `x`.
mode: [sum, mean, max]
index_base: [0, 1]
inputs:
  x: T[V, D]
  sources: index[E]
  targets: index[E]
  edge_weights: T[E] = 1
options:
  num_targets: int = None
outputs:
  y: T
compute: |
  messages = x[sources] * edge_weights[:, None]
  y = scatter_reduce(messages, targets, V if num_targets is None else num_targets, mode)
examples:
  - inputs: {x: [[1], [10]], sources: [0, 1], targets: [1, 1], edge_weights: [2, 3]}
    outputs: {y: [[0], [32]]}
