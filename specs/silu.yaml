name: silu
doc: "`x * sigmoid(x)`."
inputs:
  x: T
outputs:
  y: T
compute: |
  y = x * sigmoid(x)
examples:
  - inputs: {x: [-1, 0, 1]}
    outputs: {y: [-0.268941, 0, 0.731059]}
