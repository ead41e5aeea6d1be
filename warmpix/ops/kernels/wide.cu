// The two resizes that keep more than a byte between their passes: a word for each value.
// Both go across first.
//
// OpenCV's INTER_LINEAR has two taps, whatever the scale. With z = float((i + 0.5) * (1 / (resized /
// box)) - 0.5) and t its fraction, they weigh rint(2048 * (1 - t)) and rint(2048 * t). Beyond the
// edges both taps are the edge's, and across, t is then zero. The first pass gives
// (p0 * a0 + p1 * a1) >> 4, and the second ((r0 * b0 >> 16) + (r1 * b1 >> 16) + 2) >> 2.
//
// torch's antialiased resize of floats has Pillow's taps and weights, worked out in float32. The
// rounding is that of its x86 builds: the cubic is fused, and in a sum, the taps after the first go
// in fours that are not fused, and up to three that are left over and are. The result is clamped,
// and rounded half to even. TORCH_VALUES instead resizes the floats that the conversion gives for the
// source's bytes, and writes the result as it is.

// In a table of OpenCV's, the two weights are those of the first tap and the last, which may be one.
DEVICE void write_opencv_taps(const Axis& axis, bool is_across, i64 i, i32* column) {
  const float z = (float)((i + 0.5) * (1.0 / ((double)axis.resized / axis.box)) - 0.5);
  const i64 below = (i64)floorf(z);
  const float t = is_across && (below < 0 || below >= axis.box - 1) ? 0.0f : z - below;
  i64 places[2];
  for (u32 tap = 0; tap < 2; ++tap) {
    const i64 place = axis.box_start + min(max(below + tap, (i64)0), axis.box - 1);
    const bool in_image = place >= 0 && place < axis.image;
    column[(2 + tap) * axis.window] = in_image ? (i32)rintf((tap ? t : 1.0f - t) * 2048.0f) : 0;
    places[tap] = min(max(place, axis.first_used), axis.first_used + axis.used - 1);
  }
  column[0] = places[0], column[axis.window] = places[1] - places[0] + 1;
}

DEVICE float float_filter_at(i64 filter, float x) {
  if (x < 0.0f) x = -x;
  if (filter == BILINEAR) return x < 1.0f ? 1.0f - x : 0.0f;
  if (x < 1.0f) return fmaf(fmaf(1.5f, x, -2.5f) * x, x, 1.0f);
  return x < 2.0f ? fmaf(fmaf(fmaf(-0.5f, x, 2.5f), x, -4.0f), x, 2.0f) : 0.0f;
}

// In a table of floats, the count is four times the taps, plus those at the end that are fused.
DEVICE void write_float_taps(const Axis& axis, i64 filter, i64 i, i32* column) {
  const float scale = (float)axis.box / (float)axis.resized, stretch = scale < 1.0f ? 1.0f : scale;
  const float support = (float)support_of(filter) * stretch, step = (float)(1.0 / stretch);
  const float centre = (float)(scale * (i + 0.5));
  const auto weight_of = [&](i64 tap) { return float_filter_at(filter, (float)(((float)tap - centre + 0.5) * step)); };
  const Span all = {max((i64)(centre - support + 0.5), (i64)0), min((i64)(centre + support + 0.5), axis.box)};
  float sum = 0.0f;
  for (i64 tap = all.first; tap < all.end; ++tap) sum += weight_of(tap);
  const Span kept = within_image(all, axis);
  const i64 count = kept.end - kept.first, fused = (all.end - all.first - 1) % 4 - (all.end - kept.end);
  column[0] = count ? axis.box_start + kept.first : axis.first_used;
  column[axis.window] = 4 * count + min(max(fused, (i64)0), count);
  for (i64 tap = 0; tap < count; ++tap) ((float*)column)[(2 + tap) * axis.window] = weight_of(kept.first + tap) / sum;
}

KERNEL(WEIGHT_THREADS) make_wide_weights(const View* views, i32* weights) {
  const i64 filter = views[blockIdx.x / 2].filter, arithmetic = views[blockIdx.x / 2].arithmetic;
  const Axis axis = views[blockIdx.x / 2].axes[blockIdx.x % 2];
  weights += views[blockIdx.x / 2].starts.weights + axis.table;
  for (i64 n = threadIdx.x; n < axis.window; n += WEIGHT_THREADS) {
    const i64 i = axis.window_start + n;
    i32* column = weights + (axis.reverse ? axis.window - 1 - n : n);
    if (i < 0 || i >= axis.resized) column[0] = axis.first_used, column[axis.window] = 0;
    else if (arithmetic == OPENCV) write_opencv_taps(axis, blockIdx.x % 2, i, column);
    else write_float_taps(axis, filter, i, column);
  }
}

// `read` gives the channels at a tap. Each product is shifted right by `shift`.
template <u32 N, class Read>
DEVICE void opencv_sums(Taps taps, Read read, u32 shift, i32 (&sums)[N]) {
  if (!taps.count()) return;
  i32 first[N], last[N];
  read(0, first), read(taps.count() - 1, last);
#pragma unroll
  for (u32 c = 0; c < N; ++c) sums[c] = (first[c] * taps.weight(0) >> shift) + (last[c] * taps.weight(1) >> shift);
}

template <u32 N, class Read>
DEVICE void float_sums(Taps taps, Read read, float (&sums)[N]) {
  const u32 count = taps.count() / 4, unfused = count - taps.count() % 4;
  for (u32 tap = 0; tap < count; ++tap) {
    const float weight = ((const float*)taps.column)[(u64)(2 + tap) * taps.stride];
    float values[N];
    read(tap, values);
#pragma unroll
    for (u32 c = 0; c < N; ++c) sums[c] = tap < unfused ? sums[c] + values[c] * weight : fmaf(values[c], weight, sums[c]);
  }
}

template <u32 N>
DEVICE void widen_tile(const View view, const i32* weights, i32* between, const Conversion* conversions) {
  const Axis &down = view.axes[0], &across = view.axes[1];
  const uint2 place = place_in(view, 0, across.window);
  if (place.x >= across.window) return;
  const Taps taps(weights + view.starts.weights, across, place.x);
  const bool grey = view.grey;
  for (u32 y = place.y; y < min(place.y + ROWS, (u32)down.used); ++y) {
    const u8* line = (const u8*)view.source + N * ((down.first_used + y) * across.image + taps.first());
    const auto read = [&](u32 tap, auto& values) {
      const u32 stored = read_pixel(line + N * tap, N), pixel = grey ? turned_grey(stored, N) : stored;
      for (u32 c = 0; c < N; ++c) values[c] = level_of(pixel, c);
    };
    i32* to = between + view.starts.between + N * (y * across.window + place.x);
    if (view.arithmetic == OPENCV) {
      i32 sums[N] = {};
      opencv_sums(taps, read, 0, sums);
      for (u32 c = 0; c < N; ++c) to[c] = sums[c] >> 4;
    } else {
      const auto convert = [&](u32 tap, float (&values)[N]) {
        const float* const table = (const float*)conversions[view.conversion].values;
        for (u32 c = 0; c < N; ++c) values[c] = table[256 * c + line[N * tap + c]];
      };
      float sums[N] = {};
      if (view.arithmetic == TORCH_VALUES) float_sums(taps, convert, sums);
      else float_sums(taps, read, sums);
      for (u32 c = 0; c < N; ++c) ((float*)to)[c] = sums[c];
    }
  }
}

KERNEL(PASS_THREADS)
first_wide_pass(const View* views, i64 count, const i32* weights, i32* between, const Conversion* conversions) {
  const View& view = view_of_tile(views, count, 0);
  switch (CHANNELS_OF(view.mode)) {
    case 1: return widen_tile<1>(view, weights, between, conversions);
    case 2: return widen_tile<2>(view, weights, between, conversions);
    case 3: return widen_tile<3>(view, weights, between, conversions);
    case 4: return widen_tile<4>(view, weights, between, conversions);
  }
}

// Reads the rows between the passes, from a position's first tap on.
template <class T, u32 N>
struct Rows {
  const T* first;
  u64 pitch;

  DEVICE void operator()(u32 tap, T (&values)[N]) const {
    for (u32 c = 0; c < N; ++c) values[c] = first[tap * pitch + c];
  }
};

template <u32 N>
DEVICE void finish_wide_tile(const View view, const i32* weights, const i32* between, const Conversion* conversions) {
  const Axis &down = view.axes[0], &across = view.axes[1];
  const uint2 place = place_in(view, 1, across.window);
  if (place.x >= across.window) return;
  const Converter converter(conversions[view.conversion], N);
  const u64 pitch = N * across.window;
  for (u32 y = place.y; y < min(place.y + ROWS, (u32)down.window); ++y) {
    const Taps taps(weights + view.starts.weights, down, y);
    const i32* first = between + view.starts.between + N * place.x + (taps.first() - down.first_used) * pitch;
    i32 levels[N] = {};
    if (view.arithmetic == OPENCV) {
      opencv_sums(taps, Rows<i32, N>{first, pitch}, 16, levels);
      for (u32 c = 0; c < N; ++c) levels[c] = (levels[c] + 2) >> 2;
    } else {
      float sums[N] = {};
      float_sums(taps, Rows<float, N>{(const float*)first, pitch}, sums);
      if (view.arithmetic == TORCH_VALUES) {
        const u64 index = y * across.window + place.x, area = down.window * across.window;
        for (u32 c = 0; c < N; ++c) ((float*)view.target)[converter.format.planar ? c * area + index : N * index + c] = sums[c];
        continue;
      }
      for (u32 c = 0; c < N; ++c) levels[c] = (i32)rintf(sums[c]);
    }
    store(view, place.x, y, pack_clamped(levels[0], levels[1 % N], levels[2 % N], levels[3 % N]), converter);
  }
}

KERNEL(PASS_THREADS)
second_wide_pass(const View* views, i64 count, const i32* weights, const i32* between, const Conversion* conversions) {
  const View& view = view_of_tile(views, count, 1);
  switch (CHANNELS_OF(view.mode)) {
    case 1: return finish_wide_tile<1>(view, weights, between, conversions);
    case 2: return finish_wide_tile<2>(view, weights, between, conversions);
    case 3: return finish_wide_tile<3>(view, weights, between, conversions);
    case 4: return finish_wide_tile<4>(view, weights, between, conversions);
  }
}
