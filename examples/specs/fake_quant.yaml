name: fake_quant
doc: Rounding to a signed integer grid with a learned step per channel, with a straight-through gradient.
inputs:
  x: T[..., C]
  scale: T[C]
  bits: int = 8
outputs:
  y: T[..., C]
compute: |
  assert 2 <= bits <= 16, "bits must be from 2 to 16"
  limit = 2 ** (bits - 1)
  q = clip(x / scale, -limit, limit - 1)
  y = (q + stop_gradient(round(q) - q)) * scale
examples:
  - inputs: {x: [[0.3, -3], [5, 1.1]], scale: [0.25, 0.5], bits: 4}
    outputs: {y: [[0.25, -3], [1.75, 1]]}
    gradients: {x: [[1, 1], [0, 1]], scale: [6.8, -0.2]}
