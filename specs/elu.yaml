name: elu
doc: "`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."
inputs:
  x: T
  alpha: float = 1.0
outputs:
  y: T
compute: |
  y = where(x > 0, x, alpha * expm1(x))
examples:
  - inputs: {x: [-1, 100]}
    outputs: {y: [-0.632121, 100]}
    gradients: {x: [0.367879, 1]}
