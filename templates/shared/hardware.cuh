// ---- What only some cards can do, each with a form that works anywhere ----

// A kernel may be started while the one before it still runs, which hides the cost of its launch.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Or the assembler would move a load into the branch that uses it, where it is in flight alone.
DEVICE void keep_loads_above() {
#ifdef __CUDA_ARCH__
  __syncwarp(__activemask());
#endif
}

// Within an ulp, for numbers far from the ends of the range.
DEVICE f32 rough_reciprocal(f32 x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}
