name: softmax
doc: "`exp(x)`, scaled to sum to 1 along an axis."
inputs:
  x: T
  axis: int = -1
outputs:
  y: T
compute: |
  top = stop_gradient(max(x, axis, keepdims=True))
  e = exp(x - top)
  total = sum(e, axis, keepdims=True)
  y = e * (1 / total)
gradients:
  # From y, so that x need not be kept; but a half y has lost too many digits.
  x: grad(x) if x.dtype in (float16, bfloat16) else y * (dy - sum(dy * y, axis, keepdims=True))
examples:
  - inputs: {x: [1000, -.inf, 1000]}
    outputs: {y: [0.5, 0, 0.5]}
