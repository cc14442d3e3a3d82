name: mish
doc: "`x * tanh(softplus(x))`."
inputs:
  x: T
outputs:
  y: T
compute: |
  capped = minimum(x, 20)  # from there on the tanh rounds to 1
  e = exp(capped)
  n = e * (e + 2)
  y = x * (n / (n + 2))  # the same, with one exponential
gradients:
  x: dy * (n / (n + 2) + capped * 4 * e * (e + 1) / (n + 2) ** 2)  # the quotient rule would cancel
examples:
  - inputs: {x: [-1, 0, 1]}
    outputs: {y: [-0.303401, 0, 0.865098]}
