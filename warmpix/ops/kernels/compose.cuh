// The ops that bring in a second image. compose.py says what their values and inputs are.

// int(clamp(other + alpha * (level - other))), in float.
OP(blend, 1) {
  const Image source = task.source, others = {(u8*)task.op.inputs[0], source.height, source.width, source.channels};
  const float alpha = task.op.values[0];
  task.each_pixel([&](u32 index) {
    const u32 pixel = source.at(index), other = others.at(index);
    const auto blended = [&](u32 c) { return enhanced(level_of(other, c), level_of(pixel, c), alpha); };
    task.target.put(index, each_channel(source.channels, blended));
  });
}

// Under a mask m, each channel is (old * (255 - m) + new * m) / 255, rounded. But where a colour is
// pasted on a transparent pixel, any m above zero gives that colour itself, and mixes only alpha.
OP(paste, 1) {
  const Image source = task.source;
  const u32 channels = source.channels;
  const i32 top = task.op.values[0], left = task.op.values[1];
  const Image pasted = {(u8*)task.op.inputs[0], (u32)task.op.values[2], (u32)task.op.values[3], channels};
  const u8* const mask = (const u8*)task.op.inputs[1];
  task.paint([&](u32 y, u32 x) {
    const u32 below = source.at(y, x), row = y - top, column = x - left;
    if (!pasted.has(row, column)) return below;
    const u32 above = pasted.bytes ? pasted.at(row, column) : task.fill();
    if (!mask) return above;
    const u32 share = mask[row * pasted.width + column];
    const bool replaces = !pasted.bytes && share && has_alpha(channels) && !level_of(below, channels - 1);
    return each_channel(channels, [&](u32 c) {
      const u32 own = replaces && c + 1 < channels ? 255 : share;
      return over_255(level_of(below, c) * (255 - own) + level_of(above, c) * own);
    });
  });
}

OP(put_band, 1) {
  const u8* const band = (const u8*)task.op.inputs[0];
  const u32 shift = 8 * (u32)task.op.values[0];
  task.each_pixel([&](u32 index) {
    task.target.put(index, (task.source.at(index) & ~(0xffu << shift)) | (u32)band[index] << shift);
  });
}
