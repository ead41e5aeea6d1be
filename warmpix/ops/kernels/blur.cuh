// Blurs and convolution. All treat alpha as any other channel.
//
// torchvision's Gaussian blur has no single answer: its weights and sums vary with the processor. This
// one goes across and then down, in float, from the first tap to the last, over a reflected border,
// and rounds to even. Its weights are powers of one ratio, so that they are the same on any device.
//
// Pillow's is three box filters across and three down, each rounded to bytes. Its box blur has one
// of each.

constexpr u32 MAX_BLUR_REACH = 127;

// The weights from the centre outwards. Tap i has ratio^(i i).
DEVICE void weigh_taps(float* weights, double ratio, i32 reach) {
  double sum = 1, height = 1, factor = ratio;
  for (i32 i = 1; i <= reach; ++i, factor *= ratio * ratio) height *= factor, sum += 2 * height;
  weights[0] = 1 / sum, height = 1, factor = ratio;
  for (i32 i = 1; i <= reach; ++i, factor *= ratio * ratio) height *= factor, weights[i] = height / sum;
}

OP(blur, 2) {
  __shared__ float weights[MAX_BLUR_REACH + 1];
  const Image source = task.source;
  const i32 reach = task.op.values[task.pass ? 1 : 2];
  const u32 width = source.width, channels = source.channels;
  const u64 pixels = source.height * width;
  float* const planes = (float*)task.spare;
  if (threadIdx.x == 0) weigh_taps(weights, task.op.values[0], reach);
  __syncthreads();
  task.each_pixel([&](u32 index) {
    const i32 y = index / width, x = index % width;
    float sums[4] = {};
    for (i32 tap = -reach; tap <= reach && !task.pass; ++tap) {
      const u32 pixel = source.at(y, padded(x + tap, width, REFLECT));
#pragma unroll
      for (u32 c = 0; c < 4; ++c) sums[c] += weights[max(tap, -tap)] * level_of(pixel, c);
    }
    for (i32 tap = -reach; tap <= reach && task.pass; ++tap) {
      const float* at = planes + (padded(y + tap, source.height, REFLECT) * width + x);
#pragma unroll
      for (u32 c = 0; c < 4; ++c)
        if (c < channels) sums[c] += weights[max(tap, -tap)] * at[c * pixels];
    }
    if (task.pass) return task.target.put(index, each_channel(channels, [&](u32 c) { return rintf(sums[c]); }));
#pragma unroll
    for (u32 c = 0; c < 4; ++c)
      if (c < channels) planes[c * pixels + index] = sums[c];
  });
}

// A box has whole taps of `weight`, and one beyond each end with what is left of 2^24.
OP(pillow_blur, 6) {
  const u32 boxes = task.op.values[0], first = 3 - boxes;  // a box blur takes the two middle passes
  if (task.pass < first || task.pass >= 3 + boxes) return;
  const double* const axis = task.op.values + (task.pass < 3 ? 1 : 4);  // radius, reach and weight
  const i32 reach = axis[1];
  const u32 weight = axis[2], edge = ((1 << 24) - (2 * reach + 1) * weight) / 2;
  Image source = task.source, result = task.target;
  if (task.pass > first) source.bytes = task.pass % 2 ? task.spare : task.target.bytes;
  if (task.pass % 2 == 0) result.bytes = task.spare;
  task.paint(result, [&](i32 y, i32 x) {
    u32 sums[4] = {1 << 23, 1 << 23, 1 << 23, 1 << 23};
    for (i32 tap = -reach - 1; tap <= reach + 1; ++tap) {
      const u32 pixel = task.pass < 3 ? source.at(y, clamp(x + tap, 0, source.width - 1))
                                      : source.at(clamp(y + tap, 0, source.height - 1), x);
#pragma unroll
      for (u32 c = 0; c < 4; ++c) sums[c] += (max(tap, -tap) > reach ? edge : weight) * level_of(pixel, c);
    }
    return each_channel(source.channels, [&](u32 c) { return sums[c] >> 24; });
  });
}

// In float: to offset + 0.5 it adds the sum of each row of taps, from the lowest row up, and
// truncates. The weights are divided first. The border stays as it is.
OP(convolve, 1) {
  __shared__ float weights[5 * 5];
  const Image source = task.source;
  const u32 side = task.op.values[0], reach = side / 2;
  const float divisor = task.op.values[1], start = (float)task.op.values[2] + 0.5f;
  if (threadIdx.x < side * side) weights[threadIdx.x] = ((const float*)task.op.inputs[0])[threadIdx.x] / divisor;
  __syncthreads();
  task.paint([&](u32 y, u32 x) {
    if (y < reach || x < reach || y + reach >= source.height || x + reach >= source.width) return source.at(y, x);
    float sums[4] = {start, start, start, start};
    for (u32 row = 0; row < side; ++row) {
      float of_row[4] = {};
      for (u32 column = 0; column < side; ++column) {
        const u32 pixel = source.at(y + reach - row, x - reach + column);
#pragma unroll
        for (u32 c = 0; c < 4; ++c) of_row[c] += level_of(pixel, c) * weights[row * side + column];
      }
#pragma unroll
      for (u32 c = 0; c < 4; ++c) sums[c] += of_row[c];
    }
    return each_channel(source.channels, [&](u32 c) { return to_level(sums[c]); });
  });
}
