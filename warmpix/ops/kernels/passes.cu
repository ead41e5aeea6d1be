// The two passes of the resize. Each gives clamp((2^21 + sum of pixel * weight) >> 22), so the
// image between them is rounded to bytes, as Pillow's is. It is kept at one word per pixel.
//
// A thread block makes a tile of 32 by 32 pixels; a thread makes four, one above the other.

constexpr u32 PASS_THREADS = 256;
constexpr u32 TILE = 32;
constexpr u32 ROWS = TILE * TILE / PASS_THREADS;

template <u32 CHANNELS>  // three or four; those that an image lacks stay zero
struct Sum {
  i32 r = 1 << (PRECISION - 1), g = r, b = r, a = r;

  DEVICE void add(u32 pixel, i32 weight) {
    r += (i32)__byte_perm(pixel, 0, 0x4440) * weight;
    g += (i32)__byte_perm(pixel, 0, 0x4441) * weight;
    b += (i32)__byte_perm(pixel, 0, 0x4442) * weight;
    if (CHANNELS == 4) a += (i32)(pixel >> 24) * weight;
  }
  DEVICE u32 pixel() const { return pack_clamped(r >> PRECISION, g >> PRECISION, b >> PRECISION, a >> PRECISION); }
};

DEVICE const View& view_of_tile(const View* views, i64 count, u32 pass) {
  return views[last_starting_by(blockIdx.x, (u32)count,
                                [&](u32 i) { return (u32)views[i].starts.tiles[pass]; })];
}

// This thread's column and first row, in an output that is `width` wide.
DEVICE uint2 place_in(const View& view, u32 pass, u32 width) {
  const u32 tile = blockIdx.x - (u32)view.starts.tiles[pass], across = ceil_div(width, TILE);
  return {tile % across * TILE + threadIdx.x % TILE, tile / across * TILE + threadIdx.x / TILE * ROWS};
}

// Pillow weighs colours by their alpha whenever it mixes pixels.
DEVICE bool premultiplies(const View& view) {
  return has_alpha(CHANNELS_OF(view.mode)) && view.arithmetic == PILLOW && view.filter != NEAREST &&
         (view.has_region || view.axes[0].box != view.axes[0].resized || view.axes[1].box != view.axes[1].resized);
}

// The places of an axis's window that show the resized image. The others take the fill.
struct Shown {
  i32 first;
  u32 count;

  DEVICE explicit Shown(const Axis& axis)
      : first((i32)(axis.reverse ? axis.window + axis.window_start - axis.resized : -axis.window_start)),
        count((u32)axis.resized) {}
  DEVICE bool has(u32 place) const { return place - (u32)first < count; }
};

// Writes the pixel at a place of the view's window.
DEVICE void store(const View& view, u32 x, u32 y, u32 pixel, const Converter& converter) {
  const Axis &down = view.axes[0], &across = view.axes[1];
  if (!Shown(down).has(y) || !Shown(across).has(x)) pixel = fill_of(view.fill, converter.channels);
  converter.store(view.target, y * across.window + x, down.window * across.window, pixel);
}

// The quick way, for RGB. Four taps are twelve bytes at any alignment, read as aligned words. Words
// past the image's last are replaced by it; their weights are zero.
template <bool GREY>
DEVICE void resample_across(const View& view, Taps taps, u32 y, u32 height, Sum<3> (&sums)[ROWS]) {
  const u64 pitch = 3 * view.axes[1].image;
  const u32 lead = view.source % 4;
  const u32* words = (const u32*)(view.source - lead);
  const u32 last = (lead + view.axes[0].image * pitch - 1) / 4;
  u32 at[ROWS], shift[ROWS], held[ROWS];
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
    const u64 byte = lead + (view.axes[0].first_used + min(y + row, height - 1)) * pitch + 3 * taps.first();
    at[row] = byte / 4, shift[row] = 8 * (byte % 4), held[row] = words[at[row]];
  }
  for (u32 tap = 0, count = taps.count(); tap < count; tap += 4) {
    const i32 w0 = taps.weight(tap), w1 = taps.weight(tap + 1);
    const i32 w2 = taps.weight(tap + 2), w3 = taps.weight(tap + 3);
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      const u32 b = words[min(at[row] + 1, last)], c = words[min(at[row] + 2, last)];
      const u32 d = words[min(at[row] + 3, last)];
      const u32 p = __funnelshift_r(held[row], b, shift[row]), q = __funnelshift_r(b, c, shift[row]);
      const u32 r = __funnelshift_r(c, d, shift[row]);
      const auto add = [&](u32 pixel, i32 weight) { sums[row].add(GREY ? turned_grey(pixel, 3) : pixel, weight); };
      add(p, w0), add(__funnelshift_r(p, q, 24), w1), add(__funnelshift_r(q, r, 16), w2), add(r >> 8, w3);
      held[row] = d, at[row] += 3;
    }
  }
}

// One pixel of the first pass, for any image and either direction.
DEVICE u32 resample_source(const View& view, const i32* weights, u32 y, u32 x) {
  const Axis &down = view.axes[0], &across = view.axes[1];
  const u32 channels = CHANNELS_OF(view.mode);
  const bool is_down = view.down_first, grey = view.grey, weighs = premultiplies(view);
  const Taps taps = is_down ? Taps(weights, down, y) : Taps(weights, across, x);
  const u64 first = is_down ? taps.first() * across.image + across.first_used + x
                            : (down.first_used + y) * across.image + taps.first();
  const u64 step = channels * (is_down ? across.image : 1);
  const u8* at = (const u8*)view.source + channels * first;
  Sum<4> sum;
  for (u32 tap = 0, n = taps.count(); tap < n; ++tap, at += step) {
    u32 pixel = read_pixel(at, channels);
    if (grey) pixel = turned_grey(pixel, channels);
    sum.add(weighs ? premultiplied(pixel, channels) : pixel, taps.weight(tap));
  }
  return sum.pixel();
}

KERNEL(PASS_THREADS) first_pass(const View* views, i64 count, const i32* weights, u32* between) {
  const View& view = view_of_tile(views, count, 0);
  const Axis &down = view.axes[0], &across = view.axes[1];
  const u32 width = view.down_first ? across.used : across.window;
  const u32 height = view.down_first ? down.window : down.used;
  const auto [x, y] = place_in(view, 0, width);
  if (x >= width || y >= height) return;
  weights += view.starts.weights, between += view.starts.between + x;
  if (view.down_first || view.mode != MODE_RGB) {
    for (u32 row = y; row < min(y + ROWS, height); ++row) between[(u64)row * width] = resample_source(view, weights, row, x);
    return;
  }
  Sum<3> sums[ROWS];
  if (view.grey) resample_across<true>(view, Taps(weights, across, x), y, height, sums);
  else resample_across<false>(view, Taps(weights, across, x), y, height, sums);
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row)
    if (y + row < height) between[(u64)(y + row) * width] = sums[row].pixel();
}

template <bool IS_RGB>
DEVICE void finish_tile(const View view, const i32* weights, const u32* between, const Conversion* conversions) {
  const Axis &down = view.axes[0], &across = view.axes[1];
  const auto [x, top] = place_in(view, 1, across.window);
  if (x >= across.window) return;
  weights += view.starts.weights, between += view.starts.between;
  const Converter converter(conversions[view.conversion], IS_RGB ? 3 : CHANNELS_OF(view.mode));
#pragma unroll(IS_RGB ? ROWS : 1)
  for (u32 row = 0; row < ROWS; ++row) {
    const u32 y = top + row;
    if (y >= down.window) break;
    const Taps taps = view.down_first ? Taps(weights, across, x) : Taps(weights, down, y);
    const u32* at = view.down_first ? between + y * across.used + (taps.first() - across.first_used)
                                    : between + (taps.first() - down.first_used) * across.window + x;
    const u32 step = view.down_first ? 1 : across.window;
    Sum<IS_RGB ? 3 : 4> sum;
    for (u32 tap = 0, n = taps.count(); tap < n; ++tap, at += step) sum.add(*at, taps.weight(tap));
    const bool divides = !IS_RGB && premultiplies(view);
    store(view, x, y, divides ? unpremultiplied(sum.pixel(), converter.channels) : sum.pixel(), converter);
  }
}

KERNEL(PASS_THREADS, RESIDENT_BLOCKS)
second_pass(const View* views, i64 count, const i32* weights, const u32* between, const Conversion* conversions) {
  const View& view = view_of_tile(views, count, 1);
  if (view.mode == MODE_RGB) finish_tile<true>(view, weights, between, conversions);
  else finish_tile<false>(view, weights, between, conversions);
}
