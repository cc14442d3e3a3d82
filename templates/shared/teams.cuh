// ---- Reducing ranges of uneven length ----
//
// A group is LANES threads side by side across a row, each with VEC columns; a row wider than that is
// cut into slices. A team is one or more groups that share a range and take turns at its entries.

constexpr int GROUPS = THREADS / LANES;

// One thread's view of a range that reduces to one slice of one row.
struct Range {
  idx row, slice, start, stop;
  bool exists;
};

DEVICE idx column_of(idx slice) { return (slice * LANES + idx(threadIdx.x % LANES)) * VEC; }

// Leaves the merged state of each `team` threads in the team's first group. The whole block calls it.
DEVICE void merge_team(State& state, int team) {
  for (int flip = LANES; flip < team && flip < 32; flip *= 2) state.merge(from_lane(state, flip));
  if (team <= 32) return;
  __shared__ State states[THREADS / 32][LANES];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();
  if (lane < LANES) states[warp][lane] = state;
  __syncthreads();
  if ((threadIdx.x & (team - 1)) < LANES)
    for (int other = 1; other < team / 32; ++other) state.merge(states[warp + other][lane]);
}

template <bool LONG, class Ranges> DEVICE void reduce_range(const Ranges& ranges, Range range, int team) {
  State state;
  state.clear();
  const int member = (threadIdx.x & (team - 1)) / LANES;
  if (range.exists) ranges.template add_range<LONG>(state, range, member, team / LANES);
  merge_team(state, team);
  if (range.exists && member == 0) ranges.finish(state, range.row, column_of(range.slice));
}

// Each team reduces a range of its own; those longer than `limit` are then done by the whole block.
template <class Ranges> DEVICE void reduce_ranges(const Ranges& ranges, int team, idx limit) {
  __shared__ bool is_long[GROUPS];
  const int teams = THREADS >> (__ffs(team) - 1), own = threadIdx.x >> (__ffs(team) - 1);
  const idx first = idx(blockIdx.x) * teams;
  Range range = ranges.range(first + own);
  const bool too_long = range.exists && range.stop - range.start > limit;
  if ((threadIdx.x & (team - 1)) == 0) is_long[own] = too_long;
  const bool any_long = __syncthreads_or(too_long);
  range.exists &= !too_long;
  reduce_range<false>(ranges, range, team);
  for (int other = 0; any_long && other < teams; ++other)
    if (is_long[other]) reduce_range<true>(ranges, ranges.range(first + other), THREADS);
}
