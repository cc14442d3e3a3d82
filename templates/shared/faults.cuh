// ---- Reporting bad indices and offsets ----

// One per host thread, in device memory. `mirror` is host memory, which the host reads without waiting.
struct Faults {
  u64 earliest;  // the complement of the first failure's check number and position; 0 if there is none
  u32 lock;
  volatile i64* mirror;
};

DEVICE bool is_pending(const Faults* faults) { return faults && faults->earliest != 0; }

// Of all failures the earliest is kept, so that the message does not depend on timing.
__device__ __noinline__ void report(Faults* faults, i64 number, i64 position, i64 value, i64 low, i64 stop, i64 given) {
  if (!faults) return;
  const u64 rank = ~(u64(number) << 40 | u64(position));
  volatile u64* earliest = &faults->earliest;
  if (*earliest >= rank || atomicMax(&faults->earliest, rank) >= rank) return;
  while (*earliest == rank) {
    if (atomicCAS(&faults->lock, 0u, 1u) != 0) continue;
    if (*earliest == rank) {
      const i64 fields[] = {number, position, value, low, stop, given};
      FOR(i, 6) faults->mirror[1 + i] = fields[i];
      __threadfence_system();
      faults->mirror[0] = 1;
    }
    __threadfence_system();
    atomicExch(&faults->lock, 0u);
    return;
  }
}

DEVICE bool in_range(i64 value, i64 low, i64 stop) { return low == 0 ? u64(value) < u64(stop) : value >= low && value < stop; }

template <bool REPORTS = true, class Given>
DEVICE bool check(Faults* faults, i64 number, i64 value, i64 low, i64 stop, i64 position, Given given, bool wanted = true) {
  const bool valid = in_range(value, low, stop);
  if (REPORTS && !valid && wanted) {
    if constexpr (is_float<Given>) report(faults, number, position, value, low, stop, bit_cast<i64>(f64(widen(given))));
    else report(faults, number, position, value, low, stop, i64(given));
  }
  return valid;
}

DEVICE bool all_true(bool value) { return value; }
template <class T, int N> DEVICE bool all_true(const T (&values)[N]) {
  bool all = true;
  FOR(i, N) all &= all_true(values[i]);
  return all;
}
