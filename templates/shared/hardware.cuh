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

// For 1 <= b <= 2, which needs none of a division's special cases.
DEVICE f64 divide_by_moderate(f64 a, f64 b) { return a / b; }
DEVICE f32 divide_by_moderate(f32 a, f32 b) {
#ifdef __CUDA_ARCH__
  f32 inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  const f32 rough = a * inverse;
  return fmaf(fmaf(-b, rough, a), inverse, rough);
#else
  return a / b;
#endif
}
