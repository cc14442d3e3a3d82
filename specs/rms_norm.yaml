name: rms_norm
doc: |
  Each row along the last axis, divided by its root mean square, times `weight`.

  By default `eps` is the machine epsilon of float32, or of float64 for float64 data.
inputs:
  x: T[..., D]
  weight: T[D] = 1
  eps: float = None
outputs:
  y: T[..., D]
compute: |
  small = eps if eps is not None else 2.0 ** -52 if T == float64 else 2.0 ** -23
  y = x * rsqrt(mean(x ** 2, -1, keepdims=True) + small) * weight
examples:
  - inputs: {x: [[1, 7]]}
    outputs: {y: [[0.2, 1.4]]}
