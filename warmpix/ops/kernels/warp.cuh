// Pillow's affine transform. With the matrix (a, b, c, d, e, f), the output's pixel (x, y) shows the
// source at u = a (x + 0.5) + b (y + 0.5) + c, and v likewise, or the fill if that lies outside. The
// perspective transform has (g, h) as well, and divides both by g (x + 0.5) + h (y + 0.5) + 1.
//
// Interpolation is in double, along x and then y, with clamped taps, and is truncated at the end.
// For an affine transform's nearest pixel Pillow has three ways of stepping, which round differently.

struct Warp {
  const Task& task;
  Image source, target;
  double a, b, c, d, e, f;

  DEVICE bool is_inside(double u, double v) const {
    return u >= 0 && u < source.width && v >= 0 && v < source.height;
  }

  static DEVICE double between(const double (&taps)[2], double t) { return taps[0] + (taps[1] - taps[0]) * t; }

  // The cubic's parameter is -1, unlike a resize's.
  static DEVICE double between(const double (&taps)[4], double t) {
    const double p = taps[0], q = taps[1], r = taps[2], s = taps[3];
    return q + t * ((r - p) + t * ((2 * (p - q) + r - s) + t * (q - p - r + s)));
  }

  struct Place {
    double u, v;
  };

  DEVICE Place affine(u32 y, u32 x) const {
    return {a * (x + 0.5) + b * (y + 0.5) + c, d * (x + 0.5) + e * (y + 0.5) + f};
  }

  // `map(y, x)` gives a Place.
  template <i32 TAPS, class Map>
  DEVICE void interpolate(Map map) const {
    const u32 channels = source.channels;
    // Pillow takes the fill for premultiplied already.
    const auto finished = [&](u32 pixel) { return has_alpha(channels) ? unpremultiplied(pixel, channels) : pixel; };
    task.paint([&](u32 y, u32 x) {
      const Place place = map(y, x);
      const double u = place.u, v = place.v;
      if (!is_inside(u, v)) return finished(task.fill());
      const double left = floor(u - 0.5), top = floor(v - 0.5);
      u32 taps[TAPS * TAPS], pixel = 0;
#pragma unroll
      for (i32 i = 0; i < TAPS * TAPS; ++i) {
        taps[i] = source.at(clamp((i32)top + i / TAPS + 1 - TAPS / 2, 0, source.height - 1),
                            clamp((i32)left + i % TAPS + 1 - TAPS / 2, 0, source.width - 1));
        if (has_alpha(channels)) taps[i] = premultiplied(taps[i], channels);
      }
      for (u32 channel = 0; channel < channels; ++channel) {
        double rows[TAPS], row[TAPS];
#pragma unroll
        for (i32 i = 0; i < TAPS; ++i) {
#pragma unroll
          for (i32 j = 0; j < TAPS; ++j) row[j] = level_of(taps[i * TAPS + j], channel);
          rows[i] = between(row, u - 0.5 - left);
        }
        pixel |= (u32)to_level(between(rows, v - 0.5 - top)) << 8 * channel;
      }
      return finished(pixel);
    });
  }

  DEVICE u32 nearest(i32 y, i32 x) const { return source.has(y, x) ? source.at(y, x) : task.fill(); }

  static DEVICE void add_up(i32* places, u32 count, double at, double step, u32 length) {
    for (u32 i = 0; i < count; ++i, at += step) places[i] = at >= 0 && at < length ? (i32)at : -1;
  }

  // If the axes stay apart, each adds its step again and again. Only this needs a first pass.
  DEVICE void step_along_axes() const {
    i32 *const rows = (i32*)task.spare, *const columns = rows + target.height;
    if (task.pass) return task.paint([&](u32 y, u32 x) { return nearest(rows[y], columns[x]); });
    if (!task.block && threadIdx.x == 0) add_up(rows, target.height, f + e * 0.5, e, source.height);
    if (!task.block && threadIdx.x == WARP) add_up(columns, target.width, c + a * 0.5, a, source.width);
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
    task.paint([&](u32 y, u32 x) {
      return nearest((i32)(v + x * v_by_x + y * v_by_y) >> 16, (i32)(u + x * u_by_x + y * u_by_y) >> 16);
    });
  }

  // For very long images: running sums down the first column, and from there along each row.
  DEVICE void step_in_doubles() const {
    double first_u = c + b * 0.5 + a * 0.5, first_v = f + e * 0.5 + d * 0.5;
    u32 own = task.block * OP_THREADS + threadIdx.x;
    for (u32 y = 0; own < target.height; ++y, first_u += b, first_v += e) {
      if (y < own) continue;
      double u = first_u, v = first_v;
      for (u32 x = 0; x < target.width; ++x, u += a, v += d)
        target.put(y * target.width + x, is_inside(u, v) ? source.at((u32)v, (u32)u) : task.fill());
      own += task.blocks * OP_THREADS;
    }
  }
};

OP(warp, 2) {
  const double* m = task.op.values;
  const Warp warp = {task, task.source, task.target, m[0], m[1], m[2], m[3], m[4], m[5]};
  const i32 filter = task.op.modes[0] == MODE_P ? NEAREST : task.op.variant;
  const auto map = [&](u32 y, u32 x) { return warp.affine(y, x); };
  if (filter == NEAREST && warp.b == 0 && warp.d == 0) warp.step_along_axes();
  else if (!task.pass) return;
  else if (filter == BILINEAR) warp.interpolate<2>(map);
  else if (filter == BICUBIC) warp.interpolate<4>(map);
  else if (warp.fits_fixed_point()) warp.step_in_fixed_point();
  else warp.step_in_doubles();
}

OP(perspective, 1) {
  const double* m = task.op.values;
  const Warp warp = {task, task.source, task.target, m[0], m[1], m[2], m[3], m[4], m[5]};
  const i32 filter = task.op.modes[0] == MODE_P ? NEAREST : task.op.variant;
  const auto map = [&](u32 y, u32 x) {
    const Warp::Place place = warp.affine(y, x);
    const double depth = m[6] * (x + 0.5) + m[7] * (y + 0.5) + 1;
    return Warp::Place{place.u / depth, place.v / depth};
  };
  if (filter == BILINEAR) return warp.interpolate<2>(map);
  if (filter == BICUBIC) return warp.interpolate<4>(map);
  task.paint([&](u32 y, u32 x) {
    const Warp::Place place = map(y, x);
    return warp.is_inside(place.u, place.v) ? task.source.at((u32)place.v, (u32)place.u) : task.fill();
  });
}
