// Pillow's affine transform. With the matrix (a, b, c, d, e, f), the output's pixel (x, y) shows the
// source at u = a (x + 0.5) + b (y + 0.5) + c, and v likewise, or the fill if that lies outside.
//
// Interpolation is in double, along x and then y, with clamped taps, and is truncated at the end.
// For the nearest pixel Pillow has three ways of stepping, which round differently.

struct Warp {
  Image source, target;
  double a, b, c, d, e, f;
  Rgb fill;

  DEVICE bool is_inside(double u, double v) const {
    return u >= 0 && u < source.width && v >= 0 && v < source.height;
  }

  static DEVICE double between(const double (&taps)[2], double t) { return taps[0] + (taps[1] - taps[0]) * t; }

  // The cubic's parameter is -1, unlike a resize's.
  static DEVICE double between(const double (&taps)[4], double t) {
    const double p = taps[0], q = taps[1], r = taps[2], s = taps[3];
    return q + t * ((r - p) + t * ((2 * (p - q) + r - s) + t * (q - p - r + s)));
  }

  template <i32 TAPS>
  DEVICE void interpolate() const {
    target.paint([&](u32 y, u32 x) {
      const double u = a * (x + 0.5) + b * (y + 0.5) + c, v = d * (x + 0.5) + e * (y + 0.5) + f;
      if (!is_inside(u, v)) return fill;
      const double left = floor(u - 0.5), top = floor(v - 0.5);
      return each_channel([&](u32 channel) {
        double rows[TAPS], row[TAPS];
#pragma unroll
        for (i32 i = 0; i < TAPS; ++i) {
          const u32 line = clamp((i32)top + i + 1 - TAPS / 2, 0, source.height - 1);
#pragma unroll
          for (i32 j = 0; j < TAPS; ++j)
            row[j] = source.at(line, clamp((i32)left + j + 1 - TAPS / 2, 0, source.width - 1)).of[channel];
          rows[i] = between(row, u - 0.5 - left);
        }
        return to_level(between(rows, v - 0.5 - top));
      });
    });
  }

  DEVICE Rgb nearest(i32 y, i32 x) const {
    return (u32)y < source.height && (u32)x < source.width ? source.at(y, x) : fill;
  }

  static DEVICE void add_up(i32* places, u32 count, double at, double step, u32 length) {
    for (u32 i = 0; i < count; ++i, at += step) places[i] = at >= 0 && at < length ? (i32)at : -1;
  }

  // If the axes stay apart, each adds its step again and again.
  DEVICE void step_along_axes(i32* spare) const {
    i32 *const rows = spare, *const columns = spare + target.height;
    if (threadIdx.x == 0) add_up(rows, target.height, f + e * 0.5, e, source.height);
    if (threadIdx.x == WARP) add_up(columns, target.width, c + a * 0.5, a, source.width);
    __syncthreads();
    target.paint([&](u32 y, u32 x) { return nearest(rows[y], columns[x]); });
  }

  DEVICE bool fits_fixed_point() const {
    bool fits = true;
    for (u32 corner = 0; corner < 4; ++corner) {
      const double x = corner % 2 * target.width, y = corner / 2 * target.height;
      fits &= fabs(x * a + y * b + c) < 32768 && fabs(x * d + y * e + f) < 32768;
    }
    return fits;
  }

  DEVICE void step_in_fixed_point() const {
    const auto fixed = [](double z) { return (u32)(i64)floor(z * 65536 + 0.5); };
    const u32 u = fixed(c + a * 0.5 + b * 0.5), u_by_x = fixed(a), u_by_y = fixed(b);
    const u32 v = fixed(f + d * 0.5 + e * 0.5), v_by_x = fixed(d), v_by_y = fixed(e);
    target.paint([&](u32 y, u32 x) {
      return nearest((i32)(v + x * v_by_x + y * v_by_y) >> 16, (i32)(u + x * u_by_x + y * u_by_y) >> 16);
    });
  }

  // For very long images: running sums down the first column, and from there along each row.
  DEVICE void step_in_doubles() const {
    double first_u = c + b * 0.5 + a * 0.5, first_v = f + e * 0.5 + d * 0.5;
    for (u32 y = 0; y < target.height; ++y, first_u += b, first_v += e) {
      if (y % OP_THREADS != threadIdx.x) continue;
      double u = first_u, v = first_v;
      for (u32 x = 0; x < target.width; ++x, u += a, v += d)
        target.put(y * target.width + x, is_inside(u, v) ? source.at((u32)v, (u32)u) : fill);
    }
  }
};

DEVICE void warp_pixels(const Op& op, Image source, Image target, i32* spare) {
  const double* m = op.values;
  const Warp warp = {source, target, m[0], m[1], m[2], m[3], m[4], m[5], fill_of(op)};
  if (op.mode == BILINEAR) warp.interpolate<2>();
  else if (op.mode == BICUBIC) warp.interpolate<4>();
  else if (warp.b == 0 && warp.d == 0) warp.step_along_axes(spare);
  else if (warp.fits_fixed_point()) warp.step_in_fixed_point();
  else warp.step_in_doubles();
}
