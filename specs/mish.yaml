name: mish
doc: "`x * tanh(softplus(x))`."
inputs:
  x: T
outputs:
  y: T
compute: |
  y = x * tanh(softplus(x))
examples:
  - inputs: {x: [-1, 0, 1]}
    outputs: {y: [-0.303401, 0, 0.865098]}
