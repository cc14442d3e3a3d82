// ---- Searches ----

// The first position in [low, high) at which `reached` holds, or `high`. Once it holds, it must stay so.
template <class Reached> DEVICE idx first_reached(idx low, idx high, Reached reached) {
  while (low < high) {
    const idx middle = low + (high - low) / 2;
    if (reached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The same, in widening steps from a guess: a good guess takes two looks.
template <class Reached> DEVICE idx first_reached_near(idx guess, idx low, idx high, Reached reached) {
  if (low >= high) return low;
  guess = guess < low ? low : guess >= high ? high - 1 : guess;
  idx step = 1;
  if (reached(guess)) {
    for (high = guess; high - step >= low && reached(high - step); step *= 2) high -= step;
    low = high - step >= low ? high - step + 1 : low;
  } else {
    for (low = guess + 1; step <= high - low && !reached(low + step - 1); step *= 2) low += step;
    high = step <= high - low ? low + step - 1 : high;
  }
  return first_reached(low, high, reached);
}

// The same by a whole warp, which looks at 32 positions at a time.
template <class Reached> DEVICE idx first_reached_by_warp(idx low, idx high, Reached reached) {
  while (low < high) {
    const idx step = (high - low + 31) / 32, look = low + idx(threadIdx.x % 32) * step + step - 1;
    const int before = __popc(__ballot_sync(~0u, look < high && !reached(look)));
    low += before * step;
    high = minimum<idx>(high, low + step - 1);
  }
  return low;
}

// The latest answer of `segment_of`, from which it guesses the next.
struct Trail { idx entry, segment; };

// The last of `count` segments that starts at or before `entry`. Any offsets give one in range.
template <class Start> DEVICE idx segment_of(idx entry, idx count, idx entries, Trail& trail, Start start) {
  const f32 share = minimum(maximum((f32(entry - trail.entry) + 0.5f) / f32(entries), -1.0f), 1.0f);
  const idx guess = trail.segment + idx(share * f32(count)) + 1;
  trail = {entry, first_reached_near(guess, 1, count, [&](idx s) { return start(s) > entry; }) - 1};
  return trail.segment;
}

// The same for an entry that probably lies in the latest segment or the next.
template <class Start> DEVICE idx segment_near(idx entry, idx count, idx entries, Trail& trail, Start start) {
  FOR(step, 2) {
    const idx next = trail.segment + step + 1;
    if (entry >= trail.entry && (next >= count || start(next) > entry)) return (trail = {entry, next - 1}).segment;
  }
  return segment_of(entry, count, entries, trail, start);
}
