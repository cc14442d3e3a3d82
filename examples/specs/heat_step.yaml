name: heat_step
doc: One explicit step of the 2-D heat equation, with a five-point stencil.
inputs:
  u: T[..., H, W]
  rate: float = 0.1
options:
  boundary: [periodic, insulated]
outputs:
  y: T[..., H, W]
compute: |
  i, j = arange(H), arange(W)
  up = (i - 1) % H if boundary == "periodic" else maximum(i - 1, 0)
  down = (i + 1) % H if boundary == "periodic" else minimum(i + 1, H - 1)
  left = (j - 1) % W if boundary == "periodic" else maximum(j - 1, 0)
  right = (j + 1) % W if boundary == "periodic" else minimum(j + 1, W - 1)
  y = u + rate * (u[..., up, :] + u[..., down, :] + u[..., left] + u[..., right] - 4 * u)
examples:
  - inputs: {u: [[0, 1, 0], [0, 0, 2]]}
    outputs: {y: [[0.1, 0.6, 0.5], [0.2, 0.4, 1.2]]}
