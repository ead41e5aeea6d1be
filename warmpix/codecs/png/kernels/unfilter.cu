// Undoes the filters, in place. A byte depends on the bytes of the pixels to its left, above it and
// above left, at the same place in each. So a plane, which is one byte of each pixel of one pass,
// depends on no other, and has a thread block.
//
// A lane has a row, and is one pixel behind the lane above, from which it gets `up` by a shuffle.
// A warp has a band of 32 rows. In each phase it does a slanted tile of 32 by 32, two phases behind
// the warp above, whose last row it reads from memory. A barrier ends each phase.

constexpr u32 UNFILTER_THREADS = UNFILTER_WARPS * WARP;
constexpr u32 TILE_PITCH = 36;  // an odd number of words spreads a column over the banks
constexpr u32 ROW_BATCH = 16;   // loads that a lane has under way

enum Filter : u32 { NONE, SUB, UP, AVERAGE, PAETH };

DEVICE u32 predict(u32 filter, i32 left, i32 up, i32 corner) {
  const auto distance = [](i32 a, i32 b) { return max(a - b, b - a); };
  const i32 to_left = distance(up, corner), to_up = distance(left, corner);
  const i32 to_corner = distance(left + up, 2 * corner);
  const i32 paeth = to_left <= min(to_up, to_corner) ? left : to_up <= to_corner ? up : corner;
  const i32 simple = filter == AVERAGE ? (left + up) >> 1 : filter == UP ? up : filter == SUB ? left : 0;
  return filter == PAETH ? paeth : simple;
}

struct Plane {
  u8* filters;  // the first row's filter byte
  u32 pitch, first, step;  // from row to row; to a row's first byte; from byte to byte
  u32 columns, rows;

  DEVICE u32 filter(u32 y) const { return filters[y * pitch]; }
  DEVICE u8& at(u32 x, u32 y) const { return filters[y * pitch + first + x * step]; }
  DEVICE bool has(u32 x, u32 y) const { return x < columns && y < rows; }  // below 0 wraps round
};

DEVICE void restore(const Plane& plane, u8* tile) {
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const Wavefront wave(plane.columns, plane.rows);
  u32 filter = NONE, left = 0, corner = 0;
  for (u32 phase = 0; phase < wave.phases; ++phase) {
    const u32 turn = phase - 2 * warp, number = turn % wave.period;
    const u32 x = number * WARP + lane, top = (turn / wave.period * UNFILTER_WARPS + warp) * WARP;
    if (phase >= 2 * warp && number < wave.tiles && top < plane.rows) {
      if (number == 0) filter = top + lane < plane.rows ? plane.filter(top + lane) : NONE, left = corner = 0;
      const u32 above = plane.has(x, top - 1) ? plane.at(x, top - 1) : 0;
#pragma unroll 1
      for (u32 row = 0; row < WARP; row += ROW_BATCH) {
        u32 loaded[ROW_BATCH];
#pragma unroll
        for (u32 k = 0; k < ROW_BATCH; ++k)
          loaded[k] = plane.has(x - row - k, top + row + k) ? plane.at(x - row - k, top + row + k) : 0;
#pragma unroll
        for (u32 k = 0; k < ROW_BATCH; ++k) tile[(row + k) * TILE_PITCH + lane] = loaded[k];
      }
      __syncwarp();
#pragma unroll 4
      for (u32 step = 0; step < WARP; ++step) {  // left of the image all is zero, and stays so
        const u32 from_lane = __shfl_up_sync(ALL_LANES, left, 1);
        const u32 from_band = __shfl_sync(ALL_LANES, above, step), up = lane ? from_lane : from_band;
        u8& byte = tile[lane * TILE_PITCH + step];
        byte = left = (byte + predict(filter, left, up, corner)) & 255;
        corner = up;
      }
      __syncwarp();
#pragma unroll 4
      for (u32 row = 0; row < WARP; ++row)
        if (plane.has(x - row, top + row)) plane.at(x - row, top + row) = tile[row * TILE_PITCH + lane];
    }
    __syncthreads();
  }
}

KERNEL(UNFILTER_THREADS)
unfilter(const PngJob* jobs, i64 count, i64 planes, u32* statuses, u32* ended, u32* flag) {
  __shared__ u8 tiles[UNFILTER_WARPS][WARP * TILE_PITCH];
  const u32 index = last_starting_by(blockIdx.x, count, [&](u32 i) { return jobs[i].first_plane; });
  const PngJob& job = jobs[index];
  const u32 step = job.frame.pixel_bytes, own = blockIdx.x - job.first_plane, number = own / step;
  const u32 pitch = job.frame.pitch[number];
  if (job.inflated && pitch) {
    const u32 rows = pass_of(job.frame.interlaced, number).rows(job.frame.height);
    const Plane plane = {job.raw + job.frame.pass_at[number], pitch, 1 + own % step, step, (pitch - 1) / step, rows};
    u32 highest = NONE;
    for (u32 y = threadIdx.x; y < rows; y += UNFILTER_THREADS) highest = max(highest, plane.filter(y));
    if (highest > PAETH) statuses[index] = BAD_FILTER;
    if (__syncthreads_count(highest != NONE)) restore(plane, tiles[threadIdx.x / WARP]);
  }
  if (threadIdx.x == 0) note_end(ended, planes, flag);
}
