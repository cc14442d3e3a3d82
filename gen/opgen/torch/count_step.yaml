name: count_step
doc: Adds 1. Like every update in place it does nothing while an error is pending, so it counts the steps that took.
inputs:
  steps: int64[()]
outputs:
  steps: int64[()]
compute: |
  steps += 1
