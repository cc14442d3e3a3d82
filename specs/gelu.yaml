name: gelu
doc: "`x` times the normal distribution function at `x`, exactly or in its tanh form."
inputs:
  x: T
options:
  approximate: [none, tanh]
outputs:
  y: T
compute: |
  exact = 0.5 * erfc(x * -sqrt(0.5))
  close = sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x ** 3))  # (1 + tanh(z)) / 2, without cancellation
  y = x * (close if approximate == "tanh" else exact)
examples:
  - inputs: {x: [-1, 0, 1]}
    outputs: {y: [-0.158655, 0, 0.841345]}
