// Two Gaussian blurs.
//
// torchvision's has no single answer: its weights and sums vary with the processor. This one goes
// across and then down, in float, from the first tap to the last, over a reflected border, and rounds
// to even. Its weights are powers of one ratio, so that they are the same on any device.
//
// Pillow's is three box filters across and three down, each rounded to bytes.

// The weights from the centre outwards. Tap i has ratio^(i i).
DEVICE void weigh_taps(float* weights, double ratio, i32 reach) {
  double sum = 1, height = 1, factor = ratio;
  for (i32 i = 1; i <= reach; ++i, factor *= ratio * ratio) height *= factor, sum += 2 * height;
  weights[0] = 1 / sum, height = 1, factor = ratio;
  for (i32 i = 1; i <= reach; ++i, factor *= ratio * ratio) height *= factor, weights[i] = height / sum;
}

DEVICE void blur(const Op& op, Image source, Image target, float* spare) {
  __shared__ float weights[2][MAX_BLUR_REACH + 1];
  const i32 down = op.values[1], across = op.values[2];
  const u32 width = source.width;
  const u64 pixels = source.height * width;
  if (threadIdx.x < 2) weigh_taps(weights[threadIdx.x], op.values[0], threadIdx.x ? across : down);
  __syncthreads();
  for (u32 index = threadIdx.x; index < pixels; index += OP_THREADS) {
    const i32 y = index / width, x = index % width;
    float sums[3] = {};
    for (i32 tap = -across; tap <= across; ++tap) {
      const Rgb pixel = source.at(y, padded(x + tap, width, REFLECT));
      for (u32 c = 0; c < 3; ++c) sums[c] += weights[1][max(tap, -tap)] * pixel.of[c];
    }
    for (u32 c = 0; c < 3; ++c) spare[c * pixels + index] = sums[c];
  }
  __syncthreads();
  target.paint([&](i32 y, i32 x) {
    float sums[3] = {};
    for (i32 tap = -down; tap <= down; ++tap) {
      const float* at = spare + (padded(y + tap, source.height, REFLECT) * width + x);
      for (u32 c = 0; c < 3; ++c) sums[c] += weights[0][max(tap, -tap)] * at[c * pixels];
    }
    return each_channel([&](u32 c) { return rintf(sums[c]); });
  });
}

// A box has whole taps of `weight`, and one beyond each end with what is left of 2^24.
DEVICE void pillow_blur(const Op& op, Image source, Image target, u8* spare) {
  const i32 reach = op.values[1];
  const u32 weight = op.values[2], edge = ((1 << 24) - (2 * reach + 1) * weight) / 2;
  for (u32 pass = 0; pass < 6; ++pass) {
    const Image result = {pass % 2 ? target.bytes : spare, target.height, target.width};
    result.paint([&](i32 y, i32 x) {
      u32 sums[3] = {1 << 23, 1 << 23, 1 << 23};
      for (i32 tap = -reach - 1; tap <= reach + 1; ++tap) {
        const Rgb pixel = pass < 3 ? source.at(y, clamp(x + tap, 0, source.width - 1))
                                   : source.at(clamp(y + tap, 0, source.height - 1), x);
        for (u32 c = 0; c < 3; ++c) sums[c] += (max(tap, -tap) > reach ? edge : weight) * pixel.of[c];
      }
      return each_channel([&](u32 c) { return sums[c] >> 24; });
    });
    source = result;
    __syncthreads();
  }
}
