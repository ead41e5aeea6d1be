// What the encoder's kernels share.
//
// A picture's scan is cut into tiles of whole MCUs, and each tile has a thread block. `code_tiles`
// turns it into a string of bits that starts at a word of its own. The later kernels join the
// strings. No thread block waits for another: each reads only what earlier launches wrote.

constexpr u32 TILE_THREADS = 192;  // one for each 8x8 block; a multiple of an MCU's 1, 3, 4 or 6
// A block has at most 11 + 11 bits of DC and 63 x (16 + 10) of AC, which is 1,660.
constexpr u32 STRING_WORDS = TILE_THREADS * 52;
constexpr u32 DC_CODES = 256;  // where they start, after the AC symbols
constexpr u32 HEADER_ROOM = 624;

// What luma, or chroma, is quantised and coded with. Q is a coefficient's step; they go by rows.
struct Tables {
  u32 halves[64];  // 4Q
  u32 reciprocals[64];  // 2^32 / 8Q, rounded up
  u32 codes[DC_CODES + 12];  // a symbol's bits << 8 | their number
};

// All that pictures of one quality, subsampling and number of channels have in common.
struct Recipe {
  Tables tables[2];
  u32 zigzag[64];  // each coefficient's place in the scan
  u32 channels;
  u32 across, down;  // luma blocks in an MCU
  u32 mcu_blocks;
  u32 header_bytes;
  u32 sides_at;  // where the header has height and width
  u8 header[HEADER_ROOM];
};

struct Picture {
  const u8* pixels;
  u32 height, width;
  u32 recipe;
  u32 first_block;  // of a launch: its first tile
  u32 tiles;
  u32 unused;
};

DEVICE Picture picture_of_tile(const Picture* pictures, i64 count) {
  const auto first_tile = [&](u32 n) { return pictures[n].first_block; };
  return pictures[last_starting_by((u32)blockIdx.x, count, first_tile)];
}

// Returns the sum over the threads before this one. Called by a whole thread block.
DEVICE u32 sum_before(u32 value, u32& total) {
  __shared__ u32 warp_totals[TILE_THREADS / WARP];
  u32 before = sum_through_lane(value);
  if (threadIdx.x % WARP == WARP - 1) warp_totals[threadIdx.x / WARP] = before;
  __syncthreads();
  total = 0;
  for (u32 warp = 0; warp < TILE_THREADS / WARP; ++warp) {
    if (warp < threadIdx.x / WARP) before += warp_totals[warp];
    total += warp_totals[warp];
  }
  __syncthreads();
  return before - value;
}
