name: focal_loss
doc: The sigmoid focal loss of the valid anchors, per foreground anchor. A negative label means background.
inputs:
  logits: T[N, C]
  labels: index[N]
  valid: bool[N] = True
  alpha: float = 0.25
  gamma: float = 2.0
outputs:
  loss: T[()]
compute: |
  target = labels[:, None] == arange(C)
  z = where(target, logits, -logits)
  terms = where(target, alpha, 1 - alpha) * exp(-gamma * softplus(z)) * softplus(-z)
  loss = sum(terms, where=valid[:, None]) / maximum(sum(valid & (labels >= 0)), 1)
examples:
  - inputs: {logits: [[0, 1], [2, -1], [5, 5]], labels: [1, -1, 0], valid: [true, true, false]}
    outputs: {loss: 1.3901818}
