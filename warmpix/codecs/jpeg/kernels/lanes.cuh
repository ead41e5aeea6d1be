// The sum over this lane and those below it. Called by a whole warp.
DEVICE u32 sum_through_lane(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) {
    const u32 below = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % WARP >= distance) value += below;
  }
  return value;
}
