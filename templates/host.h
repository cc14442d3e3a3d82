// CUDA's blocks, warps and barriers on one CPU thread, so that generated kernels run unchanged.
//
// Blocks run one after another. Their threads run as a plain loop, and only a thread that has to wait
// gets a stack of its own. With REVERSE_THREADS both orders are reversed, which exposes a missing barrier.

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
#define __constant__ static const
#define memcpy __builtin_memcpy
#define fma __builtin_fma
#define fmaf __builtin_fmaf

#define UNARY(name) \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
  static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  static inline double name(double x, double y) { return __builtin_##name(x, y); }
namespace cuda_math {
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(erf) UNARY(erfc)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(hypot)
}
using namespace cuda_math;

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

#if defined(__x86_64__) && defined(__ELF__)
// `swapcontext` makes a system call for the signal mask, and is over ten times slower than this.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);
asm(".text\n.hidden switch_stack\n.globl switch_stack\nswitch_stack:\n"
    "push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
    "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"
    "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n ret\n");
namespace host {
struct Context {
  void* top;
  void prepare(char* stack, unsigned long size, void (*start)()) {
    void** end = reinterpret_cast<void**>(stack + size);
    end[-2] = reinterpret_cast<void*>(start);
    top = end - 8;
  }
  void switch_to(Context& other) { switch_stack(&top, other.top); }
};
}
#else
#define _XOPEN_SOURCE 700
#include <ucontext.h>
namespace host {
struct Context {
  ucontext_t saved;
  void prepare(char* stack, unsigned long size, void (*start)()) {
    getcontext(&saved);
    saved.uc_stack.ss_sp = stack, saved.uc_stack.ss_size = size;
    makecontext(&saved, start, 0);
  }
  void switch_to(Context& other) { swapcontext(&saved, &other.saved); }
};
}
#endif

namespace host {

constexpr unsigned MOST_THREADS = 1024;

struct Barrier { unsigned arrived, generation; };
struct Fiber { Context context; unsigned thread; bool done; };

static Context scheduler;
static Fiber fibers[MOST_THREADS], *running;
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
static unsigned started, finished, progress;
static void (*run_thread)();
static const void* arguments;

static unsigned in_order(unsigned position, unsigned count) {
#ifdef REVERSE_THREADS
  return count - 1 - position;
#else
  return position;
#endif
}

static void release_if_complete(Barrier& barrier, unsigned expected) {
  if (barrier.arrived && barrier.arrived == expected) barrier.arrived = 0, ++barrier.generation;
}

static void wait(Barrier& barrier, unsigned expected) {
  const unsigned generation = barrier.generation;
  ++barrier.arrived, ++progress;
  release_if_complete(barrier, expected);
  // Even the last to arrive steps back, so that threads always go on in the same order.
  do running->context.switch_to(scheduler);
  while (barrier.generation == generation);
}

static void run_fiber() {
  while (started < blockDim.x) {
    threadIdx.x = running->thread = in_order(started++, blockDim.x);
    run_thread();
    ++finished, ++progress;
    release_if_complete(block_barrier, blockDim.x - finished);
  }
  running->done = true;
  running->context.switch_to(scheduler);
}

static void resume(Fiber& fiber) {
  running = &fiber, threadIdx.x = fiber.thread;
  scheduler.switch_to(fiber.context);
}

// False if the threads wait for each other for ever.
static bool run_block(char* stacks, unsigned long stack_bytes) {
  unsigned count = 0;
  for (started = finished = 0; started < blockDim.x; ++count) {
    fibers[count].done = false;
    fibers[count].context.prepare(stacks + count * stack_bytes, stack_bytes, run_fiber);
    resume(fibers[count]);
  }
  while (finished < blockDim.x) {
    progress = 0;
    for (unsigned at = 0; at < count; ++at)
      if (!fibers[at].done) resume(fibers[at]);
    if (!progress) return false;
  }
  return true;
}

template <class Kernel, void (*ENTRY)(Kernel)>
bool launch(unsigned blocks, unsigned threads, const void* packed, char* stacks, unsigned long stack_bytes) {
  Kernel kernel;
  memcpy(&kernel, packed, sizeof(Kernel));
  arguments = &kernel, gridDim.x = blocks, blockDim.x = threads;
  run_thread = [] { ENTRY(*static_cast<const Kernel*>(arguments)); };
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = in_order(block, blocks);
    if (!run_block(stacks, stack_bytes)) return false;
  }
  return true;
}

// What each of the warp's `lanes` offered. Two sets take turns, since a lane may be one exchange ahead.
static const unsigned long long* exchange(unsigned lanes, unsigned long long own) {
  static unsigned long long offers[MOST_THREADS / 32][2][2][32];
  static Barrier group_barriers[MOST_THREADS];
  const unsigned warp = threadIdx.x / 32;
  Barrier& barrier = ~lanes ? group_barriers[warp * 32 + __builtin_ctz(lanes)] : warp_barriers[warp];
  unsigned long long* offered = offers[warp][!~lanes][barrier.generation % 2];
  offered[threadIdx.x % 32] = own;
  wait(barrier, __builtin_popcount(lanes));
  return offered;
}

}  // namespace host

#define HOST_ENTRY(entry) \
  extern "C" __attribute__((visibility("default"))) \
  bool launch_##entry(unsigned blocks, unsigned threads, const void* packed, char* stacks, unsigned long bytes) { \
    return host::launch<Kernel, entry>(blocks, threads, packed, stacks, bytes); \
  }

static inline void __syncthreads() { host::wait(host::block_barrier, blockDim.x - host::finished); }
static inline void __syncwarp(unsigned lanes = ~0u) { host::exchange(lanes, 0); }
static inline void __threadfence_system() {}
static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
static inline int __ffs(unsigned x) { return __builtin_ffs(x); }

static inline bool __syncthreads_or(bool own) {
  static bool votes[2];
  bool& vote = votes[host::block_barrier.generation % 2];
  vote = own || (host::block_barrier.arrived && vote);
  __syncthreads();
  return vote;
}

template <class T> T __shfl_xor_sync(unsigned lanes, T own, int flip) {
  return T(host::exchange(lanes, own)[threadIdx.x % 32 ^ flip]);
}

template <class T> T __shfl_up_sync(unsigned lanes, T own, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return T(host::exchange(lanes, own)[lane >= distance ? lane - distance : lane]);
}

static inline unsigned __ballot_sync(unsigned, bool own) {
  static unsigned ballots[host::MOST_THREADS / 32][2];
  host::Barrier& barrier = host::warp_barriers[threadIdx.x / 32];
  unsigned& ballot = ballots[threadIdx.x / 32][barrier.generation % 2];
  ballot = (barrier.arrived ? ballot : 0) | unsigned(own) << threadIdx.x % 32;
  host::wait(barrier, 32);
  return ballot;
}

template <class T> T atomicExch(T* at, T value) {
  const T before = *at;
  *at = value;
  return before;
}
template <class T> T atomicAdd(T* at, T value) { return atomicExch(at, *at + value); }
template <class T> T atomicMax(T* at, T value) { return atomicExch(at, *at > value ? *at : value); }
template <class T> T atomicCAS(T* at, T expected, T value) { return atomicExch(at, *at == expected ? value : *at); }
