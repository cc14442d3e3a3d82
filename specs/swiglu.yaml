name: swiglu
doc: "`silu(gate) * up`. Without `up`, the two are the halves of the last axis of `gate`."
inputs:
  gate: T[..., D]
  up: T[..., D] = None
outputs:
  y: T
compute: |
  assert up is not None or D % 2 == 0, "without up, the last axis must have an even size"
  a, b = (gate[..., :D // 2], gate[..., D // 2:]) if up is None else (gate, up)
  y = a * sigmoid(a) * b
examples:
  - inputs: {gate: [1, 0, 2, 5]}
    outputs: {y: [1.462117, 0]}
