name: bilinear_sample
doc: An image sampled bilinearly at (x, y) points in pixels, with zeros outside it.
inputs:
  image: T[H, W, C]
  points: T[N, 2]
outputs:
  y: T[N, C]
compute: |
  px, py = points[:, 0], points[:, 1]
  xs = floor(px).astype(int64)[:, None, None] + arange(2)
  ys = floor(py).astype(int64)[:, None, None] + arange(2)[:, None]
  fx, fy = (px - floor(px))[:, None, None], (py - floor(py))[:, None, None]
  weight = where(arange(2) == 0, 1 - fx, fx) * where(arange(2)[:, None] == 0, 1 - fy, fy)
  inside = (xs >= 0) & (xs < W) & (ys >= 0) & (ys < H)
  corners = image[clip(ys, 0, H - 1), clip(xs, 0, W - 1)]
  y = sum(corners * where(inside, weight, 0)[..., None], axis=(1, 2))
examples:
  - inputs: {image: [[[1], [2]], [[3], [4]]], points: [[0.5, 0.25], [1.5, 1]]}
    outputs: {y: [[2], [2]]}
