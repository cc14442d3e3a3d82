// ---- Tickets: several stages in one launch ----
//
// Blocks take their jobs in the order in which they start, and wait only for earlier ones, which are running.

// In different sectors, so that polling one does not hold up the other.
struct Progress { alignas(32) u32 taken; alignas(32) u32 done; };
static_assert(sizeof(Progress) == 64, "the scratch memory is sized for this");

DEVICE idx take_ticket(Progress* progress) {
  __shared__ u32 ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(&progress->taken, 1u);
  __syncthreads();
  return ticket;
}

// Afterwards the block sees what the first `jobs` have written, provided that no later job ends before them.
DEVICE void await_jobs(const Progress* progress, idx jobs) {
  if (threadIdx.x == 0 && jobs > 0)
    while (idx(load_acquiring(&progress->done)) < jobs) {}
  __syncthreads();
}

DEVICE void end_job(Progress* progress) {
  __syncthreads();
  if (threadIdx.x == 0) count_releasing(&progress->done);
}
