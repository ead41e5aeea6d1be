// Many device-to-device copies in one launch. Copy i fills the bytes from bounds[i] to
// bounds[i + 1]. All addresses are multiples of 16.

constexpr u32 GATHER_THREADS = 256;
constexpr u32 GATHER_BYTES = 32768;  // per thread block

KERNEL(GATHER_THREADS) gather(const u64* bounds, const u64* sources, i64 count) {
  constexpr u32 STRIDE = GATHER_THREADS * 16, STEPS = GATHER_BYTES / STRIDE;
  const u64 start = bounds[0] + (u64)blockIdx.x * GATHER_BYTES, end = bounds[count];
  const u64 first = start + 16 * threadIdx.x;
  u32 copy = last_starting_by(start, (u32)count, [&](u32 i) { return bounds[i]; });
  u64 bound = bounds[copy + 1], distance = sources[copy] - bounds[copy];
  uint4 held[STEPS];
#pragma unroll
  for (u32 i = 0; i < STEPS; ++i) {
    const u64 at = min(first + i * STRIDE, end - 16);
    for (; at >= bound; bound = bounds[copy + 1]) distance = sources[++copy] - bound;
    held[i] = *(const uint4*)(at + distance);
  }
#pragma unroll
  for (u32 i = 0; i < STEPS; ++i)
    if (first + i * STRIDE < end) *(uint4*)(first + i * STRIDE) = held[i];
}
