name: scatter_reduce
doc: |
  `x`, with the elements of `source` reduced into it at their indices along an axis.

  `indices` has the shape of `source`, or one entry for each of its slices, which is much faster.
  Without `include_self`, an element of `x` takes part only where nothing arrives.
mode: [sum, mean, prod, max, min]
index_base: [0, 1]
inputs:
  x: T
  indices: index
  source: T
options:
  axis: int = 0
  include_self: [true, false]
outputs:
  y: T
compute: |
  slices, x_slices = moveaxis(source, axis, 0), moveaxis(x, axis, 0)
  assert slices.shape[1:] == x_slices.shape[1:], "source and x may differ in size only along axis"
  N, V = len(slices), len(x_slices)
  assert indices.shape in (source.shape, (N,)), "indices need the shape of source, or one entry per slice"
  by_slice = indices.ndim == 1
  along = 0 if by_slice else axis % x.ndim
  base, values = moveaxis(x, axis, along), moveaxis(source, axis, along)
  A, C = fold([1, *base.shape[:along]], "prod"), fold([1, *base.shape[along + 1:]], "prod")
  at = indices if by_slice else (arange(A)[:, None, None], indices.reshape(A, N, C), arange(C))
  size = V if by_slice else (A, V, C)
  how = "sum" if mode == "mean" else mode
  own = base.reshape(A, V, C)
  arrived = scatter_reduce(values.reshape((N, C) if by_slice else (A, N, C)), at, size, how).reshape(A, V, C)
  count = scatter_reduce(1, at, size).reshape(A, V, 1 if by_slice else C)
  joined = fold([own, arrived], how) if include_self else arrived
  result = where(count > 0, joined / (count + include_self) if mode == "mean" else joined, own)
  y = moveaxis(result.reshape(base.shape), along, axis)
examples:
  - inputs: {x: [5, 5, 5], indices: [2, 0, 2], source: [1, 9, 3], mode: mean}
    outputs: {y: [7, 5, 3]}
