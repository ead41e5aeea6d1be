// The taps and weights of Pillow's and torch's 8-bit resizes, for each output position of each axis.
//
// The region's length is its end less its start, in float. The rest is in double, with scale =
// length / resized, stretch = max(scale, 1) and centre = start + (i + 0.5) * scale:
// taps run from int(centre - support * stretch + 0.5) to int(centre + support * stretch + 0.5),
// within the box, and weigh filter((tap - centre + 0.5) * (1 / stretch)) over their sum, rounded
// to 22 bits. Each operation and its order match Pillow's, and none may be fused.
//
// torch rounds to fewer bits: the most at which the largest weight of the whole axis, cropped or
// not, stays below 2^15. Shifted up to 22 bits, its weights give its pixels in the same passes.
//
// What lies outside the image is black, so such taps count in the sum and are then dropped.

constexpr u32 WEIGHT_THREADS = 128;
constexpr u32 PRECISION = 22;

constexpr double PI = 3.14159265358979323846;

// An axis's table: each position's first tap, its number of taps, then the weights, tap by tap,
// padded with zeros to a multiple of four taps.
struct Taps {
  const i32* column;
  u32 stride;

  DEVICE Taps(const i32* weights, const Axis& axis, u32 position)
      : column(weights + axis.table + position), stride((u32)axis.window) {}
  DEVICE u32 first() const { return column[0]; }
  DEVICE u32 count() const { return column[stride]; }
  DEVICE i32 weight(u32 tap) const { return column[(u64)(2 + tap) * stride]; }
};

struct Span {
  i64 first, end;  // in the box
};

DEVICE Span within_image(Span span, const Axis& axis) {
  const i64 first = max(span.first, -axis.box_start);
  return {first, max(min(span.end, axis.image - axis.box_start), first)};
}

DEVICE double support_of(i64 filter) {
  return filter == LANCZOS ? 3.0 : filter == BICUBIC ? 2.0 : filter == BOX ? 0.5 : 1.0;
}

DEVICE double sinc(double x) { return x == 0.0 ? 1.0 : sin(x * PI) / (x * PI); }

DEVICE double filter_at(i64 filter, double x) {
  if (filter == BOX) return x > -0.5 && x <= 0.5 ? 1.0 : 0.0;
  if (x < 0.0) x = -x;
  if (filter == BILINEAR) return x < 1.0 ? 1.0 - x : 0.0;
  if (filter == LANCZOS) return x < 3.0 ? sinc(x) * sinc(x / 3) : 0.0;
  if (filter == HAMMING) return x == 0.0 ? 1.0 : x < 1.0 ? sinc(x) * (0.54f + 0.46f * cos(x * PI)) : 0.0;
  if (x < 1.0) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2.0 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0.0;
}

// The filter at one output position.
struct Footprint {
  i64 filter;
  double centre, step, sum = 0.0, peak = 0.0;
  Span span;

  DEVICE Footprint(const Axis& axis, i64 filter, double scale, double step, i64 i)
      : filter(filter), centre(axis.region[0] + (i + 0.5) * scale), step(step) {
    const double support = support_of(filter) * (scale < 1.0 ? 1.0 : scale);
    span = {max((i64)(centre - support + 0.5), (i64)0), min((i64)(centre + support + 0.5), axis.box)};
    for (i64 tap = span.first; tap < span.end; ++tap) {
      const double height = at(tap);
      sum += height, peak = height > peak ? height : peak;
    }
    if (sum == 0.0) sum = 1.0;
  }
  DEVICE double at(i64 tap) const { return filter_at(filter, (tap - centre + 0.5) * step); }
};

// The bits of torch's weights. The whole thread block must call it.
DEVICE u32 torch_precision(const Axis& axis, i64 filter, double scale, double step) {
  __shared__ u32 most_lost;
  if (threadIdx.x == 0) most_lost = 0;
  __syncthreads();
  double largest = 0.0;  // none reaches 2, so one of 1 ends the search
  for (i64 i = threadIdx.x; i < axis.resized && largest < 1.0; i += WEIGHT_THREADS) {
    const Footprint footprint(axis, filter, scale, step, i);
    const double weight = footprint.peak / footprint.sum;
    largest = weight > largest ? weight : largest;
  }
  u32 lost = 0;
  while ((i32)(0.5 + largest * (1 << (PRECISION - lost))) >= 1 << 15) ++lost;
  atomicMax(&most_lost, lost);
  __syncthreads();
  return PRECISION - most_lost;
}

// Writes all of a position's column but the weights of the taps that are kept, and returns those.
DEVICE Span begin_column(const Axis& axis, Span span, i32* column) {
  const Span kept = within_image(span, axis);
  const i64 count = kept.end - kept.first;
  column[0] = count ? axis.box_start + kept.first : axis.first_used, column[axis.window] = count;
  for (i64 tap = count; tap % 4; ++tap) column[(2 + tap) * axis.window] = 0;
  return kept;
}

// Two thread blocks per view, one for each axis.
KERNEL(WEIGHT_THREADS) make_weights(const View* views, i32* weights) {
  const i64 filter = views[blockIdx.x / 2].filter, arithmetic = views[blockIdx.x / 2].arithmetic;
  const Axis axis = views[blockIdx.x / 2].axes[blockIdx.x % 2];
  weights += views[blockIdx.x / 2].starts.weights + axis.table;
  const double scale = (double)(axis.region[1] - axis.region[0]) / axis.resized, step = scale < 1.0 ? 1.0 : 1.0 / scale;
  const u32 bits = arithmetic == TORCH ? torch_precision(axis, filter, scale, step) : PRECISION;
  double at = axis.region[0] + scale * 0.5;  // for NEAREST, Pillow adds up its steps, rounding as it goes
  i64 steps = 0;
  for (i64 n = threadIdx.x; n < axis.window; n += WEIGHT_THREADS) {
    const i64 i = axis.window_start + n;
    i32* column = weights + (axis.reverse ? axis.window - 1 - n : n);
    if (i < 0 || i >= axis.resized) {
      begin_column(axis, {0, 0}, column);
    } else if (filter == NEAREST) {
      for (; steps < i; ++steps) at += scale;
      const Span kept = begin_column(axis, {(i64)at, min((i64)at + 1, axis.box)}, column);
      if (kept.end > kept.first) column[2 * axis.window] = 1 << PRECISION;
    } else {
      const Footprint footprint(axis, filter, scale, step, i);
      const Span kept = begin_column(axis, footprint.span, column);
      for (i64 tap = kept.first; tap < kept.end; ++tap) {
        const double weight = footprint.at(tap) / footprint.sum * (1 << bits);
        const i32 rounded = (i32)(weight + (weight < 0 ? -0.5 : 0.5));
        column[(2 + tap - kept.first) * axis.window] = rounded * (1 << (PRECISION - bits));
      }
    }
  }
}
