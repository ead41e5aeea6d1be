// From pixels to each tile's string of bits, highest bit first in each word.
//
// A block's DC is sent as the difference from the one before it. So a thread block also transforms
// the MCU before its tile, and codes nothing of that.

constexpr u32 END_OF_BLOCK = 0x00;
constexpr u32 SIXTEEN_ZEROS = 0xf0;
constexpr u32 NO_COMPONENT = 3;

// Calls put(bits, count) for each symbol of a block, together with the bits of its value.
template <class Put>
DEVICE void for_each_symbol(i32 difference, const i16* block, u64 present, const u32* codes, Put put) {
  const auto send = [&](u32 first_symbol, i32 value) {
    const u32 size = 31 - __clz(2 * max(value, -value) + 1), code = codes[first_symbol + size];
    put(code >> 8 << size | ((u32)(value - (value < 0)) & ((1u << size) - 1)), code % 256 + size);
  };
  send(DC_CODES, difference);
  u32 next = 1;
  for (u64 left = present & ~1ull; left; left &= left - 1) {
    const u32 place = __ffsll(left) - 1;
    u32 run = place - next;
    for (; run >= 16; run -= 16) send(SIXTEEN_ZEROS, 0);
    send(16 * run, block[place]);
    next = place + 1;
  }
  if (next < 64) send(END_OF_BLOCK, 0);
}

// Writes each tile's string, with zeros to the end of its last word, and its length in bits.
KERNEL(TILE_THREADS) code_tiles(const Picture* pictures, i64 count, const Recipe* recipes,
                                u32* strings, u32* lengths) {
  __shared__ Block blocks[TILE_THREADS];
  __shared__ u8 components[TILE_THREADS];  // of the blocks that have coefficients
  const Picture picture = picture_of_tile(pictures, count);
  const Recipe& recipe = recipes[picture.recipe];
  const u32 t = threadIdx.x, across = recipe.across, down = recipe.down;
  const u32 mcu_blocks = recipe.mcu_blocks, mcus_here = TILE_THREADS / mcu_blocks;
  const u32 columns = ceil_div(picture.width, 8 * across);
  const u32 mcus = columns * ceil_div(picture.height, 8 * down);
  // Before a picture's first tile this wraps round, to a number that no MCU has.
  const u32 first_mcu = (blockIdx.x - picture.first_block) * (mcus_here - 1) - 1;

  for (u32 at = t; at < 64 * mcus_here; at += TILE_THREADS) {
    const u32 mcu = first_mcu + at / 64, cell = at % 64;
    if (mcu >= mcus) continue;
    const u32 x = mcu % columns * 8 + cell % 8, y = mcu / columns * 8 + cell / 8;
    sample_cell(picture, recipe, x, y, cell, blocks + at / 64 * mcu_blocks);
  }
  __syncthreads();

  // A luma block that lies wholly outside the picture only fills its MCU. It is sent as no change
  // in DC and no AC.
  const u32 mcu = first_mcu + t / mcu_blocks, slot = t % mcu_blocks;
  const u32 component = slot < across * down ? 0 : slot - across * down + 1;
  const Tables& tables = recipe.tables[component != 0];
  bool is_real = mcu < mcus;
  if (is_real && component == 0)
    is_real = (mcu % columns * across + slot % across) * 8 < picture.width &&
              (mcu / columns * down + slot / across) * 8 < picture.height;
  const u64 present = is_real ? transform_block(blocks[t], tables, recipe.zigzag) : 0;
  components[t] = is_real ? component : NO_COMPONENT;
  __syncthreads();

  const bool is_sent = mcu < mcus && t >= mcu_blocks;
  i32 difference = 0;
  if (is_sent && is_real) {
    i32 previous = t - 1;
    while (previous >= 0 && components[previous] != component) --previous;
    difference = blocks[t][0] - (previous < 0 ? 0 : blocks[previous][0]);
  }
  u32 length = 0, total;
  if (is_sent)
    for_each_symbol(difference, blocks[t], present, tables.codes, [&](u32, u32 n) { length += n; });
  const u32 start = sum_before(length, total);
  u32* const string = strings + (u64)blockIdx.x * STRING_WORDS;
  for (u32 word = t; word <= total / 32; word += TILE_THREADS) string[word] = 0;
  if (t == 0) lengths[blockIdx.x] = total;
  __syncthreads();

  if (!is_sent) return;
  u32* word = string + start / 32;
  u64 waiting = 0;
  u32 filled = start % 32;
  for_each_symbol(difference, blocks[t], present, tables.codes, [&](u32 bits, u32 n) {
    waiting = waiting << n | bits;
    filled += n;
    if (filled < 32) return;
    filled -= 32;
    atomicOr(word++, (u32)(waiting >> filled));
  });
  if (filled) atomicOr(word, (u32)(waiting << (32 - filled)));
}
