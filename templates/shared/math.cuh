// ---- Functions with NumPy's meaning, where C++ has another or none ----

template <class T> DEVICE T wrap_add(T a, T b) { return T(u64(a) + u64(b)); }
template <class T> DEVICE T wrap_subtract(T a, T b) { return T(u64(a) - u64(b)); }
template <class T> DEVICE T wrap_multiply(T a, T b) { return T(u64(a) * u64(b)); }
template <class T> DEVICE T wrap_negate(T a) { return T(0 - u64(a)); }
template <class T> DEVICE bool is_negative(T a) { return a <= T(0) && a != T(0); }
template <class T> DEVICE T wrap_abs(T a) { return is_negative(a) ? wrap_negate(a) : a; }
template <class T> DEVICE T sign_of(T a) { return a > T(0) ? T(1) : is_negative(a) ? T(-1) : a; }
template <class T> DEVICE T invert(T a) { return T(~a); }
DEVICE bool invert(bool a) { return !a; }

template <class T> DEVICE T wrap_power(T base, T exponent) {
  if (is_negative(exponent)) return wrap_abs(base) != T(1) ? T(0) : exponent & 1 ? base : T(1);
  T result = 1;
  for (; exponent; exponent >>= 1, base = wrap_multiply(base, base))
    if (exponent & 1) result = wrap_multiply(result, base);
  return result;
}

template <class T> DEVICE T shift_left(T a, T by) { return u64(by) < 8 * sizeof(T) ? T(u64(a) << by) : T(0); }
template <class T> DEVICE T shift_right(T a, T by) {
  return u64(by) < 8 * sizeof(T) ? T(a >> by) : T(-i64(is_negative(a)));
}

template <class T> DEVICE T truncated_mod(T a, T b) {
  if constexpr (is_float<T>) return fmod(a, b);
  else return wrap_abs(b) == T(1) || b == T(0) ? T(0) : T(a % b);
}

template <class T> DEVICE T floor_mod(T a, T b) {
  const T rest = truncated_mod(a, b);
  return rest != T(0) && is_negative(rest) != is_negative(b) ? T(rest + b) : rest;
}

template <class T> DEVICE T floor_divide(T a, T b) {
  const T rest = truncated_mod(a, b);
  const T too_high = T(rest != T(0) && is_negative(rest) != is_negative(b));
  if constexpr (is_float<T>) return b == T(0) ? a / b : rint((a - rest) / b) - too_high;
  else return b == T(0) ? T(0) : wrap_abs(b) == T(1) ? wrap_multiply(a, b) : T(a / b - too_high);
}

template <class T> DEVICE T reciprocal_sqrt(T a) { return T(1) / sqrt(a); }

// For 0 <= x <= 1, where a minimax polynomial is within two ulps, at a fraction of the general function's cost.
DEVICE f64 small_log1p(f64 x) {
  const f64 terms[] = {0.08800738486144674, 0.12001072809590713, 0.13314144209654935, 0.15385570064958623,
                       0.18181789436132859, 0.22222222717427864, 0.2857142856710876, 0.40000000000014585, 2.0 / 3};
  const f64 z = x / (2 + x), square = z * z;  // the result is 2 atanh(z), and 2 z is x - x z
  f64 rest = 0.1616404561194353;
  FOR(i, 9) rest = fma(rest, square, terms[i]);
  return fma(z, fma(rest, square, -x), x);
}
DEVICE f32 small_log1p(f32 x) {
  const f32 terms[] = {-0.03006574f, 0.079204455f, -0.13753796f, 0.19153652f, -0.24857163f, 0.33321324f, -0.49999648f};
  f32 rest = 0.0053648106f;
  FOR(i, 7) rest = fmaf(rest, x, terms[i]);
  return fmaf(x * x, rest, x);
}

template <class T> DEVICE T softplus(T a) { return maximum(a, T(0)) + small_log1p(exp(-fabs(a))); }
template <class T> DEVICE T log_add_exp(T a, T b) {
  return maximum(a, b) + small_log1p(exp(a == b ? T(0) : -fabs(a - b)));
}

// For numbers far from the ends of the range. One step of third order takes float32's precision past float64's.
DEVICE f64 moderate_reciprocal(f64 x) {
  const f64 rough = rough_reciprocal(f32(x)), error = fma(-x, rough, 1.0);
  return fma(fma(error, error, error), rough, rough);
}

// For 1 <= b <= 2, which needs none of a division's special cases.
DEVICE f64 divide_by_moderate(f64 a, f64 b) { return a / b; }
DEVICE f32 divide_by_moderate(f32 a, f32 b) {
  const f32 inverse = rough_reciprocal(b), rough = a * inverse;
  return fmaf(fmaf(-b, rough, a), inverse, rough);
}

template <class T> DEVICE T sigmoid(T a) {
  const T small = exp(-fabs(a));
  return divide_by_moderate(a >= T(0) ? T(1) : small, T(1) + small);
}

// As literals, these would take two instructions each to load, as those of CUDA's own erfc do.
__constant__ f64 ERFC_TERMS[] = {
    -0.014852494397358909, 0.005202810965494014, 0.03285514131570371, -0.011406964601937655, -0.05569383118038968,
    0.04693650705715539, 0.07696729367031181, -0.15453791495807429, -0.014896212101468354, 0.36211472680430545,
    -0.46597347830173075, -0.1438510320323826, 1.5646862276260014, -3.3753668250059996, 4.8884169546987,
    -5.568349991717512, 5.293625406041619, -4.326830650505593, 3.0928348090609856, -1.9530974581617646,
    1.095995661000491};

// Within 5 ulps: exp(-a * a) / (a + 4), times a polynomial in a / (a + 4) - 1 / 2.
DEVICE f64 complementary_erf(f64 x) {
  const f64 a = fabs(x) < 27.3 ? fabs(x) : 27.3, inverse = moderate_reciprocal(a + 4), t = fma(a, inverse, -0.5);
  f64 scaled = -0.006125999792130077;
  FOR(i, 21) scaled = fma(scaled, t, ERFC_TERMS[i]);
  scaled *= inverse;
  const f64 lost_to_rounding = fma(-a, a, a * a), tail = fma(scaled, lost_to_rounding, scaled) * exp(-x * x);
  return x < 0 ? 2 - tail : tail;
}
DEVICE f32 complementary_erf(f32 x) { return erfc(x); }

// Within 9 ulps, at half of erfc's cost: exp(-a * a) / (a + 2), times a minimax polynomial in a / (a + 2).
DEVICE f32 quick_erfc(f32 x) {
  const f32 terms[] = {0.37239978f, -0.29275095f, -0.05060977f, -0.23591849f, 0.4292159f, 0.9725299f, -2.5135052f, 2};
  const f32 a = minimum(fabs(x), 10.2f), inverse = rough_reciprocal(a + 2);
  f32 scaled = -0.117188215f;
  FOR(i, 8) scaled = fmaf(scaled, a * inverse, terms[i]);
  scaled *= inverse;
  const f32 square = a * a, power = square * 1.442695f;
  const f32 lost_to_rounding = fmaf(power, 0.6931472f, -square) - fmaf(a, a, -square);
  const f32 tail = fmaf(scaled, lost_to_rounding, scaled) * exp2(-power);
  return x < 0 ? 2 - tail : tail;
}

// Rounds to float16 (13 bits fewer) or bfloat16 (16), away from zero with the probability that keeps the mean.
template <int DROPPED_BITS> DEVICE f32 dither(u64 position, u64 seed, f32 x) {
  const u64 mixed = seed * 0x9E3779B97F4A7C15ull;
  u32 noise = u32(position + (position >> 32) + (mixed >> 32)) ^ u32(mixed);
  noise = (noise ^ noise >> 16) * 0x85EBCA6Bu;
  // With the value mixed in, a seed that is used again does not favour one direction for an element.
  noise = (noise ^ noise >> 16 ^ bit_cast<u32>(x)) * 0xC2B2AE35u;
  // Lines the half type's subnormals up with float32's.
  constexpr f32 SCALE = DROPPED_BITS == 13 ? 0x1p-112f : 1.0f;
  const u32 bits = bit_cast<u32>(x * SCALE) + (noise >> (32 - DROPPED_BITS));
  return x != x ? x : bit_cast<f32>(bits >> DROPPED_BITS << DROPPED_BITS) * (1 / SCALE);
}
