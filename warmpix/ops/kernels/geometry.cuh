// The ops that move whole pixels. geometry.py says what their values are.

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
