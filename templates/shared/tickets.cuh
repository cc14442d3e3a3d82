// ---- Tickets: several stages in one launch ----
//
// Blocks take their jobs in the order in which they start, and wait only for earlier ones, which are running.

struct Progress { u32 taken, done; };

DEVICE idx take_ticket(Progress* progress) {
  __shared__ u32 ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(&progress->taken, 1u);
  __syncthreads();
  return ticket;
}

// Afterwards the block sees what the first `jobs` have written, provided that no later job ends before them.
DEVICE void await_jobs(const volatile Progress* progress, idx jobs) {
  if (threadIdx.x == 0 && jobs > 0) {
    while (idx(progress->done) < jobs) {}
    __threadfence();
  }
  __syncthreads();
}

DEVICE void end_job(Progress* progress) {
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence();
  atomicAdd(&progress->done, 1u);
}
