name: embedding_layer_norm
doc: |
  The layer norm of each token's embedding plus its position's, as at the start of a transformer.

  Without `positions`, they count up from the first row along the last axis of `tokens`.
index_base: [0, 1]
inputs:
  token_table: T[V, D]
  position_table: T[P, D]
  tokens: index[..., L]
  weight: T[D] = 1
  bias: T[D] = None
  positions: index[..., L] = None
  eps: float = 1e-5
outputs:
  y: T[..., L, D]
compute: |
  assert positions is not None or L <= P, "the sequence is longer than position_table"
  x = token_table[tokens] + (position_table[:L] if positions is None else position_table[positions])
  centred = x - mean(x, -1, keepdims=True)
  scaled = centred * rsqrt(mean(centred ** 2, -1, keepdims=True) + eps) * weight
  y = scaled if bias is None else scaled + bias
examples:
  - inputs: {token_table: [[0, 0], [1, 5]], position_table: [[0, 2], [9, 0]], tokens: [1, 1], eps: 0}
    outputs: {y: [[-1, 1], [1, -1]]}
