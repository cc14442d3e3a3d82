name: add_rms_norm
doc: "`total = x + residual`, and `rms_norm` of that sum before it is rounded."
inputs:
  x: T[..., D]
  residual: T[..., D]
  weight: T[D] = 1
  eps: float = None
outputs:
  y: T[..., D]
  total: T[..., D]
compute: |
  small = eps if eps is not None else 2.0 ** -52 if T == float64 else 2.0 ** -23
  total = x + residual
  y = total * rsqrt(mean(total ** 2, -1, keepdims=True) + small) * weight
examples:
  - inputs: {x: [[1, 3]], residual: [[0, 4]]}
    outputs: {y: [[0.2, 1.4]], total: [[1, 7]]}
