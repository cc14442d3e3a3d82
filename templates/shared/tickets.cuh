// ---- Tickets: several stages in one launch ----
//
// Blocks take their jobs in the order in which they start, and wait only for earlier ones, which are running.

// In different sectors, so that polling one does not hold up the other.
struct Progress { alignas(32) u32 taken; alignas(32) u32 done; };
static_assert(sizeof(Progress) == 64, "the scratch memory is sized for this");

// A block that loads such a count then sees what was written before it was counted.
DEVICE void count_releasing(u32* count) {
#ifdef __CUDA_ARCH__
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
#else
  ++*count;
#endif
}

DEVICE u32 load_acquiring(const u32* count) {
#ifdef __CUDA_ARCH__
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
#else
  return *count;
#endif
}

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
