// Writes the upright image in its mode, from the unfiltered rows. A thread block has a patch of
// consecutive pixels of the output, and each thread looks up where its pixel is stored.
//
// Samples become bytes as in Pillow: 16 bits give their high byte, and grey of fewer than 8 is spread
// over 0 to 255. An index past the palette is opaque black.

constexpr u32 PIXEL_THREADS = 256;
constexpr u32 PATCH_PIXELS = 16 * PIXEL_THREADS;
constexpr u32 OPAQUE = 0xff000000;
constexpr u32 NO_BACKGROUND = 0xffffffff;

struct PngOutput {
  u8* target;
  u32 job, first_patch;
};

// Pillow's alpha_composite over an opaque colour: (a s + (255 - a) d) / 255, with 7 more bits.
DEVICE u32 over(u32 pixel, u32 background) {
  const u32 alpha = pixel >> 24;
  u32 blended = 0;
  for (u32 shift = 0; shift < 24; shift += 8) {
    const u32 sum = (alpha * (pixel >> shift & 255) + (255 - alpha) * (background >> shift & 255) + 128) << 7;
    blended |= (sum + (sum >> 8)) >> 15 << shift;
  }
  return blended;
}

// The first sample of a pixel, and the place of its first byte.
struct Stored {
  const u8* at;
  u32 sample;
};

DEVICE Stored stored_at(const PngFrame& frame, const u8* raw, u32 x, u32 y) {
  u32 number = 0;
  if (frame.interlaced) {
    number = y & 1 ? 6 : x & 1 ? 5 : y & 2 ? 4 : x & 2 ? 3 : y & 4 ? 2 : x & 4 ? 1 : 0;
    const Pass pass = pass_of(true, number);
    x >>= pass.x_shift, y >>= pass.y_shift;
  }
  const u8* row = raw + frame.pass_at[number] + y * frame.pitch[number] + 1;
  const u32 depth = frame.depth;
  if (depth < 8) {
    const u8* at = row + x * depth / 8;
    return {at, *at >> (8 - depth - x * depth % 8) & ((1u << depth) - 1)};
  }
  const u8* at = row + x * frame.pixel_bytes;
  return {at, depth == 16 ? (u32)at[0] << 8 | at[1] : at[0]};
}

// Red, green, blue and alpha, from the lowest byte up.
DEVICE u32 rgba_of(const PngFrame& frame, const u8* upload, Stored stored) {
  const u8* at = stored.at;
  const u32 sample = stored.sample, depth = frame.depth, step = depth / 8;
  if (frame.colour & HAS_PALETTE) {
    if (sample >= frame.palette_count) return OPAQUE;
    const u8* entry = upload + frame.palette_at + 3 * sample;
    const u32 alpha = sample < frame.alpha_count ? upload[frame.alphas_at + sample] : 255;
    return entry[0] | entry[1] << 8 | entry[2] << 16 | alpha << 24;
  }
  const u32 level = depth == 1 ? 255 * sample : depth == 2 ? 85 * sample : depth == 4 ? 17 * sample : at[0];
  const u32 colour = frame.colour & HAS_COLOUR ? level | at[step] << 8 | at[2 * step] << 16 : level * 0x010101;
  if (frame.colour & HAS_ALPHA) return colour | (u32)at[frame.pixel_bytes - step] << 24;
  return (depth == 16 && !frame.colour ? sample : colour) == frame.key ? colour : colour | OPAQUE;
}

KERNEL(PIXEL_THREADS)
expand_pixels(const u8* upload, const PngJob* jobs, const PngOutput* outputs, i64 count, i64 background,
              u32* statuses) {
  __shared__ PngFrame frame;
  const PngOutput output =
      outputs[last_starting_by(blockIdx.x, count, [&](u32 i) { return outputs[i].first_patch; })];
  const PngJob& job = jobs[output.job];
  if (threadIdx.x < sizeof(PngFrame) / 4) ((u32*)&frame)[threadIdx.x] = ((const u32*)&job.frame)[threadIdx.x];
  __syncthreads();
  const u8* raw = job.raw;
  // Each EXIF orientation mirrors the stored axes or not, and then swaps them or not.
  const u32 bit = 1u << frame.orientation, mode = frame.mode;
  const bool mirror_x = bit & (1 << 2 | 1 << 3 | 1 << 7 | 1 << 8);
  const bool mirror_y = bit & (1 << 3 | 1 << 4 | 1 << 6 | 1 << 7), swap = frame.orientation >= 5;
  const u32 width = frame.width, height = frame.height, across = swap ? height : width;
  const u32 channels = mode == RGB ? 3 : mode == RGBA ? 4 : mode == LA ? 2 : 1;
  const u32 begin = (blockIdx.x - output.first_patch) * PATCH_PIXELS;
  const u32 end = min(begin + PATCH_PIXELS, width * height);
  bool too_deep = false;
#pragma unroll 1
  for (u32 i = begin + threadIdx.x; i < end; i += PIXEL_THREADS) {
    const u32 row = i / across, column = i % across, x = swap ? row : column, y = swap ? column : row;
    const Stored stored = stored_at(frame, raw, mirror_x ? width - 1 - x : x, mirror_y ? height - 1 - y : y);
    const bool as_stored = mode == P || (mode == L && frame.depth == 16);
    u32 pixel = as_stored ? stored.sample : rgba_of(frame, upload, stored);
    too_deep |= as_stored && pixel > 255;
    if (mode == LA) pixel >>= 16;
    if ((u32)background != NO_BACKGROUND) pixel = over(pixel, background);
    u8* target = output.target + (u64)i * channels;
#pragma unroll
    for (u32 channel = 0; channel < 4; ++channel)
      if (channel < channels) target[channel] = pixel >> 8 * channel;
  }
  if (__syncthreads_count(too_deep) && threadIdx.x == 0) statuses[output.job] = TOO_DEEP;
}
