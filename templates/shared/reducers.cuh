// ---- Accumulators: each can add an element, and merge with another of its kind ----

template <class T> struct Sum {
  T result;
  DEVICE void clear() { result = T(0); }
  DEVICE void add(T x) {
    if constexpr (is_float<T>) result += x;
    else result = T(u64(result) + u64(x));
  }
  DEVICE void merge(const Sum& other) { add(other.result); }
};

template <class T> struct Prod {
  T result;
  DEVICE void clear() { result = T(1); }
  DEVICE void add(T x) {
    if constexpr (is_float<T>) result *= x;
    else result = T(u64(result) * u64(x));
  }
  DEVICE void merge(const Prod& other) { add(other.result); }
};

template <class T, bool MAX> struct Extreme {
  T result;
  DEVICE void clear() { result = MAX ? lowest<T>() : highest<T>(); }
  DEVICE void add(T x) { result = MAX ? maximum(result, x) : minimum(result, x); }
  DEVICE void merge(const Extreme& other) { add(other.result); }

  // For sums of exp(x - reference()), which follow a maximum while it grows.
  DEVICE T reference() const {
    const T largest = bit_cast<T>(BitsOf<T>(bit_cast<BitsOf<T>>(infinity<T>()) - 1));
    return minimum(maximum(result, -largest), largest);
  }
  DEVICE T decay_since(const Extreme& earlier) const { return exp(earlier.reference() - reference()); }
};
template <class T> using Max = Extreme<T, true>;
template <class T> using Min = Extreme<T, false>;

// NaN beats every number, and of equals the first wins. No elements give -1.
template <class T, class Position, bool MAX> struct ArgExtreme {
  T best;
  Position result;
  DEVICE void clear() { best = MAX ? lowest<T>() : highest<T>(), result = -1; }
  DEVICE void add(T x, Position position) {
    const bool earlier = BitsOf<Position>(position) < BitsOf<Position>(result);
    const bool wins = x != x ? best == best || earlier : x == best ? earlier : MAX ? x > best : x < best;
    if (wins) best = x, result = position;
  }
  DEVICE void merge(const ArgExtreme& other) { add(other.best, other.result); }
};
template <class T, class Position> using ArgMax = ArgExtreme<T, Position, true>;
template <class T, class Position> using ArgMin = ArgExtreme<T, Position, false>;

// The value held by the thread whose lane differs from this one's in the bits of `flip`.
template <class T> DEVICE T from_lane(const T& value, int flip, u32 lanes = ~0u) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  FOR(i, int(sizeof(words) / 4)) words[i] = __shfl_xor_sync(lanes, words[i], flip);
  return bit_cast<T>(words);
}

// Merges, within a warp, the accumulators of the lanes that differ only in the bits from `first` up to `stop`.
template <class Accumulator> DEVICE void merge_lanes(Accumulator& own, int first, int stop, u32 lanes = ~0u) {
  for (int flip = first; flip < stop && flip < 32; flip *= 2) own.merge(from_lane(own, flip, lanes));
}
