// Turns cells into bytes (LZ77), a tile at a time, and sums the bytes up for Adler-32.
//
// A warp has a stretch of the tile, and a lane every 32nd cell of that. No match reaches from one
// stretch into the next: inflate.cu cuts it in two there.
//
// 1. Each cell within a match takes the match's distance d. At offset k >= d the match repeats its
//    own bytes, so the cell takes d (k / d + 1), which points before the match.
// 2. A cell that points before the tile fetches its byte.
// 3. The others jump: a cell takes the byte of the cell that it points to, or adds that one's
//    distance to its own. Each round halves every chain.

constexpr u32 LANE_CELLS = 16;
constexpr u32 STRETCH_CELLS = WARP * LANE_CELLS;
constexpr u32 TILE_CELLS = INFLATE_THREADS * LANE_CELLS;
constexpr u32 MOST_JUMPS = 13;  // log2 of TILE_CELLS
constexpr u32 ADLER_MODULUS = 65521;

// A thread's share of the sums over all bytes b[i]: of b[i], and of i b[i]. Both are residues.
struct AdlerSums {
  u32 plain = 0, weighted = 0;
};

// Step 1. Called by a whole warp, whose first cell is the start of a token.
DEVICE void spread_distances(u32 (&values)[LANE_CELLS]) {
  const u32 lane = threadIdx.x % WARP;
  u32 carried = 0;  // a token's cell, and above it its place in the stretch
#pragma unroll
  for (u32 k = 0; k < LANE_CELLS; ++k) {
    const u32 place = k * WARP + lane, own = values[k] | place << 16;
    const u32 starts = __ballot_sync(ALL_LANES, values[k] != 0) & ALL_LANES >> (31 - lane);
    const u32 nearest = __shfl_sync(ALL_LANES, own, starts ? 31 - __clz(starts) : 0);
    const u32 token = starts ? nearest : carried, cell = token & 0xffff, offset = place - (token >> 16);
    carried = __shfl_sync(ALL_LANES, token, 31);
    values[k] = offset < cell ? cell : cell * (offset / cell + 1);
  }
}

// Writes raw[begin, end) from cells[0, end - begin), and clears those. Called by the whole thread
// block after a barrier, and ends with one.
DEVICE void resolve_matches(u16* cells, u8* raw, u32 begin, u32 end, u16* tile, AdlerSums& sums) {
  const u32 stretch = threadIdx.x / WARP * STRETCH_CELLS, first = stretch + threadIdx.x % WARP;
  for (u32 base = begin; base < end; base += TILE_CELLS, cells += TILE_CELLS) {
    const u32 count = end - base;
    u32 values[LANE_CELLS];
    bool open = false;
#pragma unroll
    for (u32 k = 0; k < LANE_CELLS; ++k)
      values[k] = first + k * WARP < count ? cells[first + k * WARP] : LITERAL_CELL;
    if (stretch < count) {
      spread_distances(values);
#pragma unroll
      for (u32 k = 0; k < LANE_CELLS; ++k)
        if (values[k] < LITERAL_CELL && values[k] > first + k * WARP)
          values[k] = LITERAL_CELL | raw[base + first + k * WARP - values[k]];
#pragma unroll
      for (u32 k = 0; k < LANE_CELLS; ++k)
        tile[first + k * WARP] = values[k], open |= values[k] < LITERAL_CELL;
    }
    for (u32 round = 0; round < MOST_JUMPS && __syncthreads_count(open); ++round) {
      if (open) {
#pragma unroll
        for (u32 k = 0; k < LANE_CELLS; ++k) {
          if (values[k] >= LITERAL_CELL) continue;
          const u32 source = tile[first + k * WARP - values[k]];
          values[k] = source >= LITERAL_CELL ? source : values[k] + source;
        }
      }
      __syncthreads();
      if (open) {
        open = false;
#pragma unroll
        for (u32 k = 0; k < LANE_CELLS; ++k)
          tile[first + k * WARP] = values[k], open |= values[k] < LITERAL_CELL;
      }
    }
    u32 plain = 0, weighted = 0;
#pragma unroll
    for (u32 k = 0; k < LANE_CELLS; ++k) {
      const u32 byte = values[k] & 255;  // 0 past the end
      plain += byte, weighted += k * WARP * byte;
      if (first + k * WARP < count) raw[base + first + k * WARP] = byte, cells[first + k * WARP] = 0;
    }
    sums.plain = (sums.plain + plain) % ADLER_MODULUS;
    sums.weighted = (sums.weighted + weighted + (base + first) % ADLER_MODULUS * plain) % ADLER_MODULUS;
    __syncthreads();
  }
}

// Adler-32 of n bytes: A = 1 + sum b[i] in the low half, and B = n + sum (n - i) b[i] in the high.
DEVICE u32 adler_of(u32 size, u32 plain, u32 weighted) {
  const u32 low = (1 + plain) % ADLER_MODULUS;
  return (size % ADLER_MODULUS * low + ADLER_MODULUS - weighted % ADLER_MODULUS) % ADLER_MODULUS << 16 | low;
}
