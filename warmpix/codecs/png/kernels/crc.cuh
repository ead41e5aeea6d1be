// The CRC-32 of a chunk, by one warp.
//
// A register is a polynomial over GF(2), modulo CRC_POLYNOMIAL, with x^0 in its highest bit. The CRC
// is linear, so each lane takes a slice from a register of zero, and multiplies the result by
// x^(8 n) for the n bytes that follow. The sum of these is the register after all the bytes.

constexpr u32 CRC_POLYNOMIAL = 0xedb88320;
constexpr u32 SHORTEST_SLICE = 64;

DEVICE u32 times_x(u32 a) { return a >> 1 ^ (a & 1 ? CRC_POLYNOMIAL : 0); }

DEVICE u32 product(u32 a, u32 b) {
  u32 sum = 0;
  for (; a; a <<= 1, b = times_x(b)) sum ^= a >> 31 ? b : 0;
  return sum;
}

DEVICE void fill_crc_table(u32* table) {
  for (u32 byte = threadIdx.x; byte < 256; byte += WARP) {
    u32 value = byte;
    for (u32 bit = 0; bit < 8; ++bit) value = times_x(value);
    table[byte] = value;
  }
  __syncwarp();
}

DEVICE u32 crc_of(Bytes bytes, const u32* table) {
  const u32 lane = threadIdx.x, slice = max(ceil_div(bytes.size, WARP), SHORTEST_SLICE);
  const u32 begin = min(lane * slice, bytes.size), end = min(begin + slice, bytes.size);
  u32 crc = lane ? 0 : ~0u;
#pragma unroll 4
  for (u32 i = begin; i < end; ++i) crc = crc >> 8 ^ table[(crc ^ bytes.at[i]) & 255];
  for (u32 n = bytes.size - end, power = 1u << (31 - 8); n; n /= 2, power = product(power, power))
    if (n & 1) crc = product(power, crc);
  for (u32 step = 1; step < WARP; step *= 2) crc ^= __shfl_sync(ALL_LANES, crc, lane ^ step);
  return ~crc;
}
