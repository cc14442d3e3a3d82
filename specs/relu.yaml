name: relu
doc: "`maximum(x, 0)`, with gradient 0 at 0."
inputs:
  x: T
outputs:
  y: T
compute: |
  y = maximum(0, x)
gradients:
  x: where(y > 0, dy, 0)  # from y, so that the op may run in place
examples:
  - inputs: {x: [-1, 0, 2]}
    outputs: {y: [0, 0, 2]}
    gradients: {x: [0, 0, 1]}
