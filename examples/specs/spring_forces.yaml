name: spring_forces
doc: The force on each particle from Hookean springs, and the springs' total energy.
inputs:
  pos: T[P, 3]
  edges: index[E, 2]
  rest: T[E]
  stiffness: T[E] = 1
outputs:
  force: T[P, 3]
  energy: T[()]
compute: |
  i, j = edges.T
  d = pos[j] - pos[i]
  length = sqrt(maximum(sum(d * d, axis=1), 1e-24))
  stretch = length - rest
  f = (stiffness * stretch / length)[:, None] * d
  force = scatter_reduce(f, i, P) - scatter_reduce(f, j, P)
  energy = 0.5 * sum(stiffness * stretch ** 2)
examples:
  - inputs: {pos: [[0, 0, 0], [3, 4, 0]], edges: [[0, 1]], rest: [4], stiffness: [10]}
    outputs: {force: [[6, 8, 0], [-6, -8, 0]], energy: 5}
