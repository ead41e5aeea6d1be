// The taps and weights of Pillow's 8-bit resize, for each output position of each axis.
//
// In double, with scale = box / resized, stretch = max(scale, 1) and centre = (i + 0.5) * scale:
// taps run from int(centre - support * stretch + 0.5) to int(centre + support * stretch + 0.5),
// within the box, and weigh filter((tap - centre + 0.5) * (1 / stretch)) over their sum, rounded
// to 22 bits. Each operation and its order match Pillow's, and none may be fused.
//
// What lies outside the image is black, so such taps count in the sum and are then dropped.

constexpr u32 WEIGHT_THREADS = 128;
constexpr u32 PRECISION = 22;

enum Filter { NEAREST, BILINEAR, BICUBIC };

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

DEVICE double filter_at(i64 filter, double x) {
  if (x < 0.0) x = -x;
  if (filter == BILINEAR) return x < 1.0 ? 1.0 - x : 0.0;
  if (x < 1.0) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2.0 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0.0;
}

// Two thread blocks per view, one for each axis.
KERNEL(WEIGHT_THREADS) make_weights(const View* views, i64 filter, i32* weights) {
  const Axis axis = views[blockIdx.x / 2].axes[blockIdx.x % 2];
  weights += views[blockIdx.x / 2].starts.weights;
  const double scale = (double)axis.box / axis.resized, stretch = scale < 1.0 ? 1.0 : scale;
  const double support = (filter == BICUBIC ? 2.0 : 1.0) * stretch, step = 1.0 / stretch;
  double at = scale * 0.5;  // for NEAREST, Pillow adds up its steps, rounding as it goes
  i64 steps = 0;
  for (i64 n = threadIdx.x; n < axis.window; n += WEIGHT_THREADS) {
    const i64 i = axis.window_start + n, position = axis.reverse ? axis.window - 1 - n : n;
    const double centre = (i + 0.5) * scale;
    i64 first = 0, end = 0;
    if (i >= 0 && i < axis.resized && filter == NEAREST) {
      for (; steps < i; ++steps) at += scale;
      first = (i64)at, end = min(first + 1, axis.box);
    } else if (i >= 0 && i < axis.resized) {
      first = max((i64)(centre - support + 0.5), (i64)0), end = min((i64)(centre + support + 0.5), axis.box);
    }
    double sum = 0.0;
    for (i64 tap = first; tap < end; ++tap) sum += filter_at(filter, (tap - centre + 0.5) * step);
    first = max(first, -axis.box_start), end = min(end, axis.image - axis.box_start);
    const i64 count = max(end - first, (i64)0);
    i32* column = weights + axis.table + position;
    column[0] = count ? axis.box_start + first : axis.first_used, column[axis.window] = count;
    for (i64 tap = 0; tap < (count + 3) / 4 * 4; ++tap) {
      double weight = filter == NEAREST ? 1.0 : filter_at(filter, (first + tap - centre + 0.5) * step) / sum;
      weight = weight * (1 << PRECISION) + (weight < 0 ? -0.5 : 0.5);
      column[(2 + tap) * axis.window] = tap < count ? (i32)weight : 0;
    }
  }
}
