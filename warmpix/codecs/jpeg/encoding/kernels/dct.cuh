// libjpeg's accurate integer DCT, and its quantisation. Constants are scaled by 2^13. Rows keep two
// more bits for the columns, which remove them; the result is 8 times the true DCT. All fits 32 bits.

DEVICE i32 descale(i32 x, u32 bits) { return (x + (1 << (bits - 1))) >> bits; }

// Transforms the 8 values that lie STRIDE apart: a row for 1, a column for 8.
template <u32 STRIDE>
DEVICE void forward_dct(i32* v) {
  constexpr u32 BITS = STRIDE == 1 ? 11 : 15;
  i32 s[4], m[4];
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    s[i] = v[i * STRIDE] + v[(7 - i) * STRIDE];
    m[i] = v[i * STRIDE] - v[(7 - i) * STRIDE];
  }
  const i32 outer = s[0] + s[3], inner = s[1] + s[2];
  v[0] = STRIDE == 1 ? 4 * (outer + inner) : descale(outer + inner, 2);
  v[4 * STRIDE] = STRIDE == 1 ? 4 * (outer - inner) : descale(outer - inner, 2);
  const i32 e = 4433 * (s[0] - s[3] + s[1] - s[2]);
  v[2 * STRIDE] = descale(e + 6270 * (s[0] - s[3]), BITS);
  v[6 * STRIDE] = descale(e - 15137 * (s[1] - s[2]), BITS);
  const i32 z = 9633 * (m[0] + m[1] + m[2] + m[3]);
  const i32 a = -7373 * (m[0] + m[3]), b = -20995 * (m[1] + m[2]);
  const i32 c = z - 16069 * (m[1] + m[3]), f = z - 3196 * (m[0] + m[2]);
  v[1 * STRIDE] = descale(12299 * m[0] + a + f, BITS);
  v[3 * STRIDE] = descale(25172 * m[1] + b + c, BITS);
  v[5 * STRIDE] = descale(16819 * m[2] + b + f, BITS);
  v[7 * STRIDE] = descale(2446 * m[3] + a + c, BITS);
}

// Replaces samples by coefficients in zigzag order: sign(v) * ((|v| + 4Q) / 8Q). Returns a bit for
// each that is not zero.
DEVICE u64 transform_block(i16* block, const Tables& tables, const u32* zigzag) {
  i32 v[64];
#pragma unroll
  for (u32 i = 0; i < 64; ++i) v[i] = block[i];
#pragma unroll
  for (u32 row = 0; row < 8; ++row) forward_dct<1>(v + 8 * row);
#pragma unroll
  for (u32 column = 0; column < 8; ++column) forward_dct<8>(v + column);
  u64 present = 0;
#pragma unroll
  for (u32 i = 0; i < 64; ++i) {
    const u32 rounded = (u32)max(v[i], -v[i]) + tables.halves[i];
    const i32 level = (u64)rounded * tables.reciprocals[i] >> 32;
    const u32 place = zigzag[i];
    block[place] = v[i] < 0 ? -level : level;
    present |= (u64)(level != 0) << place;
  }
  return present;
}
