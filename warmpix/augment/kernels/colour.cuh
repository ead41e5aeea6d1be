// Pillow's colour operations. Each keeps to Pillow's types and order, and none may be fused.
//
// An enhancer takes a pixel p away from a base d: int(clamp(d + factor * (p - d))), in float. The
// base is black for brightness, the pixel's grey for saturation, the mean grey for contrast, and a
// smoothed image for sharpness.

DEVICE i32 grey_of(Rgb p) { return grey_level(p.of[0], p.of[1], p.of[2]); }

template <class Number>
DEVICE i32 to_level(Number value) { return value <= 0 ? 0 : value >= 255 ? 255 : (i32)value; }

DEVICE i32 enhanced(i32 base, i32 level, float factor) { return to_level(base + factor * (level - base)); }

struct Levels {
  u32 counts[3][256];  // of the greys in the first, for contrast
  u8 mapped[3][256];
};

DEVICE void count_levels(Image source, bool of_greys, Levels& levels) {
  for (u32 i = threadIdx.x; i < 3 * 256; i += OP_THREADS) levels.counts[i / 256][i % 256] = 0;
  __syncthreads();
  for (u32 index = threadIdx.x; index < source.height * source.width; index += OP_THREADS) {
    const Rgb pixel = source.at(index);
    if (of_greys) atomicAdd(&levels.counts[0][grey_of(pixel)], 1);
    else for (u32 c = 0; c < 3; ++c) atomicAdd(&levels.counts[c][pixel.of[c]], 1);
  }
  __syncthreads();
}

// What one thread needs of a channel's histogram to map its own level.
struct Census {
  u64 sum = 0;
  u32 pixels = 0, below = 0, at_highest = 0;
  i32 lowest = 255, highest = 0;

  DEVICE Census(const u32* counts, i32 own) {
    for (i32 level = 0; level < 256; ++level) {
      const u32 count = counts[level];
      if (!count) continue;
      sum += (u64)count * level, pixels += count, below += level < own ? count : 0;
      lowest = min(lowest, level), highest = level, at_highest = count;
    }
  }
};

DEVICE i32 mapped_level(const Op& op, const Levels& levels, u32 channel, i32 level) {
  const double value = op.values[0];
  if (op.kind == BRIGHTNESS) return enhanced(0, level, value);
  if (op.kind == POSTERIZE) return level & 0xff00 >> (i32)value;
  if (op.kind == SOLARIZE) return level < value ? level : 255 - level;
  if (op.kind == SOLARIZE_ADD) return level < 128 ? to_level(level + value) : level;
  const Census census(levels.counts[op.kind == CONTRAST ? 0 : channel], level);
  if (op.kind == CONTRAST) return enhanced((i32)((double)census.sum / census.pixels + 0.5), level, value);
  if (op.kind == AUTOCONTRAST) {
    if (census.highest == census.lowest) return level;
    const double scale = 255.0 / (census.highest - census.lowest);
    return to_level(level * scale + -census.lowest * scale);
  }
  const u32 step = (census.pixels - census.at_highest) / 255;
  return step ? min((step / 2 + census.below) / step, 255u) : level;
}

// The ops that are a table for each channel.
DEVICE void map_levels(const Op& op, Image source, Image target) {
  __shared__ Levels levels;
  if (op.kind == CONTRAST || op.kind == AUTOCONTRAST || op.kind == EQUALIZE)
    count_levels(source, op.kind == CONTRAST, levels);
  for (u32 i = threadIdx.x; i < 3 * 256; i += OP_THREADS)
    levels.mapped[i / 256][i % 256] = mapped_level(op, levels, i / 256, i % 256);
  __syncthreads();
  target.paint([&](u32 y, u32 x) {
    const Rgb pixel = source.at(y, x);
    return each_channel([&](u32 c) { return levels.mapped[c][pixel.of[c]]; });
  });
}

DEVICE Rgb saturated(Rgb pixel, float factor) {
  return each_channel([&](u32 c) { return enhanced(grey_of(pixel), pixel.of[c], factor); });
}

// The base weighs the pixel 5 and its eight neighbours 1 each. The border stays as it is.
DEVICE Rgb sharpened(Image source, u32 y, u32 x, float factor) {
  const Rgb pixel = source.at(y, x);
  if (!y || !x || y + 1 == source.height || x + 1 == source.width) return pixel;
  Rgb sum = each_channel([&](u32 c) { return 4 * pixel.of[c] + 6; });
#pragma unroll
  for (u32 i = 0; i < 9; ++i) {
    const Rgb other = source.at(y + i / 3 - 1, x + i % 3 - 1);
    sum = each_channel([&](u32 c) { return sum.of[c] + other.of[c]; });
  }
  return each_channel([&](u32 c) { return enhanced(sum.of[c] / 13, pixel.of[c], factor); });
}

// To HSV in bytes and back. The hue passes between float and double just as Pillow's does.
DEVICE Rgb hue_shifted(Rgb pixel, i32 shift) {
  const i32 red = pixel.of[0], green = pixel.of[1], blue = pixel.of[2];
  const i32 value = max(red, max(green, blue)), chroma = value - min(red, min(green, blue));
  if (!chroma) return pixel;
  const auto share = [&](i32 level) { return (double)((float)(value - level) / (float)chroma); };
  const float sixths = red == value     ? share(blue) - share(green)
                       : green == value ? 2.0 + share(red) - share(blue)
                                        : 4.0 + share(green) - share(red);
  const double turns = sixths / 6.0 + 1.0;
  const i32 hue = ((i32)((float)(turns < 1.0 ? turns : turns - 1.0) * 255.0) + shift) & 0xff;
  const i32 saturation = 255 * chroma / value, sector = 6 * hue / 255 % 6, within = 6 * hue % 255;
  const auto dimmed = [&](i32 by) { return (value * (65025 - saturation * by) + 65025 / 2) / 65025; };
  const i32 low = dimmed(255), middle = dimmed(sector % 2 ? within : 255 - within);
  return {sector == 0 || sector == 5 ? value : sector == 1 || sector == 4 ? middle : low,
          sector == 1 || sector == 2 ? value : sector == 0 || sector == 3 ? middle : low,
          sector == 3 || sector == 4 ? value : sector == 2 || sector == 5 ? middle : low};
}
