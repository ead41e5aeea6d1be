// torchvision's steps on tensors of bytes, with one or three channels. All are in float, in
// torchvision's order. Its two APIs round differently, so the variant tells them apart.
//
// A blend takes a pixel p towards a base d: int(clamp(ratio * p + (1 - ratio) * d)). The grey is
// int(0.2989 r + 0.587 g + 0.114 b). v2 fuses each product but the first with its sum.

enum Api { V1, V2 };
enum Sampling { AT_NEAREST, BETWEEN, BETWEEN_WITH_FILL };

DEVICE float plus_product(const Task& task, float sum, float a, float b) {
  return task.op.variant == V2 ? fmaf(a, b, sum) : sum + a * b;
}

DEVICE i32 tensor_blend(const Task& task, i32 level, float base) {
  return to_level(plus_product(task, (float)task.op.values[0] * level, 1 - task.op.values[0], base));
}

DEVICE i32 tensor_grey(const Task& task, u32 pixel) {
  if (task.source.channels == 1) return pixel;
  const float sum = plus_product(task, 0.2989f * level_of(pixel, 0), 0.587f, level_of(pixel, 1));
  return (i32)plus_product(task, sum, 0.114f, level_of(pixel, 2));
}

OP(tensor_brightness, 1) {
  map_levels(task, [&](u32, i32 level) { return tensor_blend(task, level, 0); });
}

// With a ratio of zero and a target of one channel, it makes the grey image.
OP(tensor_saturation, 1) {
  task.each_pixel([&](u32 index) {
    const u32 pixel = task.source.at(index), grey = tensor_grey(task, pixel);
    task.target.put(index, each_channel(3, [&](u32 c) { return tensor_blend(task, level_of(pixel, c), grey); }));
  });
}

// The base is the mean grey. The sum must be below 2^24, so that floats add up to it in any order.
OP(tensor_contrast, 2) {
  __shared__ u32 of_block;
  u32* const sums = (u32*)task.spare;
  u32 sum = 0;
  if (task.pass) {
    for (u32 block = 0; block < task.blocks; ++block) sum += sums[block];
    const float mean = (float)sum / (float)(task.source.height * task.source.width);
    return map_levels(task, [&](u32, i32 level) { return tensor_blend(task, level, mean); });
  }
  if (threadIdx.x == 0) of_block = 0;
  __syncthreads();
  task.each_pixel([&](u32 index) { sum += tensor_grey(task, task.source.at(index)); });
  atomicAdd(&of_block, sum);
  __syncthreads();
  if (threadIdx.x == 0) sums[task.block] = of_block;
}

// The base is Pillow's: thirteenths lie too far from a half for a convolution's order to matter.
// v2 gives p + (1 - ratio) * (d - p), fused.
OP(tensor_sharpness, 1) {
  const float rest = 1 - task.op.values[0];
  task.paint([&](u32 y, u32 x) {
    const u32 pixel = task.source.at(y, x), base = smoothed(task.source, y, x);
    return each_channel(3, [&](u32 c) {
      const i32 p = level_of(pixel, c), d = level_of(base, c);
      return task.op.variant == V2 ? to_level(fmaf(rest, d - p, p)) : tensor_blend(task, p, d);
    });
  });
}

OP(tensor_autocontrast, 2) {
  map_by_histogram(task, false, [&](const Census& census, i32 level) {
    const float range = census.highest - census.lowest, above = level - census.lowest;
    if (range == 0) return level;
    return to_level(task.op.variant == V2 ? above / (range * (float)(1.0 / 255)) : above * (1 / range * 255));
  });
}

// Through HSV, each from 0 to 1. Its value is the part of a turn that is added to the hue.
OP(tensor_hue, 1) {
  const bool is_v2 = task.op.variant == V2;
  const float shift = task.op.values[0];
  task.each_pixel([&](u32 index) {
    const u32 pixel = task.source.at(index);
    const auto unit = [&](i32 level) { return is_v2 ? level * (float)(1.0 / 255) : level / 255.0f; };
    const i32 red = level_of(pixel, 0), green = level_of(pixel, 1), blue = level_of(pixel, 2);
    const i32 most = max(red, max(green, blue)), least = min(red, min(green, blue));
    const float v = unit(most), chroma = v - unit(least), s = most == least ? 0 : chroma / v;
    const auto share = [&](i32 level) { return most == least ? 0 : (v - unit(level)) / chroma; };
    float h = red == most     ? share(blue) - share(green)
              : green == most ? 2 + share(red) - share(blue)
                              : 4 + share(green) - share(red);
    h = (is_v2 ? h * (float)(1.0 / 6) : h / 6) + 1;
    h = h - floorf(h) + shift;
    h = (h - floorf(h)) * 6;
    const float f = h - floorf(h);
    const float falling = 1 - s * f, rising = is_v2 ? s * f + (1 - s) : 1 - s * (1 - f);
    task.target.put(index, each_channel(3, [&](u32 c) {
      const i32 turned = ((i32)h + 6 - 2 * c) % 6;  // as in `from_hsv`
      const float part = turned == 0 || turned == 5 ? 1 : turned == 1 ? falling : turned == 4 ? rising : 1 - s;
      return to_level(v * part * 255.999f);
    }));
  });
}

// A convolution over a reflected border. Its values are the kernel's height and width, and its input
// has the weights. It adds them row by row, fused, and rounds to even.
OP(tensor_blur, 1) {
  const Image source = task.source;
  const i32 height = task.op.values[0], width = task.op.values[1];
  task.paint([&](i32 y, i32 x) {
    const float* weight = (const float*)task.op.inputs[0];
    float sums[3] = {};
    for (i32 i = 0; i < height; ++i) {
      const i32 row = padded(y + i - height / 2, source.height, REFLECT);
      for (i32 j = 0; j < width; ++j, ++weight) {
        const u32 pixel = source.at(row, padded(x + j - width / 2, source.width, REFLECT));
#pragma unroll
        for (u32 c = 0; c < 3; ++c) sums[c] = fmaf(level_of(pixel, c), *weight, sums[c]);
      }
    }
    return each_channel(3, [&](u32 c) { return to_level(rintf(sums[c])); });
  });
}

// An affine grid, and `grid_sample` with zeros outside. Six values take a place, counted from the
// target's middle, to one from -1 to 1 in the source. The seventh is the Sampling: with a fill, a
// plane of ones is sampled too, and says how much of the result is the image. The eighth says whether
// the grid's matrix product is fused, which differs from one processor to another.
OP(tensor_warp, 1) {
  const Image source = task.source, target = task.target;
  const double* const m = task.op.values;
  const u32 fill = task.fill();
  task.paint([&](u32 y, u32 x) {
    const float across = x - 0.5f * (target.width - 1), down = y - 0.5f * (target.height - 1);
    const auto place = [&](const double* row, u32 side) {
      const float first = across * (float)row[0], b = row[1];
      const float grid = (m[7] ? fmaf(down, b, first) : first + down * b) + (float)row[2];
      return fmaf(grid + 1, 0.5f * side, -0.5f);
    };
    const float u = place(m, source.width), v = place(m + 3, source.height);
    if (!(u > -1 && u < source.width && v > -1 && v < source.height)) return fill;
    if ((i32)m[6] == AT_NEAREST) {
      const i32 row = rintf(v), column = rintf(u);
      return source.has(row, column) ? source.at(row, column) : fill;
    }
    const float left = floorf(u), top = floorf(v);
    float sums[4] = {};
#pragma unroll
    for (i32 i = 0; i < 4; ++i) {
      const i32 row = (i32)top + i / 2, column = (i32)left + i % 2;
      const float weight = (i / 2 ? v - top : 1 - (v - top)) * (i % 2 ? u - left : 1 - (u - left));
      const u32 pixel = source.has(row, column) ? source.at(row, column) | 1 << 24 : 0;
#pragma unroll
      for (u32 c = 0; c < 4; ++c) sums[c] = fmaf(level_of(pixel, c), weight, sums[c]);
    }
    return each_channel(3, [&](u32 c) {
      const float value = sums[c], ones = sums[3], own = level_of(fill, c);
      const float filled = task.op.variant == V2 ? (value - own) * ones + own : value * ones + (1 - ones) * own;
      return to_level(rintf((i32)m[6] == BETWEEN_WITH_FILL ? filled : value));
    });
  });
}
