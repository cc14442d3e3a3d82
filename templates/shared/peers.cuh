// The lanes of this warp whose `value` has the same lowest BITS bits.
template <int BITS> DEVICE u32 lanes_sharing(u32 value) {
  u32 peers = ~0u;
  FOR(bit, BITS) {
    const bool set = value >> bit & 1;
    peers &= __ballot_sync(~0u, set) ^ (set ? 0 : ~0u);
  }
  return peers;
}
