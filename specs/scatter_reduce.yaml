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
  base, values = moveaxis(x, axis, 0), moveaxis(source, axis, 0)
  assert values.shape[1:] == base.shape[1:], "source and x may differ in size only along axis"
  assert indices.shape in (source.shape, values.shape[:1]), "indices need the shape of source, or one entry per slice"
  N, V, C = len(values), len(base), fold([1, *base.shape[1:]], "prod")
  at = indices if indices.ndim == 1 else (moveaxis(indices, axis, 0).reshape(N, C), arange(C))
  size = V if indices.ndim == 1 else (V, C)
  how = "sum" if mode == "mean" else mode
  own, arrived = base.reshape(V, C), scatter_reduce(values.reshape(N, C), at, size, how)
  count = scatter_reduce(1, at, size).reshape(V, 1 if indices.ndim == 1 else C)
  joined = fold([own, arrived], how) if include_self else arrived
  result = where(count > 0, joined / (count + include_self) if mode == "mean" else joined, own)
  y = moveaxis(result.reshape(base.shape), 0, axis)
examples:
  - inputs: {x: [5, 5, 5], indices: [2, 0, 2], source: [1, 9, 3], mode: mean}
    outputs: {y: [7, 5, 3]}
