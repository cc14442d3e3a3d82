name: leaky_relu
doc: "`x` where it is positive, and `negative_slope * x` elsewhere."
inputs:
  x: T
  negative_slope: float = 0.01
outputs:
  y: T
compute: |
  y = where(x > 0, x, negative_slope * x)
examples:
  - inputs: {x: [-2, 3]}
    outputs: {y: [-0.02, 3]}
