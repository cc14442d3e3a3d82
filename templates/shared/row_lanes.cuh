constexpr int THREADS = LANES > 256 ? LANES : 256, BLOCK_ROWS = THREADS / LANES, COLUMNS_PER_ITEM = VEC;

DEVICE idx row_in_block() { return threadIdx.x / LANES; }
DEVICE idx lane_in_row() { return threadIdx.x % LANES; }

// Gives every lane of a row the merged accumulator.
template <class Accumulator> DEVICE void merge_row(Accumulator& own) {
  merge_lanes(own, 1, LANES);
  if constexpr (LANES > 32) {
    constexpr int WARPS = (LANES + 31) / 32;
    __shared__ Accumulator of_warp[THREADS / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    own = of_warp[threadIdx.x / LANES * WARPS + threadIdx.x % WARPS];
    merge_lanes(own, 1, WARPS);
  }
}
