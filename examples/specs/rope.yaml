name: rope
doc: Rotary position embedding, which turns each pair of neighbouring features by an angle that grows with position.
inputs:
  x: T[..., L, H, D]
  positions: index[L]
  base: float = 10000.0
outputs:
  y: T[..., L, H, D]
compute: |
  assert D % 2 == 0, "the head size must be even"
  freq = base ** (-arange(0, D, 2) / D)
  angle = positions[:, None, None] * freq
  even, odd = x[..., 0::2], x[..., 1::2]
  y = stack([even * cos(angle) - odd * sin(angle), even * sin(angle) + odd * cos(angle)], axis=-1).reshape(x.shape)
examples:
  - inputs: {x: [[[1, 2, 3, 4]]], positions: [2], base: 100}
    outputs: {y: [[[-2.2347417, 0.0770038, 2.1455224, 4.5162743]]]}
