// A pixel is a word with a byte for each of its one to four channels, the first lowest. Of two or
// four, the last is alpha.

DEVICE i32 level_of(u32 pixel, u32 channel) { return pixel >> 8 * channel & 0xff; }
DEVICE bool has_alpha(u32 channels) { return channels % 2 == 0; }

// Makes a pixel of `level(channel)`, which must fit a byte.
template <class Level>
DEVICE u32 each_channel(u32 channels, Level level) {
  u32 pixel = 0;
#pragma unroll
  for (u32 c = 0; c < 4; ++c)
    if (c < channels) pixel |= (u32)level(c) << 8 * c;
  return pixel;
}

// Like `each_channel`, but keeps the pixel's alpha.
template <class Level>
DEVICE u32 each_colour(u32 pixel, u32 channels, Level level) {
  return channels < 3 ? (u32)level(0) | (pixel & 0xff00) : each_channel(3, level) | (pixel & 0xff000000);
}

DEVICE u32 read_pixel(const u8* at, u32 channels) {
  return each_channel(channels, [&](u32 c) { return at[c]; });
}

DEVICE u32 grey_of(u32 pixel, u32 channels) {
  return channels < 3 ? level_of(pixel, 0) : grey_level(level_of(pixel, 0), level_of(pixel, 1), level_of(pixel, 2));
}

DEVICE u32 turned_grey(u32 pixel, u32 channels) {
  return channels < 3 ? pixel : grey_of(pixel, 3) * 0x010101 | (pixel & 0xff000000);
}

// Padding is given as red, green and blue. It is their grey in a grey image.
DEVICE u32 fill_of(u32 colour, u32 channels) { return channels < 3 ? grey_of(colour, 3) : colour; }

// Divides a product of two bytes, and rounds.
DEVICE u32 over_255(u32 product) { return (((product + 128) >> 8) + product + 128) >> 8; }

// Pillow interpolates colours that are multiplied by their alpha, and divides the results.
DEVICE u32 premultiplied(u32 pixel, u32 channels) {
  return each_colour(pixel, channels, [&](u32 c) { return over_255(level_of(pixel, c) * level_of(pixel, channels - 1)); });
}

DEVICE u32 unpremultiplied(u32 pixel, u32 channels) {
  const u32 alpha = level_of(pixel, channels - 1);
  if (!alpha) return pixel;
  return each_colour(pixel, channels, [&](u32 c) { return min(255 * level_of(pixel, c) / alpha, 255u); });
}
