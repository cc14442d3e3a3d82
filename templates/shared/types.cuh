// ---- Types, conversions and wide memory accesses ----

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define DEVICE __device__ __forceinline__
#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <class T> constexpr bool is_float = false;
template <> constexpr bool is_float<f16> = true;
template <> constexpr bool is_float<bf16> = true;
template <> constexpr bool is_float<f32> = true;
template <> constexpr bool is_float<f64> = true;

template <int BYTES> struct Sized;
template <> struct Sized<1> { using Bits = u8; };
template <> struct Sized<2> { using Bits = u16; };
template <> struct Sized<4> { using Bits = u32; };
template <> struct Sized<8> { using Bits = u64; };
template <class T> using BitsOf = typename Sized<sizeof(T)>::Bits;

template <class To, class From> DEVICE To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T> DEVICE T infinity() { return T(bit_cast<f32>(0x7f800000u)); }
// What a failed check leaves behind: all bits set is a NaN in every float type.
template <class T> DEVICE T invalid() { return bit_cast<T>(BitsOf<T>(is_float<T> ? ~0ull : 0)); }
template <class T> DEVICE T poison(bool valid, T x) { return valid ? x : invalid<T>(); }

// Of `?:` the compiler may make a branch, or for two packs a choice of addresses, which moves them out of registers.
template <class T> DEVICE T either(bool first, T a, T b) { return first ? a : b; }

template <class T> DEVICE T highest() {
  if constexpr (is_float<T>) return infinity<T>();
  else return T(BitsOf<T>(~0ull) >> (T(-1) < T(0)));
}

template <class T> DEVICE T lowest() {
  if constexpr (is_float<T>) return -infinity<T>();
  else return T(~highest<T>());
}

template <class T> DEVICE T widen(T x) { return x; }
DEVICE f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }
DEVICE f32 widen(f16 x) {
#ifdef __CUDA_ARCH__
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const u32 rest = u32(x.bits & 0x7fff) << 13;
  const f32 size = rest >= 0x0f800000 ? bit_cast<f32>(rest | 0x7f800000) : bit_cast<f32>(rest) * 0x1p112f;
  return x.bits & 0x8000 ? -size : size;
#endif
}

// Rounding to odd keeps what a second rounding needs, so that the two act as one.
DEVICE f32 before_halving(f32 x) { return x; }
template <class T> DEVICE f32 before_halving(T x) {
  const f64 exact = f64(x);
  const f32 near = f32(exact);
  if (f64(near) == exact || near != near) return near;
  return bit_cast<f32>((bit_cast<u32>(near) - (fabs(f64(near)) > fabs(exact))) | 1);
}

DEVICE void assign(bf16& to, f32 x) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  const u32 bits = bit_cast<u32>(x);
  to.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

DEVICE void assign(f16& to, f32 x) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  const u32 bits = bit_cast<u32>(x) & 0x7fffffff;
  const u32 subnormal = bit_cast<u32>(fabs(x) + 0.5f) & 0x7ff;
  const u32 normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
  const u32 size = x != x ? 0x7fff : bits >= 0x47800000 ? 0x7c00 : bits < 0x38800000 ? subnormal : normal;
  to.bits = size | (bit_cast<u32>(x) >> 16 & 0x8000);
#endif
}

// A float saturates on its way to an integer, and NaN becomes 0.
template <class To, class From> DEVICE To convert(From from) {
  const auto x = widen(from);
  if constexpr (is_float<To> && sizeof(To) == 2) {
    To half;
    assign(half, before_halving(x));
    return half;
  } else if constexpr (is_float<From> && !is_float<To>) {
    using Wide = decltype(x);
    if (To(2) == To(1)) return x != 0;
    return x >= Wide(highest<To>()) ? highest<To>() : x <= Wide(lowest<To>()) ? lowest<To>() : To(x == x ? x : 0);
  } else {
    return To(x);
  }
}

// N neighbouring elements, held as whole words so that they move in accesses of up to 16 bytes.
template <class T, int N> struct Pack {
  static constexpr int BYTES = sizeof(T) * N;
  using Word = typename Sized<(sizeof(T) == 8 ? 8 : BYTES < 4 ? BYTES : 4)>::Bits;
  static constexpr int PER_WORD = sizeof(Word) / sizeof(T);
  struct alignas(BYTES < 16 ? BYTES : 16) Words { Word at[N / PER_WORD]; } words;

  DEVICE T operator[](int i) const {
    return bit_cast<T>(BitsOf<T>(words.at[i / PER_WORD] >> i % PER_WORD * 8 * sizeof(T)));
  }

  // Elements are set in rising order.
  DEVICE void set(int i, T x) {
    const Word shifted = Word(bit_cast<BitsOf<T>>(x)) << i % PER_WORD * 8 * sizeof(T);
    words.at[i / PER_WORD] = i % PER_WORD ? words.at[i / PER_WORD] | shifted : shifted;
  }

  DEVICE void load(const T* from, bool wanted = true) {
    FOR(i, N / PER_WORD) words.at[i] = Word(is_float<T> ? ~0ull : 0);
    if (wanted) words = *reinterpret_cast<const Words*>(from);
  }

  DEVICE void store(T* to) const { *reinterpret_cast<Words*>(to) = words; }

  // For a table's rows: in the cache they give way to the indices, each line of which is read many times.
  DEVICE void look_up(const T* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
    if constexpr (BYTES == 16 && sizeof(Word) == 4) {
      load(from, false);
      if (wanted)
        asm volatile("ld.global.L1::evict_first.v4.u32 { %0, %1, %2, %3 }, [%4];"
                     : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) : "l"(from));
    } else
#endif
      load(from, wanted);
  }

  // For a result, which should not push out of the cache what this call still reads.
  DEVICE void stream(T* to) const {
#ifdef __CUDA_ARCH__
    if constexpr (BYTES == 16 && sizeof(Word) == 4) {
      asm volatile("st.global.cs.v4.u32 [%0], { %1, %2, %3, %4 };"
                   :: "l"(to), "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]) : "memory");
    } else
#endif
      store(to);
  }
};

// Adds to memory with one rounding, and leaves it untouched when there is nothing to add.
template <int N, class T, class Term> DEVICE void add_into(T* to, const Pack<Term, N>& terms) {
  bool any = false;
  FOR(i, N) any |= terms[i] != 0;
  if (!any) return;
  Pack<T, N> before, after;
  before.load(to);
  FOR(i, N) after.set(i, terms[i] != 0 ? convert<T>(widen(before[i]) + terms[i]) : before[i]);
  after.store(to);
}

template <class T, class Term> DEVICE void add_into(T* to, Term term) {
  if (term != 0) *to = convert<T>(widen(*to) + term);
}

// Division of a number below 2^31 by one that the host has prepared.
struct Divisor { u32 multiplier, shift; };
DEVICE i32 quotient(i32 x, Divisor by) { return i32(u64(u32(x)) * by.multiplier >> by.shift); }
// The same below 2^63.
struct WideDivisor { u64 multiplier, shift; };
DEVICE i64 quotient(i64 x, WideDivisor by) { return i64(__umul64hi(u64(x) << 1, by.multiplier) >> u32(by.shift)); }

template <class T> DEVICE T maximum(T a, T b) { return a >= b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a <= b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
DEVICE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif
