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

DEVICE u32 group_lanes() { return ~0u >> (32 - LANES) << (threadIdx.x % 32 / LANES * LANES); }

// Gives every lane of a group the merged accumulator, whatever the warp's other groups are doing.
template <class Accumulator> DEVICE void merge_group(Accumulator& own) {
  merge_lanes(own, 1, LANES, group_lanes());
}

// Leaves the merged state of each `team` threads in the team's first group. The whole block calls it.
DEVICE void merge_team(State& state, int team) {
  merge_lanes(state, LANES, team);
  if (team <= 32) return;
  __shared__ State states[THREADS / 32][LANES];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();
  if (lane < LANES) states[warp][lane] = state;
  __syncthreads();
  if ((threadIdx.x & (team - 1)) < LANES)
#pragma unroll 1
    for (int other = 1; other < team / 32; ++other) state.merge(states[warp + other][lane]);
}

// Each team reduces a range of its own; those longer than `limit` are then done by the whole block.
template <class Ranges> DEVICE void reduce_ranges(const Ranges& ranges, int team, idx limit) {
  __shared__ Range of_team[GROUPS];
  __shared__ u32 long_teams[GROUPS], long_count;
  const int own_team = threadIdx.x >> (__ffs(team) - 1);
  if (threadIdx.x == 0) long_count = 0;
  __syncthreads();
  if ((threadIdx.x & (team - 1)) == 0) {
    const Range range = of_team[own_team] = ranges.range(idx(blockIdx.x) * (THREADS >> (__ffs(team) - 1)) + own_team);
    if (range.exists && range.stop - range.start > limit) long_teams[atomicAdd(&long_count, 1u)] = own_team;
  }
  __syncthreads();
  // One loop for both kinds keeps one copy of the code.
#pragma unroll 1
  for (u32 done = 0;; ++done, team = THREADS) {
    // Read here and not a round ahead: NVRTC 13.0 may forget to wait for a load that crosses the loop's end.
    Range range = of_team[done ? long_teams[done - 1] : own_team];
    if (done) range = ranges.whole(range);
    else range.exists &= range.stop - range.start <= limit;
    State state;
    state.clear();
    const int member = (threadIdx.x & (team - 1)) / LANES;
    if (range.exists) ranges.add_range(state, range, member, team / LANES);
    merge_team(state, team);
    if (range.exists && member == 0) ranges.finish(state, range.row, column_of(range.slice));
    if (done == long_count) return;
  }
}

// Merges every `step`th state from `first` on, with several loads in flight.
template <int BYTES, class At> DEVICE void merge_states(State& state, idx first, idx stop, int step, At at) {
  constexpr int BATCH = BYTES / sizeof(State) > 8 ? 8 : (BYTES + sizeof(State) - 1) / sizeof(State);
#pragma unroll 1
  for (; first < stop; first += BATCH * step) {
    State batch[BATCH];
    FOR(k, BATCH) batch[k] = at(first + k * step < stop ? first + k * step : first);
    FOR(k, BATCH) if (first + k * step < stop) state.merge(batch[k]);
  }
}
