name: mish
doc: "`x * tanh(softplus(x))`."
inputs:
  x: T
outputs:
  y: T
compute: |
  e = exp(minimum(x, 20))  # from there on the tanh rounds to 1
  n = e * (e + 2)
  y = x * (n / (n + 2))  # the same, with one exponential
examples:
  - inputs: {x: [-1, 0, 1]}
    outputs: {y: [-0.303401, 0, 0.865098]}
