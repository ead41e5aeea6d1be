// From the tiles' strings to whole files, which lie one after another without gaps.
//
// A tile owns the bytes of the scan that start in its string. The last of them may end in the next
// string, or after the scan in ones. Each 0xff is followed by a zero. A picture's first tile also
// owns the header, and its last the end marker.

// Turns `count` values into the sums before each, and one more for all. It takes one thread block.
KERNEL(TILE_THREADS) sum_tiles(const u32* values, i64 count, u64* sums) {
  u64 sum = 0;
  for (i64 first = 0; first < count; first += TILE_THREADS) {
    const i64 at = first + threadIdx.x;
    u32 total;
    const u32 before = sum_before(at < count ? values[at] : 0, total);
    if (at < count) sums[at] = sum + before;
    sum += total;
  }
  if (threadIdx.x == 0) sums[count] = sum;
}

// The bytes that this thread block's tile owns, before any zero is added. A quad is four of them.
struct TileBytes {
  const u32* string;
  u32 bits, skipped;  // of the string: all, and those that end the previous tile's last byte
  u32 following;  // the 32 bits after the string
  u32 count;
  bool is_first, is_last;

  DEVICE TileBytes(const Picture& picture, const u32* strings, const u64* bit_starts) {
    const u32 tile = blockIdx.x;
    is_first = tile == picture.first_block;
    is_last = tile + 1 == picture.first_block + picture.tiles;
    string = strings + (u64)tile * STRING_WORDS;
    bits = bit_starts[tile + 1] - bit_starts[tile];
    skipped = (bit_starts[picture.first_block] - bit_starts[tile]) % 8;
    count = (bits + 7 - skipped) / 8;
    following = ~0u;
    if (is_last) return;
    const u32 next_bits = bit_starts[tile + 2] - bit_starts[tile + 1];  // under 32 only in a last
    following = string[STRING_WORDS] | (next_bits < 32 ? ~0u >> next_bits : 0);
  }

  DEVICE u32 word(u32 at) const {
    if (at < bits / 32) return string[at];
    if (at == bits / 32) return string[at] | following >> bits % 32;
    return __funnelshift_r(0, following, bits % 32);
  }

  // Returns a quad, first byte highest, with zeros in place of bytes that the tile does not own.
  DEVICE u32 quad(u32 at) const {
    const u32 own = bytes_in(at);
    return own ? __funnelshift_l(word(at + 1), word(at), skipped) & ~0u << (32 - 8 * own) : 0;
  }

  DEVICE u32 bytes_in(u32 at) const { return 4 * at < count ? min(count - 4 * at, 4u) : 0; }
};

DEVICE u32 byte_of(u32 quad, u32 place) { return quad >> (24 - 8 * place) & 0xff; }

DEVICE u32 zeros_for(u32 quad) {
  u32 zeros = 0;
  for (u32 place = 0; place < 4; ++place) zeros += byte_of(quad, place) == 0xff;
  return zeros;
}

// Counts each tile's bytes in its file.
KERNEL(TILE_THREADS) measure_tiles(const Picture* pictures, i64 count, const Recipe* recipes,
                                   const u32* strings, const u64* bit_starts, u32* sizes) {
  const Picture picture = picture_of_tile(pictures, count);
  const TileBytes bytes(picture, strings, bit_starts);
  u32 zeros = 0, all_zeros;
  for (u32 at = threadIdx.x; 4 * at < bytes.count; at += TILE_THREADS) zeros += zeros_for(bytes.quad(at));
  sum_before(zeros, all_zeros);
  const u32 header = bytes.is_first ? recipes[picture.recipe].header_bytes : 0;
  if (threadIdx.x == 0) sizes[blockIdx.x] = header + bytes.count + all_zeros + 2 * bytes.is_last;
}

KERNEL(TILE_THREADS) write_files(const Picture* pictures, i64 count, const Recipe* recipes,
                                 const u32* strings, const u64* bit_starts, const u64* byte_starts,
                                 u8* files) {
  const Picture picture = picture_of_tile(pictures, count);
  const TileBytes bytes(picture, strings, bit_starts);
  u8* out = files + byte_starts[blockIdx.x];
  if (bytes.is_first) {
    const Recipe& recipe = recipes[picture.recipe];
    for (u32 at = threadIdx.x; at < recipe.header_bytes; at += TILE_THREADS) {
      const u32 in_sides = at - recipe.sides_at;
      out[at] = in_sides < 4 ? byte_of(picture.height << 16 | picture.width, in_sides) : recipe.header[at];
    }
    out += recipe.header_bytes;
  }
  for (u32 first = 0; 4 * first < bytes.count; first += TILE_THREADS) {
    const u32 quad = bytes.quad(first + threadIdx.x), own = bytes.bytes_in(first + threadIdx.x);
    u32 total;
    u8* next = out + sum_before(own + zeros_for(quad), total);
    for (u32 place = 0; place < own; ++place) {
      *next++ = byte_of(quad, place);
      if (byte_of(quad, place) == 0xff) *next++ = 0;
    }
    out += total;
  }
  if (bytes.is_last && threadIdx.x == 0) out[0] = 0xff, out[1] = 0xd9;
}
