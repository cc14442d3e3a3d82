name: logsumexp
doc: "`log(sum(exp(x)))` along an axis, without overflow."
inputs:
  x: T
  axis: int = -1
options:
  keepdims: [false, true]
outputs:
  y: T
compute: |
  top = stop_gradient(max(x, axis, keepdims=True))
  shift = where(isfinite(top), top, 0)
  total = sum(exp(x - shift), axis, keepdims=True)
  y = log(total) + shift if keepdims else squeeze(log(total) + shift, axis)
examples:
  - inputs: {x: [[1000, 1000], [-.inf, -.inf], [.inf, 0]]}
    outputs: {y: [1000.693147, -.inf, .inf]}
