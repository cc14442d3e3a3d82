name: cross_entropy
doc: |
  The negative log-probability of each target class, from logits whose last axis is the classes.

  Targets equal to `ignore_index` add nothing. `mean` divides by the sum of the other targets' class weights,
  and gives 0 if there are none.
inputs:
  logits: T[..., C]
  target: index[...]
  weight: T[C] = None
options:
  ignore_index: int = -100
  reduction: [mean, sum, none]
  label_smoothing: float = 0.0
outputs:
  loss: T
compute: |
  assert 0 <= label_smoothing <= 1, "label_smoothing must be between 0 and 1"
  keep = target != ignore_index
  classes = where(keep, target, 0)
  top = stop_gradient(max(logits, -1))
  log_total = log(sum(exp(logits - top[..., None]), -1))
  share = 1 if weight is None else weight[classes]
  hard = share * (top - take_along_axis(logits, classes[..., None])[..., 0] + log_total)
  average = mean(logits if weight is None else logits * weight, -1)
  soft = (top + log_total) * (1 if weight is None else mean(weight)) - average
  mixed = (1 - label_smoothing) * hard + label_smoothing * soft if label_smoothing > 0 else hard
  losses = where(keep, mixed, 0)
  count = sum(where(keep, share, 0.0))
  loss = losses if reduction == "none" else sum(losses) / (where(count == 0, 1, count) if reduction == "mean" else 1)
tests:
  values: {weight: [0.5, 2], label_smoothing: [0, 0.5]}
examples:
  - inputs: {logits: [[0, 0], [5, -.inf], [1, 2]], target: [1, 0, -100]}
    outputs: {loss: 0.346574}
    gradients: {logits: [[0.25, -0.25], [0, 0], [0, 0]]}
