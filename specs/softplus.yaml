name: softplus
doc: "`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds `threshold`."
inputs:
  x: T
  beta: float = 1.0
  threshold: float = 20.0
outputs:
  y: T
compute: |
  y = where(beta * x > threshold, x, softplus(beta * x) * (1 / beta))
examples:
  - inputs: {x: [-200, 0, 200]}
    outputs: {y: [0, 0.693147, 200]}
    gradients: {x: [0, 0.5, 1]}
