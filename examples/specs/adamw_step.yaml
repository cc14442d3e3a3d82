name: adamw_step
doc: One AdamW step, in place, with float32 moments. `step` counts from 1.
inputs:
  param: T[...]
  grad: T[...]
  m: float32[...]
  v: float32[...]
  step: int
  lr: float = 1e-3
  beta1: float = 0.9
  beta2: float = 0.999
  eps: float = 1e-8
  weight_decay: float = 0.01
outputs:
  param: T[...]
  m: float32[...]
  v: float32[...]
compute: |
  assert step >= 1, "step counts from 1"
  m = beta1 * m + (1 - beta1) * grad
  v = beta2 * v + (1 - beta2) * grad ** 2
  update = m / (1 - beta1 ** step) / (sqrt(v / (1 - beta2 ** step)) + eps)
  param -= lr * (update + weight_decay * param)
examples:
  - inputs: {param: [1, 2], grad: [0.5, -1], m: [0, 0], v: [0, 0], step: 1, lr: 0.1}
    outputs: {param: [0.899, 2.098], m: [0.05, -0.1], v: [0.00025, 0.001]}
