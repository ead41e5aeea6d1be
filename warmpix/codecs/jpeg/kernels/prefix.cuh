// Running totals over the subsequences of a scan, which restart markers cut into intervals.
// `a.then(b)` is the total of a stretch `a` and the stretch `b` that follows it.

// Work up to some point of the scan.
struct Progress {
  u32 restarts;
  u32 blocks;  // completed since the last restart marker
  u32 quads;

  DEVICE Progress then(Progress next) const {
    return {restarts + next.restarts, next.restarts ? next.blocks : blocks + next.blocks,
            quads + next.quads};
  }
};

// Sums of DC differences since the last restart marker: 16 bits for each component.
struct DcSums {
  u32 restarts, low, high;

  DEVICE DcSums then(DcSums next) const {
    return next.restarts ? next : DcSums{restarts, __vadd2(low, next.low), __vadd2(high, next.high)};
  }
};

template <class T>
DEVICE T from_lane_below(T value, u32 distance) {
  const auto [a, b, c] = value;
  const T moved = {__shfl_up_sync(ALL_LANES, a, distance), __shfl_up_sync(ALL_LANES, b, distance),
                   __shfl_up_sync(ALL_LANES, c, distance)};
  return threadIdx.x % WARP >= distance ? moved : T{};
}

// Returns the total of the threads before this one. Called by a whole thread block.
template <class T>
DEVICE T total_before(T own, T& total) {
  __shared__ T warp_totals[TILE_SUBSEQS / WARP];
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) own = from_lane_below(own, distance).then(own);
  if (threadIdx.x % WARP == WARP - 1) warp_totals[threadIdx.x / WARP] = own;
  __syncthreads();
  T before = {};
  total = {};
#pragma unroll
  for (u32 warp = 0; warp < TILE_SUBSEQS / WARP; ++warp) {
    if (warp == threadIdx.x / WARP) before = total;
    total = total.then(warp_totals[warp]);
  }
  __syncthreads();
  return before.then(from_lane_below(own, 1));
}

// The total of tiles [0, tile), each of which `read` waits for. Called by a whole thread block.
template <class T, class Read>
DEVICE T total_of_tiles(u32 tile, Read read) {
  T total = {};
  for (u32 first = 0; first < tile; first += TILE_SUBSEQS) {
    T part;
    total_before(first + threadIdx.x < tile ? read(first + threadIdx.x) : T{}, part);
    total = total.then(part);
  }
  return total;
}
