// Many device-to-device copies in one launch. Addresses and sizes are multiples of 16 bytes.

constexpr u32 GATHER_THREADS = 256;
constexpr u32 GATHER_VECTORS = 2048;  // per thread block

struct Copy {
  u64 source, target, vectors, first_block;
};

KERNEL(GATHER_THREADS) gather(const Copy* copies, i64 count) {
  const Copy copy = copies[last_starting_by(
      blockIdx.x, (u32)count, [&](u32 i) { return (u32)copies[i].first_block; })];
  const uint4* __restrict__ source = (const uint4*)copy.source;
  uint4* __restrict__ target = (uint4*)copy.target;
  const u64 first = (blockIdx.x - copy.first_block) * GATHER_VECTORS + threadIdx.x;
  constexpr u32 STEPS = GATHER_VECTORS / GATHER_THREADS;
  uint4 held[STEPS];
#pragma unroll
  for (u32 i = 0; i < STEPS; ++i)
    held[i] = source[min(first + i * GATHER_THREADS, copy.vectors - 1)];
#pragma unroll
  for (u32 i = 0; i < STEPS; ++i)
    if (first + i * GATHER_THREADS < copy.vectors) target[first + i * GATHER_THREADS] = held[i];
}
