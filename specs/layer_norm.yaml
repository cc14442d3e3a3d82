name: layer_norm
doc: Each row along the last axis, shifted to mean 0 and scaled to variance 1, times `weight` plus `bias`.
inputs:
  x: T[..., D]
  weight: T[D] = 1
  bias: T[D] = None
  eps: float = 1e-5
outputs:
  y: T[..., D]
compute: |
  centred = x - mean(x, -1, keepdims=True)
  scaled = centred * rsqrt(mean(centred ** 2, -1, keepdims=True) + eps) * weight
  y = scaled if bias is None else scaled + bias
examples:
  - inputs: {x: [[1, 3]], weight: [2, 2], bias: [0, 1], eps: 0}
    outputs: {y: [[-2, 3]]}
