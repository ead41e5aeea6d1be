// Pillow's colour operations. Each keeps to Pillow's types and order, and none may be fused. All
// but `lookup` and `recolour` keep the mode, and leave alpha as it is.
//
// An enhancer takes a pixel p away from a base d: int(clamp(d + factor * (p - d))), in float. The
// base is black for brightness, the pixel's grey for saturation, the mean grey for contrast, and a
// smoothed image for sharpness.

DEVICE i32 enhanced(i32 base, i32 level, float factor) { return to_level(base + factor * (level - base)); }

enum Recolouring { GREY, TO_HSV, FROM_HSV };

constexpr u32 LEVELS = 3 * 256;  // of all colours
__shared__ u32 histograms[LEVELS];
__shared__ u8 mapped_levels[LEVELS];

// Paints by a table, which has `map(channel, level)` for each colour.
template <class Map>
DEVICE void map_levels(const Task& task, Map map) {
  for (u32 i = threadIdx.x; i < LEVELS; i += OP_THREADS) mapped_levels[i] = map(i / 256, (i32)(i % 256));
  __syncthreads();
  task.each_pixel([&](u32 index) {
    const u32 pixel = task.source.at(index);
    const auto mapped = [&](u32 c) { return mapped_levels[256 * c + level_of(pixel, c)]; };
    task.target.put(index, each_colour(pixel, task.source.channels, mapped));
  });
}

// What one thread needs of a histogram to map its own level.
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

// Paints by a table of `map(census, level)`, from the histogram of each colour or of the greys. In
// the first pass each thread block counts its own pixels, and in the second it adds all counts up.
template <class Map>
DEVICE void map_by_histogram(const Task& task, bool of_greys, Map map) {
  static_assert(sizeof histograms <= SPARE_OF_BLOCK);
  u32* const counted = (u32*)task.spare;
  of_greys |= task.source.channels < 3;
  for (u32 i = threadIdx.x; i < LEVELS; i += OP_THREADS) {
    u32 sum = 0;
    for (u32 block = 0; task.pass && block < task.blocks; ++block) sum += counted[block * LEVELS + i];
    histograms[i] = sum;
  }
  __syncthreads();
  if (task.pass)
    return map_levels(task, [&](u32 c, i32 level) { return map(Census(histograms + 256 * c * !of_greys, level), level); });
  task.each_pixel([&](u32 index) {
    const u32 pixel = task.source.at(index);
    if (of_greys) atomicAdd(&histograms[grey_of(pixel, task.source.channels)], 1);
    else for (u32 c = 0; c < 3; ++c) atomicAdd(&histograms[256 * c + level_of(pixel, c)], 1);
  });
  __syncthreads();
  for (u32 i = threadIdx.x; i < LEVELS; i += OP_THREADS) counted[task.block * LEVELS + i] = histograms[i];
}

OP(brightness, 1) {
  map_levels(task, [&](u32, i32 level) { return enhanced(0, level, task.op.values[0]); });
}

OP(posterize, 1) {
  map_levels(task, [&](u32, i32 level) { return level & 0xff00 >> (i32)task.op.values[0]; });
}

OP(solarize, 1) {
  map_levels(task, [&](u32, i32 level) { return level < task.op.values[0] ? level : 255 - level; });
}

OP(solarize_add, 1) {
  map_levels(task, [&](u32, i32 level) { return level < 128 ? to_level(level + task.op.values[0]) : level; });
}

OP(contrast, 2) {
  map_by_histogram(task, true, [&](const Census& census, i32 level) {
    return enhanced((i32)((double)census.sum / census.pixels + 0.5), level, task.op.values[0]);
  });
}

OP(autocontrast, 2) {
  map_by_histogram(task, false, [](const Census& census, i32 level) {
    if (census.highest == census.lowest) return level;
    const double scale = 255.0 / (census.highest - census.lowest);
    return to_level(level * scale + -census.lowest * scale);
  });
}

OP(equalize, 2) {
  map_by_histogram(task, false, [](const Census& census, i32 level) {
    const u32 step = (census.pixels - census.at_highest) / 255;
    return step ? (i32)min((step / 2 + census.below) / step, 255u) : level;
  });
}

OP(saturation, 1) {
  const float factor = task.op.values[0];
  const u32 channels = task.source.channels;
  task.each_pixel([&](u32 index) {
    const u32 pixel = task.source.at(index), grey = grey_of(pixel, channels);
    task.target.put(index, each_colour(pixel, channels, [&](u32 c) { return enhanced(grey, level_of(pixel, c), factor); }));
  });
}

// Weighs the pixel 5 and its eight neighbours 1 each. The border stays as it is.
DEVICE u32 smoothed(Image source, u32 y, u32 x) {
  if (!y || !x || y + 1 == source.height || x + 1 == source.width) return source.at(y, x);
  i32 sums[3] = {};
#pragma unroll
  for (u32 i = 0; i < 9; ++i) {
    const u32 other = source.at(y + i / 3 - 1, x + i % 3 - 1);
#pragma unroll
    for (u32 c = 0; c < 3; ++c) sums[c] += (i == 4 ? 5 : 1) * level_of(other, c);
  }
  return each_channel(3, [&](u32 c) { return (sums[c] + 6) / 13; });
}

OP(sharpness, 1) {
  const float factor = task.op.values[0];
  task.paint([&](u32 y, u32 x) {
    const u32 pixel = task.source.at(y, x), base = smoothed(task.source, y, x);
    return each_colour(pixel, task.source.channels, [&](u32 c) { return enhanced(level_of(base, c), level_of(pixel, c), factor); });
  });
}

// To HSV in bytes. The hue passes between float and double just as Pillow's does.
DEVICE u32 to_hsv(u32 pixel) {
  const i32 red = level_of(pixel, 0), green = level_of(pixel, 1), blue = level_of(pixel, 2);
  const i32 value = max(red, max(green, blue)), chroma = value - min(red, min(green, blue));
  if (!chroma) return pixel & 0xffff0000;
  const auto share = [&](i32 level) { return (double)((float)(value - level) / (float)chroma); };
  const float sixths = red == value     ? share(blue) - share(green)
                       : green == value ? 2.0 + share(red) - share(blue)
                                        : 4.0 + share(green) - share(red);
  const double turns = sixths / 6.0 + 1.0;
  const i32 hue = (float)(turns < 1.0 ? turns : turns - 1.0) * 255.0, saturation = 255 * chroma / value;
  return each_colour(pixel, 3, [&](u32 c) { return c == 0 ? hue : c == 1 ? saturation : value; });
}

DEVICE u32 from_hsv(u32 pixel) {
  const i32 hue = level_of(pixel, 0), saturation = level_of(pixel, 1), value = level_of(pixel, 2);
  const i32 sector = 6 * hue / 255 % 6, within = 6 * hue % 255;
  const auto dimmed = [&](i32 by) { return (value * (65025 - saturation * by) + 65025 / 2) / 65025; };
  const i32 low = dimmed(255), middle = dimmed(sector % 2 ? within : 255 - within);
  return each_colour(pixel, 3, [&](u32 c) {
    const i32 turned = (sector + 6 - 2 * c) % 6;  // green and blue follow red by two sectors each
    return turned == 0 || turned == 5 ? value : turned == 1 || turned == 4 ? middle : low;
  });
}

OP(hue, 1) {
  const i32 shift = task.op.values[0];
  task.each_pixel([&](u32 index) {
    const u32 pixel = task.source.at(index);
    if (task.source.channels < 3) return task.target.put(index, pixel);
    const u32 hsv = to_hsv(pixel);
    task.target.put(index, from_hsv((hsv & ~0xffu) | ((hsv + shift) & 0xff)));
  });
}

OP(recolour, 1) {
  const i32 way = task.op.variant;
  task.each_pixel([&](u32 index) {
    const u32 pixel = task.source.at(index), alpha = task.source.channels == 4 ? level_of(pixel, 3) : 255;
    task.target.put(index, way == GREY ? grey_of(pixel, 3) | alpha << 8 : way == TO_HSV ? to_hsv(pixel) : from_hsv(pixel));
  });
}

OP(lookup, 1) {
  const u8* const tables = (const u8*)task.op.inputs[0];
  const u32 channels = task.target.channels;
  const u32 origins = each_channel(channels, [&](u32 c) { return task.op.values[c]; });
  task.each_pixel([&](u32 index) {
    const u32 pixel = task.source.at(index);
    const auto looked_up = [&](u32 c) { return tables[256 * c + level_of(pixel, level_of(origins, c))]; };
    task.target.put(index, each_channel(channels, looked_up));
  });
}
