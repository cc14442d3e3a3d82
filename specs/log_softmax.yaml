name: log_softmax
doc: The logarithm of the softmax along an axis.
inputs:
  x: T
  axis: int = -1
outputs:
  y: T
compute: |
  top = stop_gradient(max(x, axis, keepdims=True))
  total = sum(exp(x - top), axis, keepdims=True)
  y = x - top - log(total)
gradients:
  # From y, so that x need not be kept; but a half y has lost too many digits.
  x: grad(x) if x.dtype in (float16, bfloat16) else dy - exp(y) * sum(dy, axis, keepdims=True)
examples:
  - inputs: {x: [1000, 1000]}
    outputs: {y: [-0.693147, -0.693147]}
