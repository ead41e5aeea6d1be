// From pixels to an MCU's blocks, as libjpeg makes them:
//
//   Y  = ( 19595 R + 38470 G +  7471 B + 32768) >> 16
//   Cb = (-11059 R - 21709 G + 32768 B + (128 << 16) + 32767) >> 16
//   Cr = ( 32768 R - 27439 G -  5329 B + (128 << 16) + 32767) >> 16
//
// Subsampled chroma is the mean of these bytes, with a bias that alternates from column to column:
// (a + b + x % 2) >> 1, or (a + b + c + d + 1 + x % 2) >> 2. Past the right edge the last pixel is
// repeated. Past the bottom luma repeats the last row of pixels, but chroma its last row of means.

typedef i16 Block[66];  // 33 words, so that neighbouring threads' blocks start in other banks

// Fills in place `cell` of the MCU's chroma blocks, which is (x, y) of their planes, and the luma
// of the same pixels. Samples are centred on zero.
DEVICE void sample_cell(const Picture& picture, const Recipe& recipe, u32 x, u32 y, u32 cell,
                        Block* mcu) {
  const u32 across = recipe.across, down = recipe.down, channels = recipe.channels;
  const auto pixel = [&](u32 row, u32 column) {
    const u64 at = (u64)min(row, picture.height - 1) * picture.width + min(column, picture.width - 1);
    return picture.pixels + at * channels;
  };
  if (channels == 1) {
    mcu[0][cell] = *pixel(y, x) - 128;
    return;
  }
  const u32 chroma_y = min(y, (picture.height - 1) >> (down - 1));
  const i32 bias = across == 1 ? 0 : down - 1 + x % 2;
  i32 cb = bias, cr = bias;
  for (u32 dy = 0; dy < down; ++dy)
    for (u32 dx = 0; dx < across; ++dx) {
      const u8* rgb = pixel(y * down + dy, x * across + dx);
      i32 r = rgb[0], g = rgb[1], b = rgb[2];
      const u32 row = cell / 8 * down + dy, column = cell % 8 * across + dx;
      mcu[row / 8 * across + column / 8][row % 8 * 8 + column % 8] = (i32)grey_level(r, g, b) - 128;
      if (chroma_y != y) {
        rgb = pixel(chroma_y * down + dy, x * across + dx);
        r = rgb[0], g = rgb[1], b = rgb[2];
      }
      cb += (-11059 * r - 21709 * g + 32768 * b + (128 << 16) + 32767) >> 16;
      cr += (32768 * r - 27439 * g - 5329 * b + (128 << 16) + 32767) >> 16;
    }
  mcu[across * down][cell] = (cb >> (across + down - 2)) - 128;
  mcu[across * down + 1][cell] = (cr >> (across + down - 2)) - 128;
}
