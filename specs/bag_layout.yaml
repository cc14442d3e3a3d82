name: bag_layout
doc: |
  For `size` entries in bags that start at `offsets`: each entry's bag, and each bag's size.

  With `include_last_offset`, entries past the last offset get the number after the last bag's.
index_base: [0, 1]
inputs:
  offsets: offsets[B]
  size: int
options:
  include_last_offset: [false, true]
outputs:
  bags: index[size]
  sizes: int64
compute: |
  assert B > 0 or size == 0, "offsets cannot be empty"
  bags = segment_ids(offsets, size)
  ends = offsets[1:] if include_last_offset or B == 0 else concatenate([offsets[1:], reshape(size, 1)])
  sizes = ends - offsets[:len(ends)]
examples:
  - inputs: {offsets: [0, 2, 2], size: 3}
    outputs: {bags: [0, 0, 2], sizes: [2, 0, 1]}
