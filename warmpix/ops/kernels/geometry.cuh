// The ops that move whole pixels, or average cells of them. geometry.py says what their values are.

OP(flip, 1) {
  const Image source = task.source;
  task.paint([&](u32 y, u32 x) {
    return task.op.variant ? source.at(y, source.width - 1 - x) : source.at(source.height - 1 - y, x);
  });
}

OP(crop, 1) {
  const Image source = task.source;
  const i32 top = task.op.values[0], left = task.op.values[1], padding = task.op.variant;
  task.paint([&](i32 y, i32 x) {
    if (padding == CONSTANT && !source.has(y + top, x + left)) return task.fill();
    return source.at(padded(y + top, source.height, padding), padded(x + left, source.width, padding));
  });
}

OP(take, 1) {
  const i32 *const rows = (const i32*)task.op.inputs[0], *const columns = (const i32*)task.op.inputs[1];
  task.paint([&](u32 y, u32 x) { return task.source.at(rows[y], columns[x]); });
}

OP(transpose, 1) {
  enum { ROTATE_90 = 2, ROTATE_180, ROTATE_270, TRANSPOSE, TRANSVERSE };
  const Image source = task.source;
  const i32 way = task.op.variant;
  const bool swaps = way != ROTATE_180;
  const bool from_bottom = way != ROTATE_90 && way != TRANSPOSE, from_right = way != ROTATE_270 && way != TRANSPOSE;
  task.paint([&](u32 y, u32 x) {
    const u32 row = swaps ? x : y, column = swaps ? y : x;
    return source.at(from_bottom ? source.height - 1 - row : row, from_right ? source.width - 1 - column : column);
  });
}

// A cell of n pixels gives (sum + n / 2) * int(2^24 / n) >> 24, where the division is in float.
OP(reduce, 1) {
  const Image source = task.source;
  const u32 down = task.op.values[0], across = task.op.values[1], channels = source.channels;
  const bool weighs = has_alpha(channels) && (down > 1 || across > 1);
  task.paint([&](u32 y, u32 x) {
    const u32 height = min(down, source.height - y * down), width = min(across, source.width - x * across);
    u32 sums[4] = {};
    for (u32 row = 0; row < height; ++row)
      for (u32 column = 0; column < width; ++column) {
        const u32 stored = source.at(y * down + row, x * across + column);
        const u32 pixel = weighs ? premultiplied(stored, channels) : stored;
#pragma unroll
        for (u32 c = 0; c < 4; ++c) sums[c] += level_of(pixel, c);
      }
    const u32 count = height * width, share = (float)(1 << 24) / (float)count;
    const u32 mean = each_channel(channels, [&](u32 c) { return (sums[c] + count / 2) * share >> 24; });
    return weighs ? unpremultiplied(mean, channels) : mean;
  });
}
