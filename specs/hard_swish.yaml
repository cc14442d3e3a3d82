name: hard_swish
doc: "`x * clip(x + 3, 0, 6) / 6`."
inputs:
  x: T
outputs:
  y: T
compute: |
  y = x * clip(x + 3, 0, 6) * (1 / 6)
examples:
  - inputs: {x: [-4, 1, 4]}
    outputs: {y: [0, 0.666667, 4]}
